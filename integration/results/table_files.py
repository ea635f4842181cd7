"""Writes CSV tables that are safe to open in a spreadsheet, under the ownership check."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from grading.files.atomic import copy_atomically
from grading.files.ownership import OutputFiles, find_unused_variant
from grading.files.permissions import Readers

Row = Mapping[str, object]
Table = tuple[Sequence[str], Sequence[Row]]  # columns and rows


def get_table_files(path: Path, columns: Collection[str]) -> OutputFiles:
    """The table at `path` and any that are written with it. `columns` has the column names of all of them."""
    return OutputFiles(path.parent, path.name, partial(_has_our_layout, columns))


def write_tables(files: OutputFiles, tables: Mapping[str, Table], readers: Readers) -> None:
    """Write `tables`, by file name. Raises UsageError, and writes none, if one of the files is protected.

    In a table without a checksum an edited cell cannot be told from an outdated one. If the new table lacks
    one of its values, it is kept as `NAME.previous.csv`.
    """
    contents = {
        name: encode_csv(columns, ([row.get(column) for column in columns] for row in rows))
        for name, (columns, rows) in tables.items()
    }
    files.require_replaceable(contents)
    for name, content in contents.items():
        path = files.directory / name
        if path.exists() and not files.has_checksum(name) and not _is_subset(path.read_bytes(), content):
            copy_atomically(path, find_unused_variant(path, "previous"), readers)
    files.write(contents, readers)


def parse_rows(content: bytes) -> list[dict[str, str]]:
    header, *rows = _parse_lines(content) or [[]]
    return [dict(zip(header, row, strict=True)) for row in rows]


def _parse_lines(content: bytes) -> list[list[str]]:
    try:
        return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    except csv.Error as error:
        raise ValueError(error) from error


def _has_our_layout(columns: Collection[str], path: Path) -> bool:
    """True for an empty file, and for one with only our columns, encoding, quoting and line endings."""
    if not (content := path.read_bytes()):
        return True
    header, *rows = _parse_lines(content)
    is_rectangular = all(len(row) == len(header) for row in rows)
    has_our_columns = {"model", "checksum"} <= set(header) <= set(columns)
    return has_our_columns and is_rectangular and encode_csv(header, rows) == content


def _is_subset(old_content: bytes, new_content: bytes) -> bool:
    old_rows = parse_rows(old_content)
    columns = list(old_rows[0]) if old_rows else []
    new_rows = {tuple(row.get(column) for column in columns) for row in parse_rows(new_content)}
    return all(tuple(row.values()) in new_rows for row in old_rows)


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[object]], for_excel: bool = True) -> bytes:
    """Return CSV bytes. `for_excel` adds the byte-order mark that Excel needs to detect UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, header))
    writer.writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().encode("utf-8-sig" if for_excel else "utf-8", errors="replace")


def _escape_formula(value: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value
