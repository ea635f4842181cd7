"""The saved lists of test patients, which protect their slides through any target and after a move.

`test-patients.txt` has a name on each line. `test-slides.json` beside it has the pixel hashes of those patients'
slides, which identify them where a target names its patients differently.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from grading.errors import UsageError
from grading.files.atomic import write_atomically
from grading.files.permissions import create_directory
from integration.primitives.cell_values import normalise_number
from integration.primitives.names import normalise_name
from integration.primitives.text_files import read_text
from integration.repository import RESULTS_FOLDER

_MAX_LIST_BYTES = 64 * 2**20
LIST_FILE = "test-patients.txt"
HASHES_FILE = "test-slides.json"
_HEADER = "# slidegrade test patients, format 1: one on each line. They are left out of every training.\n"
_COMMENT_OR_HEADING = r"#(?!\S*\d\S*$).*|patients?[ _]*(id)?"  # `#12` is a name


def normalise_patient(name: str) -> str:
    """Normalise `name` for comparison. 007 equals 7, because spreadsheets drop leading zeros."""
    return normalise_number(normalise_name(name))


class _HoldoutHashes(BaseModel):
    format_version: Literal[1] = 1
    # A patient's hashes apply while the list names that patient. Hashes that map to None always apply.
    patients_by_hash: dict[str, str | None] = {}


@dataclass(frozen=True)
class Holdout:
    """The test patients and pixel hashes stored in one results directory, with normalised names."""

    directory: Path
    patients: frozenset[str]
    patients_by_hash: Mapping[str, str | None]

    @classmethod
    def load(cls, directory: Path, known_patients: Collection[str]) -> Self:
        list_path, hashes_path = directory / LIST_FILE, directory / HASHES_FILE
        try:
            names = read_patients(list_path, known_patients) if list_path.exists() else []
            stored = (
                _HoldoutHashes.model_validate_json(hashes_path.read_bytes())
                if hashes_path.exists()
                else _HoldoutHashes()
            )
        except (OSError, ValidationError) as error:
            raise UsageError(f"The test patients in {directory} cannot be read: {error}") from error
        patients = frozenset(map(normalise_patient, names))
        hashes = {
            key: name for key, name in stored.patients_by_hash.items() if name is None or name in patients
        }
        return cls(directory, patients, hashes)

    def add_patients(self, names: Collection[str], patients_by_hash: Mapping[str, str | None]) -> None:
        """Append new names and hashes, preserving existing lines and comments. Raises `OSError`."""
        if new_names := sorted(name for name in names if normalise_patient(name) not in self.patients):
            path = self.directory / LIST_FILE
            lines = (read_text(path, _MAX_LIST_BYTES) if path.exists() else _HEADER).splitlines()
            create_directory(self.directory)
            write_atomically(path, "".join(f"{line}\n" for line in (*lines, *new_names)).encode())
        if patients_by_hash.keys() - self.patients_by_hash.keys():
            hashes = _HoldoutHashes(patients_by_hash={**patients_by_hash, **self.patients_by_hash})
            create_directory(self.directory)
            write_atomically(self.directory / HASHES_FILE, hashes.model_dump_json(indent=1).encode())


def read_patients(path: Path, known_patients: Collection[str]) -> list[str]:
    """Return the names in `path`. A line that is in `known_patients` is never a comment or heading."""
    lines = read_text(path, _MAX_LIST_BYTES).splitlines()
    names = (
        line.strip()
        if normalise_patient(line) in known_patients
        else line.strip().strip(",;").strip().strip('"')
        for line in lines
    )
    return [
        name
        for name in names
        if name
        and (
            normalise_patient(name) in known_patients
            or not re.fullmatch(_COMMENT_OR_HEADING, name, re.IGNORECASE)
        )
    ]


def read_new_patients(path: Path, known_patients: Collection[str]) -> list[str]:
    """Return the names in the `--test-patients` file. Raise `UsageError` for a name that matches no slide."""
    names = read_patients(path, known_patients)
    if unknown := [name for name in names if normalise_patient(name) not in known_patients]:
        raise UsageError(f"{path} names patients who are on no slide: {', '.join(map(repr, unknown[:5]))}")
    if not names:
        raise UsageError(f"{path} names no patient. Put one on each line.")
    return names


def find_holdout_directories(results_roots: Iterable[Path], target_directories: Iterable[Path]) -> set[Path]:
    """Return the results directories with a list: at or above `results_roots`, or below `target_directories`."""
    candidates = set()
    for root in results_roots:
        server = [root.name] if root.parent.name == RESULTS_FOLDER else []
        candidates |= {root, *(parent.joinpath(RESULTS_FOLDER, *server) for parent in root.parents)}
    for target in target_directories:
        for parent, subdirectories, _ in target.walk():
            if RESULTS_FOLDER in subdirectories:
                subdirectories.remove(RESULTS_FOLDER)
                candidates.add(parent / RESULTS_FOLDER)
    # Unlike Path.exists in Python 3.12, os.access does not raise in another user's private directory.
    return {
        path
        for path in candidates
        if any(os.access(path / name, os.F_OK) for name in (LIST_FILE, HASHES_FILE))
    }
