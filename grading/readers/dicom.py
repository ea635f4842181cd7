"""Groups DICOM files into slides: the files of one series are the levels and photographs of one scan."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from grading.errors import RefusedError
from grading.readers.read_errors import MAX_SEGMENT_COUNT, make_truncation_error
from grading.readers.units import convert_pixel_size
from grading.slide import Spacing

_log = logging.getLogger(__name__)
_SUFFIXES = (".dcm", ".dicom")
_WHOLE_SLIDE_CLASS_UID = "1.2.840.10008.5.1.4.1.1.77.1.6"
_LAST_PARSED_TAG = 0x00280100  # Bits Allocated; the large per-frame sequences follow it
_END_OF_FRAMES = b"\xfe\xff\xdd\xe0\0\0\0\0"
_TAIL_BYTES = 4096  # padding may follow the frames
_PADDING_ELEMENT = b"\xfc\xff\xfc\xffOB\0\0"
_MAX_PADDING_BYTES = 16 * MAX_SEGMENT_COUNT + _TAIL_BYTES  # large enough for the tile offsets of a TIFF


@dataclass(frozen=True)
class _DicomHeader:
    series_uid: str
    is_slide: bool
    raw_bytes: int | None  # the size of the pixel data, or None if it is compressed
    image_type: tuple[str, ...]


def is_dicom(path: Path) -> bool:
    """Return whether `path` has a DICOM suffix, or has no alphabetic suffix and the DICOM signature."""
    if path.suffix.lower() in _SUFFIXES:
        return not path.is_dir()
    # Archives name files by their UID, or without a suffix.
    if (
        (path.suffix and not path.suffix[1:].isdigit())
        or path.name.upper() == "DICOMDIR"
        or not path.is_file()
    ):
        return False
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except PermissionError:
        return False


def list_files(directory: Path) -> list[Path]:
    """Return the DICOM files in `directory`, largest first, so that the full-resolution level is first."""
    files = [path for path in directory.iterdir() if not path.name.startswith(".") and is_dicom(path)]
    return sorted((path for path in files if path.exists()), key=lambda path: (-path.stat().st_size, path))


def list_series(directory: Path) -> list[list[Path]]:
    """Return the DICOM files in `directory`, grouped by series."""
    groups: dict[str, list[Path]] = {}
    headerless_paths = []
    for path in list_files(directory):
        if header := _get_header(path):
            groups.setdefault(header.series_uid, []).append(path)
        else:
            headerless_paths.append(path)
    # If there is only one series, a file without a header is probably an incomplete copy of one of its files.
    if len(groups) == 1:
        return [[*groups.popitem()[1], *headerless_paths]]
    return [*groups.values(), *([path] for path in headerless_paths)]


def list_series_files(path: Path) -> list[Path]:
    """Return the files in the directory of `path` that belong to its series."""
    return next((files for files in list_series(path.parent) if path in files), [path])


def follow_link(path: Path) -> Path:
    """Return the target of the link `path` if no other file of its series is in the link's directory."""
    if path.is_symlink() and len(list_series_files(path)) == 1 and is_dicom(target := path.resolve()):
        return target
    return path


def list_scan_files(path: Path) -> list[Path]:
    """Return the files of the series without its photographs, the largest first."""
    image_types = {
        file: header.image_type for file in list_series_files(path) if (header := _get_header(file))
    }
    volumes = [file for file, image_type in image_types.items() if "VOLUME" in image_type]
    # Bio-Formats writes a scan without a pyramid as OVERVIEW.
    if files := volumes or [file for file, image_type in image_types.items() if "LABEL" not in image_type]:
        return files
    raise RefusedError(f"{path.name} is a label photograph, not a scan")


def read_spacing(path: Path) -> Spacing | None:
    """Return the PixelSpacing of the shared functional groups, or None if it is missing or implausible."""
    from pydicom import dcmread

    dataset = dcmread(path, stop_before_pixels=True, specific_tags=["SharedFunctionalGroupsSequence"])
    try:
        y_mm, x_mm = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
        return convert_pixel_size((float(x_mm), "mm"), (float(y_mm), "mm"))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def is_slide_directory(directory: Path, is_other_slide: Callable[[Path], bool]) -> bool:
    """Return whether `directory` contains exactly one DICOM series and no other slide."""
    if len(list_series(directory)) != 1:
        return False
    other_paths = (
        path for path in directory.rglob("[!.]*") if path.parent != directory or not is_dicom(path)
    )
    return not any(
        is_other_slide(path) or is_dicom(path) for path in other_paths if not _is_in_result_directory(path)
    )


def _is_in_result_directory(path: Path) -> bool:
    """Return whether `path` is one of slidegrade's outputs, such as a heat map, which is not a slide."""
    return path.with_name("result.json").exists()


def check_series(path: Path) -> None:
    """Raise FailedError if a file of the series is truncated. OpenSlide would silently omit that level."""
    for file in list_series_files(path):
        if (header := _get_header(file)) is None:
            raise make_truncation_error(file, "it has no DICOM header")
        if not header.is_slide:
            if file == path:
                raise RefusedError(f"{path.name} is DICOM, but not a whole-slide image")
            continue
        if not (
            _has_end_of_frames(file) if header.raw_bytes is None else file.stat().st_size > header.raw_bytes
        ):
            raise make_truncation_error(file, "its pixel data is incomplete")


def _has_end_of_frames(path: Path) -> bool:
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, size - _TAIL_BYTES))
        if _END_OF_FRAMES in file.read():
            return True
        file.seek(max(0, size - _MAX_PADDING_BYTES))
        _, marker, padding = file.read().rpartition(_END_OF_FRAMES + _PADDING_ELEMENT)
    return bool(marker) and len(padding) >= 4 + int.from_bytes(padding[:4], "little")


def _get_header(path: Path) -> _DicomHeader | None:
    file_stat = path.stat()
    return _read_header(path, (file_stat.st_size, file_stat.st_mtime_ns))


@lru_cache(maxsize=65536)
def _read_header(path: Path, cache_key: tuple[int, int]) -> _DicomHeader | None:
    from pydicom.filereader import read_partial

    try:
        with path.open("rb") as file:
            dataset = read_partial(file, stop_when=lambda tag, *_: tag > _LAST_PARSED_TAG)
        is_slide = dataset.SOPClassUID == _WHOLE_SLIDE_CLASS_UID
        raw_bytes = None
        if is_slide and not dataset.file_meta.TransferSyntaxUID.is_encapsulated:
            frame_count = int(dataset.get("NumberOfFrames", 1))
            raw_bytes = dataset.Rows * dataset.Columns * dataset.SamplesPerPixel * frame_count
        image_type = tuple(dataset.get("ImageType") or ())
        return _DicomHeader(str(dataset.SeriesInstanceUID), is_slide, raw_bytes, image_type)
    except Exception as error:  # pydicom raises many exception types for a corrupt header
        _log.debug("Cannot parse the DICOM header of %s: %r", path, error)
        return None
