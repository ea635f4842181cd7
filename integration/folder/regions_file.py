"""Reads and writes `regions.geojson`, which holds one model's regions, record, metadata and tag for a slide."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from grading.errors import FailedError
from grading.files.atomic import remove_temporary_files, require_writable, write_atomically
from grading.files.permissions import create_directory
from integration.folder.annotation_files import read_decompressed
from integration.formats import geojson
from integration.formats.geojson import Feature, FormatError
from integration.marks import Mark
from integration.record import RunRecord
from integration.repository import REGIONS_FILE, Annotation, Change, key_prefix

FORMAT_VERSION = 1

# A QuPath export over regions.geojson drops both members. This copy then identifies the deleted regions.
_RECORD_COPY_NAME = ".record.json"
_SUMMARY_MEMBER, _RUN_MEMBER = "slidegrade", "slidegradeRun"
_EXPORTER_MEMBERS = {"name", "crs", "bbox"}  # GIS programs add these whenever they save
_FILE_PREFIX = f'{{"type": "FeatureCollection",\n"{_SUMMARY_MEMBER}": '.encode()


class ResultSummary(BaseModel, frozen=True, extra="allow"):
    """The `slidegrade` member of the FeatureCollection."""

    format_version: int = FORMAT_VERSION
    metadata: Mapping[str, str] = {}
    tag: str | None = None

    def merge_result(self, change: Change) -> Self:
        """Return a copy with the metadata and tag of `change`. Keys outside the model's prefix stay."""
        prefix = key_prefix(change.model)
        user_values = {key: value for key, value in self.metadata.items() if not key.startswith(prefix)}
        return self.model_copy(update={"metadata": {**change.metadata, **user_values}, "tag": change.tag})


class _RunMember(BaseModel, frozen=True):
    record: dict[str, Any]
    marks: tuple[str, ...]
    slide: str | None = None


@dataclass(frozen=True)
class RegionsFile:
    """The content of one result directory's `regions.geojson`."""

    directory: Path
    features: Sequence[Feature] = ()
    annotations: Sequence[tuple[Feature, Annotation]] = ()
    summary: ResultSummary = field(default_factory=ResultSummary)
    record: RunRecord | None = None
    marks: tuple[Mark, ...] = ()  # of the regions that slidegrade wrote to this file
    other_members: Mapping[str, object] = field(default_factory=dict)  # added by a user, such as `name`
    slide: str | None = None  # its file name, or under --out its URI; None in version 1

    @classmethod
    def load(cls, directory: Path, model: str) -> Self:
        """Read the file in `directory`, which may be missing or empty. Raises FormatError or OSError."""
        try:
            content = read_decompressed(directory / REGIONS_FILE)
            modified = datetime.fromtimestamp((directory / REGIONS_FILE).stat().st_mtime, UTC)
        except (FileNotFoundError, NotADirectoryError):
            return cls(directory)
        document = geojson.parse_json(content) if content.strip() else []
        features = geojson.list_features(document)
        annotations = [
            (feature, annotation if annotation.is_prediction else replace(annotation, modified=modified))
            for feature, annotation in geojson.read_features(features, f"{model}/{REGIONS_FILE}")
        ]
        members = geojson.get_foreign_members(document)
        other_members = {
            key: value for key, value in members.items() if key not in (_SUMMARY_MEMBER, _RUN_MEMBER)
        }
        loaded = cls(directory, features, annotations, other_members=other_members)
        if _SUMMARY_MEMBER in members:
            return loaded._merge_run_members(members)
        if (directory / _RECORD_COPY_NAME).exists():
            recovered = loaded._merge_run_members(
                geojson.parse_json(read_decompressed(directory / _RECORD_COPY_NAME))
            )
            # If no region of the recorded run is present, the user may never have imported the run.
            if any(
                expand_mark(annotation.mark, recovered.marks) in recovered.marks
                for _, annotation in annotations
            ):
                return recovered
        return loaded

    def _merge_run_members(self, members: Any) -> Self:
        try:
            summary = ResultSummary.model_validate(members[_SUMMARY_MEMBER])
            if summary.format_version > FORMAT_VERSION:
                raise FormatError("a newer slidegrade wrote it. Upgrade slidegrade")
            if members[_RUN_MEMBER] is None:
                return replace(self, summary=summary)
            run = _RunMember.model_validate(members[_RUN_MEMBER])
            record = RunRecord.parse(json.dumps(run.record))
        except (ValidationError, KeyError, TypeError) as error:
            raise FormatError("its slidegrade record is damaged") from error
        except FailedError as error:
            raise FormatError(str(error)) from error
        return replace(
            self,
            summary=summary,
            record=record,
            slide=run.slide,
            marks=tuple(filter(None, map(Mark.find, run.marks))),
        )

    def save(self) -> None:
        """Write the file, or remove it if it has neither a record nor user content. Call under `hold_lock`."""
        for name in (REGIONS_FILE, _RECORD_COPY_NAME):
            require_writable(self.directory / name)
            remove_temporary_files(self.directory, name)
        members: dict[str, object] = {}
        if self.record:
            run = _RunMember(
                record=self.record.model_dump(mode="json"),
                marks=tuple(map(str, self.marks)),
                slide=self.slide,
            )
            members = {
                _SUMMARY_MEMBER: self.summary.model_dump(mode="json"),
                _RUN_MEMBER: run.model_dump(mode="json"),
            }
        else:
            (self.directory / _RECORD_COPY_NAME).unlink(missing_ok=True)
            if self.summary.metadata or self.summary.tag or self.summary.model_extra:
                members = {_SUMMARY_MEMBER: self.summary.model_dump(mode="json"), _RUN_MEMBER: None}
        if members or self.features or self.other_members.keys() - _EXPORTER_MEMBERS:
            create_directory(self.directory)
            content = geojson.encode_collection(self.features, {**members, **self.other_members})
            write_atomically(self.directory / REGIONS_FILE, content)
        else:
            (self.directory / REGIONS_FILE).unlink(missing_ok=True)
        if self.record:
            write_atomically(self.directory / _RECORD_COPY_NAME, json.dumps(members).encode())


def expand_mark(mark: Mark | None, known_marks: Sequence[Mark]) -> Mark | None:
    """Return the mark in `known_marks` that `mark` abbreviates, or `mark` itself.

    QuPath 0.3 and 0.4 export only the short form that is in the annotation's name.
    """
    if mark is None or mark.run != geojson.UNKNOWN_RUN:
        return mark
    matches = (
        m for m in known_marks if m.model == mark.model and m.content_hash.startswith(mark.content_hash)
    )
    return next(matches, mark)


def read_record_copy(directory: Path) -> tuple[RunRecord | None, str | None]:
    """Return a result directory's record and `RegionsFile.slide` without parsing its regions."""
    with contextlib.suppress(FormatError, OSError):
        stored = RegionsFile(directory)._merge_run_members(
            geojson.parse_json(read_decompressed(directory / _RECORD_COPY_NAME))
        )
        return stored.record, stored.slide
    return None, None


def read_summary(directory: Path, model: str) -> ResultSummary:
    """Return the summary, reading only two lines if the file is not reformatted. Raises FormatError or OSError."""
    with (directory / REGIONS_FILE).open("rb") as file:
        if file.read(len(_FILE_PREFIX)) == _FILE_PREFIX:
            with contextlib.suppress(ValidationError):  # `RegionsFile.load` reports the error
                return ResultSummary.model_validate_json(file.readline(2**16).rstrip(b",\n"))
    return RegionsFile.load(directory, model).summary
