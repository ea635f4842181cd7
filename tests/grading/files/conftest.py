import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.compatibility.conftest import release_directory  # noqa: F401
from tests.integration.jobs.conftest import *  # noqa: F403


@pytest.fixture
def public_directory():
    """A temporary directory that other uids can traverse, unlike `tmp_path`."""
    if os.geteuid():
        pytest.skip("Switching to other uids needs root")
    directory = Path(tempfile.mkdtemp())
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory)
