import pytest

from integration.qupath.installed import process


@pytest.fixture(autouse=True)
def without_paquo(monkeypatch):
    """Make tests independent of an installed paquo. Modules that need paquo override this fixture."""
    monkeypatch.setattr(process, "has_extra", lambda _: False)
