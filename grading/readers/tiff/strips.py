"""Converts very wide strips to tiles in a temporary file, so that each strip is decoded only once."""

import tempfile
import threading
from contextlib import ExitStack

import numpy as np

from grading.arrays import Pixels
from grading.errors import FailedError
from grading.readers.tiled import TileGrid

_TILE_WIDTH_PX = 1024
_BAND_PX = 64


class RetiledStrips:
    """Implements `tiled.TileGrid` over `strips`. Each band of rows is converted when it is first read."""

    def __init__(self, strips: TileGrid, resources: ExitStack) -> None:
        self._strips = strips
        self._strips_per_band = max(1, _BAND_PX // strips.tile_px[1])
        self.size_px = strips.size_px
        self.tile_px = _TILE_WIDTH_PX, self._strips_per_band * strips.tile_px[1]
        self.reductions: tuple[int, ...] = (1,)
        self._file = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._offsets: dict[int, list[int]] = {}  # by band: the offset of each tile, then the end offset
        self._lock = threading.Lock()

    def read_tile(self, column: int, row: int, reduction: int) -> Pixels:
        from imagecodecs import zstd_decode

        try:
            with self._lock:
                if row not in self._offsets:
                    self._offsets[row] = self._store_band(row)
                start, end = self._offsets[row][column : column + 2]
                self._file.seek(start)
                data = self._file.read(end - start)
        except OSError as error:
            raise FailedError(
                f"Cannot store the strips of an untiled TIFF in {tempfile.gettempdir()}: {error}"
            ) from error
        width = min(_TILE_WIDTH_PX, self.size_px[0] - column * _TILE_WIDTH_PX)
        return np.frombuffer(zstd_decode(data), np.uint8).reshape(-1, width, 3)

    def _store_band(self, row: int) -> list[int]:
        from imagecodecs import zstd_encode

        (width, height), strip_px = self.size_px, self._strips.tile_px[1]
        strips = []
        for top in range(row * self.tile_px[1], min(height, (row + 1) * self.tile_px[1]), strip_px):
            strip = self._strips.read_tile(0, top // strip_px, 1)
            strips.append(np.full((strip_px, width, 3), 255, np.uint8) if strip is None else strip)
        offsets = [self._file.seek(0, 2)]
        for left in range(0, width, _TILE_WIDTH_PX):
            tile = np.concatenate([strip[:, left : left + _TILE_WIDTH_PX] for strip in strips])
            offsets.append(offsets[-1] + self._file.write(zstd_encode(tile.tobytes(), level=-1)))
        return offsets
