"""Starts sweeps when they are due, and adopts the batches of terminated processes."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from grading.bundles.bundle import Bundle
from integration.primitives.error_messages import format_error
from integration.server.config import Config, Sweep
from integration.server.queue.ledger import NO_OWNER, Ledger
from integration.server.schedule import compute_next_due_s
from integration.server.sweeps.planning import build_batch_spec, start_run

_LISTING_RETRY_DELAY_S = 900

_log = logging.getLogger(__name__)


class Scheduler:
    """Queues sweep runs. `wake` is called after each listing, to interrupt the dispatcher's poll."""

    def __init__(
        self, config: Config, ledger: Ledger, bundles: Mapping[str, Bundle], wake: Callable[[], None]
    ) -> None:
        self._config, self._ledger, self._bundles, self._wake = config, ledger, bundles, wake
        self._listing_threads: dict[str, threading.Thread] = {}
        self._not_before_s: dict[str, float] = {}
        self._lock = threading.Lock()

    def step(self, now_s: float) -> None:
        """Start the sweeps that are due at the Unix time `now_s`, and delete expired history."""
        self._adopt_orphaned_batches()
        self._close_failed_listings()
        for sweep in self._config.sweep:
            due_s = self.get_next_due_s(sweep)
            if due_s is not None and due_s <= now_s and sweep.is_within_hours(now_s):
                self.start_sweep(sweep)
        self._ledger.queue.delete_expired_batch(now_s - self._config.server.history_s)

    def get_next_due_s(self, sweep: Sweep) -> float | None:
        """Return the next due time of `sweep`, or None if it is paused or has no `cron`.

        It is computed from the last run, so any number of missed times result in one run.
        """
        state = self._ledger.get_sweep_state(sweep.name)
        if sweep.cron is None or state.pause_reason:
            return None
        due_s = compute_next_due_s(sweep.cron, state.last_run_s, sweep.time_zone)
        return max(due_s, self._not_before_s.get(sweep.name, 0))

    def describe_schedule(self, sweep: Sweep) -> str:
        """Return a log message with the next due time of `sweep`, or the reason why it has none."""
        if due_s := self.get_next_due_s(sweep):
            return time.strftime("Next due %Y-%m-%d %H:%M %Z", time.localtime(due_s))
        return (
            self._ledger.get_sweep_state(sweep.name).pause_reason
            or "No cron is set, so it runs only on request"
        )

    def start_sweep(self, sweep: Sweep) -> bool:
        """List and queue the slides of `sweep` on a background thread. Return False if it is already running."""
        with self._lock:
            thread = self._listing_threads.get(sweep.name)
            if (thread and thread.is_alive()) or self._ledger.queue.find_running_batch(sweep.name):
                return False
            self._listing_threads[sweep.name] = threading.Thread(
                target=self._queue_sweep, args=(sweep,), daemon=True
            )
            self._listing_threads[sweep.name].start()
            return True

    def _queue_sweep(self, sweep: Sweep) -> None:
        try:
            if run := start_run(self._config, self._ledger, sweep, self._bundles[sweep.model]):
                _log.info("Sweep %s: %d slides are new or changed", sweep.name, len(run[1].to_queue))
        except Exception as error:
            self._not_before_s[sweep.name] = time.time() + _LISTING_RETRY_DELAY_S
            _log.error("Sweep %s: %s", sweep.name, format_error(error))
        self._wake()

    def _close_failed_listings(self) -> None:
        """Close batches whose listing thread ended without updating the ledger, as happens on a full disk."""
        with self._lock:
            for name in [name for name, thread in self._listing_threads.items() if not thread.is_alive()]:
                for batch in self._ledger.queue.list_unfinished_batches(self._ledger.owner):
                    if batch.order.sweep == name and batch.state == "listing":
                        self._ledger.queue.close_batch(batch.id, "Its slides could not be stored")
                del self._listing_threads[name]

    def _adopt_orphaned_batches(self) -> None:
        """Take ownership of the batches of terminated processes, except runs of sweeps whose settings changed."""
        queue = self._ledger.queue
        self._ledger.release_orphaned_claims()
        if NO_OWNER not in queue.list_owners():
            return
        current_specs = [build_batch_spec(sweep, self._bundles[sweep.model]) for sweep in self._config.sweep]
        with self._ledger.database.transaction():
            for batch in queue.list_unfinished_batches(NO_OWNER):
                if batch.order.sweep and batch.order not in current_specs:
                    queue.close_batch(batch.id, "Cancelled, because the sweep's settings changed")
            queue.transfer_batches(NO_OWNER, self._ledger.owner)
