"""Parses pixel sizes from file metadata and converts them to µm."""

from grading.slide import Spacing

_MICROMETRES_PER_UNIT = {
    "pm": 1e-6,
    "Å": 1e-4,
    "nm": 1e-3,
    **dict.fromkeys(("\u00b5m", "\u03bcm", "\\u00B5m", "um", "micron", "microns"), 1.0),
    "mm": 1e3,
    "cm": 1e4,
    "in": 25_400.0,
    "inch": 25_400.0,
    "m": 1e6,
}


def parse_decimal(text: str | None) -> float | None:
    """Parse a number with a decimal point or a decimal comma. Return None if `text` is not a number."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return None


def convert_pixel_size(x: tuple[float | None, str], y: tuple[float | None, str]) -> Spacing | None:
    """Convert a (size, unit) pair for each axis to a spacing. Return None if it is unknown or implausible."""
    x_um, y_um = (
        size * _MICROMETRES_PER_UNIT[unit] if size and unit in _MICROMETRES_PER_UNIT else None
        for size, unit in (x, y)
    )
    return Spacing.plausible(x_um, y_um)


def convert_resolution(x: float, y: float, unit: str) -> Spacing | None:
    """Convert a resolution in pixels per `unit` to a spacing. Return None if it is unknown or implausible."""
    return convert_pixel_size((1 / x, unit), (1 / y, unit)) if x and y else None
