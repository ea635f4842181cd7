"""The ledger, the dispatcher and the scheduler, with a pool that starts no processes."""

import sqlite3
import time
from contextlib import closing

import pytest

from grading.errors import FailedError, UsageError
from integration.jobs.slide_job import GradingOptions
from integration.repository import Entry
from integration.results.slide_result import SlideResult
from integration.server.queue.ledger import LEDGER_FILE, NO_OWNER, Ledger
from integration.server.queue.records import AttemptResult, BatchSpec
from integration.server.scheduler import Scheduler
from integration.server.workers.dispatcher import Dispatcher
from integration.server.workers.pool import EndedAttempt, RunningJob
from integration.server.workers.retry_policy import RetryDecision, apply_retry_policy
from tests.integration.server.support import wait_until


class FakePool:
    """A fake Pool whose jobs run until a test calls `end_attempt`."""

    def __init__(self, capacity):
        self.capacity, self.running, self.ended, self.started = capacity, [], [], []

    @property
    def has_room(self):
        return len(self.running) < self.capacity

    def start(self, task):
        self.running.append(RunningJob(task))
        self.started.append(task.job.slide)

    def end_attempt(self, status="graded"):
        running = self.running.pop(0)
        job, fields = running.task.job, {"tiles": 16, "reason": "x" * 20_000} if status == "graded" else {}
        self.ended.append(
            EndedAttempt(
                running, AttemptResult(SlideResult(job.slide, status, model="test", uri=job.uri, **fields))
            )
        )

    def poll(self, timeout_s):
        ended, self.ended = self.ended, []
        return ended


@pytest.fixture
def ledger(facility):
    with Ledger(facility.state) as ledger:
        yield ledger


def create_dispatcher(config, ledger, capacity=1):
    dispatcher = Dispatcher(config, ledger, config.load_bundles(), lambda *_: None)
    dispatcher.pool = FakePool(capacity)
    return dispatcher


def queue_batch(ledger, names, **submitter):
    batch = ledger.queue.begin_batch(
        BatchSpec("grade", "test", GradingOptions(), "title", **submitter), ledger.owner
    )
    ledger.queue.open_batch(batch, [("target", Entry(name, name, name, "")) for name in names.split()], {})
    return batch


def finish_job(dispatcher, status="graded"):
    dispatcher.pool.end_attempt(status)
    dispatcher.step(0)
    dispatcher.step(0)


def test_submissions_precede_sweeps_and_users_are_served_round_robin(facility, ledger):
    dispatcher = create_dispatcher(facility.configure(), ledger)
    queue_batch(ledger, "s1 s2", sweep="nightly")
    queue_batch(ledger, "a1 a2", user_id=1)
    queue_batch(ledger, "a3 a4", user_id=1)
    queue_batch(ledger, "b1 b2", user_id=2)
    dispatcher.step(0)
    for _ in range(8):
        finish_job(dispatcher)
    assert " ".join(dispatcher.pool.started) == "a1 b1 a2 b2 a3 a4 s1 s2"
    assert not ledger.queue.list_unfinished_batch_ids()


def test_a_sweep_respects_its_worker_limit_and_a_slide_has_one_running_job(facility, ledger):
    dispatcher = create_dispatcher(facility.configure({"workers": 4}, workers=2), ledger, capacity=4)
    queue_batch(ledger, "a b c d", sweep="nightly")
    dispatcher.step(0)
    queue_batch(ledger, "a x", user_id=1)
    dispatcher.step(0)
    assert dispatcher.pool.started == ["a", "b", "x"]


def test_a_users_job_never_falls_back_to_the_service_account(facility, ledger):
    dispatcher = create_dispatcher(facility.configure(omero={"host": "127.0.0.1"}), ledger)
    batch = queue_batch(ledger, "a", user="member", user_id=1)
    dispatcher.step(0)
    assert dispatcher.pool.started == []
    assert "login of member is gone" in ledger.queue.list_jobs(batch)[0].reason


def test_retries_back_off_exponentially(facility, ledger):
    config = facility.configure({"retry_s": 60})
    dispatcher, batch, delays = create_dispatcher(config, ledger), queue_batch(ledger, "a"), []
    for _ in range(3):
        dispatcher.step(0)
        dispatcher.pool.end_attempt("failed")
        decision = apply_retry_policy(dispatcher.pool.ended[0], config.server)
        delays.append(decision.delay_s if isinstance(decision, RetryDecision) else None)
        dispatcher.step(0)
        dispatcher.step(0)
        assert not dispatcher.pool.running
        ledger.database.execute("UPDATE jobs SET not_before_s = 0")
    assert delays == [60, 240, None]
    assert ledger.queue.get_batch(batch).counts == {"failed": 1}


def test_a_failure_keeps_the_earlier_result_in_the_worklist(facility, ledger):
    dispatcher = create_dispatcher(facility.configure({"attempts": 1}), ledger)
    for status in ("graded", "failed"):
        queue_batch(ledger, "a")
        dispatcher.step(0)
        finish_job(dispatcher, status)
    assert (ledger.slides.count_slides("worklist"), ledger.slides.count_slides("problems")) == (1, 1)


def test_a_result_is_buffered_while_the_ledger_is_full(facility, ledger):
    dispatcher, batch = create_dispatcher(facility.configure(), ledger), queue_batch(ledger, "a")
    dispatcher.step(0)
    ledger.database.execute("PRAGMA max_page_count = 1")
    with pytest.raises(FailedError, match="disk is full"):
        finish_job(dispatcher)
    ledger.database.execute("PRAGMA max_page_count = 100000")
    dispatcher.step(0)
    assert ledger.queue.get_batch(batch).counts == {"graded": 1}
    assert dispatcher.pool.started == ["a"]


def test_claims_are_released_only_after_their_owner_terminates(facility, ledger):
    with Ledger(facility.state) as other_ledger:
        batch = queue_batch(other_ledger, "a", sweep="nightly")
        assert other_ledger.queue.claim_job(batch)
        ledger.release_orphaned_claims()
        assert ledger.queue.get_batch(batch).counts == {"running": 1}
        assert ledger.queue.begin_batch(ledger.queue.get_batch(batch).order, ledger.owner) is None
    ledger.release_orphaned_claims()
    assert [orphaned_batch.counts for orphaned_batch in ledger.queue.list_unfinished_batches(NO_OWNER)] == [
        {"queued": 1}
    ]


def test_missed_runs_are_coalesced_and_runs_do_not_overlap(facility, ledger):
    facility.add_slides("a")
    config = facility.configure(cron="0 2 1 1 *")
    scheduler = Scheduler(config, ledger, config.load_bundles(), lambda: None)
    scheduler.step(time.time())
    assert ledger.queue.list_batches(10) == []
    ledger.set_last_run("nightly", time.time() - 7 * 366 * 86_400)
    scheduler.step(time.time())
    wait_until(lambda: scheduler.get_next_due_s(config.sweep[0]) > time.time())
    assert not scheduler.start_sweep(config.sweep[0])
    ledger.queue.close_batch(1)
    scheduler.step(time.time())
    assert len(ledger.queue.list_batches(10)) == 1


def test_a_listing_interrupted_by_a_full_disk_does_not_block_its_sweep(facility, ledger, monkeypatch):
    def raise_disk_full(*_):
        raise FailedError("database or disk is full")

    config = facility.configure()
    scheduler, wake_calls = Scheduler(config, ledger, config.load_bundles(), lambda: wake_calls.append(1)), []
    with monkeypatch.context() as patch:
        patch.setattr(ledger.queue, "open_batch", raise_disk_full)
        patch.setattr(ledger.queue, "close_batch", raise_disk_full)
        scheduler.start_sweep(config.sweep[0])
        wait_until(lambda: wake_calls)
    assert ledger.queue.find_running_batch("nightly")
    wait_until(lambda: scheduler.step(time.time()) or not ledger.queue.find_running_batch("nightly"), 10)


def test_expired_history_is_deleted_and_unfinished_batches_are_kept(ledger):
    old_batch, pending_batch = queue_batch(ledger, "a"), queue_batch(ledger, "b")
    ledger.queue.close_batch(old_batch)
    ledger.queue.delete_expired_batch(time.time() + 1)
    assert [batch.id for batch in ledger.queue.list_batches(10)] == [pending_batch]
    assert ledger.queue.list_jobs(old_batch) == []


def test_a_newer_or_corrupt_ledger_is_rejected_unmodified(tmp_path):
    with closing(sqlite3.connect(tmp_path / LEDGER_FILE)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(UsageError, match="schema version 99"):
        Ledger(tmp_path)
    (tmp_path / LEDGER_FILE).write_bytes(b"damaged" * 1000)
    with pytest.raises(FailedError, match="not a database"):
        Ledger(tmp_path)
    assert (tmp_path / LEDGER_FILE).read_bytes() == b"damaged" * 1000


def test_a_job_that_ends_during_shutdown_leaves_no_key(facility, ledger):
    with create_dispatcher(facility.configure(omero={"host": "127.0.0.1"}), ledger) as dispatcher:
        batch = queue_batch(ledger, "a", user="member", user_id=1, outlives_login=False)
        ledger.store_session_key(batch, "a key")
        dispatcher.step(0)
        pool, poll = dispatcher.pool, dispatcher.pool.poll
        pool.stop = pool.close = lambda *_: None
        pool.poll = lambda timeout_s: pool.end_attempt() or poll(timeout_s)
    assert ledger.read_session_key(batch) is None
