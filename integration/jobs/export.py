"""Builds the slide and case tables from the repositories' current state, without grading or changing anything."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from grading.errors import UsageError
from grading.files.ownership import OutputFiles
from grading.files.permissions import WRITER_ONLY, Readers
from integration.access import Access
from integration.folder.fallback_registry import find_fallback
from integration.jobs.inference_request import has_changed_since
from integration.jobs.patient_groups import PatientGroup, group_by_patient
from integration.primitives.error_messages import format_error
from integration.primitives.metadata_keys import PATIENT_KEY
from integration.primitives.names import normalise_name
from integration.repository import Entry, RelatedSlide, Repository
from integration.results.cases import CASE_COLUMNS, ExcludedSlide, build_case_row
from integration.results.table_files import get_table_files, write_tables
from integration.review.history import refresh_reviewed_result
from integration.review.result_fields import FIELD_NAMES
from integration.review.reviewed_result import ReviewedResult
from integration.review.snapshots import read_snapshot
from integration.targets import Selection, get_metadata_value, get_patient, open_targets

SLIDE_COLUMNS = (
    *("slide", "patient", "model", "status", "excluded"),
    *FIELD_NAMES,
    *("checksum", "time", "version", "uri", "notes", "within"),
)


@dataclass(frozen=True)
class Tables:
    """The result of `export`.

    Attributes:
        slides: A dict for each slide and model, by column name.
        cases: A dict for each patient and model.
    """

    slides: list[dict[str, object]]
    cases: list[dict[str, object]]
    readers: Readers = field(default=WRITER_ONLY, repr=False, compare=False)  # of all the slides

    def write(self, path: Path) -> tuple[Path, Path]:
        """Write the slides to `path` and the cases to `NAME-cases.csv` beside it, and return both paths."""
        tables = {
            path.name: (SLIDE_COLUMNS, self.slides),
            _get_case_path(path).name: (CASE_COLUMNS, self.cases),
        }
        write_tables(_get_export_files(path), tables, self.readers)
        return path, _get_case_path(path)


@dataclass(frozen=True)
class _ExportedSlide:
    entry: Entry
    results: dict[str, ReviewedResult]
    outdated: frozenset[str] = frozenset()  # models
    error: str | None = None

    def build_excluded(self, model: str) -> ExcludedSlide:
        result = None if model in self.outdated else self.results.get(model)
        label = result.reviewed.label if result and result.reviewed else None
        is_positive = result is not None and label == result.record.vocabulary.positive_label
        return ExcludedSlide(f"{self.entry.name}: {self.get_exclusion_reason(model)}", label, is_positive)

    def get_exclusion_reason(self, model: str | None) -> str | None:
        """Return why a patient's row cannot use this slide's figures, or None."""
        if self.error or model not in self.results:
            return self.error or "not graded"
        result = self.results[model]
        if model in self.outdated:
            return "the slide or its outlines have changed since it was graded"
        return result.record.review_reason if result.record.is_unfit else None


def check_destination(path: Path) -> None:
    """Raise UsageError if `path` is not a CSV path that `export` may write."""
    if path.suffix.lower() != ".csv":
        raise UsageError(f"The table is CSV, so {path} should end in .csv")
    if normalise_name(path.name) == "slides.csv":
        raise UsageError(
            "slides.csv is read as the slides' true labels, so predictions cannot be exported to it"
        )
    _get_export_files(path).require_replaceable([path.name, _get_case_path(path).name])


def _get_export_files(path: Path) -> OutputFiles:
    return get_table_files(path, {*SLIDE_COLUMNS, *CASE_COLUMNS})


def _get_case_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}-cases{path.suffix}")


def export_tables(targets: Sequence[str], model: str | None, selection: Selection, access: Access) -> Tables:
    """Return the tables of `targets`, for `model` or for all models with results."""
    access = replace(access, out=access.out or find_fallback(targets))
    with open_targets(targets, selection, access, include_unselected=True) as listings:
        containers: dict[str, Sequence[RelatedSlide]] = {}
        for listing in listings:
            containers |= listing.repository.find_related_slides()
        return build_tables(
            [(listing.repository, entry) for listing in listings for entry in listing.entries],
            model,
            [entry for listing in listings for entry in listing.unselected],
            # A filtered export has no row for a patient of whom it selects no slide.
            [
                slide if selection == Selection() else replace(slide, is_in_target=False)
                for slides in containers.values()
                for slide in slides
            ],
        )


def build_tables(
    entries: Sequence[tuple[Repository, Entry]],
    model: str | None,
    unselected: Sequence[Entry] = (),
    related: Sequence[RelatedSlide] = (),
) -> Tables:
    """Return the tables of `entries`. `unselected` and `related` slides count as excluded slides of their patients."""
    slides = [_read_slide(repository, entry) for repository, entry in entries]
    graded_models = sorted({name for slide in slides for name in slide.results})
    if model and model not in graded_models:
        raise UsageError(
            f"No slide has a result of '{model}'. Models with results: {', '.join(graded_models) or 'none'}"
        )
    models = [model] if model else graded_models
    names: Sequence[str | None] = models
    rows = [_build_slide_row(slide, name) for name in names or [None] for slide in slides]
    readers = Readers.intersect(repository.get_readers(entry) for repository, entry in entries)
    groups = group_by_patient([slide.entry for slide in slides], unselected, related)
    return Tables(rows, [row for name in models for row in _build_case_rows(slides, groups, name)], readers)


def _read_slide(repository: Repository, entry: Entry) -> _ExportedSlide:
    try:
        snapshot = read_snapshot(repository, entry)
        if snapshot.faults:
            return _ExportedSlide(entry, {}, error="; ".join(snapshot.faults))
        records, fingerprint = snapshot.records, repository.fingerprint(entry) if snapshot.records else ""
        spacing = repository.read_header_spacing(entry) if records else None
        outdated = (
            name
            for name in records
            if has_changed_since(records[name].origin, fingerprint, snapshot, spacing)
        )
        return _ExportedSlide(
            entry,
            {name: refresh_reviewed_result(snapshot, records[name]) for name in records},
            frozenset(outdated),
        )
    except UsageError:
        raise
    except Exception as error:
        return _ExportedSlide(entry, {}, error=format_error(error))


def _build_slide_row(slide: _ExportedSlide, model: str | None) -> dict[str, object]:
    patient, value = get_patient(slide.entry.metadata), get_metadata_value(slide.entry.metadata, PATIENT_KEY)
    notes = (
        [f"'{value}' does not identify a patient, so this slide is in no case"] if value != patient else []
    )
    row: dict[str, object] = {
        "slide": slide.entry.name,
        "patient": patient,
        "notes": "; ".join(notes),
        "model": model,
        "status": "failed" if slide.error else "not graded",
        "excluded": slide.get_exclusion_reason(model),
        "uri": slide.entry.uri,
    }
    result = slide.results.get(model or "")
    if result is None:
        return row
    if model in slide.outdated:
        return {**row, "status": "outdated"}
    return {
        **row,
        **result.get_fields(),
        "status": result.state,
        "checksum": result.record.origin.checksum,
        "time": result.record.time.isoformat(),
        "version": result.record.version,
        "notes": "; ".join((*notes, *result.notes)),
        "within": result.record.origin.within,
    }


def _build_case_rows(
    slides: list[_ExportedSlide], groups: list[PatientGroup], model: str
) -> Iterator[dict[str, object]]:
    by_uri = {slide.entry.uri: slide for slide in slides}
    ungrouped_count = len(slides) - sum(len(group.uris) for group in groups)
    notes = (
        f"{ungrouped_count} exported slides have no patient, and are in no case" if ungrouped_count else ""
    )
    for group in groups:
        members = [by_uri[uri] for uri in group.uris]
        included = [slide.results[model] for slide in members if not slide.get_exclusion_reason(model)]
        excluded = [slide.build_excluded(model) for slide in members if slide.get_exclusion_reason(model)]
        excluded += map(ExcludedSlide, group.missing.values())
        yield {"patient": group.patient, "model": model, **build_case_row(included, excluded), "notes": notes}
