"""The fingerprint of a project entry: its pixels, its view of them, and its pixel size."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from grading.readers import list_files_recursively, slide_files, zarr
from integration.files import content_fingerprint
from integration.qupath.builders import Image
from integration.record import RunRecord
from integration.repository import compute_digest


def build_fingerprint(image: Image, source_fingerprint: str) -> str:
    """Return the fingerprint of `image`. One slide has the same part before the "@" in every repository."""
    pixel_hash, _, source_spacing = source_fingerprint.partition("@")
    view_hash = compute_digest(pixel_hash, image.viewpoint) if image.viewpoint else pixel_hash
    return f"{view_hash}@{compute_digest(source_spacing, image.scale)}"


def fingerprint_files(
    image: Image, paths: Sequence[Path], read_records: Callable[[], Iterable[RunRecord]]
) -> str:
    """Return the fingerprint of `image`, whose sources are `paths`.

    Version 1 hashed an OME-Zarr store by all files at the entry's path, not by a sample of its chunks. An entry
    keeps that fingerprint while a stored record has it, so that its result and verdicts remain valid.
    """

    def hash_files(list_files: Callable[[Path], list[Path]]) -> str:
        hashes = {path: content_fingerprint(*list_files(path)) for path in dict.fromkeys(paths)}
        return build_fingerprint(image, "".join(hashes[path] for path in paths))

    fingerprint = hash_files(slide_files)
    if not any(map(zarr.find_store, paths)):
        return fingerprint
    stored = {record.origin.fingerprint for record in read_records()}
    if not stored or fingerprint in stored:
        return fingerprint
    version_1 = hash_files(
        lambda path: (list_files_recursively if zarr.find_store(path) else slide_files)(path)
    )
    return version_1 if version_1 in stored else fingerprint
