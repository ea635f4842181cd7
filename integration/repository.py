"""The protocol between the slide job and the systems that store slides.

A repository only stores and returns data. `integration.jobs.writeback` decides what to add, keep and remove, and
passes that as a `Change`.
"""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

import shapely
from shapely.geometry.base import BaseGeometry

from grading.errors import SlidegradeError
from grading.files.permissions import WRITER_ONLY, Readers
from grading.slide import Slide, Spacing
from integration.access import Access
from integration.marks import Mark, hash_contents
from integration.record import RunRecord

RESULTS_FOLDER = "slidegrade-results"
REGIONS_FILE = "regions.geojson"  # in a result directory


def key_prefix(model: str) -> str:
    """Return the prefix of every metadata key that is written for `model`."""
    return f"slidegrade.{model}."


def tag_prefix(model: str) -> str:
    """Return the prefix of every tag that is written for `model`."""
    return f"slidegrade {model} "


def compute_digest(*parts: object) -> str:
    """Return a hash of the `repr` of `parts`, for revisions and fingerprints."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def get_pixel_hash(fingerprint: str) -> str:
    """Return the part of `fingerprint` that is the same for one file in any repository."""
    return fingerprint.partition("@")[0]


@dataclass(frozen=True)
class Entry:
    """A listed slide. Listing reads no pixels, and an error of one slide is raised only when it is used."""

    id: str  # the argument of `Repository.entry`; unchanged when the repository moves
    uri: str  # unique among all repositories, and free of secrets
    name: str
    revision: str  # cheap, and changes with the pixels, annotations, metadata, tags or our result
    metadata: Mapping[str, str] = field(default_factory=dict)  # including slidegrade's
    tags: tuple[str, ...] = ()  # including slidegrade's
    owner: str | None = None
    link: str | None = None  # opens the slide in a viewer
    fault: str | None = None  # why its metadata or tags, which may include "do-not-grade", cannot be read


@dataclass(frozen=True)
class RelatedSlide:
    """A slide that may share a patient with a target's slides, although the target may not list it."""

    name: str
    reason: str  # why an export that does not list it has no figures for it
    metadata: Mapping[str, str] | None  # None if it cannot be read: the slide may then be any patient's
    uri: str | None = None  # None if no image was found
    is_in_target: bool = False  # the target would list it if it could be found


@dataclass(frozen=True)
class Annotation:
    """A person's shape or a prediction, in full-resolution pixels. Points and lines are included."""

    id: str
    geometry: BaseGeometry  # valid
    class_name: str | None = None
    name: str | None = None
    author: str | None = None
    modified: datetime | None = None
    mark: Mark | None = None  # set if it was written as a prediction
    edited: bool = False  # the mark's hash no longer matches, so it belongs to a person
    removable: bool = True  # this login may delete it

    @property
    def is_prediction(self) -> bool:
        return self.mark is not None and not self.edited


@dataclass(frozen=True)
class Authorship:
    """Who wrote a metadata value or tag, and when."""

    author: str | None
    modified: datetime | None


@dataclass(frozen=True)
class Snapshot:
    """Everything that a repository stores about one slide, except pixels, cells and tiles."""

    annotations: tuple[Annotation, ...] = ()
    records: Mapping[str, RunRecord] = field(default_factory=dict)  # the newest, by model
    metadata: Mapping[str, str] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    authorship: Mapping[str, Authorship] = field(default_factory=dict)  # by metadata key or tag, where known
    # Models with leftovers of an interrupted write that only the repository can see, such as two records.
    untidy: frozenset[str] = frozenset()
    # Annotations that could not be read. Grading continues; anything that needs the annotations fails.
    faults: tuple[str, ...] = ()
    # Names of files that may hold annotations in an unsupported format. Training and evaluation report them.
    unsupported_files: tuple[str, ...] = ()
    # Metadata keys and tags that are stored apart from any result, so that `update` never changes them.
    protected: frozenset[str] = frozenset()
    supports_kept_tags: bool = False  # `update` honours `Change.kept_tags`
    # By model. A repository passes every stored record as `records`, and the tombstones among them move here.
    tombstones: Mapping[str, RunRecord] = field(default_factory=dict)

    def __post_init__(self) -> None:
        stored = self.get_stored_records().items()
        for name, is_tombstone in (("records", False), ("tombstones", True)):
            selected = {model: record for model, record in stored if record.is_tombstone == is_tombstone}
            object.__setattr__(self, name, selected)

    def get_stored_records(self) -> dict[str, RunRecord]:
        """Return the records and tombstones, by model."""
        return {**self.tombstones, **self.records}

    def get_outlines(self, class_name: str | None) -> dict[str, Annotation]:
        """Return people's unmarked outlines of exactly `class_name`, by `content_hash`."""
        if class_name not in self._hashed_outlines:
            outlines = [a for a in self.annotations if a.class_name == class_name and a.mark is None]
            geometries = [outline.geometry for outline in outlines]
            rows = zip(hash_contents(geometries), outlines, shapely.area(geometries).tolist(), strict=True)
            self._hashed_outlines[class_name] = {key: outline for key, outline, area in rows if area > 0}
        return self._hashed_outlines[class_name]

    @cached_property
    def _hashed_outlines(self) -> dict[str | None, dict[str, Annotation]]:
        return {}


VerdictTest = Callable[[Snapshot, RunRecord], bool]


@dataclass(frozen=True)
class Prediction:
    """A region to write. The repository marks it with the change's model and run, and this id."""

    id: str
    geometry: BaseGeometry  # a valid polygon or multipolygon on whole pixels
    class_name: str
    colour: tuple[int, int, int]
    measurements: Mapping[str, float]


@dataclass(frozen=True)
class TileMeasurement:
    """One tile and its class probabilities."""

    box: tuple[int, int, int, int]  # x, y, width, height
    measurements: Mapping[str, float]


@dataclass(frozen=True)
class Change:
    """The target state of one model's result on one slide.

    Where this takes several steps, the order is: add regions, store the record, metadata and tag, then remove
    what is old. Without a record, the stored record goes first. A region that is missing beside its record
    then always means that a person deleted it.

    `metadata` and `tag` include what a person wrote under the model's prefixes, also when `record` is None.
    """

    model: str
    record: RunRecord | None  # None removes the record, attachments and tiles
    add: tuple[Prediction, ...] = ()
    remove: tuple[str, ...] = ()  # ids of untouched predictions; a person's objects under them stay
    metadata: Mapping[str, str] = field(default_factory=dict)  # replaces all keys with `key_prefix(model)`
    tag: str | None = None  # replaces all tags with `tag_prefix(model)`
    attachments: tuple[Path, ...] = ()  # if any, they replace the model's earlier ones
    tiles: Callable[[], Iterator[TileMeasurement]] | None = None  # tiles of any other run are removed
    kept_tags: tuple[str, ...] = ()  # a person's tags with `tag_prefix(model)`, which stay beside `tag`


@dataclass(frozen=True)
class Finding:
    """One line of `slidegrade doctor`. The `detail` of a problem says how to fix it."""

    level: Literal["ok", "note", "problem"]
    subject: str
    detail: str


class Repository(ABC):
    """The base class of repository plugins.

    Raise RefusedError or FailedError for one slide, and UsageError for an invalid target or login.

    Args:
        access: The connection settings of this call.
    """

    # True if `regions.geojson` in the result directory is where this repository keeps its regions.
    owns_regions_file: ClassVar[bool] = False

    def __init__(self, access: Access) -> None:
        self.access = access

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Yield each of the target's slides once, in a stable order."""

    @abstractmethod
    def entry(self, entry_id: str) -> Entry:
        """Return the current state of one slide.

        Args:
            entry_id: An `Entry.id`.
        """

    @abstractmethod
    def fingerprint(self, entry: Entry) -> str:
        """Return a hash of the pixels, followed by "@" and the repository's pixel size if it has one.

        Args:
            entry: A slide from `entries` or `entry`.
        """

    @abstractmethod
    def open(self, entry: Entry) -> Slide:
        """Open the pixels, in the annotations' coordinates. The repository's pixel size overrides the file's.

        Args:
            entry: A slide from `entries` or `entry`.
        """

    @abstractmethod
    def read(self, entry: Entry) -> Snapshot:
        """Return the slide's stored data. It may be as old as the listing, so that slides can be fetched in pages.

        Args:
            entry: A slide from `entries` or `entry`.
        """

    @abstractmethod
    def update(self, entry: Entry, decide: Callable[[Snapshot], Change | None]) -> Sequence[str]:
        """Read the slide again, under a lock if there is one, and apply a change.

        Args:
            entry: A slide from `entries` or `entry`.
            decide: Receives the current snapshot and returns the change, or None for no change.

        Returns:
            Notes for the user, such as on objects that this login may not remove.
        """

    @abstractmethod
    def results_root(self, entry: Entry) -> Path:
        """Return the root of `entry`'s result directories when `--out` is not given."""

    def read_header_spacing(self, entry: Entry) -> Spacing | None:
        """Return the pixel size if it can change while `fingerprint` does not, as in a large file's header."""
        try:
            with self.open(entry) as slide:
                return slide.spacing
        except SlidegradeError:
            return None  # reported if the pixels are needed

    def adopt_results(self, entry: Entry, fingerprint: str, has_verdicts: VerdictTest) -> bool:
        """Take over the results that this scan had under another name, and return whether the slide's changed.

        Only a repository that stores results by slide name needs this. `has_verdicts` tests annotations
        that were left behind under the former name.
        """
        return False

    def read_renamed(self, entry: Entry, has_verdicts: VerdictTest) -> Snapshot | None:
        """Return what `read` would after `adopt_results`, without writing. None if there is nothing to adopt."""
        return None

    def get_slide_paths(self, entry: Entry) -> list[Path]:
        """Return the slide files that `entry` shows, where they are local. By default, the one that `uri` names."""
        from urllib.request import url2pathname  # slow to import

        parts = urlsplit(entry.uri)
        return [Path(url2pathname(parts.path))] if parts.scheme == "file" and not parts.fragment else []

    def get_readers(self, entry: Entry) -> Readers:
        """Return the local users who may read `entry`, and so its result files. By default, only the current user."""
        return WRITER_ONLY

    def remove_leftovers(self, entry: Entry) -> None:  # noqa: B027
        """Remove the lock, temporary and backup files that a killed `update` of `entry` left. Optional."""

    def check_writable(self, entry: Entry) -> None:  # noqa: B027
        """Raise FailedError if `update` of `entry` is certain to fail. Called before inference. Optional."""

    def publish_table(self, model: str, table: Path | None) -> None:  # noqa: B027
        """Attach the CSV `table` to the target in place of `model`'s previous one; None removes it. Optional."""

    def find_related_slides(self) -> Mapping[str, Sequence[RelatedSlide]]:
        """Return the slides that a patient's row in `export` must account for besides `entries`. Optional.

        Each key identifies a container, such as a directory, so that targets in one container count it once.
        """
        return {}

    def share_cache(self, cache: dict[object, Any]) -> None:  # noqa: B027
        """Receive a dict that all repositories of one call share, before `entries` is called. Optional."""

    def diagnose(self, entries: Sequence[Entry]) -> Iterator[Finding]:
        """Yield `doctor`'s findings on this repository and its `entries`, without changing anything. Optional."""
        yield from ()

    def close(self) -> None:  # noqa: B027
        """Complete pending writes and close connections."""

    def get_result_directory(self, entry: Entry, model: str) -> Path:
        """Return the result directory of `model` for `entry`."""
        root, identity = (
            (self.access.out, entry.uri) if self.access.out else (self.results_root(entry), entry.id)
        )
        return root / model / build_directory_name(entry.name, identity)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class RepositoryPlugin:
    """The object that an entry point in `slidegrade.repositories` names. Importing it must be fast.

    Args:
        accepts: Returns whether a target string belongs to this plugin.
        connect: Opens a target with the given `Access`.
        is_fallback: Whether the plugin is tried only after all others.
    """

    accepts: Callable[[str], bool]
    connect: Callable[[str, Access], Repository]
    is_fallback: bool = False  # asked only when no other plugin accepts the target


def build_directory_name(name: str, identity: str) -> str:
    """Return a readable, portable directory name that differs for two slides with the same `name`."""
    readable = re.sub(r"[^\w-]+", "_", re.split(r"[/\\]", name)[-1]).strip("_-")[:48] or "slide"
    return f"{readable}-{hashlib.sha256(identity.encode(errors='replace')).hexdigest()[:8]}"
