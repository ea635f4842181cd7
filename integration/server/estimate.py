"""Estimates a sweep's duration and storage from its plan and a few timed slides, without writing results."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from statistics import mean

from grading.bundles.bundle import Bundle
from grading.errors import FailedError, SlidegradeError
from grading.inference.prediction import Model
from integration.jobs.slide_job import GradingOptions, grade_entry
from integration.repository import Entry, Repository, key_prefix
from integration.server.config import Config, Sweep
from integration.server.once import Reporter
from integration.server.queue.database import Database
from integration.server.queue.ledger import LEDGER_FILE
from integration.server.queue.slide_index import SlideIndex
from integration.server.sweeps.planning import build_batch_spec, plan_sweep
from integration.targets import connect

_SAMPLE_COUNT = 3
_MAX_SAMPLE_ATTEMPTS = 12
_MAX_SAMPLE_DURATION_S = 3.0
_SAMPLE_COMPLETE = "The timing sample is complete"
# Fitted to measured result directories: images have a fixed size, and tables grow with the tile count.
_BYTES_PER_SLIDE = 1_500_000
_BYTES_PER_TILE = 100


@dataclass(frozen=True)
class SweepEstimate:
    """One line of `sweep --dry-run --json`. The integer fields are slide counts."""

    sweep: str
    slides: int
    to_grade: int
    to_check: int  # slides with a result that have changed or are not in the ledger
    unchanged: int
    left_out: int
    timed_slides: int
    hours: float | None  # on this machine; None if no slide could be timed
    storage_mb: float | None


def estimate_sweeps(
    config: Config, sweeps: Sequence[Sweep], reporter: Reporter, retry: bool = False
) -> Iterator[SweepEstimate]:
    """Yield an estimate for each of `sweeps`. A sweep that raises an error is passed to `reporter.error`."""
    bundles = config.load_bundles()
    for sweep in sweeps:
        try:
            yield _estimate_sweep(config, sweep, bundles[sweep.model], retry)
        except SlidegradeError as error:
            reporter.error(sweep.name, error)


def _estimate_sweep(config: Config, sweep: Sweep, bundle: Bundle, retry: bool) -> SweepEstimate:
    with ExitStack() as stack:
        ledger_path = config.server.state_dir / LEDGER_FILE
        slide_index = (
            SlideIndex(stack.enter_context(closing(Database(ledger_path)))) if ledger_path.exists() else None
        )
        plan = plan_sweep(config, sweep, bundle, slide_index, retry)
    ungraded_entries = [entry for entry in plan.to_queue if _needs_inference(entry, sweep, bundle)]
    samples: list[tuple[float, int]] = []
    if ungraded_entries:
        model, options = (
            Model(bundle),
            replace(build_batch_spec(sweep, bundle).options, dry_run=True, force=True),
        )
        model.network  # noqa: B018 - excludes model loading from the timings
        stride = max(len(ungraded_entries) // _SAMPLE_COUNT, 1)
        sample_order = sorted(range(len(ungraded_entries)), key=lambda index: (index - stride // 2) % stride)
        with connect(sweep.target, config.build_access(sweep)) as repository:
            for index in sample_order[:_MAX_SAMPLE_ATTEMPTS]:
                if len(samples) < _SAMPLE_COUNT and (
                    sample := _time_slide(repository, ungraded_entries[index], model, options)
                ):
                    samples.append(sample)
    hours, storage_mb = (None, None) if ungraded_entries else (0.0, 0.0)
    if samples:
        hours = float(f"{len(ungraded_entries) * mean(duration_s for duration_s, _ in samples) / 3600:.2g}")
        bytes_per_slide = _BYTES_PER_SLIDE + _BYTES_PER_TILE * mean(tile_count for _, tile_count in samples)
        storage_mb = round(len(ungraded_entries) * bytes_per_slide / 1e6, 1)
    return SweepEstimate(
        sweep=sweep.name,
        slides=len(plan.to_queue) + len(plan.unchanged) + len(plan.excluded),
        to_grade=len(ungraded_entries),
        to_check=len(plan.to_queue) - len(ungraded_entries),
        unchanged=len(plan.unchanged),
        left_out=len(plan.excluded),
        timed_slides=len(samples),
        hours=hours,
        storage_mb=storage_mb,
    )


def _needs_inference(entry: Entry, sweep: Sweep, bundle: Bundle) -> bool:
    checksum = entry.metadata.get(f"{key_prefix(bundle.name)}checksum")
    return checksum is None or (sweep.regrade and not bundle.checksum.startswith(checksum))


def _time_slide(
    repository: Repository, entry: Entry, model: Model, options: GradingOptions
) -> tuple[float, int] | None:
    """Return the grading time in seconds and the tile count of `entry`, or None if it cannot be graded.

    Inference stops after `_MAX_SAMPLE_DURATION_S`, and the time for the remaining tiles is extrapolated.
    """
    start_s = time.monotonic()
    checkpoints: list[tuple[float, int, int]] = []

    def record_progress(done_count: int, tile_count: int) -> None:
        checkpoints.append((time.monotonic(), done_count, tile_count))
        if (
            checkpoints[-1][0] - checkpoints[0][0] > _MAX_SAMPLE_DURATION_S
            and checkpoints[0][1] < done_count < tile_count
        ):
            raise FailedError(_SAMPLE_COMPLETE)

    result = grade_entry(repository, entry, model, options, record_progress)
    if not checkpoints or (result.is_error and result.reason != _SAMPLE_COMPLETE):
        return None
    (first_s, first_count, _), (last_s, last_count, tile_count) = checkpoints[0], checkpoints[-1]
    remaining_s = (
        (tile_count - last_count) * (last_s - first_s) / (last_count - first_count) if result.is_error else 0
    )
    return time.monotonic() - start_s + remaining_s, tile_count
