import pytest

pytest.importorskip("omero")

from integration.contract import RepositoryContract
from tests.integration.omero.harness import OmeroHarness

pytestmark = pytest.mark.omero


class TestOmero(RepositoryContract):
    @pytest.fixture
    def harness(self, owner):
        return OmeroHarness(owner)
