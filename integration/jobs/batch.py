"""Grades every slide of a list of targets."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from grading.errors import FailedError, UsageError
from grading.files.permissions import Readers
from grading.inference.prediction import Model
from integration.access import Access
from integration.jobs.inference import InferenceFunction, SlideSemaphores, run_inference
from integration.jobs.slide_job import GradingOptions, grade_entry
from integration.primitives.error_messages import format_error
from integration.repository import Entry
from integration.results import batch_table
from integration.results.slide_result import SlideResult
from integration.targets import Listing, Selection, open_targets

Results = Generator[SlideResult, None, None]

_MAX_IN_FLIGHT = 256
_CAPACITY_POLL_S = 5


class Watcher:
    """Receives the progress of `grade`. Subclass it and override the methods that you need.

    Example:
        >>> class Printer(slidegrade.Watcher):
        ...     def slide_done(self, result):
        ...         print(result.slide, result.status)
        >>> slidegrade.grade("scans", "necrosis-starter", watcher=Printer())
    """

    def started(self, slides: int) -> None:
        """Called once, with the number of `slides` to grade."""

    def tiles_done(self, slide: str, done: int, total: int) -> None:
        """Called from worker threads when `done` of the `total` tiles of `slide` are classified."""

    def slide_done(self, result: SlideResult) -> None:
        """Called with each slide's `result`, in listing order."""

    def table_written(self, path: Path) -> None:
        """Called with the `path` of each `batch.csv`."""

    def warn(self, message: str) -> None:
        """Called with a `message` that concerns no single slide."""


def run_batch_locally(listing: Listing, model: Model, options: GradingOptions, watcher: Watcher) -> Results:
    """Grade `listing` in this process. Inference on the next slide overlaps the write of the current one."""
    concurrency = model.max_concurrent_slides
    semaphores = SlideSemaphores(concurrency)
    return run_batch_concurrently(
        listing,
        model,
        options,
        watcher,
        semaphores,
        partial(run_inference, semaphores=semaphores),
        lambda: concurrency + 1,
    )


def run_batch_concurrently(
    listing: Listing,
    model: Model,
    options: GradingOptions,
    watcher: Watcher,
    semaphores: SlideSemaphores,
    infer: InferenceFunction,
    get_capacity: Callable[[], int],
) -> Results:
    """Yield results in listing order, with at most `get_capacity()` slides in flight."""
    stop_event = threading.Event()

    def run_job(entry: Entry) -> SlideResult:
        def report_progress(done: int, total: int) -> None:
            if stop_event.is_set():
                raise FailedError("Interrupted")
            if total:
                watcher.tiles_done(entry.name, done, total)

        with semaphores.repository:
            return grade_entry(listing.repository, entry, model, options, report_progress, infer)

    pending, futures = deque(listing.entries), deque[Future[SlideResult]]()
    with ThreadPoolExecutor(_MAX_IN_FLIGHT) as pool:
        try:
            while pending or futures:
                running = [future for future in futures if not future.done()]
                for _ in range(
                    min(min(get_capacity(), _MAX_IN_FLIGHT) - len(running), len(pending)) if pending else 0
                ):
                    running.append(pool.submit(run_job, pending.popleft()))
                    futures.append(running[-1])
                wait(running, _CAPACITY_POLL_S, FIRST_COMPLETED)
                while futures and futures[0].done():
                    yield futures.popleft().result()
        finally:
            stop_event.set()


BatchRunner = Callable[[Listing, Model, GradingOptions, Watcher], Results]


def grade_targets(
    targets: Sequence[str],
    model: Model,
    options: GradingOptions,
    selection: Selection,
    access: Access,
    watcher: Watcher,
    run: BatchRunner = run_batch_locally,
) -> list[SlideResult]:
    """Grade the selected slides of `targets` with `run`, and write each target's `batch.csv`."""
    results: list[SlideResult] = []
    tables: dict[Path, list[tuple[list[SlideResult], Readers]]] = {}  # the rows of each target
    written: dict[Path, Path] = {}
    with open_targets(targets, selection, access) as listings:
        watcher.started(sum(len(listing.entries) for listing in listings))
        for listing in listings:
            path = batch_table.get_path(listing, model.name) if listing.entries else None
            if path and path not in tables and not options.dry_run:
                batch_table.record_table_checksum(path)
            rows = []
            with closing(run(listing, model, options, watcher)) as graded:
                for result in graded:
                    rows.append(result)
                    watcher.slide_done(result)
            results += rows
            if path and rows and not options.dry_run:
                readers = Readers.intersect(map(listing.repository.get_readers, listing.entries))
                tables.setdefault(path, []).append((rows, readers))
                if selection == Selection() and not options.files_only and any(map(_is_new_result, rows)):
                    # Without the rows of other targets, which must not be published here.
                    with _warn_on_table_error(watcher):
                        written[path] = batch_table.write_table(path, rows, readers)
                        listing.repository.publish_table(model.name, written[path])
    for path, parts in tables.items():
        with _warn_on_table_error(watcher):
            if len(parts) > 1 or path not in written:
                rows = [row for target_rows, _ in parts for row in target_rows]
                readers = Readers.intersect(target_readers for _, target_readers in parts)
                written[path] = batch_table.write_table(path, rows, readers)
            if written[path] != path:
                watcher.warn(f"{path} was edited or is read-only, so the new table is {written[path].name}")
            watcher.table_written(written[path])
    return results


@contextmanager
def _warn_on_table_error(watcher: Watcher) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        watcher.warn(f"The table of the batch was not written: {format_error(error)}")


def _is_new_result(result: SlideResult) -> bool:
    """Return whether `result` justifies replacing the table that is attached to the container."""
    return result.status in ("graded", "review") or result.reviewed_fraction is not None
