"""A QuPath project as a Repository."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from grading.errors import FailedError, RefusedError, SlidegradeError, UsageError
from grading.files.atomic import find_temporary_files, hold_lock, remove_temporary_files
from grading.files.permissions import WRITER_ONLY, Readers, is_read_only
from grading.readers import open_slide, slide_files
from grading.slide import Slide, Spacing
from integration import targets
from integration.access import Access
from integration.files import find_nearest_existing
from integration.primitives.error_messages import convert_os_errors
from integration.qupath import locations, sidecar_files
from integration.qupath.builders import Image, parse_builder
from integration.qupath.concurrent_files import get_file_signature
from integration.qupath.entry_directory import EntryDirectory, LoadedDataFile
from integration.qupath.fingerprints import build_fingerprint, fingerprint_files
from integration.qupath.installed.process import InstalledQuPath, QuPathError, QuPathUnavailableError
from integration.qupath.project import ProjectEntry, ProjectFile
from integration.qupath.stream.values import StreamError
from integration.repository import (
    REGIONS_FILE,
    RESULTS_FOLDER,
    Change,
    Entry,
    Finding,
    Repository,
    Snapshot,
    compute_digest,
    key_prefix,
    tag_prefix,
)


class QuPathRepository(Repository):
    """The QuPath project at `path`. Entry ids are QuPath's `entryID` values."""

    def __init__(self, path: Path, access: Access) -> None:
        super().__init__(access)
        self._path = path.resolve()
        self._directory = self._path.parent
        self._project = ProjectFile(self._path)
        self._loaded: LoadedDataFile | None = None
        self._omero_repositories: dict[str, Repository] = {}  # by server
        self._qupath = InstalledQuPath()
        try:
            self._project.list_entries()
        except FailedError as error:
            raise UsageError(str(error)) from error

    def entries(self) -> Iterator[Entry]:
        return map(self._build_entry, self._project.list_entries())

    def entry(self, entry_id: str) -> Entry:
        return self._build_entry(self._project.get_entry(entry_id))

    def fingerprint(self, entry: Entry) -> str:
        image = parse_builder(self._project.get_entry(entry.id).builder)
        if remote := self._find_omero_entry(image):
            return build_fingerprint(image, remote[0].fingerprint(remote[1]))
        paths = [self._find_slide_file(uri) for uri in image.uris]
        with convert_os_errors(paths[0]):
            return fingerprint_files(image, paths, lambda: self.read(entry).get_stored_records().values())

    def open(self, entry: Entry) -> Slide:
        image = parse_builder(self._project.get_entry(entry.id).builder)
        if remote := self._find_omero_entry(image):
            return image.apply_steps(remote[0].open(remote[1]))
        try:
            if image.obstacle:
                raise RefusedError(image.obstacle)
            path = self._find_slide_file(image.uris[0])
            return image.apply_steps(
                open_slide(path, series=image.series, crop_to_bounds=image.crop_to_bounds)
            )
        except RefusedError as refusal:
            if not image.can_fall_back_to_qupath:
                raise
            return self._open_in_qupath(entry, image, str(refusal).rstrip("."))

    def read_header_spacing(self, entry: Entry) -> Spacing | None:
        image = parse_builder(self._project.get_entry(entry.id).builder)
        if image.obstacle or any(step.pixel_size_um for step in image.steps) or self._find_omero_entry(image):
            return None  # `fingerprint` covers the pixel size
        return super().read_header_spacing(entry)

    def read(self, entry: Entry) -> Snapshot:
        with convert_os_errors(self._directory):
            return self._read_snapshot(entry.id, compare_bytes=False)[0]

    def check_writable(self, entry: Entry) -> None:
        directory = EntryDirectory(self._directory, entry.id)
        directory.require_no_save_in_progress()
        for path in (self._directory, self._path, find_nearest_existing(directory.path), directory.data):
            if is_read_only(path) or (path.exists() and not os.access(path, os.W_OK)):
                raise FailedError(
                    f"{path} is read-only for this user. Use --files-only with --out to grade anyway"
                )

    def update(self, entry: Entry, decide: Callable[[Snapshot], Change | None]) -> Sequence[str]:
        directory = EntryDirectory(self._directory, entry.id)
        with convert_os_errors(self._directory), hold_lock(self._get_lock_path(f"entry-{entry.id}")):
            snapshot, loaded = self._read_snapshot(entry.id, compare_bytes=True)
            change = decide(snapshot)
            if change is None:
                return () if loaded else snapshot.faults
            if loaded is None:
                raise self._build_unmodified_error(entry, change, snapshot.faults[0])
            self.check_writable(entry)
            self._loaded = None
            try:
                directory.apply_change(change, loaded, self._project.get_entry(entry.id).builder)
            except StreamError as error:
                raise self._build_unmodified_error(entry, change, f"{directory.data} {error}") from error
            with hold_lock(self._get_lock_path("project")):
                self._update_project_file(entry.id, change)
        return ()

    def get_slide_paths(self, entry: Entry) -> list[Path]:
        try:
            uris = parse_builder(self._project.get_entry(entry.id).builder).uris
            return [self._find_slide_file(uri) for uri in uris if locations.is_file(uri)]
        except (SlidegradeError, OSError):
            return []  # reported when the slide is used

    def get_readers(self, entry: Entry) -> Readers:
        """Return the users who can read both the project and the slide."""
        paths = [self._path]
        with suppress(SlidegradeError, OSError):  # a missing slide produces no output
            for uri in parse_builder(self._project.get_entry(entry.id).builder).uris:
                if not locations.is_file(uri):
                    return WRITER_ONLY
                paths.append(self._find_slide_file(uri))
                paths += slide_files(paths[-1])
        return Readers.from_files(paths)

    def remove_leftovers(self, entry: Entry) -> None:
        directory, lock_path = (
            EntryDirectory(self._directory, entry.id),
            self._get_lock_path(f"entry-{entry.id}"),
        )
        if lock_path.exists() or (directory.has_leftovers() and os.access(self._directory, os.W_OK)):
            with hold_lock(lock_path):
                _, loaded = self._read_snapshot(entry.id, compare_bytes=True)
                directory.remove_leftovers(loaded, self._project.get_entry(entry.id).builder)
        directories = self._directory, self._directory / sidecar_files.CLASSES_FILE.parent
        if self._get_lock_path("project").exists() or any(map(find_temporary_files, directories)):
            with hold_lock(self._get_lock_path("project")):
                for path in (self._path, self._directory / sidecar_files.CLASSES_FILE):
                    remove_temporary_files(path.parent, glob.escape(path.name))
                if not any(
                    project_entry.has_result_metadata for project_entry in self._project.list_entries()
                ):
                    sidecar_files.remove_added_classes(self._directory)

    def results_root(self, entry: Entry) -> Path:
        return self._directory / RESULTS_FOLDER

    def diagnose(self, entries: Sequence[Entry]) -> Iterator[Finding]:
        from integration.qupath import diagnosis

        project_entries = [self._project.get_entry(entry.id) for entry in entries]
        yield from diagnosis.diagnose_slide_files(project_entries, self._find_slide_file)
        yield from diagnosis.diagnose_data_files(self._directory, project_entries, self._qupath)

    def close(self) -> None:
        self._loaded = None
        self._qupath.close()
        while self._omero_repositories:
            self._omero_repositories.popitem()[1].close()

    def _build_entry(self, project_entry: ProjectEntry) -> Entry:
        try:
            image = parse_builder(project_entry.builder)
            sources = [
                locations.parse_omero_link(uri) or get_file_signature(self._find_slide_file(uri))
                for uri in image.uris
            ]
            image_state: object = image, image.viewpoint, image.scale, sources
        except (SlidegradeError, OSError):
            image_state = None  # the error is reported when the slide is used
        try:
            data_signature: object = get_file_signature(
                EntryDirectory(self._directory, project_entry.id).data
            )
        except OSError as error:
            data_signature = error.errno
        revision = compute_digest(
            project_entry.name,
            sorted(project_entry.metadata.items()),
            sorted(project_entry.tags),
            data_signature,
            image_state,
        )
        uri = f"{self._path.as_uri()}#{project_entry.id}"
        return Entry(
            project_entry.id, uri, project_entry.name, revision, project_entry.metadata, project_entry.tags
        )

    def _get_lock_path(self, subject: str) -> Path:
        return self._directory / f".slidegrade-{subject}.lock"

    def _find_slide_file(self, uri: str) -> Path:
        if not locations.is_file(uri):
            scheme = urlsplit(uri).scheme
            raise RefusedError(f"This entry's image is at a '{scheme}:' address, not in a file or in OMERO")
        return locations.find_file(uri, self._path, self._project.saved_uri, self.access.path_map)

    def _open_in_qupath(self, entry: Entry, image: Image, refusal: str) -> Slide:
        from integration.qupath.installed.pixels import open_in_qupath

        try:
            return open_in_qupath(self._qupath, image, self._find_slide_file)
        except QuPathUnavailableError as error:
            reason = f"{refusal}. slidegrade could read it through QuPath. {error}"
        except QuPathError as error:
            reason = f"{refusal}. QuPath {self._qupath.version} cannot open it either: {error}"
        # RefusedError would remove a valid result that another machine computed from the same pixels.
        graded_fingerprints = {record.origin.fingerprint for record in self.read(entry).records.values()}
        has_result = graded_fingerprints and self.fingerprint(entry) in graded_fingerprints
        raise (FailedError if has_result else RefusedError)(reason)

    def _find_omero_entry(self, image: Image) -> tuple[Repository, Entry] | None:
        link = locations.parse_omero_link(image.uris[0])
        if link is None:
            return None
        web_host, image_id = link
        server = locations.get_omero_server(web_host, self.access.omero_servers)
        try:
            if server not in self._omero_repositories:
                # A batch must not stop at a password prompt.
                access = replace(self.access, interactive=False)
                self._omero_repositories[server] = targets.connect(
                    f"omero://{server}/Image:{image_id}", access
                )
            return self._omero_repositories[server], self._omero_repositories[server].entry(str(image_id))
        except UsageError as error:
            # FailedError affects only this entry, whereas UsageError would stop the batch.
            raise FailedError(str(error)) from error

    def _read_snapshot(self, entry_id: str, *, compare_bytes: bool) -> tuple[Snapshot, LoadedDataFile | None]:
        """Return the snapshot and its data file. An unreadable file is reported in the snapshot, and gives None."""
        project_entry = self._project.get_entry(entry_id)
        directory = EntryDirectory(self._directory, entry_id)
        base = Snapshot(metadata=project_entry.metadata, tags=project_entry.tags, supports_kept_tags=True)
        # A job reads an entry and then updates it, and indexing is most of the cost of both.
        if self._loaded and not directory.is_unchanged(self._loaded, compare_bytes=compare_bytes):
            self._loaded = None
        try:
            loaded = self._loaded = self._loaded or directory.load_data_file(project_entry.builder)
            stored = loaded.stored
            annotations = tuple(a for a in stored.annotations.values() if not a.geometry.is_empty)
            errors = tuple(f"{directory.data} {cause}" for cause in dict.fromkeys(stored.shape_errors))
            records = stored.records
            overwritten_models = directory.list_marker_models().difference(records)
            snapshot = replace(
                base, annotations=annotations, records=records, untidy=overwritten_models, faults=errors
            )
            return snapshot, loaded
        except StreamError as error:
            directory.require_no_save_in_progress()
            return replace(base, faults=(f"{directory.data} {error}",)), None

    def _build_unmodified_error(self, entry: Entry, change: Change, cause: str) -> FailedError:
        regions = self.get_result_directory(entry, change.model) / REGIONS_FILE
        advice = f" To see the regions in QuPath, import {regions}" if change.record else ""
        return FailedError(f"{cause}. The file was not modified.{advice}")

    def _update_project_file(self, entry_id: str, change: Change) -> None:
        sidecar_files.add_classes(self._directory, {added.class_name: added.colour for added in change.add})
        self._project.invalidate_cache()
        project_entry = self._project.get_entry(entry_id)
        kept_metadata = {
            key: value
            for key, value in project_entry.metadata.items()
            if key in change.metadata or not key.startswith(key_prefix(change.model))
        }
        kept_tags = {change.tag, *change.kept_tags}
        tags = [
            tag
            for tag in project_entry.tags
            if tag in kept_tags or not tag.startswith(tag_prefix(change.model))
        ]
        if change.tag and change.tag not in tags:
            tags.append(change.tag)
        self._project.update_entry(project_entry, kept_metadata | dict(change.metadata), tags)
        if not change.metadata and not any(
            entry.has_result_metadata for entry in self._project.list_entries()
        ):
            sidecar_files.remove_added_classes(self._directory)
