"""A repository in one SQLite file, standing for a lab's own database. Slide files lie beside it."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import shapely

from grading.errors import FailedError, UsageError
from grading.readers import open_slide, slide_files
from grading.slide import Slide
from integration.access import Access
from integration.files import content_fingerprint
from integration.marks import Mark, content_hash
from integration.record import RunRecord
from integration.repository import (
    RESULTS_FOLDER,
    Annotation,
    Change,
    Entry,
    Repository,
    Snapshot,
    key_prefix,
    tag_prefix,
)
from integration.shapes import repaired

FORMAT_VERSION = 1
SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE slides (file TEXT PRIMARY KEY);
CREATE TABLE shapes (id INTEGER PRIMARY KEY AUTOINCREMENT, slide, wkt, class_name, name, description, mark);
CREATE INDEX shapes_by_slide ON shapes (slide);
CREATE TABLE facts (slide, kind, key, value, PRIMARY KEY (slide, kind, key));  -- metadata, tags and records
"""


class Catalogue(Repository):
    def __init__(self, path: Path, access: Access) -> None:
        super().__init__(access)
        self._path = path.resolve()
        try:
            with self._transaction() as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
        except FailedError as error:
            raise UsageError(str(error)) from error
        if version != FORMAT_VERSION:
            raise UsageError(f"{path} is not a catalogue of version {FORMAT_VERSION}")

    def entries(self) -> Iterator[Entry]:
        with self._transaction() as database:
            files = database.execute("SELECT file FROM slides ORDER BY file").fetchall()
        return (self.entry(file) for (file,) in files)

    def entry(self, entry_id: str) -> Entry:
        with self._transaction() as database:
            if not database.execute("SELECT 1 FROM slides WHERE file = ?", (entry_id,)).fetchone():
                raise FailedError(f"{self._path.name} has no slide {entry_id}")
            shapes = database.execute("SELECT * FROM shapes WHERE slide = ?", (entry_id,)).fetchall()
            facts = [_facts(database, entry_id, kind) for kind in ("metadata", "tag", "record")]
        file = self._path.parent / entry_id
        state = (shapes, facts, file.exists() and (file.stat().st_size, file.stat().st_mtime_ns))
        revision = hashlib.sha256(ascii(state).encode()).hexdigest()
        uri = f"{self._path.as_uri()}#{entry_id}"
        return Entry(entry_id, uri, entry_id, revision, metadata=facts[0], tags=tuple(facts[1]))

    def fingerprint(self, entry: Entry) -> str:
        try:
            return content_fingerprint(*slide_files(self._path.parent / entry.id))
        except OSError as error:
            raise FailedError(str(error)) from error

    def open(self, entry: Entry) -> Slide:
        return open_slide(self._path.parent / entry.id)

    def read(self, entry: Entry) -> Snapshot:
        with self._transaction() as database:
            return _snapshot(database, entry.id)

    def update(self, entry: Entry, decide: Callable[[Snapshot], Change | None]) -> Sequence[str]:
        # One transaction: nobody edits between the decision and the write, and a kill undoes all of it.
        with self._transaction("IMMEDIATE") as database:
            if change := decide(_snapshot(database, entry.id)):
                _apply(database, entry.id, change)
        return []

    def results_root(self, entry: Entry) -> Path:
        return self._path.parent / RESULTS_FOLDER

    @contextlib.contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        try:
            database = sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, timeout=60)
            with contextlib.closing(database), database:
                database.execute(f"BEGIN {kind}")
                yield database
        except sqlite3.Error as error:
            raise FailedError(f"{self._path}: {error}") from error


def _facts(database: sqlite3.Connection, slide: str, kind: str) -> dict[str, str]:
    query = "SELECT key, value FROM facts WHERE slide = ? AND kind = ? ORDER BY key"
    return dict(database.execute(query, (slide, kind)))


def _snapshot(database: sqlite3.Connection, slide: str) -> Snapshot:
    annotations = []
    query = "SELECT id, wkt, class_name, name, description, mark FROM shapes WHERE slide = ?"
    for number, wkt, class_name, name, description, mark_text in database.execute(query, (slide,)):
        geometry, mark = repaired(shapely.from_wkt(wkt)), Mark.find(mark_text)
        # The hash covers all that a person can edit here.
        edited = mark is not None and mark.content_hash != content_hash(
            geometry, class_name, name, description
        )
        annotations.append(Annotation(str(number), geometry, class_name, name, mark=mark, edited=edited))
    records = {model: RunRecord.parse(text) for model, text in _facts(database, slide, "record").items()}
    tags = tuple(_facts(database, slide, "tag"))
    return Snapshot(tuple(annotations), records, _facts(database, slide, "metadata"), tags)


def _apply(database: sqlite3.Connection, slide: str, change: Change) -> None:
    database.executemany("DELETE FROM shapes WHERE id = ?", [(int(number),) for number in change.remove])
    database.execute(
        "DELETE FROM facts WHERE slide = ? AND (kind = 'record' AND key = ?"
        " OR kind = 'metadata' AND instr(key, ?) = 1 OR kind = 'tag' AND instr(key, ?) = 1)",
        (slide, change.model, key_prefix(change.model), tag_prefix(change.model)),
    )
    facts = [("metadata", key, value) for key, value in change.metadata.items()]
    if change.tag:
        facts.append(("tag", change.tag, ""))
    if change.record:
        facts.append(("record", change.model, change.record.model_dump_json()))
        for region in change.add:
            digest = content_hash(region.geometry, region.class_name, None, None)
            mark = Mark(change.model, change.record.run, region.id, digest)
            database.execute(
                "INSERT INTO shapes (slide, wkt, class_name, mark) VALUES (?, ?, ?, ?)",
                (slide, region.geometry.wkt, region.class_name, str(mark)),
            )
    database.executemany("INSERT INTO facts VALUES (?, ?, ?, ?)", [(slide, *fact) for fact in facts])
