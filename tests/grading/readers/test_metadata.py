"""Pixel size metadata and series selection."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from grading.errors import FailedError, RefusedError
from grading.readers import find_slides, open_slide, slide_files
from grading.slide import Spacing
from tests import slides
from tests.grading.readers.support import read_pixels

PIXELS = slides.generate_tissue(256, 192)
OTHER_PIXELS = slides.generate_tissue(240, 200, seed=1)


def read_spacing(path):
    with open_slide(path) as slide:
        spacing = slide.spacing
    return spacing and Spacing(round(spacing.x_um, 3), round(spacing.y_um, 3), spacing.nominal)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("AppMag = 20|MPP = 0.499", Spacing(0.499, 0.499)),
        ("AppMag = 20|MPP = 0,499|Left = 1", Spacing(0.499, 0.499)),
        ("AppMag = 20", Spacing(0.5, 0.5, nominal=True)),
        ("AppMag = 40|MPP = 0", Spacing(0.25, 0.25, nominal=True)),
        ("MPP = 352.8", None),
        ("MPP = nan", None),
        ("Filename = a", None),
    ],
)
def test_aperio_pixel_size(tmp_path, fields, expected):
    assert read_spacing(slides.write_svs(tmp_path / "a.svs", PIXELS, fields=fields)) == expected


@pytest.mark.parametrize(("size", "unit"), [(0.5, "µm"), (500, "nm"), (0.0005, "mm"), (5e-7, "m")])
def test_ome_units_are_converted(tmp_path, size, unit):
    path = slides.write_ome_tiff(tmp_path / "a.ome.tif", {"scan": PIXELS}, size=size, unit=unit)
    assert read_spacing(path) == Spacing(0.5, 0.5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (2e4, 1e4), "resolutionunit": "centimeter"}, Spacing(0.5, 1.0)),
        ({"resolution": (50_800, 50_800), "resolutionunit": "inch"}, Spacing(0.5, 0.5)),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "micron"}}, Spacing(0.5, 0.5)),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
        ({"resolution": (2, 2), "resolutionunit": "none"}, None),
        ({}, None),
    ],
)
def test_tiff_resolution(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    assert read_spacing(tmp_path / "a.tif") == expected


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize(("dpi", "expected"), [(50_800, Spacing(0.5, 0.5)), (72, None)])
def test_image_resolution(tmp_path, name, dpi, expected):
    Image.fromarray(PIXELS).save(tmp_path / name, dpi=(dpi, dpi))
    assert read_spacing(tmp_path / name) == expected


def test_dicom_pixel_size(tmp_path):
    assert read_spacing(slides.write_dicom(tmp_path, PIXELS, spacing_um=0.25)) == Spacing(0.25, 0.25)


def test_the_series_index_selects_the_ome_image(tmp_path):
    images = {"label image": slides.generate_blank(64, 64), "first": PIXELS, "second": OTHER_PIXELS}
    path = slides.write_ome_tiff(tmp_path / "a.ome.tif", images)
    assert np.array_equal(read_pixels(path, series=1), PIXELS)
    assert np.array_equal(read_pixels(path, series=2), OTHER_PIXELS)
    for series, reason in [(0, "label or overview"), (3, "Series 3"), (None, "contains 2 scans")]:
        with pytest.raises(RefusedError, match=reason):
            open_slide(path, series=series)


def test_photographs_and_flattened_levels_do_not_count_as_scans(tmp_path):
    images = {
        "a.vsi [macro image]": slides.generate_blank(512, 300),
        "scan": PIXELS,
        "half": PIXELS[::2, ::2],
    }
    assert np.array_equal(read_pixels(slides.write_ome_tiff(tmp_path / "a.ome.tif", images)), PIXELS)


def test_other_formats_accept_only_series_0_and_only_if_it_is_the_scan(tmp_path):
    aperio, leica = slides.write_svs(tmp_path / "a.svs", PIXELS), slides.write_scn(tmp_path / "a.scn", PIXELS)
    assert read_pixels(aperio, series=0).shape == PIXELS.shape
    for path, series in [(aperio, 1), (leica, 0), (slides.write_dicom(tmp_path / "d", PIXELS), 1)]:
        with pytest.raises(RefusedError, match=f"Series {series}"):
            open_slide(path, series=series)


def write_channel_files(directory, names=("r.ome.tif", "g.ome.tif", "b.ome.tif")):
    links = "".join(
        f'<TiffData FirstC="{index}" IFD="0"><UUID FileName="{name}">urn:uuid:{index}</UUID></TiffData>'
        for index, name in enumerate(names)
    )
    for channel, name in enumerate(("r.ome.tif", "g.ome.tif", "b.ome.tif")):
        description = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{channel}"><Image>'
            f'<Pixels SizeX="256" SizeY="192" SizeC="3">{links}</Pixels></Image></OME>'
        )
        tifffile.imwrite(
            directory / name, PIXELS[..., channel], description=description, metadata=None, ome=False
        )
    return directory / "r.ome.tif"


def test_an_ome_tiff_in_three_files_is_one_slide(tmp_path):
    path = write_channel_files(tmp_path)
    assert list(find_slides(tmp_path, lambda _: False)) == [path]
    assert len(slide_files(path)) == 3
    assert np.array_equal(read_pixels(path), PIXELS)
    (tmp_path / "b.ome.tif").unlink()
    with pytest.raises(FailedError, match=r"b\.ome\.tif"):
        open_slide(path)


def test_file_names_in_ome_xml_cannot_leave_the_directory(tmp_path):
    (tmp_path / "inner").mkdir()
    tifffile.imwrite(tmp_path / "outside.tif", PIXELS[..., 2])
    path = write_channel_files(tmp_path / "inner", ("r.ome.tif", "g.ome.tif", "../outside.tif"))
    with pytest.raises(FailedError, match=r"outside\.tif"):
        open_slide(path)


def test_a_renamed_ome_tiff_is_identified_by_its_uuid(tmp_path):
    path = write_channel_files(tmp_path).rename(tmp_path / "renamed.ome.tif")
    assert np.array_equal(read_pixels(path), PIXELS)


def test_xml_entities_are_refused(tmp_path):
    description = '<!DOCTYPE OME [<!ENTITY a "text">]><OME>&a;</OME>'
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, description=description, metadata=None)
    with pytest.raises(RefusedError, match="OME-XML"):
        open_slide(tmp_path / "a.tif")
