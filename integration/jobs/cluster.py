"""Runs inference on a Dask cluster. Workers only read; the submitting process does all writing."""

import threading
import time
import uuid
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from grading import plugins
from grading.bundles.bundle import Bundle, load_bundle
from grading.errors import FailedError, SlidegradeError, UsageError, require_extra
from grading.inference.prediction import Model, ProgressCallback
from integration.access import Access
from integration.jobs import inference, slide_job
from integration.jobs.batch import Results, Watcher, run_batch_concurrently
from integration.jobs.inference_request import InferenceRequest
from integration.primitives.error_messages import format_error
from integration.repository import Entry, Repository
from integration.results.stored_inference import StoredInference
from integration.targets import Listing, connect

CRASH_REASON = "This slide crashed every worker of the cluster that tried it"

_TOPIC = "slidegrade-progress"
_POLL_S = 0.5
_CONNECT_TIMEOUT_S = 15
# More slides are offered than there are threads, which keeps workers busy and lets an adaptive cluster grow.
_SLIDES_PER_THREAD = 2

_models: dict[str, Model] = {}  # on a worker


@dataclass(frozen=True, repr=False)  # Dask logs a failed task's arguments, and `access` may hold a login
class _InferenceTask:
    key: str
    target: str
    access: Access
    entry_id: str
    request: InferenceRequest


class Cluster:
    """A connection to a Dask scheduler."""

    def __init__(self, address: str) -> None:
        """Connect to `address`: the scheduler's address, or the path of its scheduler file."""
        require_extra("cluster")
        from distributed import Client

        is_file = address.endswith(".json")
        if is_file and not Path(address).is_file():  # Dask would wait for the file without a timeout
            raise FailedError(f"The Dask scheduler's file {address} does not exist")
        location = {"scheduler_file" if is_file else "address": address}
        try:
            self._client = Client(**location, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise FailedError(f"No Dask scheduler answers at {address}: {error}") from error
        self._tile_progress: dict[str, tuple[int, int]] = {}
        self._client.subscribe_topic(_TOPIC, self._store_progress)

    @property
    def is_connected(self) -> bool:
        return bool(self._client.status == "running")

    def run_batch(
        self, listing: Listing, model: Model, options: slide_job.GradingOptions, watcher: Watcher
    ) -> Results:
        """Grade `listing` on the cluster. This is a `run` argument for `grade_targets`."""
        if not self._count_threads():
            watcher.warn("The cluster has no workers yet. Waiting for some.")
        semaphores = inference.SlideSemaphores()
        infer = partial(self.infer, listing.target, semaphores)
        return run_batch_concurrently(listing, model, options, watcher, semaphores, infer, self._get_capacity)

    def infer(
        self,
        target: str,
        semaphores: inference.SlideSemaphores,
        repository: Repository,
        entry: Entry,
        model: Model,
        request: InferenceRequest,
        progress: ProgressCallback | None,
    ) -> StoredInference:
        """Run the slide job's inference on a worker, which opens `target` itself."""
        key, access = f"slidegrade-{uuid.uuid4().hex}", replace(repository.access, interactive=False)
        with semaphores.release_repository_lock():
            response = self._run_task(
                _InferenceTask(key, _resolve_target(target), access, entry.id, request), progress
            )
        if isinstance(response, SlidegradeError):
            raise response
        return response

    def close(self) -> None:
        self._client.close()

    def _get_capacity(self) -> int:
        return _SLIDES_PER_THREAD * max(self._count_threads(), 1)

    def _count_threads(self) -> int:
        try:
            return sum(self._client.nthreads().values())
        except (OSError, RuntimeError) as error:
            raise FailedError(f"The Dask scheduler no longer answers: {error}") from error

    def _store_progress(self, event: tuple[float, Any]) -> None:
        key, done, total = event[1]
        if key in self._tile_progress:
            self._tile_progress[key] = done, total

    def _run_task(
        self, task: _InferenceTask, progress: ProgressCallback | None
    ) -> StoredInference | SlidegradeError:
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        self._tile_progress[task.key] = (0, 0)
        future = self._client.submit(_infer_on_worker, task, key=task.key)
        is_done = threading.Event()
        future.add_done_callback(lambda _: is_done.set())
        try:
            while not is_done.wait(_POLL_S) and self.is_connected:
                if progress:
                    progress(*self._tile_progress[task.key])
            if not self.is_connected:
                return FailedError("The connection to the Dask scheduler was lost")
            response: StoredInference | SlidegradeError = future.result()
            return response
        except KilledWorker:
            return FailedError(CRASH_REASON)
        except FutureCancelledError as error:
            return FailedError(f"The cluster dropped this slide: {error.reason}")
        finally:
            future.release()
            del self._tile_progress[task.key]


def _resolve_target(target: str) -> str:
    return target if "://" in target else str(Path(target).absolute())


def _load_worker_model(expected: Bundle) -> Model:
    """Return the cached model, or load it from shared storage or by its installed name."""
    if (model := _models.get(expected.name)) and model.manifest == expected.manifest:
        return model
    is_installed = expected.name in plugins.list_names("models")
    bundle = load_bundle(expected.name if is_installed and not expected.folder.is_dir() else expected.folder)
    if bundle.manifest != expected.manifest:
        raise UsageError(
            f"A worker of the cluster has another version of {expected.name}, in {bundle.folder}"
        )
    _models[expected.name] = Model(bundle)
    return _models[expected.name]


def _infer_on_worker(task: _InferenceTask) -> StoredInference | SlidegradeError:
    from distributed import get_worker

    worker, reported_s = get_worker(), 0.0

    def report_progress(done: int, total: int) -> None:
        nonlocal reported_s
        # Dask cannot interrupt a thread, so the task polls for its cancellation.
        if getattr(worker.state.tasks.get(task.key), "state", "cancelled") == "cancelled":
            raise FailedError("Stopped")
        if time.monotonic() - reported_s > _POLL_S:
            reported_s = time.monotonic()
            worker.log_event(_TOPIC, (task.key, done, total))

    try:
        report_progress(0, 1)
        model = _load_worker_model(task.request.bundle)
        with connect(task.target, task.access) as repository:
            return inference.run_inference(
                repository, repository.entry(task.entry_id), model, task.request, report_progress
            )
    except SlidegradeError as error:
        return error
    except Exception as error:
        return FailedError(format_error(error))
