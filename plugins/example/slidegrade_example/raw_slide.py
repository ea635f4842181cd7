"""A made-up slide format: the line `RAWSLIDE1 width height µm-per-pixel`, then rows of RGB bytes."""

from pathlib import Path

import numpy as np

from grading.arrays import Pixels
from grading.errors import FailedError, RefusedError
from grading.readers import Request
from grading.slide import Level, Slide, Spacing

_MAGIC = b"RAWSLIDE1"


class RawSlide(Slide):
    def __init__(self, path: Path, header: bytes) -> None:
        try:
            _, width, height, size_um = header.split()
            self.levels = (Level(int(width), int(height)),)
            self.spacing = Spacing.plausible(float(size_um), float(size_um))
        except ValueError as error:
            raise RefusedError(f"{path.name} has a damaged header") from error
        self._path, self._start = path, len(header)
        if path.stat().st_size < self._start + self.width_px * self.height_px * 3:
            raise FailedError(f"{path.name} is cut short or still being copied")

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        # A map for each read: threads share nothing, and memory does not grow with the slide.
        rows = np.memmap(
            self._path, np.uint8, "r", self._start + y * self.width_px * 3, (height, self.width_px, 3)
        )
        return np.array(rows[:, x : x + width])

    def close(self) -> None:
        """Nothing stays open between reads."""


def open_raw_slide(path: Path, request: Request) -> Slide | None:
    with path.open("rb") as file:
        header = file.readline(100)
    if not header.startswith(_MAGIC):
        return None
    if request.series:
        raise RefusedError(f"{path.name} has no series {request.series}")
    return RawSlide(path, header)


def write_raw_slide(path: Path, pixels: Pixels, spacing_um: float) -> None:
    height, width, _ = pixels.shape
    path.write_bytes(_MAGIC + f" {width} {height} {spacing_um}\n".encode() + pixels.tobytes())
