"""Layouts of bfconvert and libvips, invalid tags, and symbolic links to multi-file slides."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile

from grading.errors import FailedError, RefusedError
from grading.readers import open_slide, slide_files
from grading.slide import Spacing
from tests import slides
from tests.grading.readers import layouts
from tests.grading.readers.layouts import SCAN
from tests.grading.readers.support import compute_mean_difference, read_level, read_pixels
from tests.grading.readers.test_metadata import PIXELS, write_channel_files

LABEL, MACRO = layouts.build_label(194, 232), layouts.build_macro()
CALIBRATION = {"PhysicalSizeX": 1, "PhysicalSizeY": 1}
OME_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"


def write_series(path, images, calibrated_count=None):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for index, pixels in enumerate(images):
            calibration = CALIBRATION if index < (calibrated_count or len(images)) else {}
            writer.write(pixels, metadata={"Name": f"Series {index + 1}", **calibration})
    return path


@pytest.mark.parametrize(
    ("images", "calibrated_count"),
    [
        ([SCAN, LABEL, MACRO], 1),
        ([SCAN, LABEL, MACRO], None),
        ([LABEL, MACRO, SCAN], None),
        ([SCAN, layouts.build_label(900, 900)], None),
    ],
)
def test_label_and_macro_series_are_recognised_without_names(tmp_path, images, calibrated_count):
    path = write_series(tmp_path / "a.ome.tiff", images, calibrated_count)
    assert np.array_equal(read_pixels(path), SCAN)
    for series, pixels in enumerate(images):
        if pixels is not SCAN:
            with pytest.raises(RefusedError, match="photograph"):
                open_slide(path, series=series)


def test_a_padded_level_in_a_separate_series_is_not_another_scan(tmp_path):
    levels = layouts.build_padded_levels(SCAN, (1, 2, 4), (256, 256))
    assert np.array_equal(read_pixels(write_series(tmp_path / "a.ome.tiff", levels)), levels[0])


@pytest.mark.parametrize("size_px", [(300, 260), (600, 200)])
def test_a_small_second_scan_is_not_classified_as_a_photograph(tmp_path, size_px):
    images = [SCAN, slides.add_glass_margin(slides.generate_tissue(*size_px, seed=3), 10), LABEL, MACRO]
    path = write_series(tmp_path / "a.ome.tiff", images)
    with pytest.raises(RefusedError, match="contains 2 scans"):
        open_slide(path)
    assert np.array_equal(read_pixels(path, series=1), images[1])
    with pytest.raises(RefusedError, match="several scans"):
        open_slide(layouts.write_pages(tmp_path / "a.tif", [(pixels, {}) for pixels in images]))


@pytest.mark.parametrize("layout", [{"tile": (256, 256)}, {"rowsperstrip": 16}])
def test_rgb_planes_that_are_tagged_as_ycbcr_keep_their_colours(tmp_path, layout):
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": "jpeg", **layout}
    path = layouts.write_pages(tmp_path / "a.tif", [(np.moveaxis(SCAN, 2, 0), options)])
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.YCBCR)
    assert compute_mean_difference(read_pixels(path), SCAN) < 3


def test_rgb_jpeg_2000_from_bio_formats_is_not_converted_from_ycbcr(tmp_path):
    pixels = SCAN[100:356, 100:356].copy()
    stream = bytes(imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", mct=False))
    comment, first_tile_marker = b"\xff\x64\0\x0a\0\1JJ2000", b"\xff\x90"
    tiles = iter([stream.replace(first_tile_marker, comment + first_tile_marker, 1)])
    options = {"shape": pixels.shape, "dtype": "uint8", "tile": (256, 256), "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.tif", tiles, compression=33003, **options)
    assert np.array_equal(read_pixels(tmp_path / "a.tif"), pixels)


def test_an_imagej_description_without_a_unit_keeps_the_resolution(tmp_path):
    path = layouts.write_pages(tmp_path / "a.tif", [(SCAN, {"description": "ImageJ=\nhyperstack=true"})])
    with open_slide(path) as slide:
        assert slide.spacing == Spacing(1, 1)


def test_a_jp2_file_is_read(tmp_path):
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(PIXELS, codecformat="jp2"))
    assert np.array_equal(read_pixels(tmp_path / "a.jp2"), PIXELS)


@pytest.mark.parametrize("image_types", [("VOLUME",) * 4, ("OVERVIEW", "OVERVIEW", "LABEL", "OVERVIEW")])
def test_any_file_of_a_dicom_series_of_tiffs_opens_the_scan(tmp_path, image_types):
    layouts.write_dicom_levels(tmp_path, [SCAN, layouts.reduce_pixels(SCAN, 4), LABEL, MACRO])
    paths = sorted(tmp_path.iterdir())
    for path, image_type in zip(paths, image_types, strict=True):
        layouts.edit_dicom(path, ImageType=["DERIVED", "PRIMARY", image_type, "NONE"])
        layouts.add_tiff_personality(path, padding_bytes=10_000)
    with open_slide(tmp_path) as slide:
        assert (slide.width_px, slide.spacing) == (SCAN.shape[1], Spacing(1, 1))
        layouts.assert_levels_show(slide, SCAN)
        expected = slide.levels, slide.spacing, read_level(slide).tobytes()
    for path in paths:
        with open_slide(path) as slide:
            assert (slide.levels, slide.spacing, read_level(slide).tobytes()) == expected
    paths[1].write_bytes(paths[1].read_bytes()[:-5000])
    with pytest.raises(FailedError, match="being copied"):
        open_slide(tmp_path)


@pytest.mark.parametrize("page_layout", ["rgb", "channels", "after a label"])
def test_ome_xml_without_tiff_data_uses_the_default_page_order(tmp_path, page_layout):
    images = {"label": LABEL, "scan": SCAN} if page_layout == "after a label" else {"scan": SCAN}
    elements = "".join(
        f'<Image Name="{name}"><Pixels SizeX="{pixels.shape[1]}" SizeY="{pixels.shape[0]}" SizeC="3" '
        'PhysicalSizeX="0.5" PhysicalSizeY="0.5"/></Image>'
        for name, pixels in images.items()
    )
    first, *others = np.moveaxis(SCAN, 2, 0) if page_layout == "channels" else images.values()
    pages = [(first, {"description": f'<OME xmlns="{OME_NAMESPACE}">{elements}</OME>'})]
    with open_slide(
        layouts.write_pages(tmp_path / "a.ome.tif", pages + [(pixels, {}) for pixels in others])
    ) as slide:
        assert slide.spacing == Spacing(0.5, 0.5)
        assert np.array_equal(read_level(slide), SCAN)


@pytest.mark.parametrize("code", [254, 270, 274, 282, 296, 305, 306, 530, 700, 34665, 34675, 65000])
def test_an_invalid_optional_tag_is_ignored(tmp_path, code):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PIXELS, tile=(64, 64), metadata=None)
    data = path.read_bytes()
    (entry_count,) = struct.unpack_from("<H", data, 8)
    entries = {entry[0]: entry for entry in struct.iter_unpack("<HHII", data[10 : 10 + 12 * entry_count])}
    # (type, count, value): zero, two numbers, text, an offset past the end, an unknown type
    for invalid_entry in [(3, 1, 0), (3, 2, 0x20002), (2, 3, 0x6261), (5, 1, 10**8), (99, 1, 8)]:
        table = [
            struct.pack("<HHII", *entry)
            for entry in sorted((entries | {code: (code, *invalid_entry)}).values())
        ]
        directory = struct.pack("<H", len(table)) + b"".join(table) + bytes(4)
        path.write_bytes(data[:4] + struct.pack("<I", len(data)) + data[8:] + directory)
        assert np.array_equal(read_pixels(path), PIXELS)


def test_a_complete_tiff_that_openslide_rejects_is_refused_with_the_cause(tmp_path):
    xmp = [(700, "B", None, b'<iScan Magnification="20" ScanRes="0.5"/>', True)]
    options = {"description": "level=3 mag=20", "extratags": xmp, "tile": (256, 256), "compression": "jpeg"}
    path = layouts.write_pages(tmp_path / "a.bif", [(SCAN, options)])
    with pytest.raises(RefusedError, match="Unexpected encounter with level 3"):
        open_slide(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(FailedError, match="being copied"):
        open_slide(path)


def test_a_complete_dicom_that_openslide_rejects_is_refused_with_the_cause(tmp_path):
    layouts.edit_dicom(slides.write_dicom(tmp_path, PIXELS) / "level-1.dcm", TotalPixelMatrixFocalPlanes=3)
    with pytest.raises(RefusedError, match="TotalPixelMatrixFocalPlanes"):
        open_slide(tmp_path)


def write_mirax(directory):
    """Write a MIRAX slide of one image and one level."""
    (directory / "scan").mkdir(parents=True)
    image = bytes(imagecodecs.jpeg8_encode(PIXELS, level=95))
    (directory / "scan/Data0000.dat").write_bytes(image)
    start = len(header := b"01.02id")
    numbers = [start + 8, 0, start + 12, 0, start + 20, 1, 0, 0, 0, len(image), 0]
    (directory / "scan/Index.dat").write_bytes(header + struct.pack(f"<{len(numbers)}i", *numbers))
    sections = {
        "GENERAL": "SLIDE_ID=id SLIDE_VERSION=01.03 IMAGENUMBER_X=1 IMAGENUMBER_Y=1 OBJECTIVE_MAGNIFICATION=20",
        "HIERARCHICAL": "HIER_COUNT=1 NONHIER_COUNT=0 INDEXFILE=Index.dat HIER_0_NAME=Slide_zoom_level "
        "HIER_0_COUNT=1 HIER_0_VAL_0_SECTION=LEVEL",
        "DATAFILE": "FILE_COUNT=1 FILE_0=Data0000.dat",
        "LEVEL": "IMAGE_CONCAT_FACTOR=0 OVERLAP_X=0 OVERLAP_Y=0 MICROMETER_PER_PIXEL_X=1 MICROMETER_PER_PIXEL_Y=1 "
        "IMAGE_FILL_COLOR_BGR=16777215 DIGITIZER_WIDTH=256 DIGITIZER_HEIGHT=192 IMAGE_FORMAT=JPEG",
    }
    lines = [line for name, keys in sections.items() for line in (f"[{name}]", *keys.split())]
    (directory / "scan/Slidedat.ini").write_text(
        "\n".join(lines).replace("Slide_zoom_level", "Slide zoom level")
    )
    (directory / "scan.mrxs").write_bytes(image)
    return directory / "scan.mrxs"


def write_ome_files(directory):
    directory.mkdir()
    return write_channel_files(directory)


@pytest.mark.parametrize(
    "write_slide",
    [write_mirax, write_ome_files, lambda path: slides.write_dicom(path, PIXELS) / "level-4.dcm"],
)
def test_a_symbolic_link_finds_the_companion_files_of_its_target(tmp_path, write_slide):
    target = write_slide(tmp_path / "share")
    link = tmp_path / f"case{''.join(target.suffixes)}"
    try:
        link.symlink_to(target.relative_to(tmp_path))
    except OSError:
        pytest.skip("this account cannot create symbolic links")
    assert compute_mean_difference(read_pixels(link), PIXELS) < 6
    if target.suffix != ".dcm":
        assert slide_files(link) == [link, *slide_files(target)[1:]]
