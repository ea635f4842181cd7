"""Cached directory listings, so that the cost per slide does not depend on the size of its directory."""

import logging
import mimetypes
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from grading.errors import UsageError
from grading.readers import find_slides
from integration.folder.annotation_files import AnnotationFile, group_files_by_slide
from integration.repository import RESULTS_FOLDER

TABLE_NAME = "slides.csv"

_RESULT_DIRECTORY_NAME = re.compile(r".+-[0-9a-f]{8}")
_RESULT_FILES = ("result.json", "regions.geojson", "tiles.csv", "tiles.npz", "heatmap.png")
_SYSTEM_DIRECTORIES = ("lost+found", "System Volume Information", "$RECYCLE.BIN", "#recycle")
_OTHER_FILE_SUFFIXES = (".geojson", ".ndpa", ".annotations", ".qpproj", ".qpdata", ".md", ".log")
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # of the coarsest file system

_log = logging.getLogger(__name__)

FileSignature = tuple[int, int, int] | None


def get_file_signature(path: Path | str) -> FileSignature:
    """Return the size, mtime and ctime of `path`, or None if it is missing or inaccessible."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_output_directory(directory: Path) -> bool:
    """Return whether `directory` holds results or a QuPath entry's data, whose images are not slides."""
    if directory.name == RESULTS_FOLDER:
        return True
    if (
        directory.name.isdigit()
        and directory.parent.name == "data"
        and any(directory.parent.parent.glob("*.qpproj"))
    ):
        return True
    # A directory of slides may contain a result.json or regions.geojson too.
    required_count = 1 if _RESULT_DIRECTORY_NAME.fullmatch(directory.name) else 3
    return sum(get_file_signature(directory / name) is not None for name in _RESULT_FILES) >= required_count


@dataclass(frozen=True)
class DirectoryListing:
    """The names in one directory, without hidden files."""

    path: Path
    signature: FileSignature
    is_signature_reliable: bool  # its mtime is old enough that any later change alters the signature
    names: list[str]
    table: Path | None

    @cached_property
    def annotation_files(self) -> Mapping[str, list[AnnotationFile]]:
        """The annotation files in this directory, by slide name."""
        return group_files_by_slide(self.path, self.names)


@dataclass(frozen=True)
class SlideListing:
    """The result of a recursive search for slides."""

    slides: dict[str, Path]  # by `DirectoryTree.get_real_path`
    directories: list[Path]  # all that were searched
    unreachable: dict[Path, str]  # directories that could not be searched, with the cause


class DirectoryTree:
    """Lists directories and slides. A method with `refresh=False` may return a cached result."""

    def __init__(self) -> None:
        self._directories: dict[Path, DirectoryListing] = {}
        self._listings: dict[Path, SlideListing] = {}
        self._real_paths: dict[Path, Path] = {}

    def list_target(self, root: Path) -> Iterator[Path]:
        """Yield the slides of the target directory `root`, and log a warning for each unreachable directory."""
        if not os.access(root, os.R_OK | os.X_OK):
            raise UsageError(f"Permission denied: cannot list {root}")
        if is_output_directory(root):
            return
        listing = self.list_slides(root, refresh=False)
        for path, cause in listing.unreachable.items():
            _log.warning("%s is left out: %s", path, cause)
        if not listing.slides and (project := next(root.glob("*.qpproj"), None)):
            raise UsageError(f"{root} holds no slide files. For its QuPath project, name {project}")
        yield from listing.slides.values()

    def list_slides(self, root: Path, *, refresh: bool) -> SlideListing:
        """Search `root` recursively for slides."""
        if not refresh and root in self._listings:
            return self._listings[root]
        listing = SlideListing({}, [root], {})

        def should_skip(directory: Path) -> bool:
            if directory.name != RESULTS_FOLDER and not os.access(directory, os.R_OK | os.X_OK):
                if directory.name not in _SYSTEM_DIRECTORIES:
                    listing.unreachable[directory] = "permission denied"
                return True
            if not (is_skipped := is_output_directory(directory)):
                listing.directories.append(directory)
            return is_skipped

        listing.slides.update((self.get_real_path(path), path) for path in find_slides(root, should_skip))
        for directory in listing.directories:
            for path, cause in _find_unmounted(directory):
                if self.get_real_path(path) not in listing.slides:
                    listing.unreachable[path] = cause
        self._listings[root] = listing
        return listing

    def resolve_directory(self, directory: Path) -> Path:
        if directory not in self._real_paths:
            self._real_paths[directory] = directory.resolve()
        return self._real_paths[directory]

    def get_real_path(self, slide: Path) -> str:
        """Resolve the directory of `slide` only: a link to a slide has its own results and annotations."""
        return str(self.resolve_directory(slide.parent) / slide.name)

    def read_directory(self, path: Path, *, refresh: bool) -> DirectoryListing:
        """List `path`. With `refresh`, the cached listing is used only if the signature is unchanged."""
        cached = self._directories.get(path)
        if cached and (
            not refresh or (cached.is_signature_reliable and cached.signature == get_file_signature(path))
        ):
            return cached
        signature = get_file_signature(path)
        is_signature_reliable = (
            signature is not None and time.time_ns() - signature[1] > _TIMESTAMP_RESOLUTION_NS
        )
        names = [name for name in os.listdir(path) if not name.startswith(".")]  # noqa: PTH208
        table = min((path / name for name in names if name.lower() == TABLE_NAME), default=None)
        self._directories[path] = DirectoryListing(path, signature, is_signature_reliable, names, table)
        return self._directories[path]

    def find_table(self, directory: Path, *, refresh: bool) -> Path | None:
        """Return the path of the slide table in `directory`, if it has one."""
        try:
            return self.read_directory(directory, refresh=refresh).table
        except PermissionError:  # a directory above the target may allow access by name only
            return directory / TABLE_NAME if get_file_signature(directory / TABLE_NAME) else None


def _find_unmounted(directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield the children of `directory` that look like a share that is not mounted, with the cause."""
    with os.scandir(directory) as children:
        paths = [Path(c.path) for c in children if c.is_symlink() or c.is_dir(follow_symlinks=False)]
    for path in paths:
        is_file_name = path.suffix.lower() in _OTHER_FILE_SUFFIXES or mimetypes.guess_type(path.name)[0]
        if path.name.startswith(".") or path.name == RESULTS_FOLDER or is_file_name:
            continue
        if get_file_signature(path) is None:
            yield path, "it cannot be reached, as when a share is not mounted"
        elif path.is_symlink() and path.is_dir() and os.access(path, os.R_OK) and not any(path.iterdir()):
            yield path, "it links to an empty directory, as when a share is not mounted"
