"""Repository for slide files and directory trees, with annotations in files next to the slides."""

import os

from integration.access import Access
from integration.repository import Repository, RepositoryPlugin


def _open_directory(target: str, access: Access) -> Repository:
    from integration.folder.repository import DirectoryRepository

    return DirectoryRepository(target, access)


plugin = RepositoryPlugin(accepts=os.path.exists, connect=_open_directory, is_fallback=True)
