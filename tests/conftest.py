import os
import re
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

# Test processes already occupy every core, and OpenMP threads that wait for one would spin.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
REQUIRE_ALL = bool(os.environ.get("SLIDEGRADE_REQUIRE_ALL"))

OMERO_FIXTURES = {"running_standin", "site", "standin"}
OMERO_MODULE_GUARD = re.compile(r'^(\w+ = )?pytest\.importorskip\("(omero|Ice)', re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption(
        "--environment",
        choices=("main", "omero"),
        help="omero: only the tests that need OMERO or TensorFlow (.venv-omero). main: all others (.venv).",
    )


@cache
def is_omero_module(path):
    """Whether the module cannot even be imported without omero-py."""
    return bool(OMERO_MODULE_GUARD.search(path.read_text("utf-8")))


def get_environment(item):
    needs_omero = is_omero_module(item.path) or not OMERO_FIXTURES.isdisjoint(item.fixturenames)
    is_marked = any(mark.name in ("omero", "tensorflow") for mark in item.iter_markers())
    return "omero" if needs_omero or is_marked else "main"


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--environment") == "main" and collection_path.match("test_*.py"):
        return is_omero_module(collection_path) or None
    return None


def pytest_collection_modifyitems(config, items):
    if environment := config.getoption("--environment"):
        config.hook.pytest_deselected(items=[item for item in items if get_environment(item) != environment])
        items[:] = [item for item in items if get_environment(item) == environment]


@pytest.fixture(scope="session")
def shared_data():
    """Real tissue and scanner files, which the project may not ship."""
    if not SHARED_DATA.is_dir():
        (pytest.fail if REQUIRE_ALL else pytest.skip)("../shared/data is missing")
    return SHARED_DATA


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_for_missing_library((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_for_missing_library((yield))


def _fail_for_missing_library(report):
    if REQUIRE_ALL and report.skipped and "could not import" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report
