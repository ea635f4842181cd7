"""A minimal ncnn bundle that classifies the demo's textures by mean colour, and synthetic slides for it."""

from functools import cache

import numpy as np

from grading.bundles.bundle import seal_bundle
from grading.bundles.manifest import Manifest
from grading.quality.familiarity import FamiliarityModel
from integration.demo.drawing import TEXTURE_STYLES, draw_texture
from tests.slides import write_tiff

TILE_PX = 128
TILE_MM2 = TILE_PX**2 / 1e6
CLASSES = {"N": "Necrosis", "T": "Tumor", "S": "Stroma"}

_GRAPH = """7767517
3 3
Input in0 0 1 in0
Pooling mean 1 1 in0 colour 0=1 4=1
InnerProduct head 1 1 colour out0 0=3 1=1 2=9
"""


@cache
def _draw_tile(letter):
    if letter == ".":
        return np.full((TILE_PX, TILE_PX, 3), 244, np.uint8)
    return draw_texture(np.random.default_rng(1), TEXTURE_STYLES[CLASSES[letter]], np.zeros(3))[
        :TILE_PX, :TILE_PX
    ]


def draw_mosaic(layout):
    """Return the image for `layout`, which has one word for each row: N necrosis, T tumour, S stroma, `.` glass."""
    return np.vstack([np.hstack([_draw_tile(letter) for letter in row]) for row in layout.split()])


def write_mosaic(path, layout, **options):
    write_tiff(path, draw_mosaic(layout), **options)
    return path


def write_bundle(directory, name="test", sharpness=600.0, **fields):
    """Write and return a bundle. `sharpness` changes the weights but not the classes; `fields` override the
    manifest.
    """
    directory.mkdir(parents=True, exist_ok=True)
    centres = np.array([_draw_tile(letter).mean(axis=(0, 1)) / 255 for letter in CLASSES])
    weights, bias = 2 * sharpness * centres, -sharpness * (centres**2).sum(axis=1)
    (directory / "network.param").write_text(_GRAPH)
    (directory / "network.bin").write_bytes(
        np.concatenate([[0], weights.ravel(), bias]).astype("<f4").tobytes()
    )
    manifest = {
        "name": name,
        "description": "Nearest mean colour",
        "licence": "GPL-2.0-or-later",
        "classes": list(CLASSES.values()),
        "positive_classes": ["Necrosis"],
        "region_class": "Necrosis",
        "tiling": {"tile_px": TILE_PX, "spacing_um": 1.0, "input_px": 32},
        "preprocessing": {"mean": (0, 0, 0), "deviation": (1, 1, 1)},
        "network": {"architecture": "mean colour", "options": {"features": "colour"}},
        "familiarity": {
            "max_distance": 1.0,
            "max_unfamiliar_fraction": 0.5,
        },  # no colour exceeds this distance
        "threshold": 0.5,
        "decision": {
            "positive_label": "necrosis",
            "negative_label": "no necrosis",
            "review_low": 0.4,
            "review_high": 0.6,
        },
        "necrosis": {"viable_classes": ["Tumor"], "min_tumour_mm2": 0.1},
    }
    validated = Manifest.model_validate(manifest | fields)
    if validated.familiarity:
        FamiliarityModel(np.zeros(3), np.ones(3), np.eye(3), np.ones(3), centres).save(directory)
    return seal_bundle(directory, validated)
