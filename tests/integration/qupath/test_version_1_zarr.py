"""Version 1 read OME-Zarr through QuPath, and hashed other files of the store."""

import pytest

import slidegrade
from grading.readers import list_files_recursively
from tests.bundles import draw_mosaic, write_bundle
from tests.grading.readers.test_zarr import write_zarr
from tests.integration.qupath import support


@pytest.mark.parametrize("member", ["", ".zattrs"])
def test_a_zarr_entry_keeps_its_version_1_result_and_acceptance(tmp_path, monkeypatch, member):
    pixels = draw_mosaic("NNNT NNNT TTTT TTTT").repeat(2, axis=0).repeat(2, axis=1)
    store, project = write_zarr(tmp_path / "a.ome.zarr", pixels, chunk_px=256), support.copy_project(tmp_path)
    support.use_builder(project, support.build_bio_formats_builder(store / member, pixels.shape[1::-1]), 5)
    support.edit_entry(project, 5, lambda entry: entry.update(imageName="zarr"))
    bundle, selection = write_bundle(tmp_path / "model").folder, slidegrade.Selection(names="zarr")

    def grade_entry():
        (result,) = slidegrade.grade(project, bundle, selection=selection)
        return result

    with monkeypatch.context() as version_1:
        version_1.setattr("integration.qupath.fingerprints.slide_files", list_files_recursively)
        assert grade_entry().status == "graded"
        fingerprint = support.get_fingerprint(project, 5)
    support.edit_entry(
        project, 5, lambda entry: entry.update(metadata=entry["metadata"] | {"review": "accept"})
    )

    assert support.get_fingerprint(project, 5) == fingerprint
    result = grade_entry()
    assert (result.status, result.reviewed_label) == ("skipped", "necrosis")
    with (store / (member or "s4/0.0.0")).open("ab") as file:
        file.write(b" ")
    assert support.get_fingerprint(project, 5) != fingerprint
