"""The state directory: the ledger database, the session keys of unfinished batches, and process locks."""

import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from grading.errors import UsageError
from grading.files.atomic import write_atomically
from grading.files.permissions import WRITER_ONLY, create_directory
from integration.access import FALLBACK_MARKER_FILE
from integration.server.queue.database import Database
from integration.server.queue.job_queue import JobQueue
from integration.server.queue.slide_index import SlideIndex

LEDGER_FILE = "ledger.sqlite"
RESULTS_DIRECTORY = "results"
NO_OWNER = ""  # the owner of batches whose process has terminated


def write_private_file(path: Path, text: str) -> None:
    """Write `text` atomically to a file that only its owner can read."""
    write_atomically(path, text.encode(), WRITER_ONLY)


@dataclass(frozen=True)
class SweepState:
    last_run_s: float  # the registration time, if it has never run
    pause_reason: str | None  # the reason for the pause


class Ledger:
    """An open state directory.

    Each instance holds a file lock named after its `owner` ID. The operating system releases the lock
    when the process terminates, which is how other processes detect orphaned batches.
    """

    def __init__(self, state_dir: Path) -> None:
        # Session keys are files, not rows, because SQLite retains deleted rows in free pages and the WAL.
        self._keys_directory, self._owners_directory = state_dir / "keys", state_dir / "owners"
        self.owner = uuid.uuid4().hex
        self._owner_lock = self._create_owner_lock(self.owner)
        try:
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            for directory in (self._keys_directory, self._owners_directory):
                directory.mkdir(mode=0o700, exist_ok=True)
            if not (marker := state_dir / RESULTS_DIRECTORY / FALLBACK_MARKER_FILE).exists():
                create_directory(marker.parent)
                marker.touch(mode=0o600)
            if not (state_dir / LEDGER_FILE).exists():
                (state_dir / LEDGER_FILE).touch(mode=0o600)
            self.database = Database(state_dir / LEDGER_FILE)
            self._owner_lock.acquire()
        except OSError as error:
            raise UsageError(f"The state_dir {state_dir} cannot be used: {error.strerror}") from error
        self.queue, self.slides = JobQueue(self.database), SlideIndex(self.database)

    def release_orphaned_claims(self) -> None:
        """Requeue the running jobs of terminated processes, and mark their batches as ownerless."""
        for owner in self.queue.list_owners() - {self.owner, NO_OWNER}:
            try:
                with self._create_owner_lock(owner):
                    self.queue.transfer_batches(owner, NO_OWNER)
            except Timeout:
                continue  # the owner is still running
            self._delete_owner_lock(owner)

    def store_session_key(self, batch_id: int, session_key: str) -> None:
        write_private_file(self._keys_directory / str(batch_id), session_key)

    def read_session_key(self, batch_id: int) -> str | None:
        path = self._keys_directory / str(batch_id)
        return path.read_text() if path.exists() else None

    def list_finished_batches_with_keys(self) -> list[int]:
        """Return the IDs of finished batches whose session key is still stored."""
        if not any(self._keys_directory.iterdir()):
            return []
        with self.database.transaction():  # a key is stored just before its batch is committed
            batch_ids = {int(path.stem) for path in self._keys_directory.iterdir() if path.stem.isdecimal()}
            return sorted(batch_ids - self.queue.list_unfinished_batch_ids())

    def delete_session_key(self, batch_id: int) -> None:
        for name in (str(batch_id), f"{batch_id}.new"):
            (self._keys_directory / name).unlink(missing_ok=True)

    def get_sweep_state(self, name: str) -> SweepState:
        """Return the state of the sweep `name`, registering it on first use."""
        statement = "SELECT last_run_s, paused FROM sweeps WHERE name = ?"
        if not (rows := self.database.execute(statement, name)):
            self.database.execute("INSERT OR IGNORE INTO sweeps VALUES (?, ?, NULL)", name, time.time())
            rows = self.database.execute(statement, name)
        return SweepState(*rows[0])

    def set_last_run(self, name: str, time_s: float) -> None:
        self.database.execute(
            "INSERT INTO sweeps VALUES (?1, ?2, NULL) ON CONFLICT (name) DO UPDATE SET last_run_s = ?2",
            *(name, time_s),
        )

    def set_pause_reason(self, name: str, reason: str | None) -> None:
        """Pause the sweep `name`, or resume it if `reason` is None."""
        self.database.execute("UPDATE sweeps SET paused = ? WHERE name = ?", reason, name)

    def _create_owner_lock(self, owner: str) -> FileLock:
        return FileLock(self._owners_directory / owner, timeout=0, thread_local=False)

    def _delete_owner_lock(self, owner: str) -> None:
        (self._owners_directory / owner).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()
        self._owner_lock.release()
        self._delete_owner_lock(self.owner)
