"""Finds people's `accept`, `reject` and `review` verdicts, and decides which model each one applies to.

A verdict that names no class or model can fit two models with different classes. Its scope is decided when it is
first read and stored in the record, so that adding or removing another model later does not change its meaning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import shapely

from integration.marks import content_hash
from integration.primitives.class_synonyms import is_synonym
from integration.primitives.names import is_class, normalise_name
from integration.record import RunRecord, Scope
from integration.repository import Annotation, Snapshot, key_prefix

REVIEW_KEY = "review"
_KEYWORDS = {"accept": True, "accepted": True, "reject": False, "rejected": False}


@dataclass(frozen=True)
class Keyword:
    is_accept: bool
    qualifiers: tuple[str, ...]  # the other parts of the class and name, which may name a class or a model
    is_qualified: bool  # written as `accept: Necrosis`, so it applies to nothing else


@dataclass(frozen=True)
class ReviewValue:
    source: str  # the metadata key or the tag
    text: str


@dataclass(frozen=True)
class ScopedVerdicts:
    markers: tuple[tuple[Annotation, bool], ...]  # the shapes that apply, and whether each accepts
    review_values: tuple[ReviewValue, ...]
    scopes: dict[str, Scope]  # for `History.verdict_scopes`
    notes: tuple[str, ...]


@lru_cache(maxsize=1024)
def parse_keyword(*texts: str | None) -> Keyword | None:
    """Return the `accept` or `reject` in `texts`, such as a shape's class and name. `reject` takes precedence."""
    split_texts = [text.split(":") for text in texts if text]
    parts = [part for split_text in split_texts for part in split_text]
    if not (
        values := [_KEYWORDS[normalise_name(part)] for part in parts if normalise_name(part) in _KEYWORDS]
    ):
        return None
    return Keyword(
        all(values),
        tuple(part.strip() for part in parts if normalise_name(part) not in _KEYWORDS),
        any(
            len(split) > 1 and not _KEYWORDS.keys().isdisjoint(map(normalise_name, split))
            for split in split_texts
        ),
    )


def find_markers(snapshot: Snapshot) -> list[tuple[Annotation, Keyword]]:
    return [
        (annotation, keyword)
        for annotation in snapshot.annotations
        if annotation.mark is None and (keyword := parse_keyword(annotation.class_name, annotation.name))
    ]


def find_review_values(snapshot: Snapshot) -> list[ReviewValue]:
    """Read the metadata key `review` and the tags `review: VALUE`. `;` separates several values."""
    texts = {key: value for key, value in snapshot.metadata.items() if normalise_name(key) == REVIEW_KEY}
    texts |= {
        tag: tag.partition(":")[2]
        for tag in snapshot.tags
        if normalise_name(tag).startswith(f"{REVIEW_KEY}:")
    }
    return [
        ReviewValue(source, part.strip())
        for source, text in texts.items()
        for part in text.split(";")
        if part.strip()
    ]


def find_rivals(snapshot: Snapshot, record: RunRecord) -> list[RunRecord]:
    """Return the slide's records of models with other classes or labels, including tombstones."""
    return [
        other
        for other in snapshot.get_stored_records().values()
        if other.model != record.model and not other.vocabulary.has_same_labels(record.vocabulary)
    ]


def scope_verdicts(snapshot: Snapshot, record: RunRecord, is_first_result: bool = False) -> ScopedVerdicts:
    """Return the verdicts that apply to `record`. If `is_first_result`, those of its rivals predate it."""
    resolver = _ScopeResolver(snapshot, record, is_first_result)
    markers = [
        (annotation, keyword.is_accept)
        for annotation, keyword in find_markers(snapshot)
        if resolver.check_applies(
            keyword,
            content_hash(annotation.geometry, keyword.is_accept),
            partial(resolver.check_marker_fits, annotation, keyword),
        )
    ]
    values = [
        value
        for value in find_review_values(snapshot)
        if resolver.check_applies(
            parse_keyword(value.text),
            f"{REVIEW_KEY}:{normalise_name(value.text)}",
            partial(_check_value_fits, value),
        )
    ]
    return ScopedVerdicts(
        tuple(markers), tuple(values), resolver.scopes, tuple(dict.fromkeys(resolver.notes))
    )


class _ScopeResolver:
    def __init__(self, snapshot: Snapshot, record: RunRecord, is_first_result: bool) -> None:
        self._snapshot, self._record, self._is_first_result = snapshot, record, is_first_result
        self._rivals = find_rivals(snapshot, record)
        self._records = [record, *snapshot.get_stored_records().values()]
        self._region_trees: dict[str, shapely.STRtree] = {}
        self.scopes: dict[str, Scope] = {}
        self.notes: list[str] = []

    def check_applies(self, keyword: Keyword | None, key: str, fits: Callable[[RunRecord], bool]) -> bool:
        if keyword:
            named = [
                record
                for record in self._records
                if any(_is_named(record, name) for name in keyword.qualifiers)
            ]
            if keyword.is_qualified and not named:
                self.notes.append(
                    f"A verdict is ignored: '{': '.join(keyword.qualifiers)}' is no model's class or name"
                )
            if named or keyword.is_qualified:
                return any(record.vocabulary.has_same_labels(self._record.vocabulary) for record in named)
        scope = self.scopes[key] = (self._record.history.verdict_scopes or {}).get(key) or self._decide_scope(
            key, fits
        )
        if scope == "ambiguous":
            class_name = self._record.vocabulary.region_class
            self.notes.append(
                "A verdict is not applied, because it fits more than one model on this slide. "
                f"To apply it to {self._record.model}, write 'accept: {class_name}' or 'reject: {class_name}'"
            )
        return scope == "applied"

    def check_marker_fits(self, marker: Annotation, keyword: Keyword, record: RunRecord) -> bool:
        """An `accept` outline can add area to any model. Other markers need a region to act on."""
        if keyword.is_accept and marker.geometry.area > 0:
            return True
        if record.model not in self._region_trees:
            current = (
                annotation.geometry
                for annotation in self._snapshot.annotations
                if (annotation.mark and annotation.mark.model in (record.model, *record.history.forerunners))
                or is_class(annotation.class_name, record.vocabulary.predicted_class)
            )
            self._region_trees[record.model] = shapely.STRtree(
                [*record.get_tracked_regions().values(), *current]
            )
        return len(self._region_trees[record.model].query(marker.geometry, "intersects")) > 0

    def _decide_scope(self, key: str, fits: Callable[[RunRecord], bool]) -> Scope:
        if not self._rivals:
            return "applied"
        if self._is_first_result or not fits(self._record):
            return "foreign"
        # A version 1 record lists no scopes. Its stored metadata shows whether it applied any verdict.
        prefix, metadata = key_prefix(self._record.model), self._snapshot.metadata
        if self._record.history.verdict_scopes is None and (
            metadata.get(f"{prefix}status") == "reviewed"
            if key.startswith(REVIEW_KEY)
            else f"{prefix}reviewed_fraction" in metadata
        ):
            return "applied"
        for rival in self._rivals:
            scope = (rival.history.verdict_scopes or {}).get(key)
            if scope in ("applied", "ambiguous") or (
                scope is None and not rival.is_tombstone and fits(rival)
            ):
                return "ambiguous"
        return "applied"


def _is_named(record: RunRecord, name: str) -> bool:
    schema = record.vocabulary
    return normalise_name(name) in map(
        normalise_name, (record.model, schema.predicted_class, schema.positive_label)
    ) or is_synonym(name, schema.region_class)


def _check_value_fits(value: ReviewValue, record: RunRecord) -> bool:
    labels = (record.vocabulary.positive_label, record.vocabulary.negative_label)
    return parse_keyword(value.text) is not None or normalise_name(value.text) in map(normalise_name, labels)
