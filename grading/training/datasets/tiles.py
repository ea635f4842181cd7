"""Extracts, caches and labels the tiles that grading would classify."""

import hashlib
import inspect
from contextlib import closing
from functools import cache as memoised
from pathlib import Path

import numpy as np

from grading.bundles.manifest import Manifest
from grading.errors import RefusedError
from grading.inference import tile_source
from grading.inference.tile_source import TileSource
from grading.quality import checks, focus, tile_score
from grading.readers import sampling
from grading.tissue import background, dyes, fading, mask, normalisation, patches, tiling
from grading.training.datasets.cache import TrainingCache, compute_cache_key
from grading.training.datasets.dataset import LabelledSlide, SlideTiles, label_tiles
from grading.training.datasets.ground_truth import resize_overview
from grading.version import __version__

_PIXELS_FILE = "pixels.raw"
_LAYOUT_FILE = "layout.npz"


def load_tiles(slide: LabelledSlide, manifest: Manifest, cache: TrainingCache) -> SlideTiles:
    """Return the labelled tiles of `slide`. Raise `RefusedError` if grading would refuse it."""
    key = compute_cache_key(
        slide.fingerprint, slide.spacing, manifest.tiling, manifest.preprocessing, _hash_extraction_code()
    )
    entry = cache.get_or_create(key, lambda directory: _extract_tiles(slide, manifest, directory))
    with np.load(entry / _LAYOUT_FILE) as stored:
        layout = dict(stored)
    width_px, height_px = layout["size_px"].tolist()
    grid = tiling.Grid.from_tiling(width_px, height_px, slide.spacing, manifest.tiling)
    positions, area_mm2, side_px = layout["positions"], layout["area_mm2"], manifest.tiling.input_px
    labels, origins = label_tiles(grid, area_mm2 > 0, slide.areas, manifest)
    return SlideTiles(
        slide=slide,
        key=str(layout["pixels_hash"]),
        map_pixels=lambda: np.memmap(
            entry / _PIXELS_FILE, np.uint8, "r", shape=(len(positions), side_px, side_px, 3)
        ),
        positions=positions,
        labels=labels[tuple(positions.T)],
        origins=origins[tuple(positions.T)],
        grid=grid,
        area_mm2=area_mm2,
        exclusions=layout["exclusions"],
        overview=layout["overview"],
    )


@memoised
def _hash_extraction_code() -> str:
    """Hash the source of tile extraction, so that an upgrade invalidates cached tiles."""
    modules = (
        background,
        dyes,
        fading,
        focus,
        checks,
        patches,
        sampling,
        normalisation,
        tile_score,
        tile_source,
        tiling,
        mask,
    )
    return compute_cache_key(__version__, *map(inspect.getsource, modules))


def _extract_tiles(slide: LabelledSlide, manifest: Manifest, directory: Path) -> None:
    positions: list[tuple[int, int]] = []
    pixels_hash = hashlib.sha256()
    with slide.open() as reader, (directory / _PIXELS_FILE).open("wb") as file:
        source = TileSource(reader, slide.spacing, manifest.tiling, manifest.preprocessing)
        area_mm2, exclusions = np.zeros(source.grid.shape), np.zeros(source.grid.shape, np.uint8)
        with closing(source.read_blocks()) as blocks:
            for block in blocks:
                file.write(content := block.tiles.tobytes())
                pixels_hash.update(content)
                positions += zip(block.rows.tolist(), block.columns.tolist(), strict=True)
                area_mm2[block.rows, block.columns] = source.area_mm2[block.rows, block.columns]
                for position, exclusion in block.exclusions.items():
                    exclusions[position] = exclusion
    if not positions:
        raise RefusedError("No tile has enough tissue")
    np.savez(
        directory / _LAYOUT_FILE,
        size_px=(source.grid.width_px, source.grid.height_px),
        positions=positions,
        area_mm2=area_mm2,
        exclusions=exclusions,
        overview=resize_overview(source),
        pixels_hash=pixels_hash.hexdigest(),
    )
