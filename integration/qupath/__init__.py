"""QuPath projects, read and written without Java."""

from pathlib import Path

from integration.access import Access
from integration.repository import Repository, RepositoryPlugin


def _is_project_path(target: str) -> bool:
    return target.lower().endswith(".qpproj") and "://" not in target and not Path(target).is_dir()


def _open_project(target: str, access: Access) -> Repository:
    from integration.qupath.repository import QuPathRepository

    return QuPathRepository(Path(target), access)


plugin = RepositoryPlugin(_is_project_path, _open_project)
