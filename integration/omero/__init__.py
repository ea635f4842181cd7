"""Repository plugin for OMERO servers. omero-py is imported only when a target is opened."""

from grading.errors import require_extra
from integration.access import Access
from integration.omero.address import OmeroAddress, is_omero_target
from integration.repository import Repository, RepositoryPlugin


def _connect(target: str, access: Access) -> Repository:
    address = OmeroAddress.parse(target)
    require_extra("omero")
    from integration.omero.repository import OmeroRepository

    return OmeroRepository(address, access)


plugin = RepositoryPlugin(accepts=is_omero_target, connect=_connect)
