"""Reads a slide's results and verdicts for commands that do not write."""

from integration.repository import Entry, Repository, Snapshot
from integration.review.verdicts import has_region_verdicts


def read_snapshot(repository: Repository, entry: Entry) -> Snapshot:
    """Return the snapshot of `entry`. If it has no result, include those of its scan under a former name."""
    snapshot = repository.read(entry)
    if snapshot.get_stored_records() or snapshot.faults:
        return snapshot
    return repository.read_renamed(entry, has_region_verdicts) or snapshot
