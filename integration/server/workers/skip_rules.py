"""Rules that exclude slides from sweeps: skip tags, and predictions that a user removed."""

from collections.abc import Sequence
from functools import lru_cache

from grading.errors import FailedError
from integration.primitives.names import normalise_name
from integration.repository import Entry, Repository, get_pixel_hash
from integration.results.directory import RESULT_FILE, WITHDRAWN_FILE, read_stored_record
from integration.results.metadata import read_stored_metadata
from integration.server.queue.records import SlideIndexEntry
from integration.targets import get_metadata_value

REMOVED_REASON = "Left out, because a person removed its predictions"
# `clean` keeps unknown files, so this marker without result.json distinguishes removal from a lost directory.
SWEEP_MARKER_FILE = ".swept"
_FALSE_VALUES = ("no", "false", "0")


def get_tag_skip_reason(entry: Entry, skip_tags: Sequence[str]) -> str | None:
    """Return the reason why `skip_tags` exclude `entry`, or None.

    Matching ignores case, spaces, hyphens and underscores. Metadata keys match too, for QuPath without tags.
    """
    if skip_tags and entry.fault:
        return f"Left out while its tags cannot be read: {entry.fault}"
    for skip_tag in skip_tags:
        keys = (key for key in entry.metadata if _normalise_tag(key) == _normalise_tag(skip_tag))
        is_set = any(
            normalise_name(get_metadata_value(entry.metadata, key) or "no") not in _FALSE_VALUES
            for key in keys
        )
        if is_set or any(_normalise_tag(tag) == _normalise_tag(skip_tag) for tag in entry.tags):
            return f"Left out by the tag {skip_tag}"
    return None


def was_removed(repository: Repository, entry: Entry, model: str, previous: SlideIndexEntry) -> bool:
    """Return whether a user removed the result of `model` that `previous` records.

    Deliberate removal deletes the record, the metadata and the tags; accidental loss leaves some of them.
    Raises FailedError if unreadable annotations make the two indistinguishable.
    """
    if not previous.stored_result and previous.hold != "removed":
        return False
    snapshot = repository.read(entry)
    if model in snapshot.records:
        return False
    if previous.hold == "removed":
        return True
    if model in snapshot.untidy:
        return False
    directory = repository.get_result_directory(entry, model)
    if (directory / WITHDRAWN_FILE).exists():
        return False
    if repository.owns_regions_file:
        return not (directory / RESULT_FILE).exists() and (directory / SWEEP_MARKER_FILE).exists()
    if read_stored_metadata(snapshot, model).has_result:
        return False
    record = read_stored_record(directory)
    if record and get_pixel_hash(record.origin.fingerprint) != get_pixel_hash(repository.fingerprint(entry)):
        return False  # the entry now refers to a different slide, as in a recreated project
    if snapshot.faults:
        raise FailedError(f"Its result is missing, and may have been removed: {'; '.join(snapshot.faults)}")
    return True


@lru_cache(maxsize=1024)
def _normalise_tag(name: str) -> str:
    return normalise_name(name).replace("-", "").replace("_", "")
