"""Finds and opens slide files through the installed readers."""

from collections.abc import Callable, Iterator
from pathlib import Path

from grading import plugins
from grading.errors import FailedError, RefusedError
from grading.readers import dicom, zarr
from grading.readers.plugin import Reader, Request
from grading.readers.read_errors import make_truncation_error
from grading.slide import Slide

__all__ = ["Reader", "Request", "find_slides", "is_slide", "open_slide", "slide_files"]

# Unsupported formats are listed as slides, so that a batch reports them instead of omitting them.
_UNSUPPORTED_FORMATS = {
    ".ch5": "CellH5",
    ".czi": "Zeiss CZI",
    ".i2syntax": "Philips i2Syntax",
    ".ids": "Image Cytometry Standard",
    ".ims": "Imaris",
    ".kfb": "KFBIO",
    ".lif": "Leica LIF",
    ".mds": "Motic",
    ".mdsx": "Motic",
    ".nd2": "Nikon ND2",
    ".sdpc": "Sqray",
    ".tmap": "UNIC TMAP",
    ".v3draw": "Vaa3D",
    ".zvi": "Zeiss ZVI",
}


def open_slide(path: Path, *, series: int | None = None, crop_to_bounds: bool = True) -> Slide:
    """Open a slide with the first installed reader that accepts it.

    Args:
        path: A slide file, a DICOM directory or an OME-Zarr store.
        series: The Bio-Formats index of the image to open. None selects the file's only scan.
        crop_to_bounds: Whether the origin is the corner of the scanned area instead of the glass.

    Returns:
        The open slide, which the caller must close.

    Raises:
        RefusedError: The format or series is unsupported, or the image exceeds a size limit.
        FailedError: A file is missing, unreadable or truncated.

    Example:
        >>> with open_slide(Path("case-1.svs")) as slide:
        ...     pixels = slide.read(0, 0, 0, 256, 256)
    """
    try:
        return _open_with_readers(path, Request(series, crop_to_bounds))
    except OSError as error:
        raise FailedError(f"{error.filename or path} cannot be read: {error.strerror or error}") from error


def is_slide(path: Path) -> bool:
    """Return whether `find_slides` lists `path` as one slide, whether or not it can be opened."""
    if path.is_dir():
        return zarr.find_store(path) is not None or dicom.is_slide_directory(path, _has_slide_suffix)
    return path.is_file() and (_has_slide_suffix(path) or dicom.is_dicom(path))


def slide_files(path: Path) -> list[Path]:
    """List the files that make up one slide, for example to compute a fingerprint.

    Args:
        path: A slide file, a DICOM directory or an OME-Zarr store.

    Returns:
        The main file, then its existing companion files. For an OME-Zarr store, the metadata files and a
        bounded sample of the chunks.
    """
    if store := zarr.find_store(path):
        return zarr.sample_files(store)
    if path.is_dir():
        return dicom.list_files(path) or list_files_recursively(path)
    members = dicom.list_series_files(path) if dicom.is_dicom(path) else _list_companions(_follow_link(path))
    return [path, *(file for member in members if member != path for file in list_files_recursively(member))]


def find_slides(directory: Path, skip: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield each slide at or below `directory` once, sorted by name, without reading pixels.

    Subdirectories for which `skip` returns True are not searched.
    """
    return _walk_directory(directory, skip, set())


def _walk_directory(directory: Path, skip: Callable[[Path], bool], visited: set[Path]) -> Iterator[Path]:
    if directory.resolve() in visited:  # a symbolic link cycle
        return
    visited.add(directory.resolve())
    try:
        if is_slide(directory):
            yield directory
            return
        entries = _list_visible_entries(directory)
    except OSError as error:
        raise FailedError(f"{directory} cannot be listed: {error.strerror}") from error
    # Include dangling links, so that a slide on an unmounted share fails instead of being omitted.
    slides = {path for path in entries if _has_slide_suffix(path) and not path.is_dir()}
    companion_paths = {companion for path in slides for companion in _list_companions(path)}
    slides |= {files[0] for files in dicom.list_series(directory)}
    for path in entries:
        if path in companion_paths:
            continue
        if path in slides:
            yield path
        elif path.is_dir() and not skip(path):
            yield from _walk_directory(path, skip, visited)


def _open_with_readers(path: Path, request: Request) -> Slide:
    store = zarr.find_store(path)
    path = store or _follow_link(path)
    suffix = ".zarr" if store else path.suffix.lower()
    if path.is_dir() and not store and suffix not in _UNSUPPORTED_FORMATS:
        if not is_slide(path):
            raise RefusedError(f"{path.name} is a directory that does not contain exactly one DICOM slide")
        path = dicom.list_files(path)[0]
    if not path.is_dir() and _has_zeroed_header(path):
        raise make_truncation_error(path, "it is empty")
    readers = sorted(_load_readers(), key=lambda reader: (suffix not in reader.suffixes, -reader.priority))
    for reader in readers:
        # Try every reader, as files can be misnamed. An unsupported format may parse as a TIFF of its overview.
        is_candidate = suffix in reader.suffixes or suffix not in _UNSUPPORTED_FORMATS
        if is_candidate and (slide := reader.open(path, request)):
            return slide
    if suffix in _UNSUPPORTED_FORMATS:
        raise RefusedError(
            f"{path.name} is in a format that slidegrade cannot read ({_UNSUPPORTED_FORMATS[suffix]}). "
            "Convert it to OME-TIFF, or grade it through OMERO."
        )
    raise RefusedError(f"{path.name} is not a slide: no installed reader recognises its content")


def _follow_link(path: Path) -> Path:
    """Resolve a symbolic link step by step, until the slide's companion files exist in the same directory."""
    while path.is_symlink() and path.exists() and not all(map(Path.exists, _list_companions(path))):
        path = path.parent / path.readlink()
    return path


def _has_zeroed_header(path: Path) -> bool:
    with path.open("rb") as file:
        return not any(file.read(4096))


def _load_readers() -> list[Reader]:
    return list(plugins.load_all("readers").values())


def _find_readers_by_suffix(path: Path) -> list[Reader]:
    suffix = path.suffix.lower()
    return [reader for reader in _load_readers() if suffix in reader.suffixes]


def _has_slide_suffix(path: Path) -> bool:
    return path.suffix.lower() in _UNSUPPORTED_FORMATS or bool(_find_readers_by_suffix(path))


def _list_companions(path: Path) -> list[Path]:
    companions = {member for reader in _find_readers_by_suffix(path) for member in reader.companions(path)}
    return sorted(companions - {path})


def _list_visible_entries(directory: Path) -> list[Path]:
    # "@eaDir" contains the thumbnails that a Synology NAS generates for every image.
    return sorted(path for path in directory.iterdir() if not path.name.startswith((".", "@eaDir")))


def list_files_recursively(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the files below it that are not hidden, sorted by name."""
    if path.is_dir():
        return [file for entry in _list_visible_entries(path) for file in list_files_recursively(entry)]
    return [path] if path.exists() else []
