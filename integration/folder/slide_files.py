"""The files that belong to one slide, and the Entry and Snapshot that they give."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from integration.folder.annotation_files import AnnotationFile
from integration.folder.regions_file import ResultSummary, read_summary
from integration.folder.stored_annotations import DirectoryAnnotations
from integration.folder.table_index import RowLookup
from integration.formats.geojson import FormatError
from integration.formats.row_matching import Row
from integration.repository import Entry, Snapshot

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlideFiles:
    """The paths and table row of one slide. `revision` changes when any of its files does."""

    entry_id: str
    path: Path
    uri: str
    annotation_files: Sequence[AnnotationFile]
    result_directories: Mapping[str, Path]  # by model; only those with a regions file
    row_lookup: RowLookup
    revision: str

    def load_annotations(self) -> DirectoryAnnotations:
        """Read all annotation and result files."""
        return DirectoryAnnotations.load(self.path, self.annotation_files, self.result_directories)

    def build_entry(self) -> Entry:
        """Return the slide's entry. This reads only the summary of each result."""
        summaries = []
        for model, directory in self.result_directories.items():
            try:
                summaries.append(read_summary(directory, model))
            except (FormatError, OSError) as error:
                _log.debug("%s: %s", directory, error)  # the snapshot reports it
        metadata, tags = _merge_metadata_and_tags(self.row_lookup.row, summaries)
        return Entry(
            self.entry_id, self.uri, self.entry_id, self.revision, metadata, tags, fault=self.row_lookup.error
        )

    def build_snapshot(self, stored: DirectoryAnnotations) -> Snapshot:
        """Return the snapshot of `stored`, the result of `load_annotations`, and the slide's row."""
        summaries = [file.summary for file in stored.results.values()]
        metadata, tags = _merge_metadata_and_tags(self.row_lookup.row, summaries)
        result_metadata, result_tags = _merge_metadata_and_tags(None, summaries)
        return Snapshot(
            annotations=stored.annotations,
            records={model: file.record for model, file in stored.results.items() if file.record},
            metadata=metadata,
            tags=tags,
            unsupported_files=stored.unsupported_files,
            faults=tuple(filter(None, (*stored.errors, self.row_lookup.error))),
            protected=frozenset({*metadata, *tags} - {*result_metadata, *result_tags}),
        )


def _merge_metadata_and_tags(
    row: Row | None, summaries: Sequence[ResultSummary]
) -> tuple[dict[str, str], tuple[str, ...]]:
    metadata, tags = (dict(row.metadata), row.tags) if row else ({}, ())
    for summary in summaries:
        metadata.update(summary.metadata)
    return metadata, (*tags, *(summary.tag for summary in summaries if summary.tag))
