"""Identifies label, macro and overview photographs by their metadata. `auxiliary` does so by their pixels."""

import re

from grading.slide import Spacing

_IMAGE_TYPES = "label|macro|overview|thumbnail|preview"
# Series names of Bio-Formats and scanners: "label image", "Macro", "slide.vsi [20x overview]".
_NAME_PATTERN = re.compile(rf"(^|[\s\[])({_IMAGE_TYPES})( mask)?( image)?\]?\s*$", re.I)
_DESCRIPTION_PATTERN = re.compile(rf"(^|\n|<ImageType>)({_IMAGE_TYPES})(\b|_image\b)", re.I)
_MAX_SIDE_PX = 8192
_MIN_SPACING_UM = 2.5


def is_photograph(series_name: str, size_px: tuple[int, int], spacing: Spacing | None) -> bool:
    """Return whether `series_name` denotes a photograph. A large image with a fine `spacing` is always a scan."""
    is_coarse = spacing is None or spacing.x_um >= _MIN_SPACING_UM
    return (max(size_px) <= _MAX_SIDE_PX or is_coarse) and bool(_NAME_PATTERN.search(series_name))


def is_photograph_description(tiff_description: str) -> bool:
    return bool(_DESCRIPTION_PATTERN.search(tiff_description))
