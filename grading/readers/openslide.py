"""The reader for the scanner formats that OpenSlide supports, including DICOM."""

import re
from pathlib import Path, PureWindowsPath

from grading.readers.plugin import Reader, Request
from grading.slide import Slide

_HAMAMATSU_FILE_KEY = re.compile(r"^(?:ImageFile|MapFile|OptimisationFile|MacroImage)[^=\n]*=(.+?)\s*$", re.M)


def _open_scanner_file(path: Path, request: Request) -> Slide | None:
    from grading.readers.openslide_slide import open_with_openslide

    return open_with_openslide(path, request)


def _list_companions(path: Path) -> list[Path]:
    suffix = path.suffix.lower()
    if suffix == ".mrxs":
        return [path.with_suffix("")]
    if suffix in (".vms", ".vmu") and path.is_file():
        names = _HAMAMATSU_FILE_KEY.findall(path.read_text("utf-8", errors="replace"))
        return [path.parent / PureWindowsPath(name).name for name in names]
    return []


# DICOM files are listed by series, not by suffix.
reader = Reader(
    (".avs", ".bif", ".czi", ".mrxs", ".ndpi", ".scn", ".svslide", ".vms", ".vmu"),
    _open_scanner_file,
    _list_companions,
    priority=-2,
)
