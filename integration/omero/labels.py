"""An image's key-values and tags, and the subset that belongs to each model's current result.

Users often cannot delete each other's objects, so an image may have several results of one model. The newest
is current. The key-values and tags of the others are hidden, or each user would retry their removal
indefinitely.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ConfigDict

from integration.repository import key_prefix, tag_prefix

TAG_NAMESPACE = "slidegrade/tag"
VALUES_NAMESPACE = "slidegrade/values"
RECORD_NAMESPACE = "slidegrade/record"
ATTACHMENT_NAMESPACE = "slidegrade/attachment"
TABLE_NAMESPACE = "slidegrade/table"
DETACHED_NAMESPACE = "slidegrade/superseded"  # removed from a result, but kept for a user's additions
CLIENT_VALUES_NAMESPACE = "openmicroscopy.org/omero/client/mapAnnotation"  # editable in OMERO.web


class AnnotationStamp(BaseModel):
    """Provenance of an annotation that slidegrade wrote, stored as JSON in its description."""

    model_config = ConfigDict(frozen=True)

    format_version: int = 1
    model: str
    run: str | None = None
    # Incremented for each new run, so that a late repair of an old run never supersedes a newer run.
    generation: int = 0
    tag: str | None = None  # key-values only: the tag of the same result
    stale_tags: tuple[str, ...] = ()  # key-values only: earlier tags that the writer could not unlink
    files: tuple[str, ...] = ()  # records only: the attachment names
    sha1: str | None = None  # files only: the expected hash of the complete upload

    @classmethod
    def find(cls, description: str | None) -> Self | None:
        """Return the stamp in `description`, or None."""
        return cls.split_description(description)[0]

    @classmethod
    def split_description(cls, description: str | None) -> tuple[Self | None, str]:
        """Return the stamp in `description`, and the text that a user typed around it."""
        text = description or ""
        try:
            start = text.index('{"format_version"')
            fields, end = json.JSONDecoder().raw_decode(text, start)
            return cls.model_validate(fields), (text[:start] + text[end:]).strip()
        except (ValueError, RecursionError):
            return None, text

    def __str__(self) -> str:
        stored_fields = self.model_dump(exclude_defaults=True).keys() | {"format_version"}
        return self.model_dump_json(include=stored_fields)


@dataclass(frozen=True, slots=True)
class TagLink:
    """A tag annotation linked to an image."""

    link_id: int
    text: str
    is_slidegrade_tag: bool


@dataclass(frozen=True, slots=True)
class KeyValueLink:
    """A map annotation (key-value pairs) linked to an image."""

    link_id: int
    event_id: int  # id of the last update event
    stamp: AnnotationStamp | None  # None if a user created the annotation
    pairs: Sequence[tuple[str, str]]


class ImageLabels:
    """An image's tags and map annotations. `current` maps each model to its newest stamp and key-values."""

    def __init__(self, tags: Iterable[TagLink], values: Iterable[KeyValueLink]) -> None:
        self._tags = sorted(tags, key=lambda tag: tag.link_id)
        self._values = sorted(values, key=lambda values_item: (values_item.event_id, values_item.link_id))
        stamped_values = {
            (values_item.stamp.generation, values_item.link_id): (values_item.stamp, values_item)
            for values_item in self._values
            if values_item.stamp
        }
        self.current = {
            stamp.model: (stamp, values_item) for _, (stamp, values_item) in sorted(stamped_values.items())
        }

    def get_visible_values(self) -> dict[str, tuple[str, int]]:
        """Return (value, link id) by key, without superseded results. The last edit of a key wins."""
        reserved_prefixes = tuple(map(key_prefix, self.current))
        values_by_key = {
            key: (value, values_item.link_id)
            for values_item in self._values
            for key, value in sorted(values_item.pairs)
            if not key.startswith(reserved_prefixes)
        }
        for model, (_, values_item) in self.current.items():
            values_by_key |= {
                key: (value, values_item.link_id) for key, value in self.get_result_values(model).items()
            }
        return values_by_key

    def get_result_values(self, model: str) -> dict[str, str]:
        """Return the rows under `key_prefix(model)` in the model's current key-values."""
        pairs = self.current[model][1].pairs if model in self.current else ()
        return {key: value for key, value in pairs if key.startswith(key_prefix(model))}

    def get_visible_tags(self) -> dict[str, int]:
        """Return link ids by tag text, without the tags of superseded results."""
        reserved_prefixes = tuple(map(tag_prefix, self.current))
        current_texts = {stamp.tag for stamp, _ in self.current.values()}
        return {
            tag.text: tag.link_id
            for tag in self._tags
            if (tag.is_slidegrade_tag and tag.text in current_texts)
            or not tag.text.startswith(reserved_prefixes)
        }

    def find_value_links(self, model: str) -> dict[int, AnnotationStamp]:
        """Return the stamps of all key-values of `model`, current or superseded, by link id."""
        return {
            values_item.link_id: values_item.stamp
            for values_item in self._values
            if values_item.stamp and values_item.stamp.model == model
        }

    def find_tag_links(self, model: str, has_record: bool) -> dict[int, str]:
        """Return the tags that slidegrade linked for `model`, by link id, excluding links made by users."""
        stamps = self.find_value_links(model).values()
        stamped_texts = {text for stamp in stamps for text in (stamp.tag, *stamp.stale_tags)}
        are_values_deleted = has_record and not stamps
        return {
            tag.link_id: tag.text
            for tag in self._tags
            if tag.is_slidegrade_tag
            and (tag.text in stamped_texts or (are_values_deleted and tag.text.startswith(tag_prefix(model))))
        }

    def get_current_link_ids(self, model: str) -> set[int]:
        """Return the link ids of the key-values and tag of the current result of `model`."""
        if model not in self.current:
            return set()
        stamp, values_item = self.current[model]
        return {values_item.link_id} | {
            link_id for text, link_id in self.get_visible_tags().items() if text == stamp.tag
        }

    def has_slidegrade_tag(self, text: str) -> bool:
        """Return whether a tag with `text` in `TAG_NAMESPACE` is linked to the image."""
        return any(tag.is_slidegrade_tag and tag.text == text for tag in self._tags)
