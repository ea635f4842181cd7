"""The reader for Aperio SVS, OME-TIFF and plain TIFF."""

import logging
from pathlib import Path

from grading.errors import SlidegradeError
from grading.readers import dicom
from grading.readers.plugin import Reader, Request
from grading.slide import Slide

_log = logging.getLogger(__name__)
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _open_tiff_file(path: Path, request: Request) -> Slide | None:
    if not has_tiff_signature(path):
        return None
    from grading.readers.tiff.layout import open_dicom_tiffs, open_tiff

    if not dicom.is_dicom(path):
        return open_tiff(path, request.series)
    path = dicom.follow_link(path)
    # The preamble of a DICOM file can make it a valid TIFF, which is then one level of a series.
    dicom.check_series(path)
    scan_paths = dicom.list_scan_files(path)
    if not has_tiff_signature(scan_paths[0]):
        return None
    return open_dicom_tiffs(path, list(filter(has_tiff_signature, scan_paths)), request.series)


def has_tiff_signature(path: Path) -> bool:
    """Return whether the file starts with a TIFF or BigTIFF signature, or is a truncated prefix of one."""
    with path.open("rb") as file:
        prefix = file.read(4)
    return any(signature.startswith(prefix) for signature in _SIGNATURES)


def _list_companions(path: Path) -> list[Path]:
    if not path.stem.lower().endswith(".ome"):
        return []
    from grading.readers.tiff.layout import list_ome_files

    try:
        return list_ome_files(path)
    except (SlidegradeError, OSError) as error:
        _log.debug("Cannot list the companion files of %s: %s", path, error)
        return []


reader = Reader(
    (".btf", ".qptiff", ".svs", ".tf2", ".tf8", ".tif", ".tiff"),
    _open_tiff_file,
    _list_companions,
    priority=-1,
)
