"""The OME-Zarr reader."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from grading.errors import DamagedRegionError, FailedError, RefusedError
from grading.readers import find_slides, open_slide, slide_files
from grading.slide import Spacing
from integration.files import content_fingerprint
from tests import slides
from tests.grading.readers.support import compute_mean_difference, read_level, read_pixels
from tests.integration.qupath import support as qupath

PIXELS = slides.generate_tissue(420, 300)
AXIS_TYPES = {"c": "channel", "t": "time"}
# One synthetic image, written by ome-zarr 0.21 (with a labels group) and ngff-zarr 0.50 (0.5 with shards).
WRITER_FIXTURES = Path(__file__).parent / "fixtures" / "ome_zarr_writers.tar.xz"


def write_attributes(path, attributes, version):
    zarr.open_group(
        path,
        mode="a",
        zarr_format=3 if version == "0.5" else 2,
        attributes={"ome": {"version": version, **attributes}} if version == "0.5" else attributes,
    )


def write_zarr(
    path, pixels=PIXELS, *, axes="cyx", version="0.4", size=0.5, unit="micrometer", name="", chunk_px=128,
    channels_per_chunk=1, is_sharded=False, is_padded=False, attributes=None, **array_options,
):  # fmt: skip
    datasets = []
    for downsample in (1, 4):
        level = cv2.resize(pixels, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
        level = level.reshape(*level.shape[:2], -1)
        if is_padded and downsample > 1:
            level = np.pad(level, [(0, -level.shape[0] % chunk_px), (0, -level.shape[1] % chunk_px), (0, 0)])
        data = level[..., None, None].transpose(["yxctz".index(axis) for axis in dict.fromkeys(axes + "tz")])
        data = data.reshape(data.shape[: len(axes)])
        chunks = [{"y": chunk_px, "x": chunk_px, "c": channels_per_chunk}.get(axis, 1) for axis in axes]
        zarr.create_array(
            path / f"s{downsample}",
            data=data,
            chunks=tuple(chunks),
            shards=tuple(side * (2 if side == chunk_px else 1) for side in chunks) if is_sharded else None,
            zarr_format=3 if version == "0.5" else 2,
            **array_options,
        )
        scale = [size * downsample if axis in "yx" else 1 for axis in axes]
        datasets.append(
            {"path": f"s{downsample}", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    axis_list = [
        {
            "name": axis,
            "type": AXIS_TYPES.get(axis, "space"),
            **({"unit": unit} if unit and axis in "yx" else {}),
        }
        for axis in axes
    ]
    multiscale = {"name": name, "axes": axis_list, "datasets": datasets}
    write_attributes(path, {"multiscales": [multiscale], **(attributes or {})}, version)
    return path


def write_bioformats2raw(path, images, version="0.4"):
    """Each image is (name, pixels, pixel size in µm or None). Only the OME-XML has the names and sizes."""
    write_attributes(path, {"bioformats2raw.layout": 3}, version)
    write_attributes(path / "OME", {"series": [str(index) for index in range(len(images))]}, version)
    elements = ""
    for index, (name, pixels, size_um) in enumerate(images):
        write_zarr(path / str(index), pixels, axes="tczyx", version=version, size=1, unit=None)
        sizes = f'PhysicalSizeX="{size_um}" PhysicalSizeY="{size_um}"' if size_um else ""
        elements += (
            f'<Image ID="Image:{index}" Name="{name}"><Pixels SizeX="{pixels.shape[1]}" SizeY="{pixels.shape[0]}" '
            f'SizeC="3" SizeZ="1" SizeT="1" {sizes}><MetadataOnly/></Pixels></Image>'
        )
    (path / "OME/METADATA.ome.xml").write_text(f'<OME xmlns="urn:ome">{elements}</OME>')
    return path


def get_fingerprint(path):
    return content_fingerprint(*slide_files(path))


def test_stores_written_by_the_ome_zarr_libraries(tmp_path):
    shutil.unpack_archive(WRITER_FIXTURES, tmp_path, filter="data")
    y, x = np.mgrid[:150, :210] // 16
    expected = np.stack([x * 16 + 20, y * 16 + 40, (x + y) * 8 + 60], -1)
    stores = list(find_slides(tmp_path, lambda _: False))
    assert len(stores) == 4
    for store in stores:
        with open_slide(store) as slide:
            assert slide.spacing == Spacing(0.5, 0.5)
            assert [level.downsample_x for level in slide.levels] == [1, 2, 4]
            assert np.array_equal(read_level(slide), expected)


@settings(max_examples=12)
@given(
    axes=st.sampled_from(["cyx", "yxc", "tczyx", "cxy", "zcyx"]),
    layout=st.sampled_from([{"version": "0.4"}, {"version": "0.5"}, {"version": "0.5", "is_sharded": True}]),
    size_and_unit=st.sampled_from([(0.5, "micrometer"), (500, "nanometer"), (0.0005, "millimeter")]),
    chunk_px=st.sampled_from([128, 200, 512]),
    channels_per_chunk=st.sampled_from([1, 3]),
    is_padded=st.booleans(),
)
def test_every_layout_gives_the_same_pixels(
    tmp_path_factory, axes, layout, size_and_unit, chunk_px, channels_per_chunk, is_padded
):
    size, unit = size_and_unit
    options = {"chunk_px": chunk_px, "channels_per_chunk": channels_per_chunk, "is_padded": is_padded}
    store = write_zarr(
        tmp_path_factory.mktemp("a.zarr"), axes=axes, size=size, unit=unit, **layout, **options
    )
    with open_slide(store) as slide:
        assert slide.spacing.x_um == pytest.approx(0.5)
        assert [(level.width_px, level.downsample_x) for level in slide.levels] == [(420, 1), (105, 4)]
        assert np.array_equal(read_level(slide), PIXELS)
        assert (
            compute_mean_difference(
                read_level(slide, 1), cv2.resize(PIXELS, (105, 75), interpolation=cv2.INTER_AREA)
            )
            == 0
        )


@pytest.mark.parametrize(
    ("pixels", "colours"),
    [
        (PIXELS.astype(np.uint16) << 4, ()),
        (np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)]), ()),
        (PIXELS[..., ::-1].copy(), ("0000FF", "00ff00", "FF0000")),
    ],
    ids=["12-bit", "rgba", "bgr"],
)
def test_sample_formats(tmp_path, pixels, colours):
    attributes = {"omero": {"channels": [{"color": colour} for colour in colours]}}
    assert np.array_equal(read_pixels(write_zarr(tmp_path / "a.zarr", pixels, attributes=attributes)), PIXELS)


def test_a_scale_without_a_unit_is_not_a_pixel_size(tmp_path):
    with open_slide(write_zarr(tmp_path / "a.zarr", size=1, unit=None)) as slide:
        assert slide.spacing is None


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_bioformats2raw_series(tmp_path, version):
    photograph = slides.generate_blank(500, 400)
    images = [("label image", photograph, None), ("", PIXELS, 0.25), ("macro image", photograph, None)]
    store = write_bioformats2raw(tmp_path / "converted", images, version)
    assert list(find_slides(tmp_path, lambda _: False)) == [store]
    with open_slide(store) as slide:
        assert slide.spacing == Spacing(0.25, 0.25)
        assert np.array_equal(read_level(slide), PIXELS)
    with pytest.raises(RefusedError, match="label"):
        open_slide(store, series=0)
    shutil.rmtree(store / "1")
    with pytest.raises(FailedError, match="truncated"):
        open_slide(store)


def test_an_unnamed_macro_that_is_larger_than_the_scan_is_not_the_slide(tmp_path):
    store = write_bioformats2raw(
        tmp_path / "a.zarr", [("", PIXELS, 0.25), ("", slides.generate_blank(640, 256), None)]
    )
    assert np.array_equal(read_pixels(store), PIXELS)


def test_several_scans_need_a_series(tmp_path):
    other_pixels = slides.generate_tissue(400, 300, seed=1)
    store = write_bioformats2raw(tmp_path / "a.zarr", [("a", PIXELS, 0.5), ("b", other_pixels, 0.5)])
    with pytest.raises(RefusedError, match="2 scans"):
        open_slide(store)
    assert np.array_equal(read_pixels(store, series=1), other_pixels)


@pytest.mark.parametrize("layout", [{}, {"version": "0.5", "is_sharded": True}])
def test_chunks_that_were_never_written_are_white(tmp_path, layout):
    pixels = PIXELS.copy()
    pixels[:128, :128] = 0
    expected = pixels.copy()
    expected[:128, :128] = 255
    assert np.array_equal(read_pixels(write_zarr(tmp_path / "a.zarr", pixels, **layout)), expected)


@pytest.mark.parametrize(("pattern", "content"), [("?.0.1", None), ("1.0.1", None), ("1.0.1", b"damaged")])
def test_a_missing_or_corrupt_chunk_of_tissue_is_not_read_as_glass(tmp_path, pattern, content):
    store = write_zarr(tmp_path / "a.zarr")
    for path in list((store / "s1").glob(pattern)):
        path.write_bytes(content) if content else path.unlink()
    with open_slide(store) as slide:
        assert np.array_equal(slide.read(0, 0, 0, 128, 128), PIXELS[:128, :128])
        with pytest.raises(DamagedRegionError, match="x=128, y=0"):
            slide.read(0, 128, 0, 128, 128)


def test_a_missing_chunk_of_a_reduced_level_is_read_from_the_larger_level(tmp_path):
    store = write_zarr(tmp_path / "a.zarr", chunk_px=64)
    with open_slide(store) as slide:
        expected = read_level(slide, 1)
    for path in list((store / "s4").glob("?.0.1")):
        path.unlink()
    with open_slide(store) as slide:
        assert compute_mean_difference(read_level(slide, 1), expected) < 1


@pytest.mark.parametrize(
    ("pixels", "attributes", "cause"),
    [
        (PIXELS[..., 0].copy(), {}, "greyscale"),
        (np.dstack([PIXELS, PIXELS[..., 0]]), {}, "4 channels"),
        (PIXELS.astype(np.float32), {}, "float32"),
        (PIXELS, {"plate": {}}, "plate"),
        (PIXELS, {"image-label": {}}, "segmentation mask"),
        (PIXELS, {"multiscales": [{"datasets": [{"path": "../other"}]}]}, "is outside the store"),
        (PIXELS, {"multiscales": [{"datasets": [{"path": "s1"}]}]}, "3 dimensions for 5 axes"),
        (PIXELS, {"multiscales": "text"}, "metadata that cannot be read"),
    ],
)
def test_unsupported_stores_are_refused(tmp_path, pixels, attributes, cause):
    store = write_zarr(tmp_path / "a.zarr", pixels, chunk_px=512, attributes=attributes)
    assert get_fingerprint(store)
    with pytest.raises(RefusedError, match=cause):
        open_slide(store)


def test_a_focal_stack_is_refused(tmp_path):
    store = write_zarr(tmp_path / "a.zarr", axes="czyx")
    zarr.open_array(store / "s1").resize((3, 5, 300, 420))
    with pytest.raises(RefusedError, match="5 focal planes"):
        open_slide(store)


def test_the_fingerprint_depends_on_the_pixels_and_ignores_labels(tmp_path):
    store = write_zarr(tmp_path / "a.zarr")
    copy = shutil.copytree(store, tmp_path / "copy.zarr")
    write_zarr(copy / "labels/mask", PIXELS[..., 0].copy())
    assert get_fingerprint(copy) == get_fingerprint(store)
    assert get_fingerprint(write_zarr(tmp_path / "b.zarr", PIXELS[::-1].copy())) != get_fingerprint(store)
    (copy / "s1/2.2.3").unlink()
    assert get_fingerprint(copy) != get_fingerprint(store)


def test_listing_and_fingerprinting_visit_a_bounded_number_of_chunks(tmp_path, monkeypatch):
    store = write_zarr(tmp_path / "a.zarr", version="0.5", chunk_px=512)
    for row in range(1, 200):
        (store / f"s1/c/0/{row}").mkdir()
        for column in range(10):
            (store / f"s1/c/0/{row}/{column}").touch()
    directories, list_directory = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: directories.append(path) or list_directory(path))
    assert list(find_slides(tmp_path, lambda _: False)) == [store]
    assert len(slide_files(store)) < 50 and len(directories) < 50


def test_help_and_listing_do_not_import_the_format_libraries(tmp_path):
    write_zarr(tmp_path / "a.zarr", chunk_px=512)
    script = (
        "import sys; from integration.cli import main; from integration.access import Access;"
        "from integration.targets import connect; main(['--help'], standalone_mode=False);"
        "repository = connect(sys.argv[1], Access()); (entry,) = repository.entries();"
        "repository.fingerprint(entry); print(sys.modules.keys() & {'zarr', 'slideio', 'isyntax'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).endswith("set()\n")


@pytest.mark.parametrize("member", ["", ".zattrs", "OME/METADATA.ome.xml"])
def test_a_qupath_entry_opens_and_fingerprints_the_store(tmp_path, member):
    store = write_bioformats2raw(
        tmp_path / "a.ome.zarr", [("label", slides.generate_blank(64, 64), None), ("", PIXELS, 0.5)]
    )
    project = qupath.copy_project(tmp_path)
    qupath.use_builder(project, qupath.build_bio_formats_builder(store / member, (420, 300), "--series", "1"))
    assert np.array_equal(qupath.read_whole_slide(project, 1)[0], PIXELS)
    fingerprint = qupath.get_fingerprint(project)
    (store / "1/s4/0.0.0.0.0").write_bytes(b"changed")
    assert qupath.get_fingerprint(project) != fingerprint
