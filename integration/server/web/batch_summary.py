"""Explains the counts of a finished batch, because an OMERO script can display only one message."""

import json
from collections import Counter

from integration.server.advice import adapt_advice
from integration.server.queue.database import Database
from integration.server.queue.records import KEPT_REGIONS_NOTE_PREFIX, REVIEW_APPLIED_NOTE

_MAX_LISTED_TEXTS = 4
_DEFAULT_SKIP_REASON = "It already has a result"

# A skipped job has `tiles` if the slide has a result. Its `reason` then describes the label, not the skip.
_SELECT_OUTCOMES = """SELECT state, iif(json_extract(result, '$.tiles') IS NULL, reason, NULL) AS skip_reason,
        json_extract(result, '$.notes') AS notes, total(json_extract(result, '$.regions')), count(*), max(uri)
    FROM jobs WHERE batch = ? AND state IN ('graded', 'review', 'skipped', 'removed')
    GROUP BY state, skip_reason, notes"""


def explain_batch(database: Database, batch_id: int) -> list[str]:
    """Return sentences on the batch's skip reasons, its removed and kept regions, and its jobs' notes."""
    skip_counts, note_counts, region_counts = Counter[str](), Counter[str](), Counter[str]()
    for state, reason, notes_json, region_count, job_count, uri in database.execute(
        _SELECT_OUTCOMES, batch_id
    ):
        notes = [adapt_advice(note, uri) for note in json.loads(notes_json)]
        if state == "skipped":
            default_reason = REVIEW_APPLIED_NOTE if REVIEW_APPLIED_NOTE in notes else _DEFAULT_SKIP_REASON
            skip_counts[json.loads(reason or "null") or default_reason] += job_count
        if state == "removed":
            region_counts["removed"] += int(region_count)
        for note in notes:
            if note.startswith(KEPT_REGIONS_NOTE_PREFIX):
                region_counts["kept"] += job_count * int(note.removeprefix(KEPT_REGIONS_NOTE_PREFIX))
            elif note not in skip_counts:
                note_counts[note] += job_count
    sentences = [f"Skipped: {_format_counted_texts(skip_counts)}"] if skip_counts else []
    if "removed" in region_counts:
        sentences.append(
            f"Regions: {region_counts['removed']} removed, {region_counts['kept']} kept as edited or accepted"
        )
    return [*sentences, f"Notes: {_format_counted_texts(note_counts)}"] if note_counts else sentences


def _format_counted_texts(counts: Counter[str]) -> str:
    texts = [f"{count} × {text.rstrip('.')}" for text, count in counts.most_common(_MAX_LISTED_TEXTS)]
    if len(counts) > len(texts):
        texts.append(f"{len(counts) - len(texts)} more on the batch's page")
    return "; ".join(texts)
