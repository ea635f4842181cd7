"""Lists the slides that patient results must account for: those named in slide tables, and unreachable ones."""

from collections.abc import Iterator
from pathlib import Path

from grading.errors import FailedError
from integration.folder.table_index import MatchedTable, TableIndex
from integration.formats.row_matching import split_path
from integration.repository import RelatedSlide
from integration.targets import get_patient


def find_related_slides(index: TableIndex, scope: Path, is_target: bool) -> Iterator[RelatedSlide]:
    """Yield a RelatedSlide for every row of every table under `scope`, and for every unreachable directory."""
    try:
        listing = index.tree.list_slides(scope, refresh=False)
    except FailedError as error:
        yield RelatedSlide(str(scope), str(error), None)
        return
    paths = (index.tree.find_table(directory, refresh=False) for directory in listing.directories)
    tables = [index.match_table(path) for path in paths if path]
    for table in tables:
        yield from _convert_rows(table, is_target)
    # Rows with a path in an unreachable directory identify its patients. Without such rows they are unknown.
    described_directories = {
        split_path(f"{table.path.parent}/{name}")[:length]
        for table in (tables if listing.unreachable else ())
        for row in table.matches.unmatched
        for name in (row.names if get_patient(row.metadata) else ())
        for length in range(len(table.path.parts) - 1, len(split_path(f"{table.path.parent}/{name}")))
    }
    for path, cause in listing.unreachable.items():
        if split_path(str(path)) not in described_directories:
            yield RelatedSlide(str(path), cause, None)


def _convert_rows(table: MatchedTable, is_in_target: bool) -> Iterator[RelatedSlide]:
    if table.error:
        yield RelatedSlide(f"slides in {table.path.parent}", table.error, None)
    for key, row in table.matches.rows.items():
        reason = f"named on line {row.line} of {table.path}, but not exported under this patient"
        yield RelatedSlide(table.slides[key].name, reason, row.metadata, Path(key).as_uri())
    for row in table.matches.unmatched:
        reason = f"no slide matches line {row.line} of {table.path}"
        yield RelatedSlide(row.slide or "(blank)", reason, row.metadata, is_in_target=is_in_target)
    for row, error in table.matches.ambiguous:
        yield RelatedSlide(row.slide, error, row.metadata, is_in_target=is_in_target)
