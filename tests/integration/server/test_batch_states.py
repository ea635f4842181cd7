"""What the ledger records while a batch is listed, cancelled or retried."""

import pytest

from integration.jobs.slide_job import GradingOptions
from integration.repository import Entry
from integration.server.queue import job_queue
from integration.server.queue.records import BatchSpec
from tests.integration.server.test_ledger import create_dispatcher, finish_job, ledger, queue_batch  # noqa: F401


@pytest.mark.parametrize("stored_count", [0, 2])
def test_a_batch_that_is_cancelled_during_its_listing_queues_nothing(ledger, monkeypatch, stored_count):  # noqa: F811
    queue = ledger.queue
    batch_id = queue.begin_batch(BatchSpec("grade", "test", GradingOptions(), "title"), ledger.owner)

    class CancellingList(list):
        def __getitem__(self, chunk):
            if chunk.start == stored_count:
                queue.cancel_batch(batch_id, "Cancelled by a test")
            return super().__getitem__(chunk)

    monkeypatch.setattr(job_queue, "_INSERT_CHUNK_SIZE", 2)
    queue.open_batch(
        batch_id, CancellingList(("target", Entry(name, name, name, "")) for name in "abcde"), {}
    )
    assert queue.claim_job(batch_id) is None
    assert queue.close_finished_batches(ledger.owner) == [batch_id]
    assert queue.get_batch(batch_id).counts == ({"cancelled": stored_count} if stored_count else {})


def test_a_slide_is_a_problem_from_its_first_failed_attempt_until_it_succeeds(facility, ledger):  # noqa: F811
    dispatcher = create_dispatcher(facility.configure({"retry_s": 0}), ledger)
    queue_batch(ledger, "a")
    dispatcher.step(0)
    for status, expected_count in (("failed", 1), ("graded", 0)):
        finish_job(dispatcher, status)
        assert ledger.slides.count_slides("problems") == expected_count
    assert ledger.slides.count_slides("worklist") == 1
