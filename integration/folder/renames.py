"""Finds the result directories that a scan had before its file was renamed or moved."""

import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from grading.errors import FailedError, SlidegradeError
from grading.readers import is_slide, open_slide, slide_files
from grading.tissue.overview import read_overview
from integration.files import content_fingerprint
from integration.folder.annotation_files import group_files_by_slide, read_annotation_file
from integration.folder.regions_file import read_record_copy
from integration.formats.geojson import FormatError
from integration.record import RunRecord
from integration.repository import RESULTS_FOLDER, Snapshot, VerdictTest, build_directory_name, get_pixel_hash
from integration.scan_identity import are_thumbnails_similar, encode_thumbnail


@dataclass(frozen=True)
class StoredResult:
    """A result directory with its run record."""

    directory: Path
    record: RunRecord
    slide_path: Path | None  # the slide's last known path, if any

    @property
    def pixel_hash(self) -> str:
        return get_pixel_hash(self.record.origin.fingerprint)


def get_directory_name(slide_path: Path, uri: str | None) -> str:
    """Return the name of a slide's result directories. `uri` is given only under `--out`."""
    name = unicodedata.normalize("NFC", slide_path.name)  # a copy through macOS may encode accents anew
    return build_directory_name(name, uri or name)


def find_results_roots(directory: Path, is_recursive: bool) -> Iterator[Path]:
    """Yield the results roots in `directory`, above it and, if `is_recursive`, below it."""
    yield from (parent / RESULTS_FOLDER for parent in directory.parents)
    for path, subdirectories, _ in directory.walk():
        yield path / RESULTS_FOLDER
        searched = [name for name in subdirectories if is_recursive and name != RESULTS_FOLDER]
        subdirectories[:] = [
            name for name in searched if not name.startswith(".") and not is_slide(path / name)
        ]


class ResultIndex:
    """Index of the results under `results_roots`, by pixel hash and by slide size."""

    def __init__(self, results_roots: Iterable[Path], is_out: bool) -> None:
        self._by_pixel_hash: dict[str, list[StoredResult]] = defaultdict(list)
        self._orphans_by_size: dict[tuple[int, int], list[StoredResult]] = defaultdict(list)
        self._pixel_hashes: dict[Path, str | None] = {}
        self._by_directory: dict[Path, StoredResult] = {}
        for root in results_roots:
            for result in _read_results(root, is_out):
                self._add_result(result)

    def find_former_directories(self, slide_path: Path, has_verdicts: VerdictTest) -> dict[str, Path]:
        """Return this scan's result directories under former names, by model. Nothing is moved."""
        if not (any(self._orphans_by_size.values()) and (pixel_hash := self._hash_slide(slide_path))):
            return {}
        orphans = self._select_orphans(slide_path, pixel_hash, has_verdicts)
        return {model: orphan.directory for model, orphan in orphans.items()}

    def adopt(
        self, slide_path: Path, pixel_hash: str, root: Path, name: str, has_verdicts: VerdictTest
    ) -> list[Path] | None:
        """Move this scan's orphaned results to `root/MODEL/name`, and return those paths; None if nothing moved."""
        orphans = self._select_orphans(slide_path, pixel_hash, has_verdicts)
        has_moved = False
        for directory in root.glob(f"*/{name}"):
            result = self._by_directory.get(directory)
            if result and (result.record.model in orphans or self._was_renamed(result, slide_path)):
                self._move_aside(result)
                has_moved = True
        adopted = []
        for model, orphan in orphans.items():
            if not (destination := root / model / name).exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                adopted.append(orphan.directory.rename(destination))
                del self._by_directory[orphan.directory]
        return adopted if adopted or has_moved else None

    def _add_result(self, result: StoredResult) -> None:
        self._by_directory[result.directory] = result
        self._by_pixel_hash[result.pixel_hash].append(result)
        if not (result.slide_path and os.path.lexists(result.slide_path)):
            grid = result.record.origin.grid
            self._orphans_by_size[grid.width_px, grid.height_px].append(result)

    def _is_current(self, result: StoredResult) -> bool:
        return self._by_directory.get(result.directory) is result and result.directory.is_dir()

    def _select_orphans(
        self, slide_path: Path, pixel_hash: str, has_verdicts: VerdictTest
    ) -> dict[str, StoredResult]:
        orphans = {result.record.model: result for result in self._find_orphans(slide_path, pixel_hash)}
        for orphan in orphans.values():
            _require_annotation_files_moved(orphan, slide_path, has_verdicts)
        return orphans

    def _find_orphans(self, slide_path: Path, pixel_hash: str) -> list[StoredResult]:
        """Return the results with this scan's pixels, except those of a copy that still exists."""
        orphans = self._by_pixel_hash[pixel_hash] = [
            result
            for result in filter(self._is_current, self._by_pixel_hash[pixel_hash])
            if not (result.slide_path and self._hash_slide(result.slide_path) == pixel_hash)
        ]
        if orphans or not self._orphans_by_size:
            return orphans
        # De-identification often changes a file's name and its header together.
        with suppress(SlidegradeError), open_slide(slide_path) as slide:
            same_size = self._orphans_by_size[slide.width_px, slide.height_px]
            if candidates := [
                result for result in same_size if result.record.origin.thumbnail and self._is_current(result)
            ]:
                thumbnail = encode_thumbnail(
                    read_overview(slide, candidates[0].record.origin.grid.spacing).pixels
                )
                return [
                    result
                    for result in candidates
                    if are_thumbnails_similar(result.record.origin.thumbnail or "", thumbnail)
                ]
        return []

    def _was_renamed(self, result: StoredResult, slide_path: Path) -> bool:
        """Return whether the scan of `result` now has another name next to `slide_path`. A rename sets the ctime."""
        return any(
            path != slide_path
            and os.lstat(path).st_ctime >= result.record.time.timestamp()
            and is_slide(path)
            and self._hash_slide(path) == result.pixel_hash
            for path in slide_path.parent.iterdir()
        )

    def _move_aside(self, result: StoredResult) -> None:
        """Free the directory name of a result whose slide's name now belongs to another scan."""
        del self._by_directory[result.directory]
        directory = result.directory.with_name(build_directory_name("renamed", result.record.run))
        self._add_result(replace(result, directory=result.directory.rename(directory)))

    def _hash_slide(self, path: Path) -> str | None:
        if path not in self._pixel_hashes:
            self._pixel_hashes[path] = None
            with suppress(OSError, SlidegradeError):
                self._pixel_hashes[path] = content_fingerprint(*slide_files(path))
        return self._pixel_hashes[path]


def _read_results(root: Path, is_out: bool) -> Iterator[StoredResult]:
    with suppress(OSError):
        directories = list(root.glob("*/*/"))
        slides = root.parent.iterdir() if directories and not is_out else ()
        slides_by_directory_name = {get_directory_name(path, None): path for path in slides}
        for directory in directories:
            record, slide = read_record_copy(directory)
            if record and not is_out:
                name = slide or _read_version1_name(directory)
                former_path = root.parent / Path(name).name if name else None
                yield StoredResult(
                    directory, record, slides_by_directory_name.get(directory.name) or former_path
                )
            elif record and slide:  # without its slide's URI, a result under --out may be another target's
                yield StoredResult(directory, record, Path(url2pathname(urlsplit(slide).path)))


def _read_version1_name(directory: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((directory / "result.json").read_bytes())["slide"])
    return None


def _require_annotation_files_moved(
    orphan: StoredResult, slide_path: Path, has_verdicts: VerdictTest
) -> None:
    """Raise FailedError if verdicts were left behind in an annotation file with the slide's former name."""
    if (
        not (former_path := orphan.slide_path)
        or os.path.lexists(former_path)
        or not former_path.parent.is_dir()
    ):
        return
    prefix = former_path.name.partition(".")[0].casefold()
    names = [name for name in os.listdir(former_path.parent) if name.casefold().startswith(prefix)]  # noqa: PTH208
    files = group_files_by_slide(
        former_path.parent, [*names, former_path.name], assumed_slide=former_path.name
    )
    # After a change of letter case or extension alone, the files still belong to the slide.
    current_files = (
        group_files_by_slide(slide_path.parent, names) if former_path.parent == slide_path.parent else {}
    )
    current_names = {file.name for file in current_files.get(slide_path.name, [])}
    for file in files.get(former_path.name, []):
        if file.name in current_names:
            continue
        try:
            annotations = read_annotation_file(former_path, file) or []
        except (FormatError, OSError):
            continue
        if any(a.mark for a in annotations) or has_verdicts(Snapshot(tuple(annotations)), orphan.record):
            raise FailedError(
                f"{slide_path.name} was {former_path.name}, and {former_path.with_name(file.name)} "
                "holds verdicts on it. Rename or move that file to match the slide, or remove it"
            )
