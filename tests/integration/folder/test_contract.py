import pytest

from integration.contract import RepositoryClient, RepositoryContract, build_sample_slides
from integration.formats import geojson
from tests.integration.folder.harness import DirectoryHarness, ExportingHarness


class TestDirectory(RepositoryContract):
    @pytest.fixture
    def harness(self, tmp_path):
        return DirectoryHarness(tmp_path)


class TestDirectoryWithOutAndExportedRegionsFile(RepositoryContract):
    @pytest.fixture
    def harness(self, tmp_path):
        return ExportingHarness(tmp_path / "slides", out=tmp_path / "out")


def test_contract_fails_for_a_repository_that_ignores_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(geojson, "_hash_feature", lambda geometry, _: geojson.content_hash(geometry))
    harness = DirectoryHarness(tmp_path)
    harness.create(build_sample_slides())
    with pytest.raises(AssertionError):
        RepositoryContract().test_an_edited_prediction_is_the_persons(RepositoryClient(harness), "class_name")
