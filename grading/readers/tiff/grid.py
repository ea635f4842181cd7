"""One level of a TIFF as a grid of RGB tiles, for any sample layout and compression."""

import math
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import cast

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF

from grading.arrays import Pixels
from grading.errors import DamagedRegionError, RefusedError
from grading.readers import jpeg
from grading.readers.colour import convert_ycbcr_to_rgb, estimate_bit_depth, to_rgb
from grading.readers.pyramid import has_same_shape
from grading.readers.read_errors import (
    MAX_SEGMENT_BYTES,
    check_size,
    make_channel_count_error,
    make_truncation_error,
)
from grading.readers.sampling import MAX_READ_PX
from grading.readers.tiff.file import Page, TiffFile
from grading.readers.tiff.strips import RetiledStrips
from grading.readers.tiled import CACHE_BYTES, TileGrid

Plane = tuple[TiffFile, Page]  # a page with all three channels, or with one of them

_APERIO_YCBCR = 33003
_JPEG_2000 = {_APERIO_YCBCR, 33004, 33005, 34712}
_COLOUR_MODELS = {PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE}
_UNCOMPRESSED_TILE_PX = 2048, 128


def open_grids(levels: Sequence[Sequence[Plane]], resources: ExitStack) -> list[TileGrid]:
    """Return a grid for each level's planes. `levels` starts with the full resolution."""
    grids = [_TiffGrid(planes) for planes in levels]
    if grids[0].bits == 16:
        levels_by_size = sorted(grids, key=lambda grid: grid.size_px)
        smallest = next(grid for grid in levels_by_size if has_same_shape(grid.size_px, grids[0].size_px))
        bits = estimate_bit_depth(
            maximum for grid in {grids[0], smallest} for maximum in grid.sample_maxima()
        )
        for grid in grids:
            grid.bits = bits
    return [RetiledStrips(grid, resources) if grid.is_too_wide_to_cache else grid for grid in grids]


def is_decodable(page: Page) -> bool:
    return page.photometric in _COLOUR_MODELS and page.compression in TIFF.DECOMPRESSORS


class _TiffGrid:
    """Implements `tiled.TileGrid`. Stored tiles and compressed strips are both exposed as tiles."""

    def __init__(self, planes: Sequence[Plane]) -> None:
        self._planes = planes
        file, page = planes[0]
        self._path, self._page = file.path, page
        self._check_format()
        if _has_mislabelled_rgb_planes(page):
            page.photometric = PHOTOMETRIC.RGB
        if page.photometric != PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.OJPEG:
            page.subsampling = None  # tifffile rejects the tag even where it has no meaning
        self.bits = max(8, page.bitspersample) if page.photometric != PHOTOMETRIC.PALETTE else 8
        self.size_px = page.imagewidth, page.imagelength
        self._layer_count = page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1
        self._segment_px = (
            (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        )
        # Uncompressed strips allow random access, even if the image is a single strip.
        has_missing_strips = not page.is_tiled and len(page.databytecounts) > 1 and 0 in page.databytecounts
        self._is_uncompressed = (
            not (page.is_tiled or has_missing_strips)
            and page.compression == COMPRESSION.NONE
            and page.bitspersample in (8, 16)
        )
        self.tile_px = _UNCOMPRESSED_TILE_PX if self._is_uncompressed else self._segment_px
        check_size(self._path, *self.size_px, math.prod(self.tile_px) * self._channel_count * self.bits // 8)
        self._column_count, self._row_count = _count_tiles(self.size_px, self._segment_px)
        segment_count = self._column_count * self._row_count * self._layer_count
        if any(len(page.dataoffsets) < segment_count for _, page in planes):
            raise make_truncation_error(self._path, "it has fewer tile offsets than tiles")
        self.is_too_wide_to_cache = (
            not page.is_tiled
            and not self._is_uncompressed
            and not (has_missing_strips and page.is_reduced)
            and self._row_count > 1
            and 3 * page.imagewidth * min(page.imagelength, MAX_READ_PX + 2 * page.rowsperstrip) > CACHE_BYTES
        )
        is_interleaved_rgb = page.samplesperpixel == 3 and page.bitspersample == 8 and self._layer_count == 1
        self._is_jpeg = is_interleaved_rgb and page.compression == COMPRESSION.JPEG
        self._is_jpeg_2000 = is_interleaved_rgb and page.compression in _JPEG_2000
        self.reductions = tuple(
            reduction
            for reduction in ((1, 2, 4, 8) if self._is_jpeg or self._is_jpeg_2000 else (1,))
            if all(
                tile % reduction == 0 or tile >= side
                for tile, side in zip(self.tile_px, self.size_px, strict=True)
            )
        )
        # tifffile creates these lazily by reading the file, which is not thread-safe.
        self._decoders = [page.decode for _, page in planes if not (self._is_jpeg or self._is_jpeg_2000)]
        self._palette = page.colormap if page.photometric == PHOTOMETRIC.PALETTE else None

    def read_tile(self, column: int, row: int, reduction: int) -> Pixels | None:
        try:
            pixels = self._decode_pixels(column, row, reduction)
            width, height = [
                -(-min(tile, side - index * tile) // reduction)
                for tile, side, index in zip(self.tile_px, self.size_px, (column, row), strict=True)
            ]
            if pixels is not None and (pixels.shape[1] < width or pixels.shape[0] < height):
                raise ValueError(f"its size {pixels.shape[1::-1]} is smaller than {(width, height)}")
        except (ValueError, RuntimeError, LookupError, struct.error) as error:
            raise DamagedRegionError(f"A tile of {self._path.name} cannot be decoded: {error}") from error
        return pixels

    def sample_maxima(self) -> list[np.ndarray]:
        """Return the maximum of each channel for up to 23 evenly spaced tiles."""
        column_count, row_count = _count_tiles(self.size_px, self.tile_px)
        maxima = []
        for index in np.unique(np.linspace(0, column_count * row_count - 1, 23).astype(int)).tolist():
            try:
                samples = self._read_samples(index % column_count, index // column_count)
            except (ValueError, RuntimeError):
                continue  # reported when the tile is read
            if samples is not None:
                maxima.append(np.max(samples, axis=(0, 1), keepdims=True))
        return maxima

    @property
    def _channel_count(self) -> int:
        return sum(
            3 if page.photometric == PHOTOMETRIC.PALETTE else page.samplesperpixel for _, page in self._planes
        )

    def _check_format(self) -> None:
        page, name = self._page, self._path.name
        has_alpha = len(self._planes) == 1 and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        if page.photometric not in _COLOUR_MODELS and page.samplesperpixel >= 3:
            raise RefusedError(
                f"{name} is not stored as RGB but as {_format_enum(page.photometric)}. Save it as RGB."
            )
        if self._channel_count not in ((3, 4) if has_alpha else (3,)):
            raise make_channel_count_error(self._path, self._channel_count)
        if page.dtype not in (np.uint8, np.uint16):
            raise RefusedError(
                f"{name} has {page.dtype} samples. Brightfield scans have 8 or 16 bits, unsigned."
            )
        if page.compression not in TIFF.DECOMPRESSORS:
            raise RefusedError(
                f"{name} uses a compression that cannot be read ({_format_enum(page.compression)})"
            )
        if page.imagedepth > 1 or any(other.hash != page.hash for _, other in self._planes):
            raise RefusedError(f"{name} is a volume, or its channel pages differ in format")

    def _decode_pixels(self, column: int, row: int, reduction: int) -> Pixels | None:
        page = self._page
        if self._is_jpeg or self._is_jpeg_2000:
            if not (data := self._read_segment(self._planes[0], row * self._column_count + column)):
                return None
            is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR or page.compression == _APERIO_YCBCR
            if self._is_jpeg:
                return jpeg.decode_tile(data, page.jpegtables, not is_ycbcr, reduction, self.tile_px)
            from grading.readers import jpeg2000

            return jpeg2000.decode_tile(data, is_ycbcr, reduction, self.tile_px)
        if (samples := self._read_samples(column, row)) is None:
            return None
        if self._palette is not None:
            return to_rgb(self._palette.T[samples[..., 0]], 16 if self._palette.max() > 255 else 8)
        if page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,):
            samples = samples[..., :3]
        pixels = to_rgb(samples, self.bits, premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
        is_converted = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG) and self._layer_count == 1
        return (
            convert_ycbcr_to_rgb(pixels)
            if page.photometric == PHOTOMETRIC.YCBCR and not is_converted
            else pixels
        )

    def _read_samples(self, column: int, row: int) -> np.ndarray | None:
        layers = []
        for plane, decode in zip(self._planes, self._decoders, strict=True):
            for layer in range(self._layer_count):
                if self._is_uncompressed:
                    layers.append(self._read_uncompressed(plane, layer, column, row))
                    continue
                index = (layer * self._row_count + row) * self._column_count + column
                if not (data := self._read_segment(plane, index)):
                    return None
                layers.append(cast(np.ndarray, decode(data, index, jpegtables=plane[1].jpegtables)[0])[0])
        return layers[0] if len(layers) == 1 else np.concatenate(layers, axis=2)

    def _read_segment(self, plane: Plane, index: int) -> bytes:
        file, page = plane
        offset, byte_count = page.dataoffsets[index], page.databytecounts[index]
        if byte_count > 2 * MAX_SEGMENT_BYTES:
            raise ValueError(f"its byte count {byte_count:,} exceeds {2 * MAX_SEGMENT_BYTES:,}")
        return file.read_bytes(offset, byte_count) if offset and byte_count else b""

    def _read_uncompressed(self, plane: Plane, layer: int, column: int, row: int) -> np.ndarray:
        file, page = plane
        channel_count = page.samplesperpixel // self._layer_count
        pixel_bytes = channel_count * page.bitspersample // 8
        left, top = column * self.tile_px[0], row * self.tile_px[1]
        width = min(self.tile_px[0], page.imagewidth - left)
        lines = []
        for y in range(top, min(top + self.tile_px[1], page.imagelength)):
            strip, line = divmod(y, page.rowsperstrip)
            start = (
                page.dataoffsets[layer * self._row_count + strip]
                + (line * page.imagewidth + left) * pixel_bytes
            )
            lines.append(file.read_bytes(start, width * pixel_bytes))
        dtype = f"{page.parent.byteorder}u{page.bitspersample // 8}"
        return np.frombuffer(b"".join(lines), dtype).reshape(len(lines), width, channel_count)


def _has_mislabelled_rgb_planes(page: Page) -> bool:
    """Return whether separate JPEG planes are tagged as YCbCr but contain R, G and B, as Bio-Formats writes them."""
    return (
        (page.compression, page.photometric) == (COMPRESSION.JPEG, PHOTOMETRIC.YCBCR)
        and page.planarconfig == PLANARCONFIG.SEPARATE
        and (page.subsampling != (1, 1) or "Bio-Formats" in page.software)
    )


def _count_tiles(size_px: tuple[int, int], tile_px: tuple[int, int]) -> tuple[int, int]:
    return -(-size_px[0] // tile_px[0]), -(-size_px[1] // tile_px[1])


def _format_enum(code: int) -> str:
    return str(getattr(code, "name", code))
