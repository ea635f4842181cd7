"""The types of the reader plugin API (entry point group `slidegrade.readers`)."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from grading.slide import Slide


@dataclass(frozen=True)
class Request:
    """Specifies which image of a file `Reader.open` must return.

    Attributes:
        series: The Bio-Formats series index, or None for the file's only scan. A reader must raise
            RefusedError for an index that it cannot map to an image.
        crop_to_bounds: Whether the origin is the corner of the scanned area instead of the glass.
    """

    series: int | None = None
    crop_to_bounds: bool = True


@dataclass(frozen=True)
class Reader:
    """A slide format, registered as an entry point in the `slidegrade.readers` group.

    Listing a directory imports every reader's module, so import large libraries inside `open`.

    Attributes:
        suffixes: The file suffixes that are listed as slides, in lower case and with the dot.
        open: Called as `open(path, request)`. Returns the slide, or None to pass the file to the next reader.
            It must check the content, because it may also be called for other suffixes.
        companions: Called as `companions(path)`. Returns the other files and directories that belong to
            the slide. They are not listed as slides.
        priority: Among the readers of a suffix, the highest is tried first. Built-in readers are negative.

    Example:
        >>> reader = Reader(suffixes=(".kfb",), open=open_kfb)
    """

    suffixes: tuple[str, ...]
    open: Callable[[Path, Request], Slide | None]
    companions: Callable[[Path], list[Path]] = lambda _: []
    priority: int = 0
