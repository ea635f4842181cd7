import tarfile
from pathlib import Path

import pytest

from tests.integration.omero.conftest import isolate_omero_credentials, owner, running_standin, site, standin  # noqa: F401


@pytest.fixture
def release_directory(tmp_path):
    """The extracted version 1 archive."""
    with tarfile.open(Path(__file__).parent / "version1" / "lab.tar.xz") as archive:
        archive.extractall(tmp_path / "lab", filter="data")
    return tmp_path / "lab"
