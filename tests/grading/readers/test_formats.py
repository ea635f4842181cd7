"""Every storage format gives the same colours and tissue area for the same pixels."""

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from grading.bundles.manifest import Preprocessing, Tiling
from grading.inference.tile_source import TileSource
from grading.readers import open_slide
from grading.readers.tiff import grid
from grading.slide import Spacing
from tests import slides
from tests.grading.readers.support import compute_mean_difference, read_pixels

PIXELS = slides.add_glass_margin(
    slides.generate_tissue(700, 500), 182
)  # neither side is a multiple of the tile size
PIXELS_UINT16 = PIXELS.astype(np.uint16)
OPAQUE_ALPHA = np.full((*PIXELS.shape[:2], 1), 255, np.uint8)
PLANES = np.moveaxis(PIXELS, 2, 0)
YCBCR = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
TILED = {"tile": (128, 128)}


def make_tiff_writer(data, **options):
    return lambda path: tifffile.imwrite(path, data, **{"photometric": "rgb", **options})


def write_aperio_ycbcr(path):
    padded = np.pad(YCBCR, ((0, 240), (0, 240), (0, 0)))
    tiles = (
        imagecodecs.jpeg2k_encode(padded[y : y + 240, x : x + 240].copy(), codecformat="j2k", mct=False)
        for y in range(0, PIXELS.shape[0], 240)
        for x in range(0, PIXELS.shape[1], 240)
    )
    options = {"shape": PIXELS.shape, "dtype": "uint8", "tile": (240, 240), "metadata": None}
    make_tiff_writer(tiles, compression=33003, description="Aperio Image Library\n|MPP = 1", **options)(path)


def write_palette_image(path):
    Image.fromarray(PIXELS).quantize(256).save(path)


WRITERS = {
    "uncompressed.tif": make_tiff_writer(PIXELS),
    "uncompressed-strips.tif": make_tiff_writer(PIXELS, rowsperstrip=7),
    "uncompressed-planar.tif": make_tiff_writer(PLANES, planarconfig="separate"),
    "lzw-strips.tif": make_tiff_writer(PIXELS, compression="lzw", predictor=True, rowsperstrip=5),
    "one-strip.tif": make_tiff_writer(PIXELS, compression="zlib", rowsperstrip=10_000),
    "jpeg-strips.tif": make_tiff_writer(PIXELS, compression="jpeg", rowsperstrip=48),
    "jpeg-rgb.tif": make_tiff_writer(
        PIXELS, compression="jpeg", compressionargs={"outcolorspace": "rgb"}, **TILED
    ),
    "jpeg-planar.tif": make_tiff_writer(PLANES, planarconfig="separate", compression="jpeg", **TILED),
    "planar.tif": make_tiff_writer(PLANES, planarconfig="separate", compression="zstd", **TILED),
    "webp.tif": make_tiff_writer(PIXELS, compression="webp", **TILED),
    "ycbcr.tif": make_tiff_writer(
        YCBCR, photometric="ycbcr", subsampling=(1, 1), compression="zstd", **TILED
    ),
    "rgba.tif": make_tiff_writer(np.dstack([PIXELS, OPAQUE_ALPHA]), extrasamples=["unassalpha"], **TILED),
    "16-bit.tif": make_tiff_writer(PIXELS_UINT16 * 257, **TILED),
    "16-bit-big-endian.tif": make_tiff_writer(PIXELS_UINT16 * 256, byteorder=">"),
    "12-in-16-bit.tif": make_tiff_writer(PIXELS_UINT16 * 16, compression="zstd", **TILED),
    "8-in-16-bit.tif": make_tiff_writer(PIXELS_UINT16, **TILED),
    "palette.tif": write_palette_image,
    "three-pages.tif": make_tiff_writer(PLANES, photometric="minisblack", planarconfig=None),
    "channels.ome.tif": make_tiff_writer(PLANES, photometric="minisblack", metadata={"axes": "CYX"}, **TILED),
    "planar.ome.tif": make_tiff_writer(PLANES, planarconfig="separate", **TILED),
    "pyramid.ome.tif": lambda path: slides.write_ome_tiff(path, {"scan": PIXELS}),
    "jpeg.svs": lambda path: slides.write_svs(path, PIXELS),
    "jpeg2000.svs": lambda path: slides.write_svs(path, PIXELS, compression=33005),
    "jpeg2000-ycbcr.svs": write_aperio_ycbcr,
    "leica.scn": lambda path: slides.write_scn(path, PIXELS),
    "dicom": lambda path: slides.write_dicom(path, PIXELS),
    "plain.png": lambda path: Image.fromarray(PIXELS).save(path),
    "rgba.png": lambda path: Image.fromarray(np.dstack([PIXELS, OPAQUE_ALPHA])).save(path),
    "16-bit.png": lambda path: path.write_bytes(imagecodecs.png_encode(PIXELS_UINT16 * 257, level=1)),
    "palette.png": write_palette_image,
    "PLAIN.JPG": lambda path: Image.fromarray(PIXELS).save(path, quality=95),
    "png-named.tif": lambda path: Image.fromarray(PIXELS).save(path, "png"),
}


def measure_area_mm2(path, spacing=None):
    with open_slide(path) as slide:
        tiling = Tiling(tile_px=100, spacing_um=1, input_px=100)
        source = TileSource(slide, spacing or slide.spacing, tiling, Preprocessing())
        return sum(source.area_mm2[block.rows, block.columns].sum() for block in source.read_blocks())


@pytest.fixture(scope="module")
def reference_area_mm2(tmp_path_factory):
    area = measure_area_mm2(
        slides.write_tiff(tmp_path_factory.mktemp("plain") / "a.tif", PIXELS, compression=None)
    )
    assert area == pytest.approx(0.35, rel=0.03)
    return area


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_has_the_same_colours_and_area(tmp_path, name, reference_area_mm2):
    WRITERS[name](tmp_path / name)
    pixels = read_pixels(tmp_path / name)
    assert compute_mean_difference(pixels, PIXELS) < 3.5
    assert pixels.mean(axis=(0, 1)) == pytest.approx(PIXELS.mean(axis=(0, 1)), abs=1)
    assert measure_area_mm2(tmp_path / name, Spacing(1, 1)) == pytest.approx(reference_area_mm2, rel=0.03)


@pytest.mark.parametrize("spacing_um", [(0.5, 0.5), (0.2527, 0.2527), (0.5, 1.0), (0.9, 0.45)])
def test_any_pixel_size_gives_the_same_area(tmp_path, spacing_um, reference_area_mm2):
    scan = cv2.resize(PIXELS, None, fx=1 / spacing_um[0], fy=1 / spacing_um[1])
    path = slides.write_tiff(tmp_path / "a.tif", scan, spacing_um=spacing_um, downsamples=(1,))
    assert measure_area_mm2(path) == pytest.approx(reference_area_mm2, rel=0.03)


@pytest.mark.parametrize(
    "background", [(0, 0, 0, 255), (0, 0, 0, 0), (128, 128, 128, 255), (200, 200, 200, 255)]
)
def test_unscanned_areas_are_background(tmp_path, background, reference_area_mm2):
    scan = np.full((*PIXELS.shape[:2], 4), background, np.uint8)
    scan[182:-182, 182:-182] = np.dstack([PIXELS, OPAQUE_ALPHA])[182:-182, 182:-182]
    path = slides.write_tiff(tmp_path / "a.tif", scan, compression="zstd")
    assert measure_area_mm2(path) == pytest.approx(reference_area_mm2, rel=0.03)


def test_tiles_that_were_never_stored_are_white(tmp_path):
    tiles = iter([PIXELS[200:328, 200:328].copy(), None])
    make_tiff_writer(tiles, shape=(128, 256, 3), dtype="uint8", compression="jpeg", **TILED)(
        tmp_path / "a.tif"
    )
    pixels = read_pixels(tmp_path / "a.tif")
    assert (pixels[:, 128:] == 255).all()
    assert compute_mean_difference(pixels[:, :128], PIXELS[200:328, 200:328]) < 6


def test_strips_too_wide_for_the_cache_are_decoded_once(tmp_path, monkeypatch):
    wide_pixels = np.tile(PIXELS, (1, 3, 1))
    make_tiff_writer(wide_pixels, compression="zstd", rowsperstrip=10)(tmp_path / "a.tif")
    monkeypatch.setattr(grid, "CACHE_BYTES", 1)
    monkeypatch.setattr("grading.readers.tiled.CACHE_BYTES", 1)
    calls, read_tile = [], grid._TiffGrid.read_tile
    monkeypatch.setattr(
        grid._TiffGrid,
        read_tile.__name__,
        lambda *arguments: calls.append(arguments[1:]) or read_tile(*arguments),
    )
    with open_slide(tmp_path / "a.tif") as slide:
        columns = [slide.read(0, x, 0, 532, slide.height_px) for x in range(0, slide.width_px, 532)]
    assert np.array_equal(np.hstack(columns), wide_pixels)
    assert len(calls) == len(set(calls)) == 87
