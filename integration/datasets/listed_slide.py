"""Resolves each slide's patient and label from its metadata, the table and the name pattern."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from grading.errors import FailedError, RefusedError, UsageError
from grading.training.progress import Progress
from integration.datasets.rules import LabelRules
from integration.formats.slide_table import read_slide_table
from integration.primitives.names import normalise_name
from integration.repository import Entry, Repository, get_pixel_hash
from integration.targets import Listing, get_metadata_value, get_patient


@dataclass(frozen=True, eq=False)
class ListedSlide:
    """A repository entry. `merged_entry` is the same entry with the table's metadata added."""

    repository: Repository
    entry: Entry
    merged_entry: Entry
    patient: str | None
    label: str | None
    group_name: str  # the cross-validation group: the patient, or else the slide's name or URI

    @cached_property
    def group(self) -> str:
        return normalise_name(self.group_name)

    @cached_property
    def pixel_hash(self) -> str:
        return get_pixel_hash(self.repository.fingerprint(self.entry))

    @cached_property
    def paths(self) -> list[Path]:
        return [path.resolve() for path in self.repository.get_slide_paths(self.entry)]


def resolve_slides(listings: Sequence[Listing], rules: LabelRules, progress: Progress) -> list[ListedSlide]:
    """Return every entry of `listings`, with its patient and label according to `rules`."""
    pairs = [(listing.repository, entry) for listing in listings for entry in listing.entries]
    merged_entries = _add_table_metadata([entry for _, entry in pairs], rules.table, progress)
    return [_resolve_slide(*pair, merged, rules) for pair, merged in zip(pairs, merged_entries, strict=True)]


def get_pixel_hashes(items: Iterable[ListedSlide]) -> set[str]:
    """Return the pixel hashes of the readable slides among `items`."""
    hashes = set()
    for item in items:
        with suppress(RefusedError, FailedError):  # reported if the slide is used
            hashes.add(item.pixel_hash)
    return hashes


def _add_table_metadata(entries: list[Entry], table: Path | None, progress: Progress) -> list[Entry]:
    if table is None:
        return entries
    matches = read_slide_table(table).match_entries(entries)
    if matches.errors:
        raise UsageError(next(iter(matches.errors.values())))
    if matches.unmatched:
        row = matches.unmatched[0]
        progress.warn(
            f"{len(matches.unmatched)} rows of {table} name no slide, such as line {row.line}: {row.slide}"
        )
    return [
        matches.rows[entry.uri].merge_into(entry) if entry.uri in matches.rows else entry for entry in entries
    ]


def _resolve_slide(
    repository: Repository, entry: Entry, merged_entry: Entry, rules: LabelRules
) -> ListedSlide:
    """Precedence: the pattern, the table, the repository. `slidegrade.*` keys are never ground truth."""
    metadata = {
        key: value
        for key, value in merged_entry.metadata.items()
        if not normalise_name(key).startswith("slidegrade.")
    }
    match = re.search(rules.pattern, entry.name) if rules.pattern else None
    pattern_groups = match.groupdict() if match else {}
    patient = pattern_groups.get("patient") or get_patient(metadata, rules.patient_key)
    label = pattern_groups.get("label") or get_metadata_value(metadata, rules.label_key)
    group_name = patient or (entry.name if rules.slide_is_patient else entry.uri)
    return ListedSlide(repository, entry, merged_entry, patient, label, group_name)
