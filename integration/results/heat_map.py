"""Renders the heat map of a result."""

from collections.abc import Iterable

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from grading.arrays import Floats, Pixels
from grading.tissue.tiling import Grid

REGION_COLOUR = (0, 200, 120)  # contrasts with pink and purple
# Blue to yellow: distinct from H&E, and ordered for colour-blind readers too.
HEAT_COLOURS = ((30, 60, 190), (60, 190, 200), (255, 225, 0))
EXCLUDED_COLOUR = (70, 70, 70)
_OPACITY = (0.15, 0.4, 0.6)


def render_heat_layer(probability: Floats) -> Pixels:
    """Return RGBA with one pixel for each tile."""
    stops = [(*colour, 255 * opacity) for colour, opacity in zip(HEAT_COLOURS, _OPACITY, strict=True)]
    channels = [np.interp(probability, (0, 0.5, 1), channel) for channel in zip(*stops, strict=True)]
    return np.asarray(np.nan_to_num(np.stack(channels, axis=-1)), np.uint8)


def encode_png(rgba: Pixels) -> bytes:
    return cv2.imencode(".png", cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGRA))[1].tobytes()


def render_heat_map(
    overview_jpeg: bytes,
    heat: Pixels,
    grid: Grid,
    outlines: Iterable[BaseGeometry],
    colour: tuple[int, int, int],
) -> bytes:
    """Return the overview with `heat` and `outlines` drawn over it, as PNG."""
    image = np.asarray(cv2.imdecode(np.frombuffer(overview_jpeg, np.uint8), cv2.IMREAD_COLOR))
    height, width = image.shape[:2]
    scale = np.array([width / grid.width_px, height / grid.height_px])
    columns = np.searchsorted(grid.xs, (np.arange(width) + 0.5) / scale[0], side="right") - 1
    rows = np.searchsorted(grid.ys, (np.arange(height) + 0.5) / scale[1], side="right") - 1
    opacity = heat[..., 3:].repeat(3, axis=-1)
    tint = (heat[..., 2::-1] * (opacity / 255)).astype(np.uint8)
    transparency, tint = (layer.take(columns, axis=1).take(rows, axis=0) for layer in (255 - opacity, tint))
    image = cv2.add(cv2.multiply(image, transparency, scale=1 / 255), tint)
    rings = [np.rint(ring * scale).astype(np.int32) for outline in outlines for ring in get_rings(outline)]
    cv2.polylines(image, rings, isClosed=True, color=colour[::-1], thickness=2)
    return cv2.imencode(".png", image)[1].tobytes()


def get_rings(geometry: BaseGeometry) -> list[np.ndarray]:
    return [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(geometry))]
