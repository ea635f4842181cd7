"""A result's metadata values and tag: what they should be, and which stored ones a person wrote.

The value of `MODEL.hashes` lists a short hash of each value and of the tag that slidegrade wrote. It is stored in
the same write as they are, so ownership is known also when the run record is missing, older or newer.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from grading.errors import FailedError
from integration.formats.metadata_hashes import HASHES_NAME, hash_pair, parse_hashes
from integration.record import RunRecord
from integration.repository import Change, Snapshot, key_prefix, tag_prefix
from integration.review.reviewed_result import ReviewedResult, compute_reviewed_result
from integration.review.verdict_scope import REVIEW_KEY

_TAG_KEY = ""  # the key with which a tag is hashed
_TAG_PATTERN = r"(predicted|review|reviewed): .+"
_NUMBER_PATTERN = r"\d+(\.\d+)?(e-\d+)?"
_TIME_PATTERN = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\S*"

# The keys that releases without `hashes` wrote, and the form of their values.
_V1_RUN_PATTERNS = {"checksum": r"[0-9a-f]+", "version": r"\d\S*", "time": _TIME_PATTERN}
_V1_PREDICTION_PATTERNS = {"label": ".+", "reason": ".+"} | dict.fromkeys(
    (
        "probability", "tissue_mm2", "positive_fraction", "positive_mm2", "tumour_mm2", "necrosis_percent",
        "necrosis_score",
    ),
    _NUMBER_PATTERN,
)  # fmt: skip
_V1_REVIEW_PATTERNS = {
    "status": "graded|review|reviewed",
    "reviewed_label": ".+",
    "reviewer": ".+",
    "reviewed_at": _TIME_PATTERN,
} | dict.fromkeys(
    ("grade", "reviewed_fraction", "reviewed_percent", "reviewed_score", "reviewed_grade"), _NUMBER_PATTERN
)


@dataclass(frozen=True)
class StoredMetadata:
    """The keys and tags under a model's prefixes that a `Change` replaces."""

    values: Mapping[str, str]
    tags: tuple[str, ...]
    user_values: Mapping[str, str]  # the part of `values` that a person edited or added
    user_tags: tuple[str, ...]
    overwritten_hashes: frozenset[str]  # of our values that are gone, so that undoing an edit is recognised

    @property
    def has_result(self) -> bool:
        return len(self.user_values) < len(self.values) or len(self.user_tags) < len(self.tags)


def read_stored_metadata(snapshot: Snapshot, model: str) -> StoredMetadata:
    values = {
        key: value
        for key, value in snapshot.metadata.items()
        if key.startswith(key_prefix(model)) and key not in snapshot.protected
    }
    tags = tuple(t for t in snapshot.tags if t.startswith(tag_prefix(model)) and t not in snapshot.protected)
    written = parse_hashes(values, model) or _infer_v1_hashes(snapshot, model, values, tags)
    return StoredMetadata(
        values,
        tags,
        user_values={key: value for key, value in values.items() if hash_pair(key, value) not in written},
        user_tags=tuple(tag for tag in tags if hash_pair(_TAG_KEY, tag) not in written),
        overwritten_hashes=frozenset(written - _hash_all(values, tags)),
    )


def build_metadata_change(snapshot: Snapshot, model: str, result: ReviewedResult | None) -> Change:
    """Return a change with the record, metadata and tag of `result`, and every value and tag of a person's."""
    stored = read_stored_metadata(snapshot, model)
    expected = _build_values(result) if result else {}
    values = {key: value for key, value in expected.items() if key not in stored.user_values}
    tag = build_tag(result) if result else None
    if stored.user_tags and not snapshot.supports_kept_tags:
        if len(stored.user_tags) > 1:
            raise FailedError(
                f"This repository would delete one of the tags {', '.join(map(repr, stored.user_tags))}. "
                f"Rename them so that they do not start with {tag_prefix(model)!r}"
            )
        tag = stored.user_tags[0]
    if result:
        hashes = _hash_all(values, [tag] if tag and tag not in stored.user_tags else [])
        if stored.user_values or stored.user_tags:
            hashes |= stored.overwritten_hashes
        values[key_prefix(model) + HASHES_NAME] = "".join(sorted(hashes))
    return Change(
        model,
        result.record if result else None,
        metadata={**values, **stored.user_values},
        tag=tag,
        kept_tags=stored.user_tags if snapshot.supports_kept_tags else (),
    )


def describe_user_edits(snapshot: Snapshot, result: ReviewedResult) -> tuple[str, ...]:
    """Return a note if a person's value or tag takes the position of one that slidegrade writes."""
    model, vocabulary = result.record.model, result.record.vocabulary
    stored, prefix = read_stored_metadata(snapshot, model), key_prefix(model)
    result_keys = {prefix + name for name in ("status", *result.get_fields())}
    edits = [f"'{key}={value}'" for key, value in stored.user_values.items() if key in result_keys]
    edits += [f"the tag '{tag}'" for tag in stored.user_tags if _is_result_tag(tag, model)]
    if not edits:
        return ()
    return (
        f"A person edited {', '.join(edits)}. The edit stays, but it is not a verdict: set '{REVIEW_KEY}' to "
        f"'{vocabulary.positive_label}', '{vocabulary.negative_label}' or 'accept' instead. "
        "Delete the edited entry to get the model's back",
    )


def _hash_all(values: Mapping[str, str], tags: Iterable[str]) -> set[str]:
    return {hash_pair(*pair) for pair in values.items()} | {hash_pair(_TAG_KEY, tag) for tag in tags}


def _is_result_tag(tag: str, model: str) -> bool:
    return re.fullmatch(_TAG_PATTERN, tag.removeprefix(tag_prefix(model))) is not None


def _infer_v1_hashes(
    snapshot: Snapshot, model: str, values: Mapping[str, str], tags: tuple[str, ...]
) -> set[str]:
    """Reconstruct `hashes` for metadata that lack it, from the record and from the metadata's own redundancy."""
    prefix, record = key_prefix(model), snapshot.records.get(model)
    patterns = _V1_RUN_PATTERNS | _V1_PREDICTION_PATTERNS | _V1_REVIEW_PATTERNS
    written = {
        name: value
        for key, value in values.items()
        if (name := key.removeprefix(prefix)) in patterns and re.fullmatch(patterns[name], value, re.DOTALL)
    }
    if len(written.keys() & _V1_RUN_PATTERNS) < 2:  # every result had all three, and a person may edit one
        written = {}
    written_tags = [tag for tag in tags if _is_result_tag(tag, model) and (written or record)]
    if "reviewed_fraction" not in written:  # every reviewed result had it
        written = {name: value for name, value in written.items() if not name.startswith("reviewe")}
    if record is None or not _is_same_run(written, record):
        # The record is lost, or a kill left an earlier run's metadata. Only the tag can confirm the label.
        for tag in written_tags:
            kind, _, label = tag.removeprefix(tag_prefix(model)).partition(": ")
            written |= {"label": label} if kind == "predicted" else {}
        return _hash_all({prefix + name: value for name, value in written.items()}, written_tags)

    result = compute_reviewed_result(snapshot, record)
    expected = {key.removeprefix(prefix): value for key, value in _build_values(result).items()}
    expected_tag, reviewed_prefix = build_tag(result), f"{tag_prefix(model)}reviewed: "
    # Values that follow people's verdicts may be outdated. The others never change within a run.
    outdated_names = {"grade", "reviewed_grade", "reviewer", "reviewed_at", "reviewed_score"}
    had_verdict = any(tag.startswith(reviewed_prefix) for tag in written_tags) or not written_tags
    had_verdict = had_verdict and "reviewed_fraction" in written
    has_new_verdict = (had_verdict or result.slide_verdict) and expected_tag not in written_tags
    if has_new_verdict or written.get("reviewed_fraction") != expected.get("reviewed_fraction"):
        outdated_names = set(_V1_REVIEW_PATTERNS)
    outdated = {name: written[name] for name in outdated_names & written.keys()}
    hashes = _hash_all(
        {prefix + name: value for name, value in (expected | outdated).items()}, [expected_tag]
    )
    # The record may have gained a review reason since these were written.
    earlier_tags = [
        f"{tag_prefix(model)}predicted: {record.figures.label}",
        *(
            tag
            for tag in written_tags
            if tag.startswith(f"{tag_prefix(model)}review: ") and record.review_reason
        ),
        *(tag for tag in written_tags if tag.startswith(reviewed_prefix) and had_verdict),
    ]
    earlier_status = "graded" if record.figures.label else "review"
    return hashes | _hash_all({f"{prefix}status": earlier_status}, earlier_tags)


def _is_same_run(written: Mapping[str, str], record: RunRecord) -> bool:
    identity = {"time": record.time.isoformat(), "checksum": record.origin.checksum[:16]}
    return all(written.get(name, value) == value for name, value in identity.items())


def _build_values(result: ReviewedResult) -> dict[str, str]:
    record = result.record
    values = {
        "status": result.state,
        **result.get_fields(),
        "checksum": record.origin.checksum[:16],
        "version": record.version,
        "time": record.time.isoformat(),
    }
    return {key_prefix(record.model) + key: str(value) for key, value in values.items() if value is not None}


def build_tag(result: ReviewedResult) -> str:
    """Return the tag that describes `result`."""
    record = result.record
    if result.slide_verdict and result.reviewed:
        return f"{tag_prefix(record.model)}reviewed: {result.reviewed.label or 'no label'}"
    if record.review_reason:
        return f"{tag_prefix(record.model)}review: {record.review_reason.partition(':')[0]}"
    return f"{tag_prefix(record.model)}predicted: {record.figures.label}"
