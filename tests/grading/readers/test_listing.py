"""Which files and directories are listed as slides."""

import pytest

from grading import readers
from grading.errors import FailedError, RefusedError
from grading.readers import Reader, find_slides, is_slide, open_slide, slide_files
from tests import slides

PIXELS = slides.generate_tissue(512, 300)


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("text")


def list_slide_names(directory, skip=lambda _: False):
    return [path.relative_to(directory).as_posix() for path in find_slides(directory, skip)]


def test_slides_are_listed_in_order_without_hidden_files_or_skipped_directories(tmp_path):
    create_files(
        tmp_path, "b.SVS", "a/z.ndpi", "a/._z.ndpi", ".old/c.svs", "out/heatmap.png", "slides.csv", "README"
    )
    assert list_slide_names(tmp_path, lambda path: path.name == "out") == ["a/z.ndpi", "b.SVS"]


def test_a_multi_file_slide_is_listed_once(tmp_path):
    create_files(
        tmp_path, "a.mrxs", "a/Slidedat.ini", "a/Data0000.dat", "a/preview.jpg", "c.vsi", "_c_/stack1/b.tif"
    )
    create_files(tmp_path, "b_0.jpg", "b map.jpg", "other.jpg", "d.ome.zarr/0/preview.png")
    (tmp_path / "b.vms").write_bytes(
        b"[Virtual Microscope Specimen]\r\nImageFile=b_0.jpg\r\nMapFile=b map.jpg\r\n"
    )
    assert list_slide_names(tmp_path) == ["a.mrxs", "b.vms", "c.vsi", "d.ome.zarr", "other.jpg"]
    names = [path.name for path in slide_files(tmp_path / "a.mrxs")]
    assert names == ["a.mrxs", "Data0000.dat", "Slidedat.ini", "preview.jpg"]


@pytest.mark.parametrize(
    ("name", "vendor"), [("a.czi", "Zeiss"), ("a.lif", "Leica"), ("a.i2syntax", "Philips")]
)
def test_the_error_for_an_unsupported_format_names_it(tmp_path, name, vendor):
    create_files(tmp_path, name)
    assert list_slide_names(tmp_path) == [name]
    with pytest.raises(RefusedError, match=vendor):
        open_slide(tmp_path / name)


def test_the_tiff_overview_in_a_vsi_is_not_opened_as_the_slide(tmp_path):
    with pytest.raises(RefusedError, match="Olympus"):
        open_slide(slides.write_tiff(tmp_path / "a.vsi", PIXELS))


@pytest.mark.parametrize("suffix", [".dcm", "", ".17"])
def test_a_dicom_directory_is_one_slide(tmp_path, suffix):
    directory = slides.write_dicom(tmp_path / "case", PIXELS, suffix=suffix)
    create_files(directory, "case.geojson", "results/model/result.json", "results/model/heatmap.png")
    assert list_slide_names(tmp_path) == ["case"]
    assert list_slide_names(directory) == ["."]
    assert is_slide(directory)
    assert not is_slide(tmp_path)
    assert [path.name for path in slide_files(directory)] == [f"level-1{suffix}", f"level-4{suffix}"]


def test_each_dicom_series_in_a_directory_is_one_slide(tmp_path):
    slides.write_dicom(tmp_path, PIXELS, name="a")
    slides.write_dicom(tmp_path, PIXELS[:, :400], name="b")
    assert list_slide_names(tmp_path) == ["a-1.dcm", "b-1.dcm"]
    assert [path.name for path in slide_files(tmp_path / "b-1.dcm")] == ["b-1.dcm", "b-4.dcm"]
    with open_slide(tmp_path / "b-1.dcm") as slide:
        assert (slide.width_px, len(slide.levels)) == (400, 2)


def test_a_dicom_file_does_not_hide_slides_in_subdirectories(tmp_path):
    slides.write_dicom(tmp_path, PIXELS)
    create_files(tmp_path, "more/a.svs")
    assert list_slide_names(tmp_path) == ["level-1.dcm", "more/a.svs"]


def test_a_link_cycle_terminates_and_a_dangling_link_is_listed(tmp_path):
    create_files(tmp_path, "a/b.svs")
    try:
        (tmp_path / "a" / "up").symlink_to(tmp_path)
    except OSError:
        pytest.skip("this account cannot create symbolic links")
    (tmp_path / "unmounted.svs").symlink_to(tmp_path / "share" / "c.svs")
    assert list_slide_names(tmp_path) == ["a/b.svs", "unmounted.svs"]
    with pytest.raises(FailedError, match="unmounted"):
        open_slide(tmp_path / "unmounted.svs")


def test_a_plugin_reader_opens_its_suffixes(tmp_path, monkeypatch):
    slide = open_slide(slides.write_tiff(tmp_path / ".source.tif", PIXELS))
    installed = [*readers._load_readers(), Reader((".kfb", ".new"), lambda path, request: slide)]
    monkeypatch.setattr(readers, "_load_readers", lambda: installed)
    create_files(tmp_path, "a.kfb", "b.new")
    with slide:
        assert [open_slide(path) for path in find_slides(tmp_path, lambda _: False)] == [slide, slide]
