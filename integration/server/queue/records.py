"""The values that pass between the ledger, the dispatcher and the workers."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from grading.bundles.bundle import Bundle
from grading.pipeline import RULE_REVISION
from integration.access import Access
from integration.jobs.slide_job import GradingOptions
from integration.repository import RESULTS_FOLDER, Entry
from integration.results.slide_result import SlideResult, Status

Action = Literal["grade", "remove"]
JobState = Literal["queued", "running", "removed", "cancelled"] | Status
# The states of a batch's slides that have no job. `still_*` are unchanged since their refusal or failure.
JOBLESS_STATES = ("unchanged", "left_out", "still_refused", "still_failed", "forbidden")
# Job notes that a batch's summary evaluates.
REVIEW_APPLIED_NOTE = "Its review was applied to the result"
KEPT_REGIONS_NOTE_PREFIX = "Regions kept as edited or accepted: "
# Why sweeps skip a slide: a user removed its result, or it crashed its worker.
HoldReason = Literal["removed", "set aside"]


def parse_result_json(text: str) -> SlideResult:
    values: dict[str, Any] = json.loads(text)
    values["notes"] = tuple(values["notes"])
    return SlideResult(**values)


def compute_settings_hash(bundle: Bundle, options: GradingOptions) -> str:
    """Return a hash of every input of a job except the slide: the model, `options` and the labelling rules.

    A sweep queues an unchanged slide again if its stored hash differs.
    """
    settings = [bundle.checksum, bundle.settings, asdict(options) | {"force": False}, RULE_REVISION]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class BatchSpec:
    """The action that a batch applies to each slide, and its submitter. Stored in the ledger by field name."""

    action: Action
    model: str  # the bundle's name
    options: GradingOptions
    title: str
    sweep: str | None = None
    user: str | None = None  # an OMERO user's name; None for the administrator and for sweeps
    user_id: int | None = None
    outlives_login: bool = True

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        values: dict[str, Any] = json.loads(text)
        values["options"] = GradingOptions(**values["options"])
        return cls(**values)


@dataclass(frozen=True)
class Batch:
    """One submission, or one run of a sweep."""

    id: int
    order: BatchSpec
    state: Literal["listing", "open", "finished"]
    created_s: float
    finished_s: float | None
    note: str | None
    is_cancelled: bool
    counts: dict[str, int]  # jobs by state, plus the slides in `JOBLESS_STATES`

    @property
    def pending_count(self) -> int:
        """The number of queued and running jobs."""
        return self.counts.get("queued", 0) + self.counts.get("running", 0)


@dataclass(frozen=True)
class Job:
    """One slide of a batch."""

    id: int
    batch: int
    target: str
    entry_id: str
    uri: str
    slide: str
    link: str | None
    state: JobState
    attempts: int  # the number of failed attempts, excluding crashes
    crashes: int
    is_cancelled: bool
    reason: str | None
    result: SlideResult | None


@dataclass(frozen=True)
class SlideIndexEntry:
    """The state of one slide and model after its last job."""

    id: int
    target: str
    entry_id: str
    link: str | None
    revision: str
    settings: str
    hold: HoldReason | None
    updated_s: float
    result: SlideResult
    stored_result: SlideResult | None  # the result in the repository; a later failed job does not change it
    is_listed: bool = True  # whether it is on a result list

    def get_result_directory(self, root: Path) -> Path | None:
        """Return the result directory: next to the slide, or MODEL/SLIDE under `root`, so `state_dir` can move."""
        if not (files := self.stored_result and self.stored_result.files):
            return None
        parts = Path(files).parts
        return Path(files) if RESULTS_FOLDER in parts[-3:-2] else root.joinpath(*parts[-2:])


@dataclass(frozen=True)
class WorkerTask:
    """The input of a worker for one attempt at a job."""

    job: Job
    order: BatchSpec
    access: Access
    bundle: Bundle
    previous: SlideIndexEntry | None
    skip_tags: tuple[str, ...]


@dataclass(frozen=True)
class AttemptResult:
    """The output of one attempt at a job."""

    result: SlideResult
    revision: str = ""  # of the slide that the result describes
    hold: HoldReason | None = None
    is_final: bool = False  # the error is not retryable
    keeps_result: bool = False  # a refusal that left the earlier result in place


def build_empty_result(slide: Job | Entry, model: str, status: Status, reason: str | None) -> SlideResult:
    """Return a result for `slide` that has a status and a reason but no measurements."""
    name = slide.slide if isinstance(slide, Job) else slide.name
    return SlideResult(name, status, reason, model=model, uri=slide.uri)
