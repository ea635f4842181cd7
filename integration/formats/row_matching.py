"""Assigns the rows of a slide table to slides, and accounts for every row that it cannot assign."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from integration.primitives.cell_values import (
    get_lossy_keys_of_cell,
    get_lossy_keys_of_name,
    normalise_number,
)
from integration.primitives.metadata_keys import normalise_key
from integration.primitives.names import normalise_name
from integration.repository import Entry

_EXTENSION = re.compile(r"(\.ome)?\.[a-z][a-z0-9]{1,4}$")
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_OTHER_DIRECTORY_DISTANCE = 5  # from this distance on, a row's path has directories that the slide's has not


@dataclass(frozen=True)
class Row:
    """One row of a slide table."""

    line: int
    names: tuple[str, ...]  # one for each column that names the slide; may be blank
    metadata: Mapping[str, str]  # every other column that is filled in
    tags: tuple[str, ...]

    @property
    def slide(self) -> str:
        return next(filter(None, self.names), "")

    def merge_into(self, entry: Entry) -> Entry:
        """Return `entry` with this row's tags and metadata. The row's values take precedence."""
        row_keys = set(map(normalise_key, self.metadata))
        kept = {key: value for key, value in entry.metadata.items() if normalise_key(key) not in row_keys}
        tags = tuple(dict.fromkeys((*entry.tags, *self.tags)))
        return replace(entry, metadata={**kept, **self.metadata}, tags=tags)


@dataclass(frozen=True)
class RowMatches:
    """The assignment of rows to slides."""

    rows: Mapping[str, Row]  # by the slide's key
    errors: Mapping[str, str]  # by the slide's key: the error that prevents assigning a row
    unmatched: tuple[Row, ...] = ()  # rows that name none of the slides
    ambiguous: tuple[tuple[Row, str], ...] = ()  # rows that match several slides or conflict, with the error


@dataclass(frozen=True)
class _NameMatch:
    name: str
    distance: int
    keys: Collection[str]


def split_path(name: str) -> tuple[str, ...]:
    """Return the case-folded components of a POSIX or Windows path."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", name).casefold())
    return tuple(part.strip() for part in parts if part not in ("", ".", ".."))


def _split_numeric_path(name: str) -> tuple[str, ...]:
    """Like `split_path`, with the same result for `007/00123.svs` and `7/123.svs`."""
    stems = ((part, _EXTENSION.sub("", part)) for part in split_path(name))
    return tuple(normalise_number(stem) + part[len(stem) :] for part, stem in stems)


class _NameIndex:
    """Finds slides by, in this order: exact name, whole name, whole name less extension, ends of those."""

    def __init__(
        self,
        slides: Mapping[str, Sequence[str]],
        are_paths: bool,
        split: Callable[[str], tuple[str, ...]] = split_path,
    ) -> None:
        self._are_paths, self._split = are_paths, split
        self._keys: dict[tuple[int, object], dict[str, None]] = defaultdict(dict)
        for key, names in slides.items():
            for name in names:
                self._keys[0, name][key] = None
                if "://" in name or not (parts := split(name)):
                    continue
                stem = (*parts[:-1], _EXTENSION.sub("", parts[-1]))
                for rank, variant in (
                    (1, parts),
                    (2, stem),
                    (2, (*parts[:-1], parts[-1].rpartition(".")[0])),
                ):
                    if variant[-1] and (variant is parts or stem != parts):
                        self._keys[rank, variant][key] = None
                        for start in range(1, len(variant)):
                            self._keys[rank + 2, variant[start:]][key] = None

    def find_closest(self, name: str) -> _NameMatch | None:
        parts = self._split(name)
        probes: list[tuple[int, object]] = [(0, name), *((rank, parts) for rank in (1, 2, 3, 4))]
        # The row has more directories than the slide's name. Only an absolute path may also differ in them.
        ranks = (1, 2, 3, 4) if _ABSOLUTE.match(name) else () if self._are_paths else (1, 2)
        probes += [(rank, parts[start:]) for start in range(1, len(parts)) for rank in ranks]
        name_matches = (
            _NameMatch(name, distance, self._keys[p]) for distance, p in enumerate(probes) if p in self._keys
        )
        return next(name_matches, None)


class RowMatcher:
    """Matches the rows of the table at `path` to `slides`, which maps each key to the slide's names.

    With `are_paths` the names are relative to the table, so the row `old/a.svs` is not about `a.svs`.
    """

    def __init__(self, path: Path, slides: Mapping[str, Sequence[str]], are_paths: bool) -> None:
        self._path, self._slides, self._are_paths = path, slides, are_paths
        self._claims: dict[str, list[tuple[Row, _NameMatch]]] = defaultdict(list)
        self._errors: dict[str, str] = {}
        self._ambiguous: dict[int, tuple[Row, str]] = {}  # by line
        self._rejected_keys: dict[int, Collection[str]] = {}  # by id(), so that each group is visited once

    def match_rows(self, rows: Sequence[Row]) -> RowMatches:
        """Match `rows` by the column that names the most slides, then by other columns, then by numeric value."""
        index = _NameIndex(self._slides, self._are_paths)
        name_matches = {row.line: [index.find_closest(name) for name in row.names] for row in rows}
        counts = [
            len(
                {
                    key
                    for name_match in column
                    if name_match and len(name_match.keys) == 1
                    for key in name_match.keys
                }
            )
            for column in zip(*name_matches.values(), strict=True)
        ]
        columns = [column for column, count in enumerate(counts) if count == max(counts)]
        pending = [
            row for row in rows if not self._assign_row(row, [name_matches[row.line][i] for i in columns])
        ]
        claimed = set(self._claims)
        pending = [row for row in pending if not self._assign_row(row, name_matches[row.line], claimed)]
        index = _NameIndex(self._get_unclaimed(), self._are_paths, _split_numeric_path)
        self._reject_equal_numbers(index)
        pending = [
            row for row in pending if not self._assign_row(row, list(map(index.find_closest, row.names)))
        ]
        unmatched = self._reject_lossy_names(pending)
        assigned = {}
        for key, claims in self._claims.items():
            # A row with another directory in its path is about another slide, if this one has a closer row.
            close_rows = [
                row for row, name_match in claims if name_match.distance < _OTHER_DIRECTORY_DISTANCE
            ]
            first_path = split_path(min(claims, key=lambda claim: claim[1].distance)[1].name)
            candidates = close_rows or [row for row, _ in claims]
            first = candidates[0]
            if conflicting := next(
                (row for row in candidates if _get_values(row) != _get_values(first)), None
            ):
                error = f"{self._path}, lines {first.line} and {conflicting.line} disagree on {self._slides[key][0]}"
                self._errors[key] = error
                self._ambiguous |= {row.line: (row, error) for row in candidates}
            else:
                assigned[key] = first
                self._errors.pop(key, None)
            unmatched += [
                row
                for row, name_match in claims
                if name_match.distance >= _OTHER_DIRECTORY_DISTANCE
                and split_path(name_match.name) != first_path
                and row.line not in self._ambiguous
            ]
        unmatched.sort(key=lambda row: row.line)
        return RowMatches(assigned, self._errors, tuple(unmatched), tuple(self._ambiguous.values()))

    def _assign_row(
        self, row: Row, name_matches: Sequence[_NameMatch | None], claimed: Collection[str] = ()
    ) -> bool:
        """Assign `row` to the slide that it matches, unless that is in `claimed`. Return False if it matches none."""
        unique = {
            key: name_match
            for name_match in name_matches
            if name_match and len(name_match.keys) == 1
            for key in name_match.keys
        }
        unique = {key: name_match for key, name_match in unique.items() if key not in claimed}
        if len(unique) == 1:
            key, name_match = unique.popitem()
            self._claims[key].append((row, name_match))
        elif unique:
            names = " and ".join(f"'{name_match.name}'" for name_match in unique.values())
            self._reject_row(row, unique, f"{names} name different slides. Rename one of the columns")
        elif group := next(
            (name_match for name_match in name_matches if name_match and len(name_match.keys) > 1), None
        ):
            examples = " and ".join(self._slides[key][0] for key in islice(group.keys, 2))
            cause = f"'{group.name}' fits {len(group.keys)} slides, such as {examples}"
            self._reject_row(row, group.keys, f"{cause}. Give the whole path or name")
        else:
            return False
        return True

    def _reject_row(self, row: Row, keys: Collection[str], cause: str) -> None:
        """Record `cause` as the error of `row`, and of each slide in `keys` that gets no other row."""
        _, error = self._ambiguous.setdefault(row.line, (row, f"{self._path}, line {row.line}: {cause}"))
        if id(keys) not in self._rejected_keys:
            self._rejected_keys[id(keys)] = keys
            self._errors |= {key: error for key in keys if key not in self._errors}

    def _reject_equal_numbers(self, unclaimed: _NameIndex) -> None:
        """The row `123` of 123.svs may have been typed as `00123`, if 00123.svs has no row."""
        for claims in self._claims.values():
            for row, name_match in claims:
                is_plain_number = name_match.name.isdigit() and not name_match.name.startswith("0")
                if is_plain_number and (other := unclaimed.find_closest(name_match.name)):
                    self._reject_converted(row, name_match.name, other.keys)

    def _reject_lossy_names(self, rows: Sequence[Row]) -> list[Row]:
        """Reject the rows whose name is a rounded number or a date that a slide's name converts to. Return the rest."""
        slides_by_lossy_key: dict[object, list[str]] = defaultdict(list)
        for key, names in self._get_unclaimed().items() if rows else ():
            stem = _EXTENSION.sub("", "".join(split_path(names[0])[-1:]))
            for lossy_key in get_lossy_keys_of_name(stem):
                slides_by_lossy_key[lossy_key].append(key)
        for row in rows:
            for name in row.names:
                for lossy_key in get_lossy_keys_of_cell(_EXTENSION.sub("", name)):
                    if keys := slides_by_lossy_key.get(lossy_key):
                        self._reject_converted(row, name, keys)
        return [row for row in rows if row.line not in self._ambiguous]

    def _reject_converted(self, row: Row, name: str, keys: Collection[str]) -> None:
        cause = f"'{name}' may be {self._slides[next(iter(keys))][0]}, converted by a spreadsheet"
        self._reject_row(row, keys, f"{cause}. Write the file name with its extension")

    def _get_unclaimed(self) -> dict[str, Sequence[str]]:
        return {key: names for key, names in self._slides.items() if key not in self._claims}


def _get_values(row: Row) -> object:
    return {key: normalise_name(value) for key, value in row.metadata.items()}, set(
        map(normalise_name, row.tags)
    )
