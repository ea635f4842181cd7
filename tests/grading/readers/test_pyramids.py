"""Padded levels, missing tiles, and photographs with the shape of a level."""

import random

import numpy as np
import pytest
import tifffile

from grading.readers import open_slide
from grading.readers.openslide_slide import OpenSlideSlide
from grading.readers.pyramid import resolve_levels
from grading.readers.sampling import read_scaled, resize
from grading.slide import Level
from tests import slides
from tests.grading.readers import layouts
from tests.grading.readers.layouts import SCAN, assert_levels_show
from tests.grading.readers.support import read_level

TILE_SHAPE = 256, 256
PADDED_LEVELS = layouts.build_padded_levels(SCAN, (1, 2, 4, 8), TILE_SHAPE)
TEXTURE = slides.generate_tissue(1100, 900)


def write_levels(path, levels=PADDED_LEVELS, subfile_type=1, **options):
    pages = [(pixels, {"subfiletype": subfile_type * bool(index)}) for index, pixels in enumerate(levels)]
    return layouts.write_pages(path, pages, **{"tile": TILE_SHAPE, "compression": "jpeg", **options})


def write_ome_levels(path):
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(PADDED_LEVELS[0], subifds=3, tile=TILE_SHAPE)
        for pixels in PADDED_LEVELS[1:]:
            writer.write(pixels, subfiletype=1, tile=TILE_SHAPE)


def write_philips(path, levels=PADDED_LEVELS):
    representations = "".join(
        '<DataObject ObjectType="PixelDataRepresentation"><Attribute Name="DICOM_PIXEL_SPACING">'
        f'"{2**index / 1000}" "{2**index / 1000}"</Attribute></DataObject>'
        for index in range(len(levels))
    )
    description = (
        '<?xml version="1.0"?><DataObject ObjectType="DPUfsImport"><Attribute Name="PIM_DP_SCANNED_IMAGES">'
        '<Array><DataObject><Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>'
        f'<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>{representations}</Array>'
        "</Attribute></DataObject></Array></Attribute></DataObject>"
    )
    return write_levels(path, levels, software="Philips DP v1.0", description=description)


PADDED_WRITERS = {
    "flagged.tif": write_levels,
    "unflagged.tif": lambda path: write_levels(path, subfile_type=0),
    "aperio.svs": lambda path: write_levels(
        path, subfile_type=0, description="Aperio Image Library\n|MPP = 1"
    ),
    "subifds.ome.tif": write_ome_levels,
    "philips.tiff": write_philips,
    "philips-tag-only.tiff": lambda path: write_levels(path, software="Philips DP v1.0"),
    "dicom": lambda path: layouts.write_dicom_levels(path, PADDED_LEVELS[:3]),
}


@pytest.mark.parametrize("name", PADDED_WRITERS)
def test_padded_levels_have_their_true_downsample(tmp_path, name):
    PADDED_WRITERS[name](tmp_path / name)
    with open_slide(tmp_path / name) as slide:
        assert [level.downsample_x for level in slide.levels][:3] == [1, 2, 4]
        assert_levels_show(slide, SCAN)


@pytest.mark.parametrize("downsample", [2, 3, 4, 16])
def test_pixels_disambiguate_downsamples_that_give_equal_dimensions(tmp_path, downsample):
    levels = layouts.build_padded_levels(TEXTURE[:500, :500], (1, downsample), TILE_SHAPE)
    with open_slide(write_levels(tmp_path / "a.tif", levels, compression=None)) as slide:
        assert [level.downsample_x for level in slide.levels] == [1, downsample]


def test_tissue_in_the_last_rows_and_columns_determines_the_downsample(tmp_path):
    scan = slides.generate_blank(640, 500)
    scan[400:, 530:] = TEXTURE[:100, :110]
    levels = [scan, layouts.pad_to_tiles(layouts.reduce_pixels(scan, 4), TILE_SHAPE)]
    with open_slide(write_levels(tmp_path / "a.tif", levels, compression=None)) as slide:
        assert [level.downsample_x for level in slide.levels] == [1, 4]


def test_a_fractional_downsample_is_kept(tmp_path):
    levels = [TEXTURE[:800, :960], resize(TEXTURE[:800, :960], (384, 320))]
    with open_slide(write_levels(tmp_path / "a.tif", levels, compression=None)) as slide:
        assert [level.downsample_x for level in slide.levels] == [1, 2.5]


def test_unambiguous_levels_are_resolved_without_reading():
    sizes = (46000, 32914), (11500, 8228), (2875, 2057)
    levels = [Level.from_size(size, sizes[0]) for size in sizes]
    assert resolve_levels(levels, lambda *_: pytest.fail("read")) == dict(enumerate(levels))


@pytest.mark.parametrize("seed", range(30))
def test_random_pyramid_geometry_gives_the_area_of_level_0(tmp_path, seed):
    rng = random.Random(seed)
    width, height = rng.randrange(400, 1100), rng.randrange(400, 900)
    left, top = rng.randrange(width // 2), rng.randrange(height // 2)
    scan = slides.generate_blank(width, height)
    scan[top:, left:] = TEXTURE[top:height, left:width]
    tile_shape = rng.choice([48, 64, 128, 240, 256, 512]), rng.choice([64, 128, 240, 256, 512, 1024])
    downsamples = np.cumprod([1, *rng.choices([2, 2, 3, 4], k=rng.randint(1, 2))]).tolist()
    padding_value, subfile_type = rng.choice([0, 244, 255]), rng.randrange(2)
    padded_downsamples = rng.choice([downsamples, downsamples, downsamples[1:], downsamples[:1], []])
    pages = []
    for downsample in downsamples:
        pixels = layouts.reduce_pixels(scan, downsample)
        if downsample in padded_downsamples:
            pixels = layouts.pad_to_tiles(pixels, tile_shape, padding_value)
        pages.append((pixels, {"subfiletype": subfile_type * (downsample > 1)}))
    if rng.random() < 0.5:
        pages[1:] = reversed(pages[1:])
    if subfile_type and rng.random() < 0.5:
        pages.reverse()

    def measure_area(pixels):
        return np.count_nonzero(pixels[..., 0].astype(int) - pixels[..., 1] > 30)

    with open_slide(layouts.write_pages(tmp_path / "a.tif", pages, tile=tile_shape)) as slide:
        assert [level.downsample_x for level in slide.levels] == downsamples
        size_px = width // downsamples[-1], height // downsamples[-1]
        box = 0, 0, size_px[0] * downsamples[-1], size_px[1] * downsamples[-1]
        areas = [measure_area(read_scaled(slide, box, size_px, level)) for level in range(len(downsamples))]
        assert areas == pytest.approx([areas[0]] * len(areas), rel=0.02)
        assert_levels_show(slide, scan)


LEVELS = [layouts.reduce_pixels(SCAN, downsample) for downsample in (1, 2, 4)]
SPARSE_WRITERS = {
    "tiles.tif": lambda path: write_levels(path, LEVELS, tile=(64, 64)),
    "padded.tif": write_levels,
    "strips.tif": lambda path: write_levels(path, LEVELS, tile=None, compression=None, rowsperstrip=32),
    "philips.tiff": lambda path: write_philips(path, PADDED_LEVELS[:3]),
}


@pytest.mark.parametrize("name", SPARSE_WRITERS)
def test_tiles_missing_from_reduced_levels_are_read_from_a_larger_level(tmp_path, name):
    path = SPARSE_WRITERS[name](tmp_path / name)
    layouts.remove_tiles(path, 1, {0, 3, 8, 9})
    with open_slide(layouts.remove_tiles(path, 2, {0, 1})) as slide:
        assert_levels_show(slide, SCAN)


def test_a_tile_missing_from_every_level_is_white(tmp_path):
    path = write_levels(tmp_path / "a.tif", LEVELS[:2], compression=None)
    layouts.remove_tiles(path, 0, {0, 1, 4, 5})
    with open_slide(layouts.remove_tiles(path, 1, {0})) as slide:
        assert (read_level(slide, 1)[:256, :256] == 255).all()
        assert np.array_equal(read_level(slide, 1)[:, 256:], LEVELS[1][:, 256:])


PHOTOGRAPHS = {
    "label": layouts.build_label(207, 137),
    "pink label": layouts.build_label(207, 137, (240, 170, 200)),
    "white": slides.generate_blank(207, 137),
    "whole tiles": layouts.build_label(256, 256),
    "macro": layouts.build_macro(),
    "larger than the scan": layouts.build_label(900, 700),
}


@pytest.mark.parametrize("name", PHOTOGRAPHS)
@pytest.mark.parametrize("options", [{}, {"subfiletype": 1}, {"subfiletype": 1, "tile": None}])
def test_an_unnamed_photograph_is_never_a_level(tmp_path, name, options):
    pages = [(SCAN, {}), (LEVELS[1], {"subfiletype": 1}), (PHOTOGRAPHS["label"][:99], {})]
    path = layouts.write_pages(tmp_path / "a.tif", [*pages, (PHOTOGRAPHS[name], options)], tile=TILE_SHAPE)
    with open_slide(path) as slide:
        assert slide.levels == (Level(828, 548), Level(414, 274, 2, 2))


def test_a_label_is_not_a_level_with_openslide(tmp_path):
    with OpenSlideSlide(write_levels(tmp_path / "a.tif", [SCAN, PHOTOGRAPHS["label"]])) as slide:
        assert len(slide.levels) == 1
