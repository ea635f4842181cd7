"""Size limits for image files, and constructors for the errors that all readers raise."""

from pathlib import Path

from grading.errors import FailedError, RefusedError

MAX_SIDE_PX = 1_000_000  # a double-width slide at 0.1 µm is 750,000 px long
MAX_SMALLEST_LEVEL_PX = 40_000_000_000  # 200,000 px square; the overview reads the entire level
MAX_SEGMENT_BYTES = 450_000_000  # a segment is decoded in one call: a PNG, a JPEG, a tile or a strip
MAX_SEGMENT_COUNT = 4_000_000  # tiles or strips in one level
MAX_PAGE_COUNT = 2_000
MAX_METADATA_BYTES = 32_000_000


def make_truncation_error(path: Path, detail: object) -> FailedError:
    """Return the retryable error for a file that may be an incomplete copy."""
    return FailedError(f"{path.name} is truncated or damaged ({detail}). It may still be being copied.")


def make_channel_count_error(path: Path, channel_count: int) -> RefusedError:
    """Return the error for an image that is not RGB."""
    cause = (
        "is greyscale" if channel_count == 1 else f"has {channel_count} channels, as fluorescence images do"
    )
    return RefusedError(f"Not brightfield H&E: {path.name} {cause}")


def make_plane_count_error(path: Path, plane_count: int) -> RefusedError:
    """Return the error for an image with more than one focal plane, time point or page."""
    return RefusedError(
        f"{path.name} contains {plane_count} focal planes, time points or pages. "
        "Export the one to grade as a separate file."
    )


def make_series_error(path: Path, series: int) -> RefusedError:
    """Return the error for a Bio-Formats `series` index that cannot be mapped to a scan."""
    return RefusedError(
        f"Series {series} of {path.name} is not its main scan, or cannot be distinguished from its label or overview. "
        "Add the file with QuPath's OpenSlide reader, or convert that series to OME-TIFF."
    )


def check_smallest_level(path: Path, width_px: int, height_px: int) -> None:
    """Raise RefusedError if the smallest level exceeds `MAX_SMALLEST_LEVEL_PX`."""
    if width_px * height_px > MAX_SMALLEST_LEVEL_PX:
        raise RefusedError(
            f"{path.name} has no level smaller than {width_px:,} x {height_px:,} px. Save it with a pyramid."
        )


def check_size(path: Path, width_px: int, height_px: int, segment_bytes: int = 0) -> None:
    """Raise RefusedError if a side exceeds `MAX_SIDE_PX`, or one decoded segment exceeds `MAX_SEGMENT_BYTES`."""
    description = f"{path.name} is {width_px:,} x {height_px:,} px"
    if not (0 < width_px <= MAX_SIDE_PX and 0 < height_px <= MAX_SIDE_PX):
        raise RefusedError(f"{description}; a side must be from 1 to {MAX_SIDE_PX:,} px")
    if segment_bytes > MAX_SEGMENT_BYTES:
        raise RefusedError(
            f"{description}, stored in segments of {segment_bytes // 10**6:,} MB; the limit is "
            f"{MAX_SEGMENT_BYTES // 10**6} MB. Save it as a tiled TIFF."
        )
