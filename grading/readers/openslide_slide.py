"""A slide read through OpenSlide."""

import re
import threading
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from openslide import OpenSlide, OpenSlideError

from grading.arrays import Pixels
from grading.errors import DamagedRegionError, FailedError, RefusedError
from grading.readers import dicom, mirax
from grading.readers.colour import to_rgb
from grading.readers.plugin import Request
from grading.readers.pyramid import has_corrections, resolve_levels
from grading.readers.read_errors import (
    check_size,
    check_smallest_level,
    make_series_error,
    make_truncation_error,
)
from grading.readers.sampling import read_scaled
from grading.readers.tiff import has_tiff_signature
from grading.readers.units import parse_decimal
from grading.slide import Level, Slide, Spacing

# For these vendors, Bio-Formats' series 0 is the image that OpenSlide reads. For others it may be an overview,
# one of several regions, or stitched differently.
_SERIES_0_VENDORS = {"aperio", "dicom", "generic-tiff", "hamamatsu", "philips"}
# OpenSlide derives these vendors' downsamples from the level dimensions, which is wrong for padded levels.
_DERIVED_DOWNSAMPLE_VENDORS = {"aperio", "dicom", "generic-tiff", "leica"}
# These formats may omit a tile from a reduced level only. OpenSlide fills such tiles only for Aperio.
_SPARSE_VENDORS = {"dicom", "generic-tiff", "leica", "philips", "ventana"}
_PROBE_STEP_PX = 64
_UNSUPPORTED_ERROR = re.compile(r"unsupported|not supported|n't support|unrecognized|expected version", re.I)
_INCOMPLETE_SERIES_ERROR = re.compile(r"SOP instances? .*in concatenation")
_MIRAX_HEADER_ERROR = re.compile(r"Can't find|Key file|Slidedat")  # as for a truncated Slidedat.ini
_IO_ERROR = re.compile(r"Couldn't open|I/O error|Short read of file|Empty input file")


def open_with_openslide(path: Path, request: Request) -> Slide | None:
    """Open `path`, or return None if OpenSlide does not recognise its format."""
    if dicom.is_dicom(path):
        path = dicom.follow_link(path)
        dicom.check_series(path)
    vendor = OpenSlide.detect_format(path)
    if vendor is None and path.suffix.lower() == ".mrxs":
        raise FailedError(
            f"{path.name} requires the sibling directory '{path.stem}' with Slidedat.ini and the data files"
        )
    if vendor is None and dicom.is_dicom(path):
        raise RefusedError(f"{path.name} is a complete DICOM file, but OpenSlide cannot parse its header")
    if vendor is None:
        return None
    if request.series is not None and (request.series or vendor not in _SERIES_0_VENDORS):
        raise make_series_error(path, request.series)
    return OpenSlideSlide(path, request.crop_to_bounds)


class OpenSlideSlide(Slide):
    """An OpenSlide handle with corrected downsamples, missing-tile filling and recovery from read errors."""

    def __init__(self, path: Path, crop_to_bounds: bool = True) -> None:
        self._path = path
        self._lock = threading.Lock()
        handle = self._handle = self._open_handle()

        def get_property(name: str) -> float | None:
            return parse_decimal(handle.properties.get(f"openslide.{name}"))

        calibrated_spacing = Spacing.plausible(get_property("mpp-x"), get_property("mpp-y"))
        self.spacing = calibrated_spacing or Spacing.from_objective(get_property("objective-power"))
        bounds = [
            int(value)
            for key in ("x", "y", "width", "height")
            if (value := get_property(f"bounds-{key}")) is not None
        ]
        left, top, width, height = (
            bounds if crop_to_bounds and len(bounds) == 4 else (0, 0, *handle.dimensions)
        )
        check_size(path, width, height)
        check_smallest_level(path, *handle.level_dimensions[-1])
        self._origin_px = left, top
        self._downsamples = handle.level_downsamples
        levels = [Level.from_size(size, handle.dimensions) for size in handle.level_dimensions]
        if (width, height) != handle.dimensions:
            scales = [(level.downsample_x, level.downsample_y) for level in levels]
            levels = [Level(max(1, int(width / x)), max(1, int(height / y)), x, y) for x, y in scales]
        self._declared_levels, self._vendor = levels, handle.properties.get("openslide.vendor")
        resolved_levels = dict(enumerate(levels))
        if self._vendor in _DERIVED_DOWNSAMPLE_VENDORS:
            resolved_levels = resolve_levels(levels, self._read_stored, untrusted_indices=range(len(levels)))
        self.has_corrected_levels = has_corrections(levels, resolved_levels)
        self._stored_indices, self.levels = list(resolved_levels), tuple(resolved_levels.values())

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        rgba = self._read_rgba(self._stored_indices[level], x, y, width, height)
        pixels = to_rgb(rgba)
        if level and self._vendor in _SPARSE_VENDORS and self._has_missing_tiles(level, x, y, rgba[..., 3]):
            scale_x, scale_y = self.levels[level].downsample_x, self.levels[level].downsample_y
            box = x * scale_x, y * scale_y, width * scale_x, height * scale_y
            return np.where(rgba[..., 3:] == 255, pixels, read_scaled(self, box, (width, height), level - 1))
        return pixels

    def _has_missing_tiles(self, level: int, x: int, y: int, alpha: np.ndarray) -> bool:
        """Return whether a transparent area of a reduced level has pixels at full resolution."""
        if alpha.all():
            return False
        is_covered = cv2.dilate(alpha, np.ones((5, 5), np.uint8))
        rows, columns = (
            np.linspace(0, side - 1, side // _PROBE_STEP_PX + 2, dtype=int) for side in alpha.shape
        )
        scale_x, scale_y = self.levels[level].downsample_x, self.levels[level].downsample_y
        return any(
            self._read_rgba(0, int((x + column) * scale_x), int((y + row) * scale_y), 1, 1)[0, 0, 3]
            for row, column in product(rows.tolist(), columns.tolist())
            if not is_covered[row, column]
        )

    def _read_stored(self, index: int, x: int, y: int, width: int, height: int) -> Pixels:
        rgba = self._read_rgba(index, x, y, width, height)
        if index and (rgba[..., 3] == 0).mean() > 0.05:
            raise DamagedRegionError(f"Level {index} of {self._path.name} has no tile at ({x}, {y})")
        return to_rgb(rgba)

    def _read_rgba(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        # OpenSlide divides by its own estimate of the downsample, such as 4.0001, to find the level's pixel.
        scale = self._downsamples[level]
        location = (
            round((x + self._origin_px[0] / self._declared_levels[level].downsample_x) * scale),
            round((y + self._origin_px[1] / self._declared_levels[level].downsample_y) * scale),
        )
        try:
            region = self._handle.read_region(location, level, (width, height))
        except OpenSlideError:
            # An error invalidates the handle for all threads. Retry on a new one to test this region alone.
            with self._lock:
                new_handle = self._open_handle()
                try:
                    region = new_handle.read_region(location, level, (width, height))
                except OpenSlideError as error:
                    new_handle.close()
                    if _IO_ERROR.search(str(error)):
                        raise make_truncation_error(self._path, error) from error
                    raise DamagedRegionError(
                        f"A tile of {self._path.name} cannot be decoded: {error}"
                    ) from error
                self._handle = new_handle  # the invalid handle is closed when it is garbage-collected
        return np.asarray(region)

    def close(self) -> None:
        self._handle.close()

    def _open_handle(self) -> OpenSlide:
        try:
            return OpenSlide(self._path)
        except OpenSlideError as error:
            if _is_permanent_error(self._path, str(error)):
                raise RefusedError(
                    f"OpenSlide cannot read {self._path.name} ({error}). "
                    "Convert it to OME-TIFF, or grade it through OMERO."
                ) from error
            raise make_truncation_error(self._path, error) from error


def _is_permanent_error(path: Path, message: str) -> bool:
    """Return whether OpenSlide rejected a complete file. Raises FailedError for an incomplete TIFF."""
    if _IO_ERROR.search(message) or not OpenSlide.detect_format(path):
        return False
    if dicom.is_dicom(path):  # check_series has verified that every file is complete
        return not _INCOMPLETE_SERIES_ERROR.search(message)
    if path.suffix.lower() == ".mrxs":
        return not _MIRAX_HEADER_ERROR.search(message) and not mirax.has_truncated_index(path)
    if has_tiff_signature(path):
        from grading.readers.tiff.file import TiffFile

        with ExitStack() as resources:
            TiffFile(path, resources)
        return True
    return bool(_UNSUPPORTED_ERROR.search(message))
