"""Expands `~` in the paths and targets that the Python API receives, as a shell does for a command."""

import os.path
from pathlib import Path

from grading.arguments import to_strings


def expand_path(path: str | Path) -> Path:
    """Return `path` with a leading `~` or `~USER` replaced by that home directory."""
    return Path(_expand_user(str(path)))


def expand_targets(targets: object) -> list[str]:
    """Return one target or an iterable of targets as a list, with `~` expanded. An address is unchanged."""
    return [_expand_user(target) for target in to_strings(targets, "targets")]


def _expand_user(text: str) -> str:
    # `Path.expanduser` would collapse the `//` of an address, and raises for a file named `~scan.tif`.
    return os.path.expanduser(text)  # noqa: PTH111
