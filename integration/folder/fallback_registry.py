"""Records, for the current user, where a server stored the results of read-only slide directories."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_data_path

from grading.files.atomic import write_atomically
from grading.files.permissions import WRITER_ONLY
from integration.access import FALLBACK_MARKER_FILE
from integration.repository import compute_digest


def register_fallback(slide_directory: Path, results_root: Path) -> None:
    """Record that `results_root` has results of `slide_directory`. A service may have no home directory."""
    paths = [str(slide_directory), str(results_root.absolute())]
    with suppress(OSError, RuntimeError):
        if not (path := _get_registry_directory() / f"{compute_digest(paths)}.json").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(paths).encode(), WRITER_ONLY)


def find_fallback(targets: Sequence[str]) -> Path | None:
    """Return the most recently registered results root with slides of `targets`, if it still exists."""
    target_paths = (Path(target) for target in targets if "://" not in target)
    directories = {(path if os.path.isdir(path) else path.parent).resolve() for path in target_paths}  # noqa: PTH112
    candidates = []
    with suppress(OSError, RuntimeError):
        for path in _get_registry_directory().glob("*.json"):
            with suppress(OSError, ValueError, TypeError):
                slide_directory, results_root = map(Path, json.loads(path.read_bytes()))
                is_in_targets = not directories.isdisjoint((slide_directory, *slide_directory.parents))
                if is_in_targets and (results_root / FALLBACK_MARKER_FILE).exists():
                    candidates.append((path.stat().st_mtime, results_root))
    return max(candidates)[1] if candidates else None


def _get_registry_directory() -> Path:
    return user_data_path("slidegrade") / "result-locations"
