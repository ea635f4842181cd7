import os
import sys

import pytest

from grading import plugins
from tests.bundles import write_bundle
from tests.integration.server.support import Facility

REAL_SERVER = os.environ.get("SLIDEGRADE_TEST_OMERO")


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundle")).folder


@pytest.fixture
def facility(tmp_path, bundle, monkeypatch, pytestconfig):
    """Yield a Facility, with the `faulty://` repository plugin installed in this process and its subprocesses."""
    dist_info_directory = tmp_path / "site" / "faulty-1.dist-info"
    dist_info_directory.mkdir(parents=True)
    (dist_info_directory / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (dist_info_directory / "entry_points.txt").write_text(
        "[slidegrade.repositories]\nfaulty = tests.integration.server.faulty_plugin:plugin\n"
    )
    monkeypatch.syspath_prepend(dist_info_directory.parent)
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(map(str, (dist_info_directory.parent, pytestconfig.rootpath)))
    )
    for name in [name for name in os.environ if name.startswith("OMERO_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLIDEGRADE_OMERO_SETTINGS", str(tmp_path / "omero.toml"))
    caches, interval_s = (plugins._find_entry_points, plugins.load_all), sys.getswitchinterval()
    for cache in caches:
        cache.cache_clear()
    yield Facility(tmp_path, bundle)
    sys.setswitchinterval(interval_s)
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def omero_server(request):
    """The real server that SLIDEGRADE_TEST_OMERO names, or else the stand-in."""
    pytest.importorskip("omero")
    from tests.integration.omero.lab import ServerInfo

    return ServerInfo.from_environment() if REAL_SERVER else request.getfixturevalue("standin")


@pytest.fixture
def standin():
    """The stand-in server, for tests that inject faults or inspect its state."""
    if REAL_SERVER:
        pytest.skip("Needs the stand-in")
    pytest.importorskip("omero")
    from tests.omero_standin.server import StandIn

    with StandIn() as server:
        yield server
        assert not server.gaps
