"""The operations behind the API and the pages, with their authorisation checks."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path

from grading.bundles.bundle import Bundle
from grading.errors import SlidegradeError
from integration.jobs.slide_job import GradingOptions
from integration.omero.credentials import LoginError
from integration.repository import Entry
from integration.server.config import Config
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import Batch, BatchSpec, Job, SlideIndexEntry
from integration.server.queue.slide_index import ListName
from integration.server.scheduler import Scheduler
from integration.server.web.allowed_targets import (
    ForbiddenError,
    filter_annotatable_slides,
    iterate_allowed_slides,
)
from integration.server.web.auth import Authenticator, Caller, LimitExceededError
from integration.server.web.batch_summary import explain_batch
from integration.server.web.schemas import (
    BatchView,
    JobView,
    ResultView,
    StatusView,
    Submission,
    SweepView,
    format_result_summary,
    replace_surrogates,
    to_datetime,
)
from integration.server.web.slide_status import describe_slides
from integration.server.workers.dispatcher import Dispatcher

_MAX_LISTED_RUNS = 10
_INITIAL_SCAN_SIZE = 1000

_log = logging.getLogger(__name__)


class NotFoundError(SlidegradeError):
    """The object does not exist, or the caller may not read it (HTTP 404)."""


class SweepRunningError(SlidegradeError):
    """The sweep is already running (HTTP 409)."""


class JobService:
    """Performs each request with the rights of its `caller`. `base_url` is the prefix of returned links."""

    def __init__(
        self,
        config: Config,
        ledger: Ledger,
        bundles: Mapping[str, Bundle],
        dispatcher: Dispatcher,
        scheduler: Scheduler,
    ) -> None:
        self.config, self.ledger, self.dispatcher = config, ledger, dispatcher
        self.bundles = {bundle.name: bundle for bundle in bundles.values()}
        self._model_names = {source: bundle.name for source, bundle in bundles.items()}
        self.authenticator = Authenticator(config)
        self._queue, self._scheduler = ledger.queue, scheduler
        self._submission_lock = threading.Lock()
        self._explain_finished_batch = lru_cache(maxsize=1024)(partial(explain_batch, ledger.database))

    def submit_batch(self, caller: Caller, submission: Submission, base_url: str) -> BatchView:
        """Queue a batch with one job for each slide of `submission.targets`."""
        if submission.model not in self.bundles:
            raise ForbiddenError(f"The configuration allows only these models: {', '.join(self.bundles)}")
        options = GradingOptions(within=submission.within, mpp=submission.mpp, force=submission.force)
        listing = iterate_allowed_slides(
            self.config, caller, submission.targets, self._get_queue_capacity(caller)
        )
        listed_slides = [(target, entry) for target, _, entry in listing]
        slides = filter_annotatable_slides(self.config, caller, listed_slides)
        title = ", ".join(submission.targets[:3]) + (" and more" if len(submission.targets) > 3 else "")
        with self._submission_lock:
            if len(slides) > self._get_queue_capacity(caller):
                raise LimitExceededError("The queue is full. Try again when some jobs have finished")
            session_key = self._create_batch_session(caller, [entry for _, entry in slides])
            user = None if caller.is_admin else caller.name
            outlives_login = caller.is_admin or session_key != caller.session_key
            spec = BatchSpec(
                submission.action,
                submission.model,
                options,
                title,
                None,
                user,
                caller.user_id,
                outlives_login,
            )
            with self.ledger.database.transaction():
                batch_id = self._queue.begin_batch(spec, self.ledger.owner)
                assert batch_id is not None  # only a sweep can overlap itself
                self._queue.open_batch(batch_id, slides, {"forbidden": len(listed_slides) - len(slides)})
                if session_key:
                    self.ledger.store_session_key(batch_id, session_key)
        self.dispatcher.pool.wake()
        return self.get_batch(caller, batch_id, base_url)

    def list_batches(self, caller: Caller, base_url: str, limit: int, offset: int) -> list[BatchView]:
        return [
            self._build_batch_view(batch, base_url, caller.link_query)
            for batch in self._queue.list_batches(limit, offset, caller.user_id)
        ]

    def get_batch(self, caller: Caller, batch_id: int, base_url: str) -> BatchView:
        """Return the batch, with the result of its only slide or else its first error in the summary."""
        batch = self._get_authorised_batch(caller, batch_id)
        # An OMERO script can display only one message, so the summary includes one job.
        is_single = sum(batch.counts.values()) == 1
        states = [None] if is_single else [state for state in ("failed", "refused") if state in batch.counts]
        detail = None
        for job in self.list_jobs(caller, batch_id, states[0], 1, 0) if states else ():
            if job.result and job.state != "removed":
                detail = f"{job.slide}: {format_result_summary(job.result)}"
            elif job.state == "queued" and job.reason:
                detail = f"It will be tried again: {job.reason}"
        if batch.pending_count and self.dispatcher.disk_error:
            detail = "Grading waits, because the server's disk is full"
        if not batch.pending_count and batch.state != "listing":
            sentences = [detail, *self._explain_finished_batch(batch_id)]
            detail = ". ".join(sentence.rstrip(".") for sentence in sentences if sentence)
        return self._build_batch_view(batch, base_url, caller.link_query, detail)

    def list_jobs(
        self, caller: Caller, batch_id: int, state: str | None, limit: int, offset: int
    ) -> list[JobView]:
        batch = self._get_authorised_batch(caller, batch_id)
        return self._build_job_views(caller, batch, self._queue.list_jobs(batch_id, state, limit, offset))

    def get_job(self, caller: Caller, job_id: int) -> JobView:
        job = self._queue.get_job(job_id)
        views = (
            self._build_job_views(caller, self._get_authorised_batch(caller, job.batch), [job]) if job else []
        )
        if not views:
            raise NotFoundError("There is no such job")
        return views[0]

    def cancel_batch(self, caller: Caller, batch_id: int) -> None:
        self._queue.cancel_batch(
            self._get_authorised_batch(caller, batch_id).id, f"Cancelled by {caller.name}"
        )
        self.dispatcher.pool.wake()

    def cancel_job(self, caller: Caller, job_id: int) -> None:
        self._queue.cancel_job(self.get_job(caller, job_id).id)
        self.dispatcher.pool.wake()

    def list_results(
        self, caller: Caller, name: ListName, model: str | None, limit: int, offset: int
    ) -> list[ResultView]:
        """Return a page of the list `name`. `limit` and `offset` count only slides that `caller` may read."""
        slide_index = self.ledger.slides
        if caller.is_admin:
            result_ids = [result_id for result_id, _ in slide_index.list_slides(name, model, limit, offset)]
        else:
            result_ids, scanned_count, chunk_size = [], 0, _INITIAL_SCAN_SIZE
            while len(result_ids) < offset + limit and (
                chunk := slide_index.list_slides(name, model, chunk_size, scanned_count)
            ):
                visible_uris = self.authenticator.filter_visible(caller, (uri for _, uri in chunk))
                result_ids += [result_id for result_id, uri in chunk if uri in visible_uris]
                scanned_count, chunk_size = scanned_count + chunk_size, 4 * chunk_size
            result_ids = result_ids[offset : offset + limit]
        return [
            ResultView.from_index_entry(index_entry, caller.is_admin)
            for index_entry in filter(None, map(slide_index.get_entry, result_ids))
        ]

    def get_result(self, caller: Caller, result_id: int) -> ResultView:
        return ResultView.from_index_entry(self._get_authorised_result(caller, result_id), caller.is_admin)

    def get_result_path(self, caller: Caller, result_id: int, name: str) -> Path:
        directory = self._get_authorised_result(caller, result_id).get_result_directory(
            self.config.results_dir
        )
        # Users can write next to the slides, and a link there must not expose the server's own files.
        if directory is None or not (directory / name).is_file() or (directory / name).is_symlink():
            raise NotFoundError(f"{name} of result {result_id} is not on this server")
        return directory / name

    def get_status(self, caller: Caller, targets: Sequence[str], base_url: str) -> StatusView:
        """Return the state of each slide from the repository, including results that this server did not write."""
        max_count = self.config.server.max_queued
        with closing(iterate_allowed_slides(self.config, caller, targets, max_count)) as listing:
            slides = ((repository, entry) for _, repository, entry in listing)
            summary, lines = describe_slides(slides, self.ledger, self.bundles)
        return StatusView(
            summary=replace_surrogates(summary),
            slides=list(map(replace_surrogates, lines)),
            url=f"{base_url}/{caller.link_query}",
        )

    def list_sweeps(self, caller: Caller, base_url: str) -> list[SweepView]:
        require_admin(caller)
        return [
            SweepView(
                **sweep.model_dump(include=set(SweepView.model_fields) - {"model"}),
                model=self._model_names[sweep.model],
                next_due=to_datetime(due_s) if (due_s := self._scheduler.get_next_due_s(sweep)) else None,
                paused=self.ledger.get_sweep_state(sweep.name).pause_reason,
                runs=[
                    self._build_batch_view(run, base_url)
                    for run in self._queue.list_batches(_MAX_LISTED_RUNS, sweep=sweep.name)
                ],
            )
            for sweep in self.config.sweep
        ]

    def run_sweep(self, caller: Caller, name: str) -> None:
        """Resume the sweep `name` if it is paused, and start a run."""
        require_admin(caller)
        if (sweep := self.config.find_sweep(name)) is None:
            raise NotFoundError(f"There is no sweep named {name!r}")
        self.ledger.set_pause_reason(name, None)
        if not self._scheduler.start_sweep(sweep):
            raise SweepRunningError(f"The last run of the sweep {name!r} has not ended")

    def _get_queue_capacity(self, caller: Caller) -> int:
        """Return how many jobs `caller` may add. Sweep jobs are not counted, so they cannot block submissions."""
        server, pending_counts = self.config.server, self._queue.count_pending_jobs_by_user()
        capacity, caller_count = (
            server.max_queued - sum(pending_counts.values()),
            pending_counts.get(caller.user_id, 0),
        )
        return max(
            capacity if caller.is_admin else min(capacity, server.max_queued_per_user - caller_count), 0
        )

    def _create_batch_session(self, caller: Caller, entries: Sequence[Entry]) -> str | None:
        """Return the key of a new long-lived session of `caller`, or the caller's key if sudo is not permitted."""
        if caller.session_key is None or (settings := self.config.omero_settings) is None:
            return None
        from integration.omero.logins import extend_session

        try:
            lifetime_s, image_ids = (
                self.config.server.login_hours * 3600,
                [int(entry.id) for entry in entries],
            )
            return extend_session(settings, caller.session_key, lifetime_s, image_ids)
        except LoginError as error:
            _log.warning("%s", error)
            return caller.session_key

    def _get_authorised_batch(self, caller: Caller, batch_id: int) -> Batch:
        batch = self._queue.get_batch(batch_id)
        if batch is None or not (caller.is_admin or batch.order.user_id == caller.user_id):
            raise NotFoundError("There is no such job")
        return batch

    def _get_authorised_result(self, caller: Caller, result_id: int) -> SlideIndexEntry:
        index_entry = self.ledger.slides.get_entry(result_id)
        if index_entry is None or not self.authenticator.filter_visible(
            caller, [index_entry.result.uri or ""]
        ):
            raise NotFoundError("There is no such result")
        return index_entry

    def _build_batch_view(
        self, batch: Batch, base_url: str, query: str = "", detail: str | None = None
    ) -> BatchView:
        sweep, awaited_hours = self.config.find_sweep(batch.order.sweep), None
        if sweep and "queued" in batch.counts and "running" not in batch.counts:
            awaited_hours = None if sweep.is_within_hours(time.time()) else sweep.hours
        return BatchView.from_batch(batch, base_url, query, detail, awaited_hours)

    def _build_job_views(self, caller: Caller, batch: Batch, jobs: Sequence[Job]) -> list[JobView]:
        visible_uris = self.authenticator.filter_visible(caller, (job.uri for job in jobs))
        index_entries = self.ledger.slides.find_entries(list(visible_uris), batch.order.model)
        tile_progress = {
            running.task.job.id: running.tile_progress for running in self.dispatcher.pool.running
        }
        return [
            JobView.from_job(
                job, tile_progress.get(job.id, (0, 0)), index_entries.get(job.uri), caller.is_admin
            )
            for job in jobs
            if job.uri in visible_uris
        ]


def require_admin(caller: Caller) -> None:
    if not caller.is_admin:
        raise ForbiddenError("This needs the administrator's token")
