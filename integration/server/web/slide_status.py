"""The grading state of slides, for Grading Status: from their run records, pending jobs and the slide index."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from grading.errors import SlidegradeError
from integration.repository import Entry, Repository
from integration.results.metadata import build_tag
from integration.review.history import refresh_reviewed_result
from integration.server.advice import adapt_result_advice
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import SlideIndexEntry


@dataclass(frozen=True)
class _State:
    name: str  # slides with equal names are counted together
    reason: str | None = None


def describe_slides(
    slides: Iterable[tuple[Repository, Entry]], ledger: Ledger, models: Collection[str]
) -> tuple[str, list[str]]:
    """Return a summary that counts each of `slides` once, and a line for each. Job errors are those of `models`."""
    pending_states, counts, lines = ledger.queue.get_pending_slide_states(), Counter[str](), []
    for repository, entry in slides:
        index_entries = {
            model: index_entry
            for model in models
            for index_entry in ledger.slides.find_entries([entry.uri], model).values()
        }
        states = [_State(pending_states[entry.uri])] if entry.uri in pending_states else []
        try:
            states += _iterate_stored_states(repository, entry, index_entries)
        except SlidegradeError as error:
            states.append(_State("unreadable", str(error)))
        states = states or [_State("not graded")]
        counts[" and ".join(state.name for state in states)] += 1
        texts = (f"{state.name} ({state.reason})" if state.reason else state.name for state in states)
        lines.append(f"{entry.name}: {'; '.join(texts)}")
    summary = "; ".join(f"{count} × {name}" for name, count in counts.most_common())
    return lines[0] if len(lines) == 1 else summary, lines


def _iterate_stored_states(
    repository: Repository, entry: Entry, index_entries: Mapping[str, SlideIndexEntry]
) -> Iterator[_State]:
    snapshot = repository.read(entry)
    for model in sorted({*snapshot.records, *index_entries}):
        record, index_entry = snapshot.records.get(model), index_entries.get(model)
        if record:
            yield _State(build_tag(refresh_reviewed_result(snapshot, record)).removeprefix("slidegrade "))
        if index_entry is None or (record and record.time.timestamp() > index_entry.updated_s):
            continue  # another client wrote the result after this server's last job
        if index_entry.result.is_error:
            yield _State(
                f"{model} {index_entry.result.status}", adapt_result_advice(index_entry.result).reason
            )
        elif index_entry.hold == "removed" and not record:
            yield _State(f"{model} predictions removed")
