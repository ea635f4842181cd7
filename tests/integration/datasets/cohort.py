"""Small annotated synthetic slides, with a different random sample for each patient."""

from functools import cache

import numpy as np
import shapely

from grading.training.progress import Progress
from integration.demo.drawing import TEXTURE_STYLES, draw_texture
from tests.bundles import CLASSES, TILE_PX
from tests.integration.folder.harness import build_feature, write_features
from tests.slides import write_tiff

POSITIVE = "NNTTT NNTTT TTTTT TTTSS"
NEGATIVE = "TTTTT TTTTT TTTTT TTTSS"
FAST_TRAINING_OPTIONS = {"stages": 0, "tile_px": TILE_PX, "input_px": 48, "min_region_mm2": 0, "folds": 3}


class RecordingProgress(Progress):
    def __init__(self):
        self.warnings, self.tables = [], []

    def warn(self, message):
        self.warnings.append(message)

    def show_table(self, table):
        self.tables.append(table)


@cache
def _get_texture(letter):
    return draw_texture(np.random.default_rng(2), TEXTURE_STYLES[CLASSES[letter]], np.zeros(3))


def render_layout(layout, seed):
    rng = np.random.default_rng(seed)

    def crop_tile(letter):
        x, y = rng.integers(0, 500, 2)
        return _get_texture(letter)[y : y + TILE_PX, x : x + TILE_PX]

    return np.vstack([np.hstack([crop_tile(letter) for letter in row]) for row in layout.split()])


def build_outline(layout, letter):
    return shapely.union_all(
        [
            shapely.box(x * TILE_PX, y * TILE_PX, (x + 1) * TILE_PX, (y + 1) * TILE_PX)
            for y, row in enumerate(layout.split())
            for x, cell in enumerate(row)
            if cell == letter
        ]
    )


def write_outlines(path, outlines):
    write_features(path, [build_feature(shape, name) for name, shape in outlines])


def write_slide(directory, name, layout, seed, outlined="NTS"):
    directory.mkdir(exist_ok=True)
    write_tiff(directory / f"{name}.tif", render_layout(layout, seed), downsamples=(1,))
    outlines = [(CLASSES[letter], build_outline(layout, letter)) for letter in outlined if letter in layout]
    write_outlines(directory / f"{name}.geojson", outlines)


def write_cohort(directory, count=6, first=0, outlined="NTS"):
    """Write slide `s0` of patient `p0`, and so on. Even indices have necrosis."""
    rows = ["slide,patient,label"]
    for index in range(first, first + count):
        write_slide(directory, f"s{index}", NEGATIVE if index % 2 else POSITIVE, index, outlined)
        rows.append(f"s{index}.tif,p{index},{'no necrosis' if index % 2 else 'necrosis'}")
    (directory / "slides.csv").write_text("\n".join(rows) + "\n")
    return directory
