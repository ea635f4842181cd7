"""Reads the entries of a `.qpproj` file, and writes their metadata and tags."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grading.errors import FailedError
from integration.primitives.text_files import decode_text
from integration.qupath import json_text
from integration.qupath.concurrent_files import (
    FileSignature,
    get_file_signature,
    read_limited,
    replace_if_unchanged,
)
from integration.qupath.limits import MAX_PROJECT_BYTES

# Later versions give every entry a list.
_VERSION_WITHOUT_TAGS = re.compile(r"v?0\.[0-5]\.|0\.6\.0-SNAPSHOT|None")
_MEMBER_DEPTH = 3  # project, list of images, entry


@dataclass(frozen=True)
class ProjectEntry:
    """One element of the project's `images`. `text` is its JSON exactly as stored."""

    text: str
    id: str
    name: str
    builder: Any  # may hold a password
    metadata: Mapping[str, str]
    tags: tuple[str, ...]

    @property
    def has_result_metadata(self) -> bool:
        return any(key.startswith("slidegrade.") and key.endswith(".checksum") for key in self.metadata)


class ProjectFile:
    """A cached view of the project file. After a change, only entries with different text are parsed again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved_uri: str | None = None  # the project's URI when QuPath last saved it
        self._signature: FileSignature = None
        self._text = ""
        self._has_tags = False
        self._entries: dict[str, tuple[ProjectEntry, int]] = {}

    def list_entries(self) -> list[ProjectEntry]:
        self._reload_if_changed()
        return [entry for entry, _ in self._entries.values()]

    def get_entry(self, entry_id: str) -> ProjectEntry:
        self._reload_if_changed()
        if entry_id not in self._entries:
            raise FailedError(f"{self.path} has no entry {entry_id}")
        return self._entries[entry_id][0]

    def update_entry(self, current: ProjectEntry, metadata: Mapping[str, str], tags: Sequence[str]) -> None:
        """Replace the metadata and tags of `current`, which must have just been read. Call with the lock held."""
        text = current.text
        if metadata != current.metadata:
            text = json_text.set_member(text, "metadata", dict(metadata), _MEMBER_DEPTH)
        if tuple(tags) != current.tags:
            stored_tags = list(tags) if tags or self._has_tags else None
            text = json_text.set_member(text, "tags", stored_tags, _MEMBER_DEPTH)
        if text != current.text:
            start, signature = self._entries[current.id][1], self._signature
            project_text = self._text[:start] + text + self._text[start + len(current.text) :]
            self._signature = None
            replace_if_unchanged(
                self.path, project_text.encode(), lambda: get_file_signature(self.path) == signature
            )
            # The next call reads the file again, but parses nothing unless QuPath has saved it.
            length_change = len(text) - len(current.text)
            self._text, self._entries = (
                project_text,
                {
                    key: (entry, position + length_change * (position > start))
                    for key, (entry, position) in self._entries.items()
                },
            )
            self._entries[current.id] = _parse_entry(text, json.loads(text)), start

    def invalidate_cache(self) -> None:
        """Make the next call read the file. The timestamps of a network share may be too coarse to show a change."""
        self._signature = None

    def _reload_if_changed(self) -> None:
        signature = get_file_signature(self.path)
        if signature is not None and signature == self._signature:
            return
        try:
            content = read_limited(self.path, MAX_PROJECT_BYTES)
            text = decode_text(content, lambda message: FailedError(f"{self.path}, {message}"), "utf-8")
            if text != self._text or not text:
                self._parse_project(text)
        except OSError as error:
            raise FailedError(f"{self.path} cannot be read: {error.strerror}") from error
        except json.JSONDecodeError as error:
            raise FailedError(
                f"{self.path} is damaged at line {error.lineno}, column {error.colno} ({error.msg}). "
                f"QuPath keeps the version before it as {self.path.name}.backup"
            ) from error
        except (ValueError, RecursionError) as error:
            raise FailedError(f"{self.path} is not a QuPath project: {error}") from error
        self._signature = signature

    def _parse_project(self, text: str) -> None:
        cached_entries: Iterator[ProjectEntry] = (entry for entry, _ in self._entries.values())

        def decode_entry(text: str, start: int) -> tuple[ProjectEntry, int]:
            entry = next(cached_entries, None)
            if entry is None or not text.startswith(entry.text, start):
                fields, end = json_text.decode(text, start)
                entry = _parse_entry(text[start:end], fields)
            return entry, start + len(entry.text)

        def decode_images(text: str, start: int) -> tuple[Any, int]:
            return json_text.parse_elements(text, start, decode_entry)

        parsed_members = json_text.parse_members(
            text, lambda name: decode_images if name == "images" else json_text.decode
        )
        fields_by_name = {member.name: member.value for member in parsed_members}
        if "createTimestamp" not in fields_by_name:
            raise ValueError("it has no createTimestamp")
        entries = {entry.id: (entry, start) for entry, start in fields_by_name.get("images", ())}
        if len(entries) != len(fields_by_name.get("images", ())):
            raise ValueError("two entries have the same entryID")
        self._text, self._entries = text, entries
        self._has_tags = not _VERSION_WITHOUT_TAGS.match(str(fields_by_name.get("version")))
        self.saved_uri = fields_by_name["uri"] if isinstance(fields_by_name.get("uri"), str) else None


def _parse_entry(text: str, fields: Any) -> ProjectEntry:
    # The id is used as a directory name, so only an integer is accepted.
    if not isinstance(fields, dict) or type(fields.get("entryID")) is not int:
        raise ValueError("an entry has no entryID, or one that is not a whole number")
    entry_id = str(fields["entryID"])
    metadata, tags = fields.get("metadata") or {}, fields.get("tags") or []
    if not isinstance(metadata, dict) or not isinstance(tags, list):
        raise ValueError(f"entry {entry_id} has damaged metadata or tags")
    return ProjectEntry(
        text,
        entry_id,
        str(fields.get("imageName") or f"Entry {entry_id}"),
        fields.get("serverBuilder"),
        {key: _convert_to_text(value) for key, value in metadata.items() if value is not None},
        tuple(_convert_to_text(tag) for tag in tags),
    )


def _convert_to_text(value: object) -> str:
    """Return a string unchanged, and a number or boolean as its JSON text, as QuPath does."""
    return value if isinstance(value, str) else json.dumps(value)
