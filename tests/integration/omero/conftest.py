"""Fixtures for OMERO tests. `site` uses a real server if SLIDEGRADE_TEST_OMERO is set, and leaves data there."""

import os

import pytest

REAL_SERVER = os.environ.get("SLIDEGRADE_TEST_OMERO")


@pytest.fixture(autouse=True)
def isolate_omero_credentials(monkeypatch, tmp_path):
    """Isolate each test from the developer's OMERO credentials and settings."""
    for name in [name for name in os.environ if name.startswith("OMERO_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OMERO_SESSIONDIR", str(tmp_path / "sessions"))
    monkeypatch.setenv("SLIDEGRADE_OMERO_SETTINGS", str(tmp_path / "omero.toml"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def running_standin():
    pytest.importorskip("omero")
    from tests.omero_standin.server import StandIn

    with StandIn() as server:
        yield server


@pytest.fixture
def standin(running_standin, monkeypatch):
    """The stand-in server, for tests that inject faults or inspect its state."""
    if REAL_SERVER:
        pytest.skip("Needs the stand-in")
    monkeypatch.setattr("integration.omero.connection.RETRY_DELAYS_S", (0, 0))
    yield running_standin
    running_standin.faults.reset()
    gaps, running_standin.gaps[:] = running_standin.gaps[:], []
    assert not gaps


@pytest.fixture
def site(request):
    pytest.importorskip("omero")
    from tests.integration.omero.lab import OmeroTestSite, ServerInfo

    if REAL_SERVER:
        site = OmeroTestSite(ServerInfo.from_environment())
    else:
        standin = request.getfixturevalue("standin")
        site = OmeroTestSite(ServerInfo(standin.host, standin.port, standin.root_password, standin.ca_file))
    yield site
    if not REAL_SERVER:
        standin.faults.reset()
    site.close()


@pytest.fixture
def owner(site):
    """A member of a read-annotate group."""
    return site.create_account("owner", site.create_group())


@pytest.fixture
def lab(owner):
    """The contract suite's two slides, which belong to `owner`."""
    from integration.contract import RepositoryClient, build_sample_slides
    from tests.integration.omero.harness import OmeroHarness

    harness = OmeroHarness(owner)
    harness.create(build_sample_slides())
    return RepositoryClient(harness)
