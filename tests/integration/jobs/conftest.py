import pytest

from tests.integration.jobs.slide_fixture import HARNESSES, SlideFixture
from tests.integration.omero.conftest import isolate_omero_credentials, owner, running_standin, site, standin  # noqa: F401


@pytest.fixture(params=HARNESSES)
def any_slide(request, tmp_path, monkeypatch):
    """The same slide in each kind of repository."""
    monkeypatch.chdir(tmp_path)
    return SlideFixture(request.param(request, tmp_path / "lab"), tmp_path)


@pytest.fixture
def qupath_slide(request, tmp_path):
    return SlideFixture(HARNESSES[1].values[0](request, tmp_path / "lab"), tmp_path)


@pytest.fixture
def directory_slide(request, tmp_path):
    """Its harness can also draw points and remove outlines."""
    return SlideFixture(HARNESSES[0].values[0](request, tmp_path / "lab"), tmp_path)
