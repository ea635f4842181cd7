"""The `Slide` interface, which gives access to pixels independently of their format and storage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from grading.arrays import Pixels
from grading.errors import UsageError

MIN_SPACING_UM, MAX_SPACING_UM = 0.05, 40


@dataclass(frozen=True)
class Spacing:
    """The physical size of one full-resolution pixel.

    Attributes:
        x_um: The width of a pixel in µm.
        y_um: The height of a pixel in µm.
        nominal: Whether the size is estimated from the objective's magnification instead of calibrated.
    """

    x_um: float
    y_um: float
    nominal: bool = False

    @classmethod
    def plausible(cls, x_um: float | None, y_um: float | None) -> Self | None:
        """Validate a pixel size from a file's metadata.

        Args:
            x_um: The width of a pixel in µm, or None if unknown.
            y_um: The height of a pixel in µm, or None if unknown.

        Returns:
            The spacing, or None if a value is unknown or outside 0.05 to 40 µm, such as the 353 µm of 72 dpi.
        """
        if x_um is None or y_um is None:
            return None
        is_in_range = all(MIN_SPACING_UM <= size_um <= MAX_SPACING_UM for size_um in (x_um, y_um))
        return cls(x_um, y_um) if is_in_range else None

    @classmethod
    def from_objective(cls, power: float | None) -> Self | None:
        """Estimate the spacing from the objective's magnification.

        Args:
            power: The magnification, such as 20 for 20x, or None if unknown.

        Returns:
            A nominal spacing of `10 / power` µm, or None if `power` is unknown or outside 1 to 100.
        """
        return cls(10 / power, 10 / power, nominal=True) if power and 1 <= power <= 100 else None


def check_mpp(mpp: float | None) -> None:
    """Raise UsageError if the `--mpp` option is given and outside the plausible range."""
    if mpp is not None and not Spacing.plausible(mpp, mpp):
        raise UsageError(
            f"--mpp (the size of a pixel in µm) must be from {MIN_SPACING_UM} to {MAX_SPACING_UM}, not {mpp}"
        )


@dataclass(frozen=True)
class Level:
    """One resolution level of a slide's pyramid.

    Attributes:
        width_px: The width in this level's pixels.
        height_px: The height in this level's pixels.
        downsample_x: The width of one of this level's pixels, in full-resolution pixels.
        downsample_y: The height of one of this level's pixels, in full-resolution pixels.
    """

    width_px: int
    height_px: int
    downsample_x: float = 1.0
    downsample_y: float = 1.0

    @classmethod
    def from_size(cls, size_px: tuple[int, int], full_size_px: tuple[int, int]) -> Self:
        """Create a level whose downsample is derived from its dimensions.

        Scanners round level dimensions, so a ratio such as 4.0001 gives a downsample of exactly 4.

        Args:
            size_px: The (width, height) of the level.
            full_size_px: The (width, height) at full resolution.
        """
        ratios = [full / size for full, size in zip(full_size_px, size_px, strict=True)]
        rounded = max(1, round(ratios[size_px.index(max(size_px))]))
        if all(abs(full / rounded - size) <= 1 for full, size in zip(full_size_px, size_px, strict=True)):
            return cls(*size_px, float(rounded), float(rounded))
        return cls(*size_px, ratios[0], ratios[1])


class Slide(ABC):
    """An open slide. A subclass sets `levels` and `spacing`, and implements `read` and `close`.

    Used as a context manager, it is closed on exit.

    Attributes:
        levels: The pyramid levels, largest first. Index 0 is the full resolution.
        spacing: The size of a full-resolution pixel, or None if unknown.
        read_concurrency: The number of concurrent reads to issue if reads are network-bound, or else 0.
        has_corrected_levels: Whether a stored reduced level was padded, incomplete or a photograph.
    """

    levels: tuple[Level, ...]
    spacing: Spacing | None
    read_concurrency: int = 0
    has_corrected_levels: bool = False

    @property
    def width_px(self) -> int:
        """The width at full resolution."""
        return self.levels[0].width_px

    @property
    def height_px(self) -> int:
        """The height at full resolution."""
        return self.levels[0].height_px

    @abstractmethod
    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        """Read a rectangle that lies entirely inside a level. Several threads call this concurrently.

        Args:
            level: The index into `levels`.
            x: The left edge, in that level's pixels.
            y: The top edge, in that level's pixels.
            width: The width, in that level's pixels.
            height: The height, in that level's pixels.

        Returns:
            A uint8 RGB array of shape (height, width, 3). Unscanned areas are white.

        Raises:
            DamagedRegionError: Only this region cannot be decoded.
            FailedError: Any other read error.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the slide's files, connections and caches."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
