"""Runs each sweep once in the calling process, for cron or Slurm."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from grading.bundles.bundle import Bundle
from grading.errors import FailedError, SlidegradeError
from integration.results.slide_result import SlideResult
from integration.server.advice import adapt_result_advice
from integration.server.config import Config, Sweep
from integration.server.queue.ledger import NO_OWNER, Ledger
from integration.server.queue.records import build_empty_result
from integration.server.sweeps.planning import start_run
from integration.server.workers.dispatcher import Dispatcher

# Caps `retry_s`: the caller blocks until the run ends, and the next run retries failed slides.
_MAX_RETRY_S = 0.5


class Reporter:
    """Receives the events of `sweep_once`, on the calling thread. Each method does nothing unless overridden.

    Example:
        class Printer(Reporter):
            def slide(self, sweep, result):
                print(result.slide, result.status, result.label)
    """

    def slide(self, sweep: str, result: SlideResult) -> None:
        """Handle the result of one slide, including unchanged and excluded slides.

        Args:
            sweep: The name of the sweep.
            result: The result. Its status is `failed` if the run ended before the slide's job.
        """

    def note(self, sweep: str, message: str) -> None:
        """Handle a message that explains why a sweep was not started.

        Args:
            sweep: The name of the sweep.
            message: The cause: it is outside its `hours`, or another process is running it.
        """

    def error(self, sweep: str, error: SlidegradeError) -> None:
        """Handle an error that stopped one sweep. The other sweeps continue.

        Args:
            sweep: The name of the sweep.
            error: The cause, such as a target that cannot be listed, or a pause.
        """


def sweep_once(
    config: Config,
    sweeps: Sequence[Sweep],
    reporter: Reporter,
    stopping: threading.Event,
    *,
    retry: bool = False,
    resume: bool = False,
    ignore_hours: bool = False,
) -> None:
    """Run each of `sweeps` once, ignoring its `cron`, and return when all jobs have ended.

    Workers are spawned, so the calling script needs an `if __name__ == "__main__"` guard.

    Args:
        config: The result of `load_config`.
        sweeps: The sweeps to run: `config.sweep` or a subset of it.
        reporter: Receives each slide's result, and the error of each sweep that cannot run.
        stopping: Set this event to stop early. Slides that were not graded are reported as `failed`.
        retry: Also queue unchanged slides that were refused or set aside.
        resume: Clear the pause of each sweep first.
        ignore_hours: Run sweeps outside their `hours`.

    Raises:
        SlidegradeError: A model, a required extra or `state_dir` is unusable, or free space is below `min_free_mb`.

    Example:
        config = load_config("slidegrade.toml")
        sweep_once(config, config.sweep, Reporter(), stopping=threading.Event())
    """
    server = config.server.model_copy(update={"retry_s": min(config.server.retry_s, _MAX_RETRY_S)})
    selected_sweeps = tuple(
        sweep.model_copy(update={"hours": None}) if ignore_hours else sweep for sweep in sweeps
    )
    config.require_extras()
    bundles = config.load_bundles()
    config = config.model_copy(update={"server": server, "sweep": selected_sweeps})
    with Ledger(server.state_dir) as ledger:
        ledger.release_orphaned_claims()
        sweeps_by_batch = {}
        for sweep in selected_sweeps:
            if resume:
                ledger.set_pause_reason(sweep.name, None)
            try:
                if not stopping.is_set() and (
                    batch_id := _start_sweep(config, ledger, sweep, bundles, reporter, retry)
                ):
                    sweeps_by_batch[batch_id] = sweep
            except SlidegradeError as error:
                reporter.error(sweep.name, error)
        _dispatch_jobs(config, ledger, bundles, sweeps_by_batch, reporter, stopping)
        for batch_id, sweep in sweeps_by_batch.items():
            ledger.queue.close_batch(batch_id, "Stopped" if _has_pending_jobs(ledger, batch_id) else None)
            _report_unfinished(ledger, batch_id, sweep, reporter)
        ledger.queue.delete_expired_batch(time.time() - server.history_s)


def _start_sweep(
    config: Config,
    ledger: Ledger,
    sweep: Sweep,
    bundles: Mapping[str, Bundle],
    reporter: Reporter,
    retry: bool,
) -> int | None:
    """Queue the jobs of `sweep` and return the batch ID, or None if it may not run now."""
    if pause_reason := ledger.get_sweep_state(sweep.name).pause_reason:
        raise FailedError(f"{pause_reason}. Check those slides, then run the sweep with --resume")
    if not sweep.is_within_hours(time.time()):
        reporter.note(sweep.name, f"Not run outside its hours, {sweep.hours}. --ignore-hours runs it now")
        return None
    with ledger.database.transaction():
        for orphaned_batch in ledger.queue.list_unfinished_batches(NO_OWNER):
            if orphaned_batch.order.sweep == sweep.name:
                ledger.queue.close_batch(orphaned_batch.id, "Interrupted. The next run took over")
    if (run := start_run(config, ledger, sweep, bundles[sweep.model], retry)) is None:
        reporter.note(sweep.name, "Not run, because another process is still running it")
        return None
    batch_id, plan = run
    for result in (*plan.unchanged, *plan.excluded):
        reporter.slide(sweep.name, adapt_result_advice(result))
    return batch_id


def _has_pending_jobs(ledger: Ledger, batch_id: int) -> bool:
    return bool((batch := ledger.queue.get_batch(batch_id)) and batch.pending_count)


def _dispatch_jobs(
    config: Config,
    ledger: Ledger,
    bundles: Mapping[str, Bundle],
    sweeps_by_batch: Mapping[int, Sweep],
    reporter: Reporter,
    stopping: threading.Event,
) -> None:
    """Dispatch jobs until the batches in `sweeps_by_batch` have none pending, or `stopping` is set."""
    with Dispatcher(
        config,
        ledger,
        bundles,
        lambda spec, decision: reporter.slide(spec.sweep or "", adapt_result_advice(decision.outcome.result)),
    ) as dispatcher:
        while not stopping.is_set() and any(
            _has_pending_jobs(ledger, batch_id) for batch_id in sweeps_by_batch
        ):
            dispatcher.step(0.1)
            if dispatcher.disk_error and dispatcher.is_idle:
                raise FailedError(dispatcher.disk_error)
            for batch_id, sweep in sweeps_by_batch.items():
                if not sweep.is_within_hours(time.time()) and _has_pending_jobs(ledger, batch_id):
                    ledger.queue.cancel_batch(
                        batch_id, f"Its hours, {sweep.hours}, ended", stops_running=False
                    )


def _report_unfinished(ledger: Ledger, batch_id: int, sweep: Sweep, reporter: Reporter) -> None:
    if (batch := ledger.queue.get_batch(batch_id)) is None:
        return
    for job in ledger.queue.list_jobs(batch_id, "cancelled"):
        result = build_empty_result(job, batch.order.model, "failed", job.reason)
        reason = f"Not graded in this run: {batch.note or 'Cancelled'}"
        reporter.slide(sweep.name, result if job.reason else replace(result, reason=reason))
    if pause_reason := ledger.get_sweep_state(sweep.name).pause_reason:
        reporter.error(sweep.name, FailedError(pause_reason))
