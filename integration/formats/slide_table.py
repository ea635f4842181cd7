"""Parses a CSV with one row per slide: a directory's `slides.csv`, or a table that the user names."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from grading.errors import UsageError
from integration.formats.row_matching import Row, RowMatcher, RowMatches
from integration.primitives.metadata_keys import (
    PATIENT_KEY,
    SLIDE_KEY,
    SPACING_KEYS,
    is_known_key,
    normalise_key,
    parse_key,
)
from integration.primitives.names import normalise_name
from integration.primitives.text_files import read_text
from integration.repository import Entry

MAX_TABLE_BYTES = 64 * 2**20
MAX_ROWS = 500_000

_HEADER_SEARCH_LINE_COUNT = 50
_RENAMED_KEYS = (PATIENT_KEY, "label", "tags")  # the alias with the highest precedence gets this name
_INVISIBLE = re.compile("[\0\u200b\u2060\ufeff]")


class RowError(UsageError):
    """A row cannot be parsed. The header was read, so `has_spacing_column` is known."""

    def __init__(self, message: str, has_spacing_column: bool = True) -> None:
        super().__init__(message)
        self.has_spacing_column = has_spacing_column


@dataclass(frozen=True)
class SlideTable:
    """The parsed rows of the table at `path`."""

    path: Path
    rows: tuple[Row, ...]

    def match_entries(self, entries: Iterable[Entry]) -> RowMatches:
        """Match rows to `entries` by URI, name or path, with or without extension. Keys are `Entry.uri`."""
        return self.match_names({entry.uri: (entry.name, entry.uri) for entry in entries})

    def match_names(self, slides: Mapping[str, Sequence[str]], *, are_paths: bool = False) -> RowMatches:
        """Match rows to `slides`, which maps each key to the names of a slide. A tie is an error.

        With `are_paths` the names are relative to the table, so the row `old/a.svs` does not match `a.svs`.
        """
        return RowMatcher(self.path, slides, are_paths).match_rows(self.rows)


def read_slide_table(path: Path) -> SlideTable:
    """Parse the table at `path`. Raises UsageError with the path, the line and the cause."""
    lines = list(islice(io.StringIO(read_text(path, MAX_TABLE_BYTES)), MAX_ROWS + 1))
    if len(lines) > MAX_ROWS:
        raise UsageError(f"{path} is over the limit of {MAX_ROWS:,} lines")
    start, delimiter = _find_header(path, lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    columns: list[str] = []
    slide_columns: list[int] = []
    rows = []
    line = start + 1
    try:
        for cells in reader:
            _check_quotes(lines[line - 1 : start + reader.line_num], delimiter)
            cells = [_INVISIBLE.sub("", cell).strip() for cell in cells]
            if not columns:
                columns, slide_columns = _parse_header(cells), _find_slide_columns(cells)
            elif row := _parse_row(line, columns, slide_columns, cells):
                rows.append(row)
            line = start + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        cause = "a quote is not closed, or a cell is too long" if isinstance(error, csv.Error) else error
        has_spacing_column = not columns or any(normalise_key(column) in SPACING_KEYS for column in columns)
        raise RowError(f"{path}, line {line}: {cause}", has_spacing_column) from error
    return SlideTable(path, tuple(rows))


def _check_quotes(lines: list[str], delimiter: str) -> None:
    """Raise csv.Error for a stray quote, which would swallow the rows after it."""
    if len(lines) > 1 or lines[0].count('"') % 2:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the line index and delimiter that give the most known columns. This skips title lines."""
    best = (0, 0, 0, ",")
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINE_COUNT]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter), [])
            keys = set(map(normalise_key, cells)) - {""}
            if SLIDE_KEY in keys and (score := (sum(map(is_known_key, keys)), len(keys))) > best[:2]:
                best = (*score, index, delimiter)
    if not best[0]:
        first_line = next((line.strip() for line in lines if line.strip()), "")
        raise UsageError(f"{path} has no header with a column 'slide'. It begins: {first_line[:80]!r}")
    return best[2:]


def _find_slide_columns(header: list[str]) -> list[int]:
    indices = (index for index, cell in enumerate(header) if normalise_key(cell) == SLIDE_KEY)
    return sorted(indices, key=lambda index: parse_key(header[index]))


def _parse_header(header: list[str]) -> list[str]:
    best_alias = dict(sorted(map(parse_key, header), reverse=True))
    renamed = {(key, best_alias.get(key)): key for key in _RENAMED_KEYS}
    columns = [renamed.get(parse_key(cell), cell) for cell in header]
    seen = set()
    for column in filter(None, columns):
        if normalise_name(column) in seen:
            raise ValueError(f"there are two columns named '{column}'")
        seen.add(normalise_name(column))
    return columns


def _parse_row(line: int, columns: list[str], slide_columns: list[int], cells: list[str]) -> Row | None:
    """Return None for a comment, a blank row or a repeated header. A row with only a patient is kept."""
    if cells and cells[0].startswith("#") and not any(cells[1:]):
        return None
    if any(cells[len(columns) :]):
        raise ValueError(
            f"{len(cells)} cells under {len(columns)} columns. Put quotes around a cell that holds the separator"
        )
    values = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
    names = tuple(values.get(columns[index], "") for index in slide_columns)
    if any(
        normalise_name(name) == normalise_name(columns[index])
        for name, index in zip(names, slide_columns, strict=True)
    ):
        return None
    if len(slide_columns) == 1:  # of several, those that do not name the file are metadata
        values.pop(columns[slide_columns[0]], None)
    tags = tuple(filter(None, (tag.strip() for tag in re.split("[,;|]", values.pop("tags", "")))))
    return Row(line, names, values, tags) if any(names) or PATIENT_KEY in values else None
