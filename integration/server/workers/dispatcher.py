"""Assigns this process's jobs to workers, and stores their results."""

import logging
import shutil
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from grading.bundles.bundle import Bundle
from grading.errors import FailedError, SlidegradeError
from integration.server.config import Config, Sweep
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import (
    AttemptResult,
    Batch,
    BatchSpec,
    Job,
    WorkerTask,
    build_empty_result,
    compute_settings_hash,
)
from integration.server.workers.pool import EndedAttempt, WorkerPool
from integration.server.workers.retry_policy import FinalDecision, RetryDecision, apply_retry_policy

_BATCH_LOOKAHEAD = 20  # extra batches per user, because the oldest may be blocked by running slides

_log = logging.getLogger(__name__)


class Dispatcher:
    """Call `step` in a loop, from one thread. `on_finished` is called for each job that reaches a final state."""

    def __init__(
        self,
        config: Config,
        ledger: Ledger,
        bundles: Mapping[str, Bundle],
        on_finished: Callable[[BatchSpec, FinalDecision], None],
    ) -> None:
        self._config, self._ledger, self._queue = config, ledger, ledger.queue
        self._bundles = {bundle.name: bundle for bundle in bundles.values()}
        self._on_finished = on_finished
        self.pool = WorkerPool(config.server)
        self.disk_error: str | None = None
        self.finished_counts = Counter[str]()  # job counts by state
        self._unstored_attempts = deque[EndedAttempt]()  # buffered while the ledger is not writable
        self._last_dispatch_index: dict[tuple[str | None, int | None], int] = {}
        # By batch ID: for each recent slide, whether it failed or needs review.
        self._recent_problems: defaultdict[int, list[bool]] = defaultdict(list)
        self._logout_executor = ThreadPoolExecutor(1)

    def step(self, timeout_s: float) -> None:
        """Store results, start jobs, then poll the workers for at most `timeout_s`.

        Raises FailedError while the ledger is unusable. Results are buffered, so a later call loses nothing.
        """
        try:
            self.disk_error = self._check_disk_space()
            self._store_attempts()
            self._ledger.release_orphaned_claims()
            self._close_finished_batches()
            for running_job in self.pool.running:
                if (job := self._queue.get_job(running_job.task.job.id)) and job.is_cancelled:
                    self.pool.stop(running_job, "cancelled")
            if self.pool.has_room:
                self._start_jobs()
        finally:
            self._unstored_attempts += self.pool.poll(timeout_s)

    @property
    def is_idle(self) -> bool:
        return not self.pool.running and not self._unstored_attempts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the workers. A job that is writing finishes, and a job in inference is requeued."""
        try:
            for running_job in self.pool.running:
                self.pool.stop(running_job, "shutdown")
            while self.pool.running:
                self._unstored_attempts += self.pool.poll(0.2)
            self._store_attempts()
            self._close_finished_batches()
        finally:
            self.pool.close()
            self._logout_executor.shutdown()

    def _close_finished_batches(self) -> None:
        """Close the batches without pending jobs, and end the OMERO sessions that were created for them."""
        for batch_id in self._queue.close_finished_batches(self._ledger.owner):
            self._recent_problems.pop(batch_id, None)
        for batch_id in self._ledger.list_finished_batches_with_keys():
            session_key, batch = self._ledger.read_session_key(batch_id), self._queue.get_batch(batch_id)
            self._ledger.delete_session_key(batch_id)
            if session_key and batch and batch.order.user and batch.order.outlives_login:
                self._logout_executor.submit(self._end_session, session_key)

    def _end_session(self, session_key: str) -> None:
        from integration.omero.logins import end_session

        try:
            if settings := self._config.omero_settings:
                end_session(settings, session_key)
        except SlidegradeError as error:
            _log.warning("A finished job's OMERO session is left to expire: %s", error)

    def _start_jobs(self) -> None:
        batches = self._queue.list_startable_batches(
            self._ledger.owner, _BATCH_LOOKAHEAD + self._config.server.max_concurrent_jobs
        )
        while batches and self.pool.has_room:
            batch = min(batches, key=self._get_priority)
            if not self._may_start(batch) or (job := self._queue.claim_job(batch.id)) is None:
                batches.remove(batch)
                continue
            self._last_dispatch_index[_get_submitter_key(batch)] = (
                max(self._last_dispatch_index.values(), default=0) + 1
            )
            self._start_job(batch, job)

    def _get_priority(self, batch: Batch) -> tuple[bool, int, int]:
        """Sort submissions before sweeps, then the least recently served submitter, then the oldest batch."""
        return bool(batch.order.sweep), self._last_dispatch_index.get(_get_submitter_key(batch), 0), batch.id

    def _check_disk_space(self) -> str | None:
        server = self._config.server
        free_mb = shutil.disk_usage(server.state_dir).free // 2**20
        if free_mb >= server.min_free_mb:
            return None
        return f"Grading waits for space: {server.state_dir} has {free_mb} MB free, less than min_free_mb"

    def _may_start(self, batch: Batch) -> bool:
        if self.disk_error and batch.order.action == "grade":
            return False
        if (sweep := self._config.find_sweep(batch.order.sweep)) is None:
            return True
        running_counts = Counter(running_job.task.job.batch for running_job in self.pool.running)
        return sweep.is_within_hours(time.time()) and running_counts[batch.id] < self._config.get_job_limit(
            sweep
        )

    def _start_job(self, batch: Batch, job: Job) -> None:
        spec = batch.order
        try:
            session_key = None if spec.user is None else self._ledger.read_session_key(batch.id)
            if spec.user is not None and (session_key is None or self._config.omero_settings is None):
                raise FailedError(f"The login of {spec.user} is gone. Submit the slide again")
            if spec.model not in self._bundles:
                raise FailedError(f"The model {spec.model} is no longer in the configuration")
            sweep = self._config.find_sweep(spec.sweep)
            access, skip_tags = (
                self._config.build_access(sweep, session_key),
                sweep.skip_tags if sweep else (),
            )
            previous = self._ledger.slides.find_entries([job.uri], spec.model).get(job.uri)
            self.pool.start(WorkerTask(job, spec, access, self._bundles[spec.model], previous, skip_tags))
        except (SlidegradeError, OSError) as error:
            result = build_empty_result(job, spec.model, "failed", str(error))
            self._queue.finish_job(job, "failed", result)
            self._on_finished(spec, FinalDecision(job, "failed", AttemptResult(result)))

    def _store_attempts(self) -> None:
        while self._unstored_attempts:
            task = self._unstored_attempts[0].running_job.task
            decision = apply_retry_policy(self._unstored_attempts[0], self._config.server)
            with self._ledger.database.transaction():
                if isinstance(decision, RetryDecision):
                    self._queue.requeue_job(decision.job, decision.delay_s)
                    self._index_failed_attempt(task, decision.job)
                else:
                    self._queue.finish_job(decision.job, decision.state, decision.outcome.result)
                    if _should_index(task, decision):
                        settings_hash = compute_settings_hash(task.bundle, task.order.options)
                        self._ledger.slides.store_result(decision.job, settings_hash, decision.outcome)
            self._unstored_attempts.popleft()
            if isinstance(decision, FinalDecision):
                self.finished_counts[decision.state] += 1
                self._on_finished(task.order, decision)
            if sweep := self._config.find_sweep(task.order.sweep):
                self._update_pause_state(sweep, task, decision)

    def _index_failed_attempt(self, task: WorkerTask, job: Job) -> None:
        """List the slide as a problem while `job` waits for its retry. The next final result replaces that."""
        outcome = AttemptResult(build_empty_result(job, task.order.model, "failed", job.reason))
        has_failed = job.attempts + job.crashes > task.job.attempts + task.job.crashes
        if has_failed and _should_index(task, FinalDecision(job, "failed", outcome)):
            self._ledger.slides.store_result(job, "", outcome)

    def _update_pause_state(
        self, sweep: Sweep, task: WorkerTask, decision: RetryDecision | FinalDecision
    ) -> None:
        """Pause `sweep` if too many recent slides failed or need review. Repeated failures are not counted."""
        had_failed = task.previous and task.previous.result.status == "failed" and not task.job.crashes
        if task.job.attempts or had_failed:
            return
        state = (
            decision.state
            if isinstance(decision, FinalDecision)
            else "failed"
            if decision.job.attempts
            else None
        )
        if state not in ("graded", "review", "failed"):
            return
        problems = self._recent_problems[task.job.batch]
        problems[:] = [*problems, state != "graded"][-sweep.pause_after :]
        if len(problems) == sweep.pause_after and sum(problems) > sweep.pause_above * len(problems):
            reason = (
                f"Paused, because {sum(problems)} of its last {len(problems)} slides failed or went to review"
            )
            with self._ledger.database.transaction():
                self._ledger.set_pause_reason(sweep.name, reason)
                self._queue.cancel_batch(task.job.batch, reason, stops_running=False)
            problems.clear()
            _log.warning("Sweep %s: %s", sweep.name, reason)


def _get_submitter_key(batch: Batch) -> tuple[str | None, int | None]:
    """Return the key of the sweep or user among which jobs are scheduled round-robin."""
    return batch.order.sweep, batch.order.user_id


def _should_index(task: WorkerTask, decision: FinalDecision) -> bool:
    """Return whether the result describes the slide and belongs in the slide index."""
    if decision.outcome.hold:
        return True
    if decision.state == "skipped" and decision.outcome.result.tiles is None:  # excluded by a skip rule
        return False
    return task.order.action == "grade"
