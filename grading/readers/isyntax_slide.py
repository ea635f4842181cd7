"""A Philips iSyntax slide, read with pyisyntax."""

import io
import mmap
import struct
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from isyntax import ISyntax

from grading.arrays import Pixels
from grading.errors import FailedError, RefusedError
from grading.readers.colour import to_rgb
from grading.readers.read_errors import (
    check_size,
    check_smallest_level,
    make_series_error,
    make_truncation_error,
)
from grading.slide import Level, Slide, Spacing

_END_OF_HEADER = b"\x04"
_SEEK_TABLE_TAG = struct.pack("<HH", 0x301D, 0x2015)
_EMPTY_BLOCK_BYTES = 8  # a code block up to this size has no coefficients
_UNKNOWN_SPACING_UM = 1.0  # libisyntax's default for a file without a pixel size
_OPEN_TIMEOUT_S = 300
_CACHED_TILE_COUNT = 500
_library_lock = threading.Lock()  # pyisyntax has one registry of open files, without a lock


class _CheckedFile(io.FileIO):
    """Detects unwritten code blocks. libisyntax ignores a short read, and loops for ever on a block of zeros."""

    is_checking = False
    is_incomplete = False

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        byte_count = super().readinto(view) or 0
        if self.is_checking and (
            byte_count < len(view) or (byte_count > _EMPTY_BLOCK_BYTES and not any(view))
        ):
            self.is_incomplete = True
            view[:] = b"\xff" * len(view)  # invalid data, which the decoder rejects
        return byte_count


class ISyntaxSlide(Slide):
    """The whole-slide image of the file. The label and macro images are not read."""

    def __init__(self, path: Path, series: int | None) -> None:
        if series:
            raise make_series_error(path, series)
        _check_header(path)
        _open_in_subprocess(path)
        self._path, self._file = path, _CheckedFile(path)
        with _library_lock:
            self._slide = ISyntax(self._file, path.stat().st_size, _CACHED_TILE_COUNT)
        self._file.is_checking = True
        self._slide.get_cache()  # created on first use, which is not thread-safe
        sizes = zip(self._slide.level_dimensions, self._slide.level_downsamples, strict=True)
        self.levels = tuple(
            Level(width, height, float(scale), float(scale))
            for (width, height), scale in sizes
            if min(width, height) > 0
        )
        check_size(path, *self._slide.dimensions)
        check_smallest_level(path, self.levels[-1].width_px, self.levels[-1].height_px)
        sizes_um = round(self._slide.mpp_x, 6), round(self._slide.mpp_y, 6)  # from float32
        self.spacing = None if sizes_um == (_UNKNOWN_SPACING_UM,) * 2 else Spacing.plausible(*sizes_um)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        samples = self._slide.read_region(x, y, width, height, level)
        if self._file.is_incomplete:
            raise make_truncation_error(self._path, "a code block is missing")
        return to_rgb(samples)

    def close(self) -> None:
        with _library_lock:
            self._slide.close()


def _check_header(path: Path) -> None:
    """Raise FailedError for a truncated iSyntax file, and RefusedError for a file of another format."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if b"DPUfsImport" not in content[:1024]:
            raise RefusedError(f"{path.name} is not a Philips iSyntax file")
        start = content.find(_END_OF_HEADER) + 1
        if not start or start + 8 > len(content):
            raise make_truncation_error(path, "its header is incomplete")
        tag, table_bytes = struct.unpack_from("<4si", content, start)
        if tag == _SEEK_TABLE_TAG and start + 8 + table_bytes > len(content):
            raise make_truncation_error(path, "its seek table is incomplete")


def _open_in_subprocess(path: Path) -> None:
    """Raise RefusedError if opening `path` crashes libisyntax, as an unsupported header does."""
    script = "import isyntax, sys; isyntax.ISyntax.open(sys.argv[1]).dimensions"
    command = [sys.executable, "-P", "-c", script, str(path)]
    try:
        return_code = subprocess.run(
            command, capture_output=True, timeout=_OPEN_TIMEOUT_S, check=False
        ).returncode
    except subprocess.TimeoutExpired as error:
        raise FailedError(f"Timed out after {_OPEN_TIMEOUT_S} s opening {path}") from error
    if return_code:
        raise RefusedError(f"{path.name} is a Philips iSyntax file that libisyntax cannot read")
