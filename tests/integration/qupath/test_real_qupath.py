"""Tests against the QuPath in PAQUO_QUPATH_DIR, with its Bio-Formats reader. The slides are synthetic."""

import json
import os
import shutil

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

from grading.errors import FailedError, RefusedError, has_extra
from grading.slide import Spacing
from integration.cli import main
from integration.qupath import repository as repository_module
from integration.qupath.diagnosis import find_differences
from integration.qupath.entry_directory import EntryDirectory
from integration.qupath.installed.process import InstalledQuPath
from tests import slides
from tests.integration.qupath import support
from tests.integration.qupath.support import (
    build_bio_formats_builder,
    diagnose_project,
    open_project,
    read_whole_slide,
    use_builder,
    write_result,
)

SIZE = 1100, 700


@pytest.fixture(scope="module")
def qupath():
    if not (os.environ.get("PAQUO_QUPATH_DIR") and has_extra("paquo")):
        pytest.skip("needs the paquo extra, and a QuPath in PAQUO_QUPATH_DIR")
    installed = InstalledQuPath()
    yield installed
    installed.close()


@pytest.fixture(autouse=True)
def without_paquo(qupath, monkeypatch):
    """Enable paquo. All tests share one JVM, so a repository must not close it."""

    class SharedQuPath:
        get_process, version, close = qupath.get_process, property(lambda _: qupath.version), lambda _: None

    monkeypatch.setattr(repository_module, "InstalledQuPath", SharedQuPath)


@pytest.fixture
def project(tmp_path):
    return support.copy_project(tmp_path)


@pytest.fixture(scope="module")
def pixels():
    return np.maximum(slides.generate_tissue(*SIZE), 1)


@pytest.fixture
def scan(tmp_path, pixels):
    return slides.write_ome_tiff(
        tmp_path / "é 1.ome.tif", {"other": slides.generate_blank(*SIZE), "scan": pixels}
    )


def test_a_format_that_only_bio_formats_reads(project, tmp_path, pixels):
    path = tmp_path / "slides" / "é 1.jp2"
    path.write_bytes(imagecodecs.jpeg2k_encode(pixels, codecformat="jp2", reversible=True))
    moved = build_bio_formats_builder(path, SIZE) | {"uri": "file:/D:/Scans/%C3%A9%201.jp2"}
    crop = {"x": 10, "y": 20, "width": 900, "height": 600}
    use_builder(project, {"builderType": "cropped", "builder": moved, "region": crop})
    actual, spacing = read_whole_slide(project, 1, path_map=(("D:/Scans", str(path.parent)),))
    assert np.array_equal(actual, pixels[20:620, 10:910]) and spacing == Spacing(0.5, 0.5)


def test_series_selected_by_name_equals_the_native_reader_on_every_level(project, scan):
    use_builder(project, build_bio_formats_builder(scan, SIZE, "--name", "scan") | {"metadata": None})
    use_builder(
        project, build_bio_formats_builder(scan, SIZE, "--series", "1") | {"metadata": None}, entry_id=2
    )
    repository = open_project(project)
    with (
        repository.open(repository.entry("1")) as qupath_slide,
        repository.open(repository.entry("2")) as native_slide,
    ):
        assert (qupath_slide.levels, qupath_slide.spacing) == (
            native_slide.levels,
            native_slide.spacing,
        ) and len(native_slide.levels) == 2
        for level_index, level in enumerate(native_slide.levels):
            box = level_index, 3, 5, level.width_px - 3, level.height_px - 5
            assert np.array_equal(qupath_slide.read(*box), native_slide.read(*box))


def test_composite_entries_use_their_coordinates_and_have_white_gaps(project, scan, pixels):
    file = build_bio_formats_builder(scan, SIZE, "--series", "1")
    use_builder(project, {"builderType": "swapRedBlue", "builder": file, "order": "BGR"})
    assert np.array_equal(read_whole_slide(project, 1)[0], pixels[..., ::-1])

    def build_region(x):
        bounds = {"x": x, "y": 0, "width": SIZE[0], "height": SIZE[1], "z": 0, "t": 0}
        return {"region": bounds, "resolutions": [{"downsample": 1.0, "serverBuilder": file}]}

    use_builder(
        project, {"builderType": "sparse", "path": "pair", "regions": [build_region(0), build_region(2500)]}
    )
    gap = np.full((SIZE[1], 2500 - SIZE[0], 3), 255, np.uint8)
    assert np.array_equal(read_whole_slide(project, 1)[0], np.hstack([pixels, gap, pixels]))


def test_affine_rotation_has_white_corners(project, tmp_path):
    pixels = slides.generate_blank(2400, 2400, (200, 100, 150))
    cv2.circle(pixels, (600, 300), 40, (20, 20, 90), -1)
    path = slides.write_ome_tiff(tmp_path / "a.ome.tif", {"scan": pixels})
    matrix = {"m00": 0.8, "m01": -0.6, "m10": 0.6, "m11": 0.8, "m02": 1440, "m12": 0}
    use_builder(
        project,
        {
            "builderType": "affine",
            "builder": build_bio_formats_builder(path, (2400, 2400)),
            "transform": matrix,
        },
    )
    actual = read_whole_slide(project, 1)[0]
    rows, columns = np.nonzero(actual[..., 0] < 100)
    assert (columns.mean(), rows.mean()) == pytest.approx((1740, 600), abs=1)
    assert (actual[:300, :300] == 255).all() and (actual[-300:, -300:] == 255).all()


def test_unsuitable_images_are_still_refused(project, scan, tmp_path):
    fluorescence_path = tmp_path / "glow.ome.tif"
    tifffile.imwrite(fluorescence_path, np.ones((5, 64, 64), np.uint16), metadata={"axes": "CYX"})
    (invalid_path := tmp_path / "a.czi").write_bytes(b"not a scan")
    resized = build_bio_formats_builder(scan, (1000, 700), "--series", "1")
    for reason, builder in [
        (
            "5 channels, as fluorescence",
            build_bio_formats_builder(fluorescence_path, (64, 64)) | {"metadata": None},
        ),
        ("misplaced", resized),
        ("misplaced", {"builderType": "swapRedBlue", "builder": resized, "order": "BGR"}),
        ("cannot open it either", build_bio_formats_builder(invalid_path, SIZE)),
    ]:
        use_builder(project, builder)
        with pytest.raises(RefusedError, match=reason):
            read_whole_slide(project, 1)


def test_grading_through_qupath_equals_the_native_reader(project, scan):
    use_builder(
        project,
        build_bio_formats_builder(scan, SIZE, "--name", "scan", pixelCalibration={}, magnification=10),
    )
    use_builder(
        project,
        build_bio_formats_builder(scan, SIZE, "--series", "1", pixelCalibration={}, magnification=10),
        2,
    )
    document = json.loads(project.read_bytes())
    project.write_text(json.dumps(document | {"images": document["images"][:2]}))
    shutil.rmtree(project.parent / "data")
    result = CliRunner().invoke(main, ["grade", str(project), "--model", "synthetic-demo"])
    assert result.exit_code == 0, result.output
    first, second = (
        support.read_snapshot(open_project(project), entry_id).records["synthetic-demo"]
        for entry_id in (1, 2)
    )
    assert first.figures == second.figures and first.regions == second.regions
    result = CliRunner().invoke(main, ["doctor", str(project)])
    assert "read identically: 2" in result.output


@pytest.mark.parametrize("version", support.VERSIONS)
def test_doctor_confirms_written_results_and_changes_nothing(tmp_path, version):
    project = support.copy_project(tmp_path, version)
    for entry_id in range(1, 9):
        write_result(open_project(project), entry_id, tiles=support.generate_four_tiles)
    before = support.read_tree(tmp_path)
    (finding,) = diagnose_project(project)
    assert finding.level == "ok" and finding.detail.endswith(": 8") and support.read_tree(tmp_path) == before


def test_doctor_reports_a_file_that_qupath_cannot_read(project):
    write_result(open_project(project), 1)
    path = support.get_data_path(project, 1)
    # The class's serialVersionUID follows its name.
    data, name = bytearray(path.read_bytes()), b"qupath.lib.objects.PathAnnotationObject"
    data[data.index(name) + len(name)] ^= 1
    path.write_bytes(data)
    (finding,) = diagnose_project(project)
    assert finding.level == "problem" and "differently" in finding.detail


def test_the_comparison_notices_each_kind_of_difference(project, qupath):
    write_result(open_project(project), 2)
    loaded = EntryDirectory(project.parent, "2").load_data_file(None)
    reply, _ = qupath.get_process().call("objects", 60, path=str(loaded.path))
    assert not list(find_differences(loaded.stored, reply))
    changes = [{"cells": reply["cells"] + 1}, {"properties": []}, {"annotations": reply["annotations"][1:]}]
    for wrong in ({"class": "?"}, {"name": "?"}, {"children": 99}, {"bounds": [0, 0, 1, 1]}, {"area": 1}):
        changes.append({"annotations": [annotation | wrong for annotation in reply["annotations"]]})
    assert all(list(find_differences(loaded.stored, reply | change)) for change in changes)


def test_damaged_tile_is_an_error_and_not_background(project, tmp_path, pixels):
    path = slides.write_ome_tiff(tmp_path / "a.ome.tif", {"scan": pixels})
    slides.damage_tiles(path, [1])
    use_builder(project, build_bio_formats_builder(path, SIZE, "--name", "scan"))
    with pytest.raises(FailedError, match="cannot read a part"):
        read_whole_slide(project, 1)
