"""Writes, checks and removes the files of one result directory."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from grading.bundles.manifest import Manifest
from grading.errors import FailedError
from grading.files.atomic import remove_empty_directories, remove_temporary_files, write_atomically
from grading.files.ownership import OutputFiles, rename_to_unused
from grading.files.permissions import Readers, create_directory, restrict_permissions
from integration.record import RunRecord
from integration.repository import TileMeasurement
from integration.results import stored_inference
from integration.results.heat_map import REGION_COLOUR, render_heat_layer, render_heat_map
from integration.results.regions_copy import remove_regions
from integration.results.report import render_report
from integration.results.stored_inference import StoredInference
from integration.results.table_files import encode_csv
from integration.results.version_1_files import is_unedited_result_file
from integration.review.reviewed_result import ReviewedResult

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
HEATMAP_FILE = "heatmap.png"
REPORT_FILE = "report.html"
TILES_FILE = "tiles.csv"
WITHDRAWN_FILE = "withdrawn.json"
_RESULT_FILES = (RESULT_FILE, stored_inference.FILE_NAME, HEATMAP_FILE, REPORT_FILE, TILES_FILE)


def create_result_directory(directory: Path, readers: Readers) -> None:
    """Create or restrict `directory` so that only `readers` have access. New files take their permissions from it."""
    create_directory(directory)
    if not restrict_result_directory(directory, readers):
        raise FailedError(
            f"{directory} is more readable than the slide, and belongs to another user. "
            "Have its owner run this command, or give --out"
        )


def restrict_result_directory(directory: Path, readers: Readers) -> bool:
    """Restrict an existing `directory` and its files to `readers`. Return False if only its owner could."""
    if not restrict_permissions(directory, readers):
        return False
    for path in directory.iterdir():
        if not path.is_symlink():
            with suppress(FileNotFoundError):  # another process's temporary file
                restrict_permissions(path, readers)
    return True


def write_inference(directory: Path, inference_result: StoredInference) -> list[Path]:
    """Return the new paths of protected files that had to be renamed."""
    return _write_files(directory, {stored_inference.FILE_NAME: inference_result.to_bytes()})


def write_result(
    directory: Path, name: str, result: ReviewedResult, inference_result: StoredInference, manifest: Manifest
) -> list[Path]:
    """Write `result.json` last, as the commit point. Return the new paths of protected files, which are renamed."""
    record, heat = result.record, render_heat_layer(inference_result.tiles.get_positive_probability(manifest))
    heatmap = render_heat_map(
        inference_result.overview, heat, record.origin.grid, record.regions.values(), REGION_COLOUR
    )
    contents = {
        HEATMAP_FILE: heatmap,
        TILES_FILE: _encode_tiles_csv(record, inference_result, manifest),
        REPORT_FILE: render_report(name, result, inference_result, manifest).encode(errors="replace"),
        RESULT_FILE: _encode_result_json(name, result),
    }
    return _write_files(directory, contents) + _remove_files(directory, [WITHDRAWN_FILE])


def is_up_to_date(directory: Path, name: str, result: ReviewedResult) -> bool:
    """Return whether `directory` has all files of `result`."""
    try:
        is_complete = all((directory / file).is_file() for file in (HEATMAP_FILE, REPORT_FILE, TILES_FILE))
        return is_complete and (directory / RESULT_FILE).read_bytes() == _encode_result_json(name, result)
    except OSError:
        return False


def read_stored_record(directory: Path, file: str = RESULT_FILE) -> RunRecord | None:
    """Return the record in `file`, or None if it is missing or damaged."""
    try:
        return RunRecord.parse(json.dumps(json.loads((directory / file).read_bytes())["record"]))
    except (OSError, ValueError, KeyError, TypeError, FailedError):
        return None


def read_local_record(directory: Path) -> RunRecord | None:
    """Return the local copy of a record that the repository no longer has."""
    return read_stored_record(directory) or read_stored_record(directory, WITHDRAWN_FILE)


def write_withdrawn_record(directory: Path, record: RunRecord) -> None:
    """Store `record` before its result is withdrawn, to keep deletions and to show that no person removed it."""
    content = {"format_version": FORMAT_VERSION, "record": record.model_dump(mode="json")}
    for path in _open_output_files(directory).find_protected([WITHDRAWN_FILE]):
        rename_to_unused(path, "edited")
    write_atomically(directory / WITHDRAWN_FILE, json.dumps(content).encode())


def remove_result(directory: Path, with_regions: bool, is_withdrawal: bool = False) -> list[Path]:
    """Remove the unedited files, and the directory if it is then empty. Return the protected files, which stay."""
    if not directory.is_dir():
        return []
    protected_paths = _remove_files(
        directory, _RESULT_FILES if is_withdrawal else (*_RESULT_FILES, WITHDRAWN_FILE)
    )
    if with_regions:
        protected_paths += remove_regions(directory)
    remove_temporary_files(directory)
    remove_empty_directories(directory)
    return protected_paths


def _open_output_files(directory: Path) -> OutputFiles:
    files = OutputFiles(directory, "result", is_unedited_result_file)
    files.record_checksums(
        _RESULT_FILES
    )  # an internal record such as WITHDRAWN_FILE is recognised by its layout
    return files


def _write_files(directory: Path, contents: Mapping[str, bytes]) -> list[Path]:
    return _open_output_files(directory).write(contents, rename_protected=True)


def _remove_files(directory: Path, names: Sequence[str]) -> list[Path]:
    """Protected files that slidegrade reads are renamed, since they would stand for a result that is removed."""
    protected_paths = _open_output_files(directory).remove_files(names)
    return [
        rename_to_unused(path, "edited") if path.suffix in (".json", ".npz") else path
        for path in protected_paths
    ]


def generate_tile_measurements(
    inference_result: StoredInference, manifest: Manifest
) -> Iterator[TileMeasurement]:
    """Yield each graded tile's class probabilities, for QuPath's measurement maps."""
    tiles = inference_result.tiles
    for row, column in np.argwhere(tiles.graded).tolist():
        values = zip(manifest.classes, tiles.probabilities[row, column].tolist(), strict=True)
        measurements = {f"{manifest.name}: {name}": round(value, 4) for name, value in values}
        yield TileMeasurement(tiles.grid.get_box(row, column), measurements)


def _encode_result_json(name: str, result: ReviewedResult) -> bytes:
    content = {
        "format_version": FORMAT_VERSION,
        "slide": name,
        "model": result.record.model,
        "status": result.record.status,
        **result.get_fields(),
        "tiles": result.record.tiles,
        "regions": len(result.record.regions),
        "notes": result.notes,
        "record": result.record.model_dump(mode="json"),
    }
    return json.dumps(content, indent=2).encode()


def _encode_tiles_csv(record: RunRecord, inference_result: StoredInference, manifest: Manifest) -> bytes:
    tiles = inference_result.tiles
    probability, positive = tiles.get_positive_probability(manifest), record.decode_classification().positive
    rows = (
        [
            *tiles.grid.get_box(row, column),
            round(float(probability[row, column]), 6),
            int(positive[row, column]),
            *(round(value, 6) for value in tiles.probabilities[row, column].tolist()),
            int(tiles.unfamiliar[row, column]),
        ]
        for row, column in np.argwhere(tiles.graded).tolist()
    )
    fixed = ["x", "y", "width", "height", "probability", "positive"]
    classes = [f"class {name}" if name in (*fixed, "unfamiliar") else name for name in manifest.classes]
    return encode_csv([*fixed, *classes, "unfamiliar"], rows, for_excel=False)
