"""The reader for OME-Zarr. Listing and fingerprinting use the JSON metadata only, and do not import zarr."""

import json
import os
from pathlib import Path
from typing import Any

from grading.readers.plugin import Reader, Request
from grading.readers.read_errors import MAX_METADATA_BYTES
from grading.slide import Slide

OME_XML_FILE = "OME/METADATA.ome.xml"
METADATA_NAMES = ("zarr.json", ".zattrs", ".zgroup", ".zarray")

_ROOT_KEYS = ("multiscales", "bioformats2raw.layout", "plate")
_SAMPLED_CHUNK_COUNT = 16  # for each sampled level
_MAX_DEPTH = 8


def find_store(path: Path) -> Path | None:
    """Return the OME-Zarr directory that `path` is, or whose metadata file it is, as in a QuPath entry."""
    if path.name in METADATA_NAMES:
        path = path.parent
    elif path.match(OME_XML_FILE):
        path = path.parent.parent
    if not path.is_dir():
        return None
    try:
        is_store = path.suffix.lower() == ".zarr" or any(map(read_attributes(path).__contains__, _ROOT_KEYS))
    except (OSError, ValueError):
        return None
    return path if is_store else None


def read_attributes(group: Path) -> dict[str, Any]:
    """Return the OME attributes of a Zarr 2 or Zarr 3 group. Raises ValueError for invalid metadata."""
    for name, keys in (("zarr.json", ("attributes", "ome")), (".zattrs", ("ome",))):
        if (group / name).is_file():
            with (group / name).open("rb") as file:
                content = file.read(MAX_METADATA_BYTES)
            try:
                attributes = json.loads(content)
                for key in keys:
                    attributes = attributes.get(key, attributes)
                return dict(attributes.items())
            except (AttributeError, RecursionError, ValueError) as error:
                raise ValueError(
                    f"{name} is not a JSON object of at most {MAX_METADATA_BYTES:,} bytes"
                ) from error
    return {}


def list_series(store: Path) -> list[Path]:
    """Return the image groups of `store` in Bio-Formats' order. A `labels` group is not among them."""
    if "multiscales" in read_attributes(store):
        return [store]
    if names := read_attributes(store / "OME").get("series"):
        return [resolve_member(store, name) for name in names]
    groups: list[Path] = []
    while (group := store / str(len(groups))).is_dir():
        groups.append(group)
    return groups


def resolve_member(group: Path, name: str) -> Path:
    """Return the path of the member `name`. Raises ValueError if it is outside `group`."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise ValueError(f"the path '{name}' is outside the store")
    return group / name


def sample_files(store: Path) -> list[Path]:
    """Return the metadata files and a bounded sample of the chunks of each image's first and last level."""
    files = [store / OME_XML_FILE, *(store / name for name in METADATA_NAMES)]
    try:
        for group in list_series(store):
            files += (group / name for name in METADATA_NAMES)
            datasets = read_attributes(group)["multiscales"][0]["datasets"]
            arrays = [resolve_member(group, dataset["path"]) for dataset in datasets]
            files += (array / name for array in arrays for name in METADATA_NAMES)
            for array in dict.fromkeys((arrays[0], arrays[-1])):
                files += _sample_chunks(array, _SAMPLED_CHUNK_COUNT, 0)
    except (LookupError, TypeError, ValueError):
        pass  # invalid metadata is reported when the slide is opened
    return [file for file in dict.fromkeys(files) if file.is_file()]


def _sample_chunks(path: Path, count: int, depth: int) -> list[Path]:
    """Return about `count` evenly spaced chunk files, and list only the directories that lead to them.

    The positions depend on the number of entries, so the sample changes while a store is being copied.
    """
    if not path.is_dir() or depth > _MAX_DEPTH:
        return [path]
    names = [name for name in os.listdir(path) if name == "c" or name.lstrip("c.")[:1].isdigit()]  # noqa: PTH208
    names.sort()
    step_count = min(len(names), count)
    indices = {(2 * step + 1) * len(names) // (2 * step_count) for step in range(step_count)}
    count_per_entry = max(1, count // max(1, step_count))
    files = [
        file
        for index in sorted(indices)
        for file in _sample_chunks(path / names[index], count_per_entry, depth + 1)
    ]
    # A copy in name order writes the last entry last.
    return files + (_sample_chunks(path / names[-1], 0, depth + 1) if names else [])


def _open_store(path: Path, request: Request) -> Slide | None:
    if (store := find_store(path)) is None:
        return None
    from grading.readers.zarr.layout import open_zarr

    return open_zarr(store, request.series)


reader = Reader((".zarr",), _open_store, priority=-4)
