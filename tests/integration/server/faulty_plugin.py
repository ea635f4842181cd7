"""A directory repository, faulty://DIRECTORY, that injects the failure in each slide's name and logs each open."""

import os
import time
from dataclasses import replace
from pathlib import Path

from grading.errors import FailedError
from integration.folder.repository import DirectoryRepository
from integration.repository import RepositoryPlugin


def read_open_log(directory):
    """Return the slide name and process ID of each `open` call."""
    log_file = Path(directory, "opened.log")
    lines = log_file.read_text().splitlines() if log_file.exists() else []
    return [(name, int(pid)) for name, pid in (line.rsplit(" ", 1) for line in lines)]


class FaultyRepository(DirectoryRepository):
    def __init__(self, target, access):
        self.directory = Path(target.removeprefix("faulty://"))
        super().__init__(str(self.directory), access)

    def open(self, entry):
        with (self.directory / "opened.log").open("a") as log_file:
            log_file.write(f"{entry.name} {os.getpid()}\n")
        if "crash" in entry.name:
            os._exit(70)
        if (
            "flaky" in entry.name
            and [name for name, _ in read_open_log(self.directory)].count(entry.name) < 3
        ):
            raise FailedError("The share is busy")
        while "blocked" in entry.name and not (self.directory / "unblock").exists():
            time.sleep(0.02)
        return super().open(entry)

    def read(self, entry):
        is_unreadable = (self.directory / "unreadable").exists()
        snapshot = super().read(entry)
        return replace(snapshot, faults=("The share is busy",)) if is_unreadable else snapshot

    def update(self, entry, decide):
        notes, path = super().update(entry, decide), self.directory / entry.name
        if path.with_suffix(".next").exists():
            path.with_suffix(".next").replace(path)
        return notes


plugin = RepositoryPlugin(lambda target: target.startswith("faulty://"), FaultyRepository)
