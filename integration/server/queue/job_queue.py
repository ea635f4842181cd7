"""Batches and their jobs. Each batch is owned by one process, and only that process runs its jobs."""

import json
import sqlite3
import time
from collections.abc import Mapping, Sequence

from integration.repository import Entry
from integration.results.slide_result import SlideResult
from integration.server.queue.database import Database
from integration.server.queue.records import Batch, BatchSpec, Job, JobState, parse_result_json

_SELECT_BATCHES = """SELECT *, (SELECT json_group_object(state, count) FROM counts WHERE batch = id AND count)
    AS counts FROM batches"""
_PENDING_JOB_COUNT = "(SELECT total(count) FROM counts WHERE batch = id AND state IN ('queued', 'running'))"
_INSERT_CHUNK_SIZE = 2000  # bounds the duration of each write transaction


class JobQueue:
    """Queries and state transitions of the `batches` and `jobs` tables."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def begin_batch(self, spec: BatchSpec, owner: str) -> int | None:
        """Create a batch in the `listing` state and return its ID, or None if `spec.sweep` is still running."""
        with self._database.transaction():
            if self.find_running_batch(spec.sweep):
                return None
            rows = self._database.execute(
                """INSERT INTO batches ("order", sweep, user_id, owner, state, created_s)
                VALUES (?, ?, ?, ?, 'listing', ?) RETURNING id""",
                *(spec.to_json(), spec.sweep, spec.user_id, owner, time.time()),
            )
        return int(rows[0]["id"])

    def open_batch(
        self, batch_id: int, slides: Sequence[tuple[str, Entry]], jobless_counts: Mapping[str, int]
    ) -> None:
        """Queue a job for each (target, entry) in `slides`. No job starts until all are stored.

        `jobless_counts` holds the number of slides that need no job, by state. If the batch was cancelled
        while it was being listed, no job remains queued.
        """
        for start in range(0, len(slides), _INSERT_CHUNK_SIZE):
            chunk = slides[start : start + _INSERT_CHUNK_SIZE]
            with self._database.transaction():
                if self._database.execute("SELECT 1 FROM batches WHERE id = ? AND is_cancelled", batch_id):
                    break  # `cancel_batch` has cancelled the jobs of earlier chunks
                self._database.execute_many(
                    "INSERT INTO jobs (batch, target, entry_id, uri, slide, link) VALUES (?, ?, ?, ?, ?, ?)",
                    [
                        (
                            batch_id,
                            *map(json.dumps, (target, entry.id)),
                            entry.uri,
                            json.dumps(entry.name),
                            entry.link,
                        )
                        for target, entry in chunk
                    ],
                )
                self._add_counts(batch_id, {"queued": len(chunk)})
        with self._database.transaction():
            self._add_counts(batch_id, jobless_counts)
            self._database.execute(
                "UPDATE batches SET state = 'open' WHERE id = ? AND state = 'listing'", batch_id
            )

    def close_batch(self, batch_id: int, note: str | None = None) -> None:
        """Finish the batch and cancel its queued jobs. An existing note takes precedence over `note`."""
        with self._database.transaction():
            self._cancel_queued_jobs(batch_id)
            self._database.execute(
                "UPDATE batches SET state = 'finished', finished_s = ?, note = coalesce(note, ?) WHERE id = ?",
                *(time.time(), note, batch_id),
            )

    def close_finished_batches(self, owner: str) -> list[int]:
        """Finish the open batches of `owner` that have no pending jobs, and return their IDs."""
        rows = self._database.execute(
            f"""UPDATE batches SET state = 'finished', finished_s = ?
            WHERE state != 'finished' AND state = 'open' AND owner = ? AND NOT {_PENDING_JOB_COUNT} RETURNING id""",
            *(time.time(), owner),
        )
        return [row["id"] for row in rows]

    def cancel_batch(self, batch_id: int, note: str, stops_running: bool = True) -> None:
        """Cancel the batch's queued jobs and, if `stops_running`, flag its running jobs as cancelled."""
        with self._database.transaction():
            if self._database.execute(
                """UPDATE batches SET is_cancelled = 1, note = coalesce(note, ?)
                WHERE id = ? AND state != 'finished' RETURNING id""",
                *(note, batch_id),
            ):
                self._cancel_queued_jobs(batch_id)
            if stops_running:
                self._database.execute(
                    "UPDATE jobs SET is_cancelled = 1 WHERE batch = ? AND state = 'running'", batch_id
                )

    def cancel_job(self, job_id: int) -> None:
        """Cancel a job. A running job keeps the `running` state until its owner has stopped it."""
        self._database.execute(
            """UPDATE jobs SET is_cancelled = 1, state = iif(state = 'queued', 'cancelled', state)
            WHERE id = ? AND state IN ('queued', 'running')""",
            job_id,
        )

    def claim_job(self, batch_id: int) -> Job | None:
        """Set the batch's next due job to `running` and return it. Slides with a running job are skipped."""
        rows = self._database.execute(
            """UPDATE jobs SET state = 'running' WHERE id = (
                SELECT id FROM jobs INDEXED BY next_job
                WHERE batch = ? AND state = 'queued' AND not_before_s <= ?
                AND uri NOT IN (SELECT uri FROM jobs WHERE state = 'running')
                ORDER BY not_before_s, id LIMIT 1) RETURNING *""",
            *(batch_id, time.time()),
        )
        return _parse_job_row(rows[0]) if rows else None

    def requeue_job(self, job: Job, delay_s: float = 0) -> None:
        """Requeue `job` after `delay_s`, or cancel it if it is flagged. Stores its attempts, crashes and reason."""
        self._database.execute(
            """UPDATE jobs SET attempts = ?, crashes = ?, reason = ?, not_before_s = ?,
            state = iif(is_cancelled OR (SELECT is_cancelled FROM batches WHERE id = batch), 'cancelled', 'queued')
            WHERE id = ?""",
            *(job.attempts, job.crashes, json.dumps(job.reason), delay_s and time.time() + delay_s, job.id),
        )

    def finish_job(self, job: Job, state: JobState, result: SlideResult) -> None:
        """Store the final `state` and `result` of `job`."""
        self._database.execute(
            "UPDATE jobs SET state = ?, attempts = ?, crashes = ?, reason = ?, result = ? WHERE id = ?",
            *(state, job.attempts, job.crashes, json.dumps(result.reason), json.dumps(vars(result)), job.id),
        )

    def transfer_batches(self, old_owner: str, new_owner: str) -> None:
        """Transfer batches to `new_owner`, requeueing running jobs and closing batches in the `listing` state."""
        with self._database.transaction():
            for batch in self.list_unfinished_batches(old_owner):
                for job in self.list_jobs(batch.id, "running"):
                    self.requeue_job(job)
                if batch.state == "listing":
                    self.close_batch(batch.id, "Interrupted while its slides were being listed")
                self._database.execute("UPDATE batches SET owner = ? WHERE id = ?", new_owner, batch.id)

    def delete_expired_batch(self, time_s: float) -> None:
        """Delete one batch that finished before `time_s`. One per call, because it may have very many jobs."""
        self._database.execute(
            "DELETE FROM batches WHERE id = (SELECT id FROM batches WHERE finished_s < ? LIMIT 1)", time_s
        )

    def list_owners(self) -> set[str]:
        """Return the owners of unfinished batches."""
        return {
            row["owner"]
            for row in self._database.execute("SELECT DISTINCT owner FROM batches WHERE state != 'finished'")
        }

    def list_unfinished_batches(self, owner: str) -> list[Batch]:
        return self._select_batches("WHERE state != 'finished' AND owner = ?", owner)

    def list_startable_batches(self, owner: str, limit_per_user: int) -> list[Batch]:
        """Return the oldest batches of `owner` with a due job, at most `limit_per_user` for each user or sweep."""
        return self._select_batches(
            """WHERE id IN (SELECT id FROM (
                SELECT id, row_number() OVER (PARTITION BY sweep, user_id ORDER BY id) AS position FROM batches
                WHERE state != 'finished' AND state = 'open' AND owner = ? AND EXISTS (
                    SELECT 1 FROM jobs WHERE batch = batches.id AND state = 'queued' AND not_before_s <= ?)
            ) WHERE position <= ?)""",
            *(owner, time.time(), limit_per_user),
        )

    def count_pending_jobs_by_user(self) -> dict[int | None, int]:
        """Return the number of pending jobs by user ID (None for the administrator), excluding sweeps."""
        rows = self._database.execute(
            f"""SELECT user_id, sum({_PENDING_JOB_COUNT}) FROM batches INDEXED BY one_run_of_a_sweep
            WHERE state != 'finished' AND sweep IS NULL GROUP BY user_id"""
        )
        return {user_id: int(count) for user_id, count in rows}

    def list_unfinished_batch_ids(self) -> set[int]:
        return {
            row["id"] for row in self._database.execute("SELECT id FROM batches WHERE state != 'finished'")
        }

    def find_running_batch(self, sweep: str | None) -> Batch | None:
        """Return the unfinished batch of `sweep`, if any."""
        return next(iter(self._select_batches("WHERE state != 'finished' AND sweep = ?", sweep)), None)

    def get_batch(self, batch_id: int) -> Batch | None:
        return next(iter(self._select_batches("WHERE id = ?", batch_id)), None)

    def list_batches(
        self, limit: int, offset: int = 0, user_id: int | None = None, sweep: str | None = None
    ) -> list[Batch]:
        """Return batches, newest first, filtered by `sweep` or else by `user_id`."""
        column, value = ("sweep", sweep) if sweep else ("user_id", user_id) if user_id is not None else (1, 1)
        return self._select_batches(
            f"WHERE {column} = ? ORDER BY id DESC LIMIT ? OFFSET ?", value, limit, offset
        )

    def get_job(self, job_id: int) -> Job | None:
        return next(
            map(_parse_job_row, self._database.execute("SELECT * FROM jobs WHERE id = ?", job_id)), None
        )

    def list_jobs(
        self, batch_id: int, state: str | None = None, limit: int = -1, offset: int = 0
    ) -> list[Job]:
        """Return the batch's jobs in ID order, optionally filtered by `state`. A `limit` of -1 means no limit."""
        column, value = ("state", state) if state else (1, 1)
        statement = f"SELECT * FROM jobs WHERE batch = ? AND {column} = ? ORDER BY id LIMIT ? OFFSET ?"
        return [
            _parse_job_row(row) for row in self._database.execute(statement, batch_id, value, limit, offset)
        ]

    def get_pending_slide_states(self) -> dict[str, str]:
        """Return `queued` or `running` for each slide URI with a pending job."""
        statement = """SELECT uri, state FROM jobs WHERE state IN ('queued', 'running')
            AND batch IN (SELECT id FROM batches WHERE state != 'finished') ORDER BY state"""
        return {row["uri"]: row["state"] for row in self._database.execute(statement)}

    def count_jobs_by_state(self) -> dict[str, int]:
        """Return the job count of each state, over all batches."""
        rows = self._database.execute("SELECT state, sum(count) AS count FROM counts GROUP BY state")
        return {row["state"]: row["count"] for row in rows}

    def _add_counts(self, batch_id: int, counts: Mapping[str, int]) -> None:
        self._database.execute_many(
            """INSERT INTO counts VALUES (?, ?, ?)
            ON CONFLICT (batch, state) DO UPDATE SET count = count + excluded.count""",
            [(batch_id, state, count) for state, count in counts.items()],
        )

    def _cancel_queued_jobs(self, batch_id: int) -> None:
        self._database.execute(
            "UPDATE jobs SET state = 'cancelled' WHERE batch = ? AND state = 'queued'", batch_id
        )

    def _select_batches(self, condition: str, *values: object) -> list[Batch]:
        return [
            Batch(
                order=BatchSpec.from_json(row["order"]),
                **{name: row[name] for name in ("id", "state", "created_s", "finished_s", "note")},
                is_cancelled=bool(row["is_cancelled"]),
                counts=json.loads(row["counts"]),
            )
            for row in self._database.execute(f"{_SELECT_BATCHES} {condition}", *values)
        ]


def _parse_job_row(row: sqlite3.Row) -> Job:
    # Text from file names is stored as JSON, because file names need not be valid Unicode.
    json_fields = {
        name: json.loads(row[name] or "null") for name in ("target", "entry_id", "slide", "reason")
    }
    plain_fields = {
        name: row[name] for name in ("id", "batch", "uri", "link", "state", "attempts", "crashes")
    }
    result = parse_result_json(row["result"]) if row["result"] else None
    return Job(**json_fields, **plain_fields, is_cancelled=bool(row["is_cancelled"]), result=result)
