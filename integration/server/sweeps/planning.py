"""Selects the slides that a sweep must queue, using only the target's listing and the ledger."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from grading.bundles.bundle import Bundle
from integration.jobs.slide_job import GradingOptions
from integration.primitives.error_messages import format_error
from integration.repository import Entry
from integration.results.directory import RESULT_FILE
from integration.results.slide_result import SlideResult
from integration.server.config import Config, Sweep
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import BatchSpec, build_empty_result, compute_settings_hash
from integration.server.queue.slide_index import SlideIndex
from integration.server.sweeps.missing_slides import find_missing_slides
from integration.server.workers.skip_rules import REMOVED_REASON, get_tag_skip_reason
from integration.targets import connect

_NOT_RETRIED_NOTE = "Not tried again, because it has not changed"


@dataclass(frozen=True)
class SweepPlan:
    """The entries to queue, and the results to report for slides that need no job."""

    to_queue: Sequence[Entry]
    unchanged: Sequence[SlideResult]
    excluded: Sequence[SlideResult]
    to_unlist: Sequence[int]  # index IDs of slides that are missing or have a skip tag
    to_relist: Sequence[int]  # index IDs of slides that are present and eligible again


def build_batch_spec(sweep: Sweep, bundle: Bundle) -> BatchSpec:
    """Return the batch specification for a run of `sweep` with `bundle`."""
    options = GradingOptions(within=sweep.within, mpp=sweep.mpp, tiles=sweep.tiles, regrade=sweep.regrade)
    return BatchSpec("grade", bundle.name, options, title=sweep.target, sweep=sweep.name)


def plan_sweep(
    config: Config, sweep: Sweep, bundle: Bundle, slide_index: SlideIndex | None, retry: bool = False
) -> SweepPlan:
    """Compare the slides of `sweep` with `slide_index`. `retry` also queues refused and set-aside slides."""
    with connect(sweep.target, config.build_access(sweep)) as repository:
        all_entries = list(repository.entries())
        listed_slides = slide_index.list_listed_slides() if slide_index else []
        to_unlist = find_missing_slides(config, sweep.target, repository, all_entries, listed_slides)
    entries = list(sweep.selection.filter_entries(all_entries))
    index_entries = (
        slide_index.find_entries([entry.uri for entry in all_entries], bundle.name) if slide_index else {}
    )
    to_relist = []
    for entry in all_entries:
        if (previous := index_entries.get(entry.uri)) is None or entry.fault:
            continue
        if get_tag_skip_reason(entry, sweep.skip_tags):
            to_unlist += [previous.id] if previous.is_listed else []
        elif not previous.is_listed and (previous.stored_result or previous.result.is_error):
            to_relist.append(previous.id)
    settings_hash = compute_settings_hash(bundle, build_batch_spec(sweep, bundle).options)
    to_queue, previously_failed, unchanged, excluded = [], [], [], []
    for entry in entries:
        previous = index_entries.get(entry.uri)
        if reason := get_tag_skip_reason(entry, sweep.skip_tags):
            excluded.append(build_empty_result(entry, bundle.name, "skipped", reason))
        elif previous and previous.result.status == "failed" and (retry or previous.hold != "set aside"):
            previously_failed.append(entry)
        elif previous is None or previous.revision != entry.revision:
            to_queue.append(entry)
        elif previous.hold == "removed":
            excluded.append(build_empty_result(entry, bundle.name, "skipped", REMOVED_REASON))
        elif previous.settings != settings_hash or (retry and previous.result.is_error):
            to_queue.append(entry)
        elif previous.result.is_error:
            unchanged.append(replace(previous.result, slide=entry.name, notes=(_NOT_RETRIED_NOTE,)))
        elif previous.result.files and not Path(previous.result.files, RESULT_FILE).exists():
            to_queue.append(entry)
        else:
            unchanged.append(replace(previous.result, slide=entry.name, status="skipped"))
    return SweepPlan(to_queue + previously_failed, unchanged, excluded, to_unlist, to_relist)


def start_run(
    config: Config, ledger: Ledger, sweep: Sweep, bundle: Bundle, retry: bool = False
) -> tuple[int, SweepPlan] | None:
    """Queue the jobs of `sweep` and return the batch ID and plan, or None if its last run is unfinished."""
    start_s = time.time()
    if (batch_id := ledger.queue.begin_batch(build_batch_spec(sweep, bundle), ledger.owner)) is None:
        return None
    try:
        plan = plan_sweep(config, sweep, bundle, ledger.slides, retry)
        ledger.slides.set_listed(plan.to_unlist, False)
        ledger.slides.set_listed(plan.to_relist, True)
        counts = Counter(
            f"still_{result.status}" if result.is_error else "unchanged" for result in plan.unchanged
        )
        counts["left_out"] = len(plan.excluded)
        ledger.queue.open_batch(batch_id, [(sweep.target, entry) for entry in plan.to_queue], counts)
    except Exception as error:
        ledger.queue.close_batch(batch_id, f"The slides could not be listed: {format_error(error)}")
        raise
    ledger.set_last_run(sweep.name, start_s)
    return batch_id, plan
