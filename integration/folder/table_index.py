"""Finds the `slides.csv` files that apply to a slide. The result does not depend on which target named it."""

import logging
import os
import re
import stat
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from grading.errors import FailedError, UsageError
from integration.folder.tree import DirectoryTree, FileSignature, get_file_signature
from integration.formats.row_matching import Row, RowMatches
from integration.formats.slide_table import MAX_TABLE_BYTES, RowError, read_slide_table
from integration.primitives.metadata_keys import SPACING_KEYS, normalise_key

_MAX_WARNINGS = 5  # per table; each slide's snapshot also reports its error
_SHARED_MODE = stat.S_ISVTX | stat.S_IWOTH

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MatchedTable:
    """A slide table with its rows matched to the slides under its directory."""

    path: Path
    signature: FileSignature
    slides: Mapping[str, Path]  # by real path, which is also the key in `matches`
    matches: RowMatches
    may_set_spacing: bool
    error: str | None = None  # why it cannot be parsed


@dataclass(frozen=True)
class RowLookup:
    """A slide's row, or the error that prevents finding it."""

    row: Row | None = None
    error: str | None = None
    hides_spacing: bool = False  # the error may conceal a corrected pixel size


class TableIndex:
    """Caches matched tables for any number of targets."""

    def __init__(self) -> None:
        self.tree = DirectoryTree()
        self._tables: dict[Path, MatchedTable] = {}
        self._ancestors: dict[tuple[Path, Path], dict[Path, Path]] = {}
        self._words: dict[tuple[Path, FileSignature], set[bytes] | None] = {}

    def find_row(self, root: Path, slide: Path, *, refresh: bool) -> RowLookup:
        """Return the row of `slide` in the nearest table that names it, or that table's error.

        `root` is the target's directory as the user named it, and `slide` is a path under it.
        """
        key = self.tree.get_real_path(slide)
        for path, directory in self.find_tables(root, slide.parent, [slide], refresh=refresh):
            table = self.match_table(path, directory / slide.name, refresh=refresh)
            if error := table.error or table.matches.errors.get(key):
                return RowLookup(error=error, hides_spacing=table.may_set_spacing)
            if row := table.matches.rows.get(key):
                return RowLookup(row)
        return RowLookup()

    def find_tables(
        self, root: Path, directory: Path, slides: Collection[Path], *, refresh: bool
    ) -> Iterator[tuple[Path, Path]]:
        """Yield each table at or above `directory`, nearest first, with `directory` as a path under that table.

        A file above `root` is skipped if it is not a slide table and does not name any of `slides`.
        """
        if (root, directory) not in self._ancestors:
            self._ancestors[root, directory] = self._list_ancestors(root, directory)
        for ancestor, descendant in self._ancestors[root, directory].items():
            if table := self.tree.find_table(ancestor, refresh=refresh):
                is_above = ancestor in root.parents or ancestor in self.tree.resolve_directory(root).parents
                if not (is_above and self._is_unrelated(table, slides)):
                    yield table, descendant

    def _is_unrelated(self, table: Path, slides: Collection[Path]) -> bool:
        if (key := (table, get_file_signature(table))) not in self._words:
            self._words[key] = _read_words_if_unparsable(table)
        words = self._words[key]
        return words is not None and not any(
            _split_words(os.fsencode(slide.name.partition(".")[0])) <= words for slide in slides
        )

    def match_table(self, path: Path, slide: Path | None = None, *, refresh: bool = False) -> MatchedTable:
        """Match the table at `path` to all slides under its directory, which include `slide`."""
        cached = self._tables.get(path)
        is_listed = cached and (slide is None or self.tree.get_real_path(slide) in cached.slides)
        if cached and is_listed and not (refresh and cached.signature != get_file_signature(path)):
            return cached
        signature, slides = get_file_signature(path), self._list_slides(path.parent, slide)
        depth = len(path.parent.parts)
        names = {
            key: ("/".join(slide_path.parts[depth:]), "/".join(slide_path.parts[depth - 1 :]))
            for key, slide_path in slides.items()
        }
        try:
            parsed = read_slide_table(path)
            has_spacing = any(
                normalise_key(key) in SPACING_KEYS for row in parsed.rows for key in row.metadata
            )
            table = MatchedTable(
                path, signature, slides, parsed.match_names(names, are_paths=True), has_spacing
            )
        except UsageError as error:
            has_spacing = not isinstance(error, RowError) or error.has_spacing_column
            table = MatchedTable(path, signature, slides, RowMatches({}, {}), has_spacing, str(error))
        _log_warnings(table)
        self._tables[path] = table
        return table

    def _list_slides(self, directory: Path, slide: Path | None) -> dict[str, Path]:
        """Return all slides under `directory`: they decide whether a row is ambiguous, even for a single `slide`."""
        key = slide and self.tree.get_real_path(slide)
        slides: dict[str, Path] = {}
        # The cached listing lacks a new slide, and any listing of `directory` lacks one in a hidden directory.
        for start, refresh in ((directory, False), (directory, True), (slide and slide.parent, True)):
            if start:
                with suppress(FailedError):  # a directory above the target need not be readable
                    slides |= self.tree.list_slides(start, refresh=refresh).slides
            if not key or key in slides:
                break
        if slide and key:
            slides.setdefault(key, slide)
        return {key: path for key, path in slides.items() if path != directory}

    def _list_ancestors(self, root: Path, directory: Path) -> dict[Path, Path]:
        """Return the ancestors of `directory` as named and as resolved, each with `directory` as a path under it."""
        ancestors: dict[Path, Path] = {}
        for path in dict.fromkeys((directory, self.tree.resolve_directory(directory))):
            for ancestor in (path, *path.parents):
                real_path = self.tree.resolve_directory(ancestor)
                if real_path not in ancestors and (
                    ancestor.is_relative_to(root) or self._is_trusted(real_path)
                ):
                    ancestors[real_path] = real_path / path.relative_to(ancestor)
        return ancestors

    def _is_trusted(self, directory: Path) -> bool:
        """Return False for a directory such as /tmp, in which any user can create a table."""
        with suppress(OSError):
            if os.stat(directory).st_mode & _SHARED_MODE != _SHARED_MODE:  # noqa: PTH116
                return True
            if table := self.tree.find_table(directory, refresh=False):
                _log.warning(
                    "%s is not read, because its directory is above the target and world-writable", table
                )
        return False


def _read_words_if_unparsable(table: Path) -> set[bytes] | None:
    """Return the words in a file that is not a valid slide table. None if it is valid, or its text is unknown."""
    try:
        read_slide_table(table)
    except UsageError as error:
        with suppress(OSError):
            if table.is_file() and table.stat().st_size <= MAX_TABLE_BYTES and not zipfile.is_zipfile(table):
                words = _split_words(table.read_bytes())
                _log.warning(
                    "%s. It is above the target, so only the slides that it names are affected", error
                )
                return words
    return None


def _split_words(content: bytes) -> set[bytes]:
    """Return the runs of ASCII letters and of digits, without leading zeros. They are the same in most encodings."""
    return {word.lstrip(b"0") for word in re.findall(rb"[a-z]+|[0-9]+", content.replace(b"\0", b"").lower())}


def _log_warnings(table: MatchedTable) -> None:
    errors = [table.error] if table.error else [error for _, error in table.matches.ambiguous]
    for error in list(dict.fromkeys(errors))[:_MAX_WARNINGS]:
        _log.warning("%s", error)
    if rows := table.matches.unmatched:
        examples = ", ".join(f"line {row.line}: '{row.slide}'" for row in rows[:_MAX_WARNINGS])
        _log.warning("%s: no slide matches %d of its rows (%s)", table.path, len(rows), examples)
