"""Draws synthetic slides that resemble H&E: stroma around a tumour, optionally with necrosis inside."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from grading.arrays import Pixels
from integration.results.heat_map import get_rings

SPACING_UM = 1.0
WIDTH_PX, HEIGHT_PX = 3584, 2560
_GLASS_RGB = (243, 242, 244)
_TEXTURE_PX = 700  # not a multiple of the tile size, so that tiles differ


@dataclass(frozen=True)
class TextureStyle:
    """The appearance of one tissue class. Counts are for one square of `_TEXTURE_PX`."""

    background_rgb: tuple[int, int, int]
    fibre_count: int
    gap_count: int
    nucleus_count: int
    nucleus_axes_px: tuple[int, int]


TEXTURE_STYLES = {
    "Stroma": TextureStyle(
        (230, 155, 190), fibre_count=2600, gap_count=150, nucleus_count=300, nucleus_axes_px=(7, 2)
    ),
    "Tumor": TextureStyle(
        (200, 140, 195), fibre_count=0, gap_count=350, nucleus_count=3600, nucleus_axes_px=(6, 4)
    ),
    "Necrosis": TextureStyle(
        (228, 178, 205), fibre_count=0, gap_count=2400, nucleus_count=900, nucleus_axes_px=(2, 1)
    ),
}


@dataclass(frozen=True)
class SyntheticSlide:
    pixels: Pixels
    outlines: dict[str, BaseGeometry]  # by class


def draw_slide(seed: int, necrosis_fraction: float) -> SyntheticSlide:
    """Draw a slide whose tumour area is about `necrosis_fraction` necrotic."""
    rng = np.random.default_rng(seed)
    centre, radii = np.array([WIDTH_PX, HEIGHT_PX]) / 2, np.array([WIDTH_PX, HEIGHT_PX]) * 0.42
    tissue = _generate_blob(rng, centre, radii)
    tumour = _generate_blob(rng, centre + rng.uniform(-120, 120, 2), radii * 0.76).intersection(tissue)
    necrosis: BaseGeometry = shapely.Polygon()
    if necrosis_fraction:
        scale = 0.76 * necrosis_fraction**0.5
        offset = rng.uniform(-0.4, 0.4, 2) * radii * (0.76 - scale)
        necrosis = _generate_blob(
            rng, np.array(tumour.centroid.coords[0]) + offset, radii * scale
        ).intersection(tumour)
    outlines = {
        "Stroma": tissue.difference(tumour),
        "Tumor": tumour.difference(necrosis),
        "Necrosis": necrosis,
    }
    outlines = {name: shape for name, shape in outlines.items() if not shape.is_empty}

    pixels = np.tile(np.array(_GLASS_RGB, np.uint8), (HEIGHT_PX, WIDTH_PX, 1))
    tint = rng.normal(0, 4, 3)
    for name, shape in outlines.items():
        mask = np.zeros((HEIGHT_PX, WIDTH_PX), np.uint8)
        cv2.fillPoly(mask, [ring.astype(np.int32) for ring in get_rings(shape)], (1,))
        repeats = (HEIGHT_PX // _TEXTURE_PX + 1, WIDTH_PX // _TEXTURE_PX + 1, 1)
        cv2.copyTo(
            np.tile(draw_texture(rng, TEXTURE_STYLES[name], tint), repeats)[:HEIGHT_PX, :WIDTH_PX],
            mask,
            pixels,
        )
    return SyntheticSlide(pixels, outlines)


def _generate_blob(rng: np.random.Generator, centre: np.ndarray, radii: np.ndarray) -> BaseGeometry:
    """Return an ellipse whose radius varies by random harmonics."""
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    radial_scale = 1 + sum(
        rng.uniform(0, 0.16 / harmonic) * np.sin(harmonic * angles + rng.uniform(0, 7))
        for harmonic in range(2, 7)
    )
    return shapely.Polygon(
        (centre + radii * (radial_scale * np.array([np.cos(angles), np.sin(angles)])).T).round()
    )


def draw_texture(rng: np.random.Generator, style: TextureStyle, tint: np.ndarray) -> Pixels:
    """Draw a square of tissue in `style`, with the RGB offset `tint` added."""
    canvas = np.tile(np.array(style.background_rgb, np.uint8), (_TEXTURE_PX, _TEXTURE_PX, 1))
    direction = rng.uniform(0, 180)
    layers = (
        (style.fibre_count, (40, 1), (214, 115, 165), 12),
        (style.gap_count, (5, 3), (241, 228, 238), 90),
        (style.nucleus_count, style.nucleus_axes_px, (92, 48, 132), 15 if style.fibre_count else 90),
    )
    for count, axes_px, colour, spread_degrees in layers:
        centres = rng.integers(0, _TEXTURE_PX, (count, 2)).tolist()
        sizes = np.rint(rng.uniform(0.7, 1.3, (count, 1)) * axes_px).astype(int).tolist()
        angles = rng.normal(direction, spread_degrees, count).tolist()
        colours = (colour + rng.normal(0, 9, (count, 1))).tolist()
        for centre, size, angle, ellipse_colour in zip(centres, sizes, angles, colours, strict=True):
            cv2.ellipse(canvas, centre, size, angle, 0, 360, ellipse_colour, cv2.FILLED)
    noise = rng.normal(0, 5, (_TEXTURE_PX, _TEXTURE_PX, 1))
    return np.asarray(np.clip(cv2.GaussianBlur(canvas, (0, 0), 0.6) + noise + tint, 0, 255), np.uint8)
