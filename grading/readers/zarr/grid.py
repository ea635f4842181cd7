"""One level of an OME-Zarr image as a grid of tiles, one for each chunk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from imagecodecs.numcodecs import register_codecs

from grading.arrays import Pixels
from grading.errors import DamagedRegionError, FailedError, RefusedError
from grading.readers.colour import estimate_bit_depth, to_rgb
from grading.readers.read_errors import MAX_SEGMENT_COUNT, check_size, make_channel_count_error
from grading.slide import Level

_MAX_MASK_PX = 8_000_000
_SAMPLE_SIDE_PX = 1024
_MIN_STAIN_CHROMA = 25  # between the largest and the smallest channel
_MIN_STAINED_FRACTION = 0.1
_MASK_MARGIN_PX = 2  # resampling spreads a neighbouring chunk's colour


@dataclass(frozen=True)
class Axes:
    """The indices of an array's dimensions."""

    x: int
    y: int
    channel: int | None
    dimension_count: int

    def count_planes(self, shape: Sequence[int]) -> int:
        """Return the number of focal planes times time points."""
        if len(shape) != self.dimension_count:
            raise ValueError(f"an array has {len(shape)} dimensions for {self.dimension_count} axes")
        return math.prod(
            size for index, size in enumerate(shape) if index not in (self.x, self.y, self.channel)
        )


@dataclass(frozen=True)
class StoredArray:
    """A Zarr array and its directory."""

    path: Path
    array: "zarr.Array[Any]"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


def open_array(path: Path) -> StoredArray:
    """Open the array at `path` read-only. Raises FileNotFoundError if it has no metadata."""
    return StoredArray(path, zarr.open_array(zarr.storage.LocalStore(path, read_only=True), mode="r"))


def open_grids(
    store: Path, arrays: Sequence[StoredArray], axes: Axes, channel_order: list[int]
) -> list["ZarrGrid"]:
    """Return a grid for each array, after checking that the image is 8-bit or 16-bit RGB or RGBA."""
    full_array = arrays[0].array
    channel_count = 1 if axes.channel is None else full_array.shape[axes.channel]
    if axes.channel is None or channel_count not in (3, 4):
        raise make_channel_count_error(store, channel_count)
    if full_array.dtype.kind != "u" or full_array.dtype.itemsize > 2:
        raise RefusedError(
            f"{store.name} has samples of type {full_array.dtype}. Save it as uint8 or uint16."
        )
    grids = [
        ZarrGrid(store, stored_array, axes, axes.channel, [*channel_order, 3][:channel_count])
        for stored_array in arrays
        if stored_array.array.dtype == full_array.dtype
        and axes.count_planes(stored_array.shape) == 1
        and stored_array.shape[axes.channel] == channel_count
    ]
    if channel_count == 4 or full_array.dtype.itemsize == 2:
        sample = grids[-1].read_centre()
        if channel_count == 4 and np.isin(sample[..., 3], (0, 255, 65535)).mean() < 0.9:
            raise make_channel_count_error(store, channel_count)  # the fourth channel is not opacity
        for grid in grids:
            grid.bits = estimate_bit_depth([sample])
    return grids


class ZarrGrid:
    """Implements `tiled.TileGrid`. A chunk that is missing or equals the fill value was not scanned."""

    reductions: tuple[int, ...] = (1,)
    bits = 8

    def __init__(
        self, store: Path, stored_array: StoredArray, axes: Axes, channel_axis: int, channels: list[int]
    ) -> None:
        self._store, self._path, self._array = store, stored_array.path, stored_array.array
        self._axes, self._channel_axis, self._channels = axes, channel_axis, channels
        self._fill_value = self._array.fill_value or 0
        self._reduced_levels: Sequence[tuple[ZarrGrid, Level]] = ()
        shape, chunk_shape = self._array.shape, self._array.chunks
        self.size_px = shape[axes.x], shape[axes.y]
        self.tile_px = chunk_shape[axes.x], chunk_shape[axes.y]
        chunk_samples = max(math.prod(chunk_shape), math.prod(self.tile_px) * len(channels))
        check_size(store, *self.size_px, chunk_samples * self._array.dtype.itemsize)
        if math.prod(self.size_px) > MAX_SEGMENT_COUNT * math.prod(self.tile_px):
            raise RefusedError(
                f"{store.name} has more than {MAX_SEGMENT_COUNT:,} chunks in one channel of a level"
            )

    def set_reduced_levels(self, levels: Sequence[tuple["ZarrGrid", Level]]) -> None:
        """Use `levels`, largest first, to distinguish a lost chunk from one that was never written."""
        self._reduced_levels = levels

    def read_tile(self, column: int, row: int, reduction: int) -> Pixels | None:
        width, height = self.tile_px
        x, y = column * width, row * height
        samples = self._read_samples(x, y, width, height) if self._has_files(x, y) else None
        if samples is None or (samples[..., :3] == self._fill_value).all():
            if self._is_stained(x, y):
                raise self._make_error(x, y, "it is missing, but a smaller level shows tissue there")
            return None
        pixels = to_rgb(samples, self.bits)
        # Each channel can be a separate file. No tissue or glass has a channel that is entirely zero.
        if pixels[0, 0].min() == 0 and pixels.max(axis=(0, 1)).min() == 0 and pixels.max() > 127:
            raise self._make_error(x, y, "a channel is missing")
        return pixels

    def read_centre(self) -> np.ndarray:
        """Return the stored samples of a bounded box at the centre of the level."""
        x, y = (max(0, (side - _SAMPLE_SIDE_PX) // 2) for side in self.size_px)
        return self._read_samples(x, y, _SAMPLE_SIDE_PX, _SAMPLE_SIDE_PX)

    def _read_samples(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        slices = {
            self._axes.y: slice(y, y + height),
            self._axes.x: slice(x, x + width),
            self._channel_axis: slice(None),
        }
        try:
            samples = np.asarray(
                self._array[tuple(slices.get(axis, 0) for axis in range(self._axes.dimension_count))]
            )
        except Exception as error:  # exception types differ between codecs
            if isinstance(error, OSError) and error.errno:
                raise FailedError(f"{self._path} cannot be read: {error.strerror}") from error
            raise self._make_error(x, y, error) from error
        samples = samples.transpose([sorted(slices).index(axis) for axis in slices])
        return np.stack([samples[..., channel] for channel in self._channels], axis=-1)

    def _has_files(self, x: int, y: int) -> bool:
        """Check for the chunk or shard files, which is much faster than reading a missing chunk."""
        file_shape = self._array.shards or self._array.chunks
        indices: list[Sequence[int]] = [(0,)] * self._axes.dimension_count
        indices[self._axes.x], indices[self._axes.y] = (
            (x // file_shape[self._axes.x],),
            (y // file_shape[self._axes.y],),
        )
        indices[self._channel_axis] = range(-(-len(self._channels) // file_shape[self._channel_axis]))
        if any(
            (self._path / self._array.metadata.encode_chunk_key(key)).exists() for key in product(*indices)
        ):
            return True
        if not self._path.is_dir():
            raise FailedError(f"{self._path} is no longer accessible")
        return False

    @cached_property
    def _stain_mask(self) -> tuple[np.ndarray, Level] | None:
        for grid, level in self._reduced_levels:
            if level.width_px * level.height_px <= _MAX_MASK_PX:
                try:
                    pixels = to_rgb(grid._read_samples(0, 0, level.width_px, level.height_px), self.bits)
                except DamagedRegionError:
                    continue
                return np.ptp(pixels, axis=2) > _MIN_STAIN_CHROMA, level
        return None

    def _is_stained(self, x: int, y: int) -> bool:
        if not self._reduced_levels or self._stain_mask is None:
            return False
        mask, level = self._stain_mask
        rows, columns = (
            slice(
                math.ceil(start / scale) + _MASK_MARGIN_PX,
                max(0, int((start + length) / scale) - _MASK_MARGIN_PX),
            )
            for start, length, scale in (
                (y, self.tile_px[1], level.downsample_y),
                (x, self.tile_px[0], level.downsample_x),
            )
        )
        box = mask[rows, columns]
        return bool(box.sum() > _MIN_STAINED_FRACTION * box.size)

    def _make_error(self, x: int, y: int, cause: object) -> DamagedRegionError:
        level_name = self._path.relative_to(self._store)
        return DamagedRegionError(
            f"The chunk at x={x}, y={y} of {self._store.name}/{level_name} cannot be read: {cause}"
        )


register_codecs(verbose=False)  # JPEG, JPEG 2000 and JPEG XL chunks, which converters for pathology write
