"""The ledger's SQLite file: schema, schema version and transactions."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from grading.errors import FailedError, UsageError

SCHEMA_VERSION = 1
_BUSY_TIMEOUT_S = 60

_SCHEMA = (
    """CREATE TABLE batches (
        id INTEGER PRIMARY KEY AUTOINCREMENT, "order" TEXT NOT NULL, sweep TEXT, user_id INTEGER,
        owner TEXT NOT NULL, state TEXT NOT NULL, created_s REAL NOT NULL, finished_s REAL, note TEXT,
        is_cancelled INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX unfinished_batches ON batches (owner) WHERE state != 'finished'",
    "CREATE UNIQUE INDEX one_run_of_a_sweep ON batches (sweep) WHERE state != 'finished'",
    "CREATE INDEX old_batches ON batches (finished_s)",
    "CREATE INDEX batches_of_sweep ON batches (sweep)",
    "CREATE INDEX batches_of_user ON batches (user_id)",
    """CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, batch INTEGER NOT NULL REFERENCES batches ON DELETE CASCADE,
        target TEXT NOT NULL, entry_id TEXT NOT NULL, uri TEXT NOT NULL, slide TEXT NOT NULL, link TEXT,
        state TEXT NOT NULL DEFAULT 'queued', attempts INTEGER NOT NULL DEFAULT 0,
        crashes INTEGER NOT NULL DEFAULT 0, is_cancelled INTEGER NOT NULL DEFAULT 0,
        not_before_s REAL NOT NULL DEFAULT 0, reason TEXT, result TEXT)""",
    "CREATE INDEX jobs_of_batch ON jobs (batch)",
    "CREATE INDEX jobs_by_state ON jobs (batch, state)",
    "CREATE INDEX next_job ON jobs (batch, not_before_s) WHERE state = 'queued'",
    "CREATE UNIQUE INDEX one_job_on_a_slide ON jobs (uri) WHERE state = 'running'",
    # Caches job counts, because counting a large batch's jobs for each request is slow.
    """CREATE TABLE counts (
        batch INTEGER NOT NULL REFERENCES batches ON DELETE CASCADE, state TEXT NOT NULL,
        count INTEGER NOT NULL, PRIMARY KEY (batch, state)) WITHOUT ROWID""",
    """CREATE TRIGGER count_jobs AFTER UPDATE OF state ON jobs BEGIN
        UPDATE counts SET count = count - 1 WHERE batch = old.batch AND state = old.state;
        INSERT INTO counts VALUES (new.batch, new.state, 1)
            ON CONFLICT (batch, state) DO UPDATE SET count = count + 1;
        END""",
    """CREATE TABLE slides (
        id INTEGER PRIMARY KEY AUTOINCREMENT, uri TEXT NOT NULL, model TEXT NOT NULL, target TEXT NOT NULL,
        entry_id TEXT NOT NULL, link TEXT, revision TEXT NOT NULL, settings TEXT NOT NULL, hold TEXT,
        list TEXT, is_problem INTEGER NOT NULL, suspicion REAL NOT NULL, extent REAL NOT NULL,
        updated_s REAL NOT NULL, result TEXT NOT NULL, standing TEXT, UNIQUE (uri, model))""",
    "CREATE INDEX problems ON slides (updated_s DESC, model) WHERE is_problem",
    "CREATE INDEX most_suspicious ON slides (list, suspicion DESC, extent DESC, id, model)",
    "CREATE TABLE sweeps (name TEXT PRIMARY KEY, last_run_s REAL NOT NULL, paused TEXT)",
)


class Database:
    """A thread-safe connection to the ledger. Other processes may use the file concurrently."""

    def __init__(self, path: Path) -> None:
        self._path, self._write_lock, self._read_lock = path, threading.RLock(), threading.Lock()
        self._writer_thread_id: int | None = None
        # Reads use a separate connection, so they never block on a write's fsync.
        self._write_connection, self._read_connection = self._connect(), self._connect()
        self.execute("PRAGMA foreign_keys = ON")
        with self.transaction():
            version = self.execute("PRAGMA user_version")[0][0]
            if version > SCHEMA_VERSION:
                raise UsageError(f"{path} has schema version {version}. Upgrade slidegrade to use it")
            for statement in () if version else (*_SCHEMA, f"PRAGMA user_version = {SCHEMA_VERSION}"):
                self.execute(statement)
        self.execute("PRAGMA journal_mode = WAL")

    def execute(self, statement: str, *values: object) -> list[sqlite3.Row]:
        """Execute `statement` with the parameters `values`, and return all rows."""
        is_read = statement.startswith("SELECT") and self._writer_thread_id != threading.get_ident()
        with self._read_lock if is_read else self._write_lock, self._translate_errors():
            return (
                (self._read_connection if is_read else self._write_connection)
                .execute(statement, values)
                .fetchall()
            )

    def execute_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        """Execute `statement` for each of `rows`, in one transaction."""
        with self.transaction():
            self._write_connection.executemany(statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the context in a write transaction. A nested call joins the outer transaction."""
        with self._write_lock, self._translate_errors():
            if self._write_connection.in_transaction:
                yield
                return
            with self._write_connection:
                self._write_connection.execute("BEGIN IMMEDIATE")
                self._writer_thread_id = threading.get_ident()
                try:
                    yield
                finally:
                    self._writer_thread_id = None

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._read_connection.close()
            self._write_connection.close()

    def _connect(self) -> sqlite3.Connection:
        with self._translate_errors():
            connection = sqlite3.connect(
                self._path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
        connection.row_factory = sqlite3.Row
        return connection

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise FailedError(f"The ledger {self._path} cannot be used: {error}") from error
