"""Repository for a slide file or a directory tree. It writes only to result directories."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from grading.errors import FailedError, RefusedError, SlidegradeError, UsageError
from grading.files.atomic import hold_lock, remove_empty_directories
from grading.files.permissions import Readers
from grading.readers import is_slide, open_slide, slide_files
from grading.readers.dicom import is_dicom
from grading.readers.units import parse_decimal
from grading.slide import Slide, Spacing
from integration.access import FALLBACK_MARKER_FILE, Access
from integration.files import content_fingerprint, find_nearest_existing, is_writable_directory
from integration.folder import regions_file
from integration.folder.annotation_files import list_files_inside
from integration.folder.related_slides import find_related_slides
from integration.folder.renames import ResultIndex, find_results_roots, get_directory_name
from integration.folder.slide_files import SlideFiles
from integration.folder.table_index import RowLookup, TableIndex
from integration.folder.tree import TABLE_NAME, get_file_signature
from integration.formats.geojson import FormatError
from integration.primitives.error_messages import convert_os_errors
from integration.primitives.metadata_keys import SPACING_KEYS
from integration.repository import (
    REGIONS_FILE,
    RESULTS_FOLDER,
    Change,
    Entry,
    RelatedSlide,
    Repository,
    Snapshot,
    VerdictTest,
    compute_digest,
    get_pixel_hash,
)
from integration.targets import get_metadata_value

_MAX_WRITE_ATTEMPTS = 5


class DirectoryRepository(Repository):
    """The slide file, or all slides under the directory, that `target` names. Entry ids are relative paths."""

    owns_regions_file = True

    def __init__(self, target: str, access: Access) -> None:
        super().__init__(access)
        path = Path(target)
        path = path.resolve() if path.is_dir() else path
        with convert_os_errors(path):
            if (
                is_dicom(path)
                and path.is_file()
                and len(slide_files(path)) > 1
                and is_slide(path.resolve().parent)
            ):
                path = path.resolve().parent  # a file of a DICOM directory selects the whole directory
            is_tree = path.is_dir() and not is_slide(path)
        # A symbolic link to a slide is not resolved: its annotations and results are next to the link.
        self._root = path if is_tree else path.parent.resolve()
        self._single_slide = None if is_tree else self._root / path.name
        # `_root` with symbolic links unresolved. Its ancestors may hold other slide tables.
        named_path = Path(os.path.abspath(target))  # noqa: PTH100
        self._named_root = next(
            (
                candidate
                for candidate in (named_path, *named_path.parents[:2])
                if candidate.resolve() == self._root
            ),
            self._root,
        )
        self._has_fallback = access.out is not None and (
            access.is_out_fallback or get_file_signature(access.out / FALLBACK_MARKER_FILE) is not None
        )
        self._index = TableIndex()
        self._shared_cache: dict[object, Any] | None = None
        self._result_indices: dict[object, ResultIndex] = {}
        self._models_by_root: dict[Path, list[str]] = {}

    def share_cache(self, cache: dict[object, Any]) -> None:
        self._shared_cache, self._index = cache, cache.setdefault(TableIndex, self._index)
        self._result_indices = cache.setdefault(ResultIndex, self._result_indices)

    def find_related_slides(self) -> Mapping[str, Sequence[RelatedSlide]]:
        slides = (
            [self._single_slide]
            if self._single_slide
            else self._index.tree.list_slides(self._root, refresh=False).slides.values()
        )
        tables = self._index.find_tables(self._named_root, self._named_root, slides, refresh=False)
        scopes = {table.parent for table, _ in tables} | (set() if self._single_slide else {self._root})
        cache = {} if self._shared_cache is None else self._shared_cache
        related = {}
        for scope in sorted(scope for scope in scopes if scopes.isdisjoint(scope.parents)):
            is_target = scope == self._root and not self._single_slide
            if (key := f"{scope.as_uri()}#{is_target}") not in cache:
                cache[key] = tuple(find_related_slides(self._index, scope, is_target))
            related[key] = cache[key]
        return related

    def entries(self) -> Iterator[Entry]:
        self._models_by_root.clear()
        if self._shared_cache is None:
            self._index, self._result_indices = TableIndex(), {}
        try:
            for path in (
                [self._single_slide] if self._single_slide else self._index.tree.list_target(self._root)
            ):
                yield self._find_slide_files(path, refresh=False).build_entry()
        except OSError as error:
            raise UsageError(f"{error.filename} cannot be listed: {error.strerror}") from error

    def entry(self, entry_id: str) -> Entry:
        path = self._get_slide_path(entry_id)
        with convert_os_errors(path):
            path.stat()
            return self._find_slide_files(path, refresh=True).build_entry()

    def fingerprint(self, entry: Entry) -> str:
        path = self._get_slide_path(entry.id)
        with convert_os_errors(path):
            pixel_hash, spacing = content_fingerprint(*slide_files(path)), self._read_table_spacing(path)
        if spacing is None:
            return pixel_hash
        return f"{pixel_hash}@{spacing.x_um}" + (f"x{spacing.y_um}" if spacing.y_um != spacing.x_um else "")

    def open(self, entry: Entry) -> Slide:
        path = self._get_slide_path(entry.id)
        with convert_os_errors(path):
            spacing = self._read_table_spacing(path)
            slide = open_slide(path)
        if spacing:
            slide.spacing = spacing
        return slide

    def read_header_spacing(self, entry: Entry) -> Spacing | None:
        path = self._get_slide_path(entry.id)
        with suppress(SlidegradeError, OSError):  # reported if the pixels are needed
            if self._read_table_spacing(path) is None:
                with open_slide(path) as slide:
                    return slide.spacing
        return None

    def read(self, entry: Entry) -> Snapshot:
        path = self._get_slide_path(entry.id)
        with convert_os_errors(path):
            files = self._find_slide_files(path, refresh=True)
        return files.build_snapshot(files.load_annotations())

    def update(self, entry: Entry, decide: Callable[[Snapshot], Change | None]) -> Sequence[str]:
        path = self._get_slide_path(entry.id)
        with convert_os_errors(path), self.lock_results(entry):
            return self._decide_and_apply(entry, decide)

    @contextmanager
    def lock_results(self, entry: Entry) -> Iterator[None]:
        """Hold the inter-process lock of all result directories of `entry`."""
        lock_path = self._get_lock_path(entry)
        with hold_lock(lock_path):
            yield
        if lock_path.parent != self.access.out:
            remove_empty_directories(lock_path.parent)

    def adopt_results(self, entry: Entry, fingerprint: str, has_verdicts: VerdictTest) -> bool:
        locations = self._list_locations(self._get_slide_path(entry.id), entry.uri)
        return any(
            self._adopt_results_in(root, name, entry, fingerprint, has_verdicts)
            for root, name in locations
            if not self._has_fallback or is_writable_directory(root)
        )

    def _adopt_results_in(
        self, root: Path, name: str, entry: Entry, fingerprint: str, has_verdicts: VerdictTest
    ) -> bool:
        path = self._get_slide_path(entry.id)
        with convert_os_errors(path):
            adopted = self._get_result_index(root).adopt(
                path, get_pixel_hash(fingerprint), root, name, has_verdicts
            )
            for directory in adopted or ():
                # `read` reports a damaged file.
                with self.lock_results(entry), suppress(FormatError):
                    stored = regions_file.RegionsFile.load(directory, directory.parent.name)
                    if stored.record:
                        replace(stored, slide=self._get_slide_reference(entry, directory)).save()
        return adopted is not None

    def read_renamed(self, entry: Entry, has_verdicts: VerdictTest) -> Snapshot | None:
        path = self._get_slide_path(entry.id)
        with convert_os_errors(path):
            indices = (self._get_result_index(root) for root, _ in self._list_locations(path, entry.uri))
            found = (index.find_former_directories(path, has_verdicts) for index in indices)
            if not (directories := next(filter(None, found), None)):
                return None
            files = replace(self._find_slide_files(path, refresh=True), result_directories=directories)
        return files.build_snapshot(files.load_annotations())

    def get_readers(self, entry: Entry) -> Readers:
        paths = [self._get_slide_path(entry.id)]
        with suppress(SlidegradeError, OSError):  # reported when the slide is opened
            paths += slide_files(paths[0])
        return Readers.from_files(paths)

    def remove_leftovers(self, entry: Entry) -> None:
        if self._get_lock_path(entry).exists():
            self.update(entry, lambda _: None)

    def results_root(self, entry: Entry) -> Path:
        return self._get_slide_path(entry.id).parent / RESULTS_FOLDER

    def get_result_directory(self, entry: Entry, model: str) -> Path:
        directories = self.list_result_directories(entry, model)
        if not self._has_fallback:
            return directories[0]
        adjacent, fallback = directories
        for directory in (fallback, adjacent):
            if get_file_signature(directory / REGIONS_FILE):
                return directory
        return adjacent if is_writable_directory(adjacent) and not fallback.is_dir() else fallback

    def list_result_directories(self, entry: Entry, model: str) -> list[Path]:
        """Return the possible result directories: one, or the one next to the slide and then its fallback."""
        locations = self._list_locations(self._get_slide_path(entry.id), entry.uri)
        return [root / model / name for root, name in locations]

    def list_exported_runs(self, entry: Entry) -> set[str]:
        """Return the IDs of the runs whose regions a user exported to an annotation file of `entry`."""
        stored = self._find_slide_files(self._get_slide_path(entry.id), refresh=True).load_annotations()
        return {a.mark.run for annotations in stored.user_files.values() for a in annotations if a.mark}

    def check_writable(self, entry: Entry) -> None:
        ancestor = find_nearest_existing(self.access.out or self.results_root(entry))
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
            raise FailedError(f"Results cannot be written to {ancestor}. Name another directory with --out")

    def _decide_and_apply(self, entry: Entry, decide: Callable[[Snapshot], Change | None]) -> Sequence[str]:
        """Apply the change from `decide`. Viewers take no lock, so `decide` is called again if a file changed."""
        path = self._get_slide_path(entry.id)
        for _ in range(_MAX_WRITE_ATTEMPTS):
            files = self._find_slide_files(path, refresh=True)
            stored = files.load_annotations()
            if (change := decide(files.build_snapshot(stored))) is None:
                return []
            if self._find_slide_files(path, refresh=True) == files:
                directory = self.get_result_directory(entry, change.model)
                notes = stored.apply(change, directory, self._get_slide_reference(entry, directory))
                remove_empty_directories(directory, directory.parent)
                return notes
        raise FailedError(
            f"The files of {entry.name} changed during each of {_MAX_WRITE_ATTEMPTS} attempts to write"
        )

    def _get_result_index(self, root: Path) -> ResultIndex:
        out, is_recursive = root if root == self.access.out else None, self._single_slide is None
        if (key := out or (self._root, is_recursive)) not in self._result_indices:
            roots = [out] if out else find_results_roots(self._root, is_recursive)
            self._result_indices[key] = ResultIndex(roots, is_out=out is not None)
        return self._result_indices[key]

    def _get_slide_reference(self, entry: Entry, directory: Path) -> str:
        return entry.uri if directory.parents[1] == self.access.out else self._get_slide_path(entry.id).name

    def _get_lock_path(self, entry: Entry) -> Path:
        locations = self._list_locations(self._get_slide_path(entry.id), entry.uri)
        root, name = locations[-1 if self._has_fallback and not is_writable_directory(locations[0][0]) else 0]
        return root / f".{name}.lock"

    def _get_slide_path(self, entry_id: str) -> Path:
        relative = Path(entry_id)
        if relative.anchor or ".." in relative.parts:
            raise FailedError(f"{entry_id} is not inside {self._root}")
        return self._root / relative

    def _find_row(self, path: Path, *, refresh: bool) -> RowLookup:
        named_path = self._named_root.joinpath(*path.parts[len(self._root.parts) :])
        return self._index.find_row(self._named_root, named_path, refresh=refresh)

    def _read_table_spacing(self, path: Path) -> Spacing | None:
        row_lookup = self._find_row(path, refresh=True)
        if row_lookup.hides_spacing:
            raise FailedError(f"{row_lookup.error}. The table may hold this slide's pixel size")
        if not (row := row_lookup.row):
            return None
        both, x, y = (get_metadata_value(row.metadata, key) for key in SPACING_KEYS)
        if not ((x_text := both or x or y) and (y_text := both or y or x)):
            return None
        if spacing := Spacing.plausible(parse_decimal(x_text), parse_decimal(y_text)):
            return spacing
        text = " × ".join(dict.fromkeys((x_text, y_text)))
        raise RefusedError(
            f"{TABLE_NAME}, line {row.line}: mpp is '{text}', which is not a pixel size in µm such as 0.25"
        )

    def _list_locations(self, path: Path, uri: str) -> list[tuple[Path, str]]:
        """Return each (results root, directory name) of the slide at `path`. They do not depend on the target."""
        locations = [(self.access.out, get_directory_name(path, uri))] if self.access.out else []
        if self._has_fallback or not locations:
            locations.insert(0, (path.with_name(RESULTS_FOLDER), get_directory_name(path, None)))
        return locations

    def _find_slide_files(self, path: Path, *, refresh: bool) -> SlideFiles:
        listing = self._index.tree.read_directory(path.parent, refresh=refresh)
        uri = Path(self._index.tree.get_real_path(path)).as_uri()
        annotation_files = listing.annotation_files.get(path.name, [])
        try:
            pixel_files = slide_files(path)
            if pixel_files != [path] and path.is_dir():
                annotation_files = annotation_files + list_files_inside(path)
        except (OSError, SlidegradeError):
            pixel_files = [path]  # the error is reported when the slide is opened, not during a listing
        directories, result_signatures = {}, dict[str, tuple[int, ...]]()
        for root, name in self._list_locations(path, uri):  # a result in the fallback takes precedence
            if refresh or root not in self._models_by_root:
                self._models_by_root[root] = _list_subdirectories(root, self._has_fallback)
            for model in self._models_by_root[root]:
                if signature := get_file_signature(f"{root}/{model}/{name}/{REGIONS_FILE}"):
                    directories[model] = root.joinpath(model, name)
                    result_signatures[model] = (*result_signatures.get(model, ()), *signature)
        row_lookup = self._find_row(path, refresh=refresh)
        revision = compute_digest(
            [get_file_signature(file) for file in pixel_files],
            [(file, get_file_signature(f"{path.parent}/{file.name}")) for file in annotation_files],
            result_signatures,
            row_lookup.row and (row_lookup.row.metadata, row_lookup.row.tags),
            row_lookup.error,
        )
        entry_id = "/".join(path.parts[len(self._root.parts) :])
        return SlideFiles(entry_id, path, uri, annotation_files, directories, row_lookup, revision)


def _list_subdirectories(directory: Path, may_be_unreadable: bool) -> list[str]:
    try:
        with os.scandir(directory) as children:
            return sorted(child.name for child in children if child.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError:
        if may_be_unreadable:  # another user's private results
            return []
        raise
