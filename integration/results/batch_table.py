"""`batch.csv`, beside the result directories of a target."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path

from grading.files.atomic import remove_empty_directories
from grading.files.ownership import generate_variants
from grading.files.permissions import Readers
from integration.repository import RESULTS_FOLDER
from integration.results.directory import RESULT_FILE
from integration.results.slide_result import SlideResult
from integration.results.table_files import get_table_files, parse_rows, write_tables
from integration.targets import Listing

_NAME = "batch.csv"
_COLUMNS = [field.name for field in fields(SlideResult)]


def get_path(listing: Listing, model: str) -> Path:
    return _get_common_root(listing) / model / _NAME


def write_table(path: Path, results: Sequence[SlideResult], readers: Readers) -> Path:
    """Write to `path` or, if that is protected, to `batch.new.csv`. Return the path that was written."""
    files = get_table_files(path, _COLUMNS)
    candidates = chain([path], generate_variants(path, "new"))
    path = next(candidate for candidate in candidates if not files.find_protected([candidate.name]))
    rows = [{**vars(result), "notes": "; ".join(result.notes)} for result in results]
    write_tables(files, {path.name: (_COLUMNS, rows)}, readers)
    return path


def record_table_checksum(path: Path) -> None:
    """Record the checksum of a version 1 table that agrees with its results. Call before those change."""
    with contextlib.suppress(OSError, ValueError, LookupError):
        files = get_table_files(path, _COLUMNS)
        is_candidate = not files.has_checksum(path.name) and not files.find_protected([path.name])
        if is_candidate and all(_matches_result(path, row) for row in parse_rows(path.read_bytes())):
            files.record_checksums([path.name])


def find_tables(listing: Listing) -> list[Path]:
    """Return the table path of each model, including those of earlier calls on a part of the target."""
    return [directory / _NAME for root in get_all_roots(listing) for directory in root.glob("*/")]


def remove_tables(listing: Listing, models: Sequence[str], *, include_orphans: bool) -> None:
    """Remove the unedited tables of `models`, and the temporary and lock files of all models' tables.

    `include_orphans` adds the tables of models that have no result directory left, as after a killed `clean`.
    """
    for path in find_tables(listing):
        files = replace(get_table_files(path, _COLUMNS), is_unedited=lambda _: False)
        names = [path.name, *(variant.name for variant in path.parent.glob("batch.new*.csv"))]
        is_orphan = include_orphans and files.has_checksum(_NAME) and not any(path.parent.glob("*/"))
        is_selected = is_orphan or path.parent.name in models
        files.remove_files(names if is_selected else [])
        if is_selected or path.parents[1].name == RESULTS_FOLDER:
            remove_empty_directories(path.parent)
    for root in get_all_roots(listing):
        if root.name == RESULTS_FOLDER:
            remove_empty_directories(root)


def _matches_result(table_path: Path, row: dict[str, str]) -> bool:
    if not row["files"]:
        return not (row["label"] or row["reviewed_label"] or row["positive_fraction"])
    moved = table_path.parent / Path(row["files"]).name
    stored = json.loads(((moved if moved.is_dir() else Path(row["files"])) / RESULT_FILE).read_bytes())
    stored["notes"] = "; ".join(stored["notes"])
    return all(
        row[name].removeprefix("'") == ("" if stored[name] is None else str(stored[name]))
        for name in stored.keys() & row.keys() - {"slide"}
        if (name, row[name]) != ("status", "skipped")
    )


def _get_roots(listing: Listing) -> set[Path]:
    repository = listing.repository
    return {repository.access.out or repository.results_root(entry) for entry in listing.entries}


def _get_common_root(listing: Listing) -> Path:
    roots = _get_roots(listing)
    return roots.pop() if len(roots) == 1 else Path(os.path.commonpath(list(roots))) / RESULTS_FOLDER


def get_all_roots(listing: Listing) -> frozenset[Path]:
    return frozenset((*_get_roots(listing), _get_common_root(listing)))
