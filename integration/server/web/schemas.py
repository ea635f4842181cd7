"""Request and response models of the API. The pages render the same models."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from grading.bundles.bundle import Bundle
from integration.results.slide_result import SlideResult
from integration.server.advice import adapt_advice, adapt_result_advice
from integration.server.queue.records import Action, Batch, HoldReason, Job, JobState, SlideIndexEntry

_STATE_DESCRIPTIONS = {
    "graded": "graded",
    "review": "to review",
    "skipped": "skipped",
    "unchanged": "unchanged",
    "still_refused": "still refused",
    "still_failed": "still set aside",
    "left_out": "left out",
    "forbidden": "left out because you may not annotate them",
    "removed": "cleared of predictions",
    "refused": "refused",
    "failed": "failed",
    "cancelled": "cancelled",
    "running": "running",
    "queued": "queued",
}


def to_datetime(time_s: float) -> datetime:
    """Convert the Unix time `time_s` to UTC, truncated to seconds."""
    return datetime.fromtimestamp(int(time_s), UTC)


def replace_surrogates(value: Any) -> Any:
    """Replace lone surrogates in `value`. File names may contain them, but responses must be valid UTF-8."""
    if isinstance(value, tuple):
        return tuple(map(replace_surrogates, value))
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _sanitise_result(result: SlideResult, is_admin: bool) -> SlideResult:
    """Return `result` with encodable text and the server's advice. Only the administrator receives `files`."""
    result = adapt_result_advice(result)
    sanitised = SlideResult(**{name: replace_surrogates(value) for name, value in vars(result).items()})
    return sanitised if is_admin else replace(sanitised, files=None)


def _format_counts(counts: Mapping[str, int]) -> str:
    """Format `counts` as in "3 graded, 1 refused"."""
    return ", ".join(
        f"{counts[state]} {text}" for state, text in _STATE_DESCRIPTIONS.items() if counts.get(state)
    )


def format_result_summary(result: SlideResult) -> str:
    """Return a one-line summary of `result`. A reviewer's label takes precedence over the prediction."""
    if result.reviewed_label:
        return f"reviewed as {result.reviewed_label}"
    if result.label is None:
        state = "needs review" if result.needs_review else result.status
        return f"{state}: {result.reason}" if result.reason else state
    fraction_text = f", {result.positive_fraction:.0%} of the tissue" if result.positive_fraction else ""
    return f"predicted {result.label}{fraction_text}"


class Targets(BaseModel):
    model_config = ConfigDict(extra="forbid")

    targets: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field(
        min_length=1,
        max_length=1000,
        description="Paths or addresses. `Dataset:51` refers to that object on the configured OMERO server.",
    )


class Submission(Targets):
    model: str = Field(max_length=1000, description="A name from /api/models.")
    action: Action = "grade"
    within: str | None = Field(
        None, max_length=200, description="Grade only inside annotations of this class."
    )
    mpp: float | None = Field(None, description="The pixel size in µm, for slides that have none.")
    force: bool = Field(False, description="Grade slides again that already have this result.")


class ModelView(BaseModel):
    name: str
    description: str
    checksum: str

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        return cls(name=bundle.name, description=bundle.manifest.description, checksum=bundle.checksum)


class JobView(BaseModel):
    id: int
    batch: int
    slide: str
    state: JobState
    reason: str | None
    failed_attempts: int
    tiles_done: int
    tiles: int
    link: str | None
    result_id: int | None
    result: SlideResult | None

    @classmethod
    def from_job(
        cls, job: Job, tile_progress: tuple[int, int], index_entry: SlideIndexEntry | None, is_admin: bool
    ) -> Self:
        return cls(
            id=job.id,
            batch=job.batch,
            slide=replace_surrogates(job.slide),
            state=job.state,
            reason=replace_surrogates(job.reason and adapt_advice(job.reason, job.uri)),
            failed_attempts=job.attempts + job.crashes,
            tiles_done=tile_progress[0],
            tiles=tile_progress[1],
            link=job.link,
            result_id=index_entry.id if index_entry and index_entry.stored_result else None,
            result=job.result and _sanitise_result(job.result, is_admin),
        )


class BatchView(BaseModel):
    id: int
    action: Action
    model: str
    title: str
    sweep: str | None
    user: str | None
    state: Literal["listing", "open", "finished"]
    created: datetime
    finished: datetime | None
    counts: dict[str, int] = Field(description="Slides by the state of their job.")
    slides: int
    waiting: int
    is_waiting_for_hours: bool = Field(description="True while a sweep's run is held outside its `hours`.")
    summary: str
    outlives_login: bool = Field(description="False if the jobs end with the session that submitted them.")
    url: str = Field(description="Its page. For an OMERO user, the link is served only to that user.")

    @classmethod
    def from_batch(
        cls,
        batch: Batch,
        base_url: str,
        query: str = "",
        detail: str | None = None,
        awaited_hours: str | None = None,
    ) -> Self:
        spec, hours_text = batch.order, awaited_hours and f"Waiting for its hours, {awaited_hours}"
        counts_text = "Listing its slides" if batch.state == "listing" else _format_counts(batch.counts)
        sentences = [
            sentence.rstrip(".") + "."
            for sentence in (counts_text, batch.note, hours_text, detail)
            if sentence
        ]
        return cls(
            **{
                name: replace_surrogates(getattr(spec, name))
                for name in cls.model_fields
                if hasattr(spec, name)
            },
            id=batch.id,
            state=batch.state,
            created=to_datetime(batch.created_s),
            finished=to_datetime(batch.finished_s) if batch.finished_s else None,
            counts=batch.counts,
            slides=sum(batch.counts.values()),
            waiting=batch.pending_count,
            is_waiting_for_hours=awaited_hours is not None,
            summary=replace_surrogates(" ".join(sentences)) or "No slides.",
            url=f"{base_url}/batches/{batch.id}{query}",
        )


class ResultView(BaseModel):
    id: int
    updated: datetime
    link: str | None = Field(description="Opens the slide in OMERO.web.")
    hold: HoldReason | None = Field(description="Why sweeps skip the slide.")
    problem: str | None = Field(
        description="Why the last job failed or was refused. An earlier result stays."
    )
    has_report: bool
    result: SlideResult

    @classmethod
    def from_index_entry(cls, index_entry: SlideIndexEntry, is_admin: bool) -> Self:
        last_result = _sanitise_result(index_entry.result, is_admin) if index_entry.result.is_error else None
        return cls(
            id=index_entry.id,
            updated=to_datetime(index_entry.updated_s),
            link=index_entry.link,
            hold=index_entry.hold,
            problem=last_result.reason if last_result else None,
            has_report=bool(index_entry.stored_result and index_entry.stored_result.files),
            result=_sanitise_result(index_entry.stored_result or index_entry.result, is_admin),
        )


class SweepView(BaseModel):
    name: str
    target: str
    model: str
    cron: str | None
    time_zone: str | None
    hours: str | None
    next_due: datetime | None
    paused: str | None
    runs: list[BatchView] = Field(description="Sorted newest first.")


class StatusView(BaseModel):
    summary: str
    slides: list[str] = Field(description="A line for each slide.")
    url: str
