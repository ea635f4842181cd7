"""The checks of `slidegrade doctor` for a QuPath project. They modify no file."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from grading.errors import FailedError, RefusedError
from integration.qupath import locations
from integration.qupath.builders import parse_builder
from integration.qupath.concurrent_files import get_file_signature
from integration.qupath.data_file import CELL, TILE
from integration.qupath.entry_directory import EntryDirectory, LoadedDataFile
from integration.qupath.installed.pipe import Fields
from integration.qupath.installed.process import (
    OPEN_TIMEOUT_S,
    InstalledQuPath,
    QuPathError,
    QuPathUnavailableError,
)
from integration.qupath.project import ProjectEntry
from integration.qupath.stored_annotations import QuPathAnnotations, get_record_key
from integration.qupath.stream.values import StreamError
from integration.repository import Annotation, Finding, key_prefix

_MAX_REPORTED_DIFFERENCES = 3

_TOLERANCE_PX = 1.0  # QuPath and slidegrade approximate an ellipse differently
_TOLERANCE_PX2 = 0.5


def diagnose_slide_files(
    entries: Sequence[ProjectEntry], find_file: Callable[[str], Path]
) -> Iterator[Finding]:
    """Yield one finding for each directory with missing slides, because one --path-map fixes them all."""
    missing: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        try:
            uris = parse_builder(entry.builder).uris
        except RefusedError as error:
            yield Finding("note", entry.name, str(error))
            continue
        for uri in filter(locations.is_file, uris):
            try:
                find_file(uri)
            except FailedError as error:
                path = locations.normalise_location(uri)
                missing[posixpath.dirname(path)][path] = str(error)
    for directory, reasons in missing.items():
        yield Finding(
            "problem", directory, f"Slides not found: {len(reasons)}. {next(iter(reasons.values()))}"
        )


def diagnose_data_files(
    project_directory: Path, entries: Sequence[ProjectEntry], qupath: InstalledQuPath
) -> Iterator[Finding]:
    """Yield findings for the data files of entries that have a marker file or result metadata."""
    confirmed_count, unavailable_error = 0, None
    for entry in entries:
        directory = EntryDirectory(project_directory, entry.id)
        try:
            directory.require_no_save_in_progress()
            if not (directory.list_marker_models() or entry.has_result_metadata):
                continue
            loaded = directory.load_data_file(entry.builder)
            yield from _find_overwritten_results(entry, directory, loaded)
            if loaded.stored.records and not unavailable_error:
                yield from (findings := list(_compare_with_qupath(entry, loaded, qupath)))
                confirmed_count += not findings
        except QuPathUnavailableError as error:
            unavailable_error = error
        except StreamError as error:
            yield Finding("problem", entry.name, f"{directory.data} {error}")
        except (FailedError, OSError) as error:
            yield Finding("problem", entry.name, str(error))
    if unavailable_error:
        yield Finding(
            "note", "QuPath", f"The written data files were not checked in QuPath. {unavailable_error}"
        )
    if confirmed_count:
        detail = f"Data files with results that QuPath and slidegrade read identically: {confirmed_count}"
        yield Finding("ok", f"QuPath {qupath.version}", detail)


def _find_overwritten_results(
    entry: ProjectEntry, directory: EntryDirectory, loaded: LoadedDataFile
) -> Iterator[Finding]:
    records = loaded.stored.records
    for model in sorted(directory.list_marker_models().union(records)):
        has_label = f"{key_prefix(model)}checksum" in entry.metadata
        if model not in records or not has_label:
            missing_part = "label" if model in records else "result"
            yield Finding(
                "problem",
                entry.name,
                f"The {missing_part} of {model} is missing, as happens when QuPath saves a project that was open "
                "during grading. Close it in QuPath, and run the same `slidegrade grade` again",
            )


def _compare_with_qupath(
    entry: ProjectEntry, loaded: LoadedDataFile, qupath: InstalledQuPath
) -> Iterator[Finding]:
    try:
        reply, _ = qupath.get_process().call("objects", OPEN_TIMEOUT_S, path=str(loaded.path))
        differences = list(islice(find_differences(loaded.stored, reply), _MAX_REPORTED_DIFFERENCES))
    except QuPathError as error:
        differences = [f"it cannot open the file ({error})"]
    if get_file_signature(loaded.path) != loaded.signature:
        yield Finding("note", entry.name, f"{loaded.path} was saved while it was being checked")
    elif differences:
        yield Finding(
            "problem",
            entry.name,
            f"QuPath {qupath.version} reads {loaded.path} differently: {'; '.join(differences)}. "
            "Do not save this image in that version. If a later version saved it, use that one. "
            "`slidegrade clean` removes the predictions",
        )


def find_differences(stored: QuPathAnnotations, reply: Fields) -> Iterator[str]:
    """Yield a message for each difference between `stored` and `reply`, the worker's reply to "objects"."""
    table = stored.file.objects
    counts = {
        "objects": (len(table.kinds) - 1, reply["objects"]),  # without the root
        "annotations": (len(stored.annotations), len(reply["annotations"])),
        "cells": (table.kinds.count(CELL), reply["cells"]),
        "tiles": (table.kinds.count(TILE), reply["tiles"]),
    }
    for kind, (expected_count, reported_count) in counts.items():
        if expected_count != reported_count:
            yield f"it finds {reported_count:,} {kind} instead of {expected_count:,}"
    for model in stored.records:
        if get_record_key(model) not in reply["properties"]:
            yield f"it does not find the record of {model}"

    unmatched: dict[tuple[object, ...], list[Fields]] = defaultdict(list)
    for reported in reply["annotations"]:
        unmatched[reported["class"] or None, reported["name"] or None, reported["children"]].append(reported)
    for index, annotation in stored.annotations.items():
        if annotation.geometry.is_empty:
            continue
        children = table.children[index].count if index in table.children else 0
        candidates = unmatched[annotation.class_name, annotation.name or None, children]
        matches = (i for i, reported in enumerate(candidates) if _is_same_shape(annotation, reported))
        if (match_index := next(matches, None)) is None:
            x, y = annotation.geometry.bounds[:2]
            owner = "the predicted" if annotation.is_prediction else "your"
            yield f"{owner} {annotation.class_name or 'unclassified'} annotation at {x:.0f}, {y:.0f} differs"
        else:
            del candidates[match_index]


def _is_same_shape(annotation: Annotation, reported: Fields) -> bool:
    if np.abs(np.subtract(annotation.geometry.bounds, reported["bounds"])).max() > _TOLERANCE_PX:
        return False
    # A hand-drawn outline may self-intersect, which makes its area ambiguous. Predictions never do.
    return not annotation.is_prediction or abs(annotation.geometry.area - reported["area"]) <= _TOLERANCE_PX2
