"""Starts, monitors and replaces worker processes."""

import logging
import multiprocessing
import time
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Literal

from grading.parallel import get_core_count
from integration.server.config import ServerSettings
from integration.server.queue.records import AttemptResult, WorkerTask
from integration.server.workers.worker import StopRequest, WorkerReport, run_worker

StopReason = Literal["cancelled", "time limit", "shutdown", "worker killed"]

_STOP_TIMEOUT_S = 5.0  # between the stop request and SIGKILL
_STARTUP_TIMEOUT_S = 900.0  # for a worker to start and look up the slide


@dataclass
class RunningJob:
    """The progress of a job in a worker."""

    task: WorkerTask
    start_s: float = field(default_factory=time.monotonic)
    revision: str | None = None  # None until the worker has looked up the slide
    tile_progress: tuple[int, int] = (0, 0)
    stop_reason: StopReason | None = None
    kill_deadline_s: float = float("inf")


@dataclass(frozen=True)
class EndedAttempt:
    """An attempt that has ended, with a result or with the termination of its worker."""

    running_job: RunningJob
    outcome: AttemptResult | None  # None if the process died
    exit_code: int = 0


@dataclass
class _WorkerProcess:
    process: BaseProcess
    pipe: Connection
    jobs: dict[int, RunningJob] = field(default_factory=dict)

    def send(self, message: WorkerTask | StopRequest) -> None:
        with suppress(OSError):  # a terminated process is detected when its pipe is read
            self.pipe.send(message)


class WorkerPool:
    """Runs one job per process. With a cluster, one process runs all jobs, so that there is a single writer."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._jobs_per_process = settings.max_concurrent_jobs if settings.cluster else 1
        self._workers: list[_WorkerProcess] = []
        self._wake_receiver, self._wake_sender = multiprocessing.Pipe(duplex=False)
        self._is_woken = False

    @property
    def running(self) -> list[RunningJob]:
        return [running_job for worker in list(self._workers) for running_job in list(worker.jobs.values())]

    @property
    def has_room(self) -> bool:
        return len(self.running) < self._settings.max_concurrent_jobs

    def start(self, task: WorkerTask) -> None:
        available_workers = (worker for worker in self._workers if len(worker.jobs) < self._jobs_per_process)
        worker = next(available_workers, None) or self._spawn_worker()
        worker.jobs[task.job.id] = RunningJob(task)
        worker.send(task)

    def stop(self, running_job: RunningJob, reason: StopReason) -> None:
        """Request that `running_job` stops. Its process is killed if it has not stopped after `_STOP_TIMEOUT_S`."""
        if running_job.stop_reason is None:
            running_job.stop_reason, running_job.kill_deadline_s = reason, time.monotonic() + _STOP_TIMEOUT_S
            for worker in self._workers:
                worker.send(StopRequest(running_job.task.job.id))

    def wake(self) -> None:
        """Interrupt `poll`. Thread-safe."""
        if not self._is_woken:
            self._is_woken = True
            self._wake_sender.send_bytes(b"!")

    def poll(self, timeout_s: float) -> list[EndedAttempt]:
        """Wait up to `timeout_s` for attempts to end, and return them."""
        deadline_s, ended_attempts = time.monotonic() + timeout_s, list[EndedAttempt]()
        while not ended_attempts and (remaining_s := deadline_s - time.monotonic()) > 0:
            ready_pipes = wait([self._wake_receiver, *(worker.pipe for worker in self._workers)], remaining_s)
            for worker in [worker for worker in self._workers if worker.pipe in ready_pipes]:
                ended_attempts += self._receive_report(worker)
            if self._wake_receiver in ready_pipes:
                self._wake_receiver.recv_bytes()
                self._is_woken = False
                break
        self._enforce_timeouts()
        return ended_attempts

    def close(self) -> None:
        """Terminate all worker processes."""
        for worker in self._workers:
            worker.pipe.close()
        for worker in self._workers:
            worker.process.join(0 if worker.jobs else _STOP_TIMEOUT_S)
            worker.process.kill()
            worker.process.join()
        self._workers.clear()

    def _spawn_worker(self) -> _WorkerProcess:
        # `fork` is unsafe: this process has threads, and Ice does not support it.
        context = multiprocessing.get_context("spawn")
        parent_pipe, child_pipe = context.Pipe()
        thread_count = max(get_core_count() * self._jobs_per_process // self._settings.max_concurrent_jobs, 1)
        log_level = logging.getLogger("integration").getEffectiveLevel()
        process = context.Process(
            target=run_worker, args=(child_pipe, thread_count, self._settings.cluster, log_level)
        )
        process.start()
        child_pipe.close()
        self._workers.append(_WorkerProcess(process, parent_pipe))
        return self._workers[-1]

    def _receive_report(self, worker: _WorkerProcess) -> list[EndedAttempt]:
        try:
            report: WorkerReport = worker.pipe.recv()
        except (EOFError, OSError):
            worker.process.join(_STOP_TIMEOUT_S)
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()
            self._workers.remove(worker)
            return [
                EndedAttempt(running_job, None, worker.process.exitcode or 0)
                for running_job in worker.jobs.values()
            ]
        running_job = worker.jobs[report.job]
        if report.outcome:
            return [EndedAttempt(worker.jobs.pop(report.job), report.outcome)]
        if report.revision is not None:
            running_job.revision = report.revision
        if report.tiles:
            running_job.tile_progress = report.tiles
        if report.revision is not None or report.tiles == (0, 0):
            # Worker start-up and time queued on a cluster do not count towards `time_limit_min`.
            running_job.start_s = time.monotonic()
        return []

    def _enforce_timeouts(self) -> None:
        now_s = time.monotonic()
        for worker in self._workers:
            for running_job in worker.jobs.values():
                timeout_s = (
                    _STARTUP_TIMEOUT_S if running_job.revision is None else 60 * self._settings.time_limit_min
                )
                if now_s - running_job.start_s > timeout_s:
                    self.stop(running_job, "time limit")
            if any(running_job.kill_deadline_s < now_s for running_job in worker.jobs.values()):
                for running_job in worker.jobs.values():
                    running_job.stop_reason = running_job.stop_reason or "worker killed"
                worker.process.kill()
