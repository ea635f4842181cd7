"""The worker process. It caches models and open repositories, and isolates crashes from the server."""

import logging
import multiprocessing
import os
import signal
import threading
from collections import Counter
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

from grading.errors import FailedError
from grading.inference.prediction import Model
from integration.jobs import inference
from integration.jobs.cluster import Cluster
from integration.primitives.error_messages import format_error
from integration.repository import Repository
from integration.server.queue.records import AttemptResult, WorkerTask
from integration.server.workers.attempt import build_failed_result, run_attempt
from integration.targets import connect

_IDLE_TIMEOUT_S = 2.0  # idle time after which repositories are closed
_NICENESS = 5  # keeps the API responsive while inference uses all cores

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StopRequest:
    """A request from the pool to stop the job with the ID `job`."""

    job: int


@dataclass(frozen=True)
class WorkerReport:
    """A message to the pool: a job started (`revision`), progressed or ended (`outcome`)."""

    job: int
    tiles: tuple[int, int] | None = None  # (done, total); (0, 0) while queued on a cluster
    revision: str | None = None
    outcome: AttemptResult | None = None


def run_worker(pipe: Connection, thread_count: int, cluster: str | None, log_level: int) -> None:
    """Run the tasks received on `pipe` until it closes. This is the entry point of a worker process."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(
            signal_number, signal.SIG_IGN
        )  # sent to the whole process group; the parent handles them
    os.dup2(2, 1)  # standard output belongs to the parent's --json
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    os.environ["SLIDEGRADE_THREADS"] = str(thread_count)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    for package in ("grading", "integration"):
        logging.getLogger(package).setLevel(log_level)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _Worker(pipe, cluster).process_messages()


def _exit_with_parent() -> None:
    """Exit when the parent terminates, because another process may then claim this worker's jobs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class _Worker:
    """Runs each task on a thread. Tasks overlap only with a cluster, while they wait for remote inference."""

    def __init__(self, pipe: Connection, cluster_address: str | None) -> None:
        self._pipe, self._cluster_address = pipe, cluster_address
        self._cluster: Cluster | None = None
        self._semaphores, self._send_lock = inference.SlideSemaphores(), threading.Lock()
        self._models: dict[str, Model] = {}
        self._repositories: dict[tuple[int, str], Repository] = {}
        self._reference_counts = Counter[tuple[int, str]]()
        self._stop_events: dict[int, threading.Event] = {}

    def process_messages(self) -> None:
        while True:
            if not self._pipe.poll(_IDLE_TIMEOUT_S):
                if not self._stop_events:
                    self._lock_and_close_unused()
                continue
            try:
                message = self._pipe.recv()
            except EOFError:
                self._lock_and_close_unused()
                if self._cluster:
                    self._cluster.close()
                return
            if isinstance(message, WorkerTask):
                self._stop_events[message.job.id] = threading.Event()
                threading.Thread(target=self._run_task, args=(message,), daemon=True).start()
            elif stop_event := self._stop_events.get(message.job):
                stop_event.set()

    def _run_task(self, task: WorkerTask) -> None:
        repository_key = task.job.batch, task.job.target
        with self._semaphores.repository:
            self._reference_counts[repository_key] += 1
            self._close_unused_repositories(keep_batch_id=task.job.batch)
            try:
                outcome = self._run_attempt(task, repository_key)
            except Exception as error:
                outcome = build_failed_result(task, error)
            self._reference_counts[repository_key] -= 1
            if outcome.result.status == "failed":
                self._close_unused_repositories()  # the connection may have caused the failure
        del self._stop_events[task.job.id]
        self._send_report(WorkerReport(task.job.id, outcome=outcome))

    def _run_attempt(self, task: WorkerTask, repository_key: tuple[int, str]) -> AttemptResult:
        def report_progress(done_count: int, tile_count: int) -> None:
            if self._stop_events[task.job.id].is_set():
                raise FailedError("Stopped")
            self._send_report(WorkerReport(task.job.id, tiles=(done_count, tile_count)))

        if repository_key not in self._repositories:
            self._repositories[repository_key] = connect(task.job.target, task.access)
        self._close_unused_repositories()  # after connecting, so that a batch of OMERO images reuses its login
        repository = self._repositories[repository_key]
        entry = repository.entry(task.job.entry_id)
        self._send_report(WorkerReport(task.job.id, revision=entry.revision))
        model = self._models.setdefault(task.bundle.name, Model(task.bundle))
        return run_attempt(
            task, repository, entry, model, report_progress, self._get_inference_function(task)
        )

    def _get_inference_function(self, task: WorkerTask) -> inference.InferenceFunction:
        if self._cluster_address is None or task.order.action == "remove":
            return inference.run_inference
        if self._cluster is None or not self._cluster.is_connected:
            self._cluster = Cluster(self._cluster_address)
        return partial(self._cluster.infer, task.job.target, self._semaphores)

    def _lock_and_close_unused(self) -> None:
        with self._semaphores.repository:
            self._close_unused_repositories()

    def _close_unused_repositories(self, keep_batch_id: int | None = None) -> None:
        """Close the repositories that no job is using, except those of the batch `keep_batch_id`."""
        self._reference_counts = +self._reference_counts
        for repository_key in self._repositories.keys() - self._reference_counts.keys():
            try:
                if repository_key[0] != keep_batch_id:
                    self._repositories.pop(repository_key).close()
            except Exception as error:
                _log.warning("A repository did not close cleanly: %s", format_error(error))

    def _send_report(self, report: WorkerReport) -> None:
        with self._send_lock:
            self._pipe.send(report)
