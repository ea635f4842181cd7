"""The two entry points. slidegrade loads every plugin on each call, so the real work is imported on use."""

from pathlib import Path

from grading.readers import Reader, Request
from grading.slide import Slide
from integration.access import Access
from integration.repository import Repository, RepositoryPlugin


def _open(path: Path, request: Request) -> Slide | None:
    from slidegrade_example.raw_slide import open_raw_slide

    return open_raw_slide(path, request)


def _connect(target: str, access: Access) -> Repository:
    from slidegrade_example.catalogue import Catalogue

    return Catalogue(Path(target), access)


reader = Reader(suffixes=(".rawslide",), open=_open)
repository = RepositoryPlugin(accepts=lambda target: target.endswith(".catalogue"), connect=_connect)
