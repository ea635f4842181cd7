"""Validates the output directory of a new bundle, and moves the bundle there atomically."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import TypeAdapter, ValidationError

from grading.bundles.bundle import MANIFEST_FILE, Bundle, load_bundle, read_manifest
from grading.bundles.manifest import ModelName
from grading.errors import BundleError, UsageError
from grading.files.acl import Acl
from grading.files.atomic import exchange_directories
from grading.files.ownership import find_unused_variant
from grading.files.permissions import copy_extended_attributes, create_directory, is_read_only
from grading.files.user_paths import expand_path
from grading.training.export.local_paths import remove_local_paths
from grading.training.export.model_card import CARD_FILE

_log = logging.getLogger(__name__)


def resolve_destination(out: str | Path, model_name: str | None) -> tuple[Path, str]:
    """Return the absolute output directory and the model name. Raise `UsageError` if either is unusable."""
    directory = expand_path(out).resolve()
    name = model_name or directory.name
    try:
        TypeAdapter(ModelName).validate_python(name)
    except ValidationError as error:
        raise UsageError(
            f"'{name}' cannot name a model: use up to 64 letters, digits, - and _ in --out, or give --model-name"
        ) from error
    _list_bundle_files(directory)
    return directory, name


@contextmanager
def open_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory on the same file system as `output_directory`."""
    create_directory(output_directory.parent)
    with TemporaryDirectory(prefix=".slidegrade-", dir=output_directory.parent) as temporary_directory:
        yield Path(temporary_directory)


def move_bundle(staging_directory: Path, output_directory: Path) -> Bundle:
    """Move the staged files to `output_directory` atomically, and return the bundle.

    An existing bundle is kept as `OUT.previous`. Other files in `output_directory` stay there.
    """
    remove_local_paths(staging_directory)
    previous_names, paths = _list_bundle_files(output_directory), list(staging_directory.iterdir())
    (staged := staging_directory / ".staged").mkdir()
    if output_directory.exists():
        _copy_permissions(output_directory, staged)
    for path in paths:
        # safetensors creates files with mode 0600, but a server may run under another account.
        _copy_permissions((output_directory if previous_names else staging_directory) / MANIFEST_FILE, path)
    for path in paths:
        path.rename(staged / path.name)
    if not previous_names:
        if output_directory.exists():
            output_directory.rmdir()
        return load_bundle(staged.rename(output_directory))
    previous = staged.rename(find_unused_variant(output_directory, "previous"))
    exchange_directories(previous, output_directory)
    for path in list(previous.iterdir()):
        if path.name not in previous_names and not (output_directory / path.name).exists():
            shutil.move(path, output_directory / path.name)
    _log.warning("The earlier model and its card are kept in %s", previous)
    return load_bundle(output_directory)


def _list_bundle_files(directory: Path) -> set[str]:
    """Return the file names of the bundle in `directory`. Raise `UsageError` if it must not be replaced."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return set()
    advice = "Give a new or empty directory as --out."
    try:
        names = {MANIFEST_FILE, CARD_FILE, *read_manifest(directory / MANIFEST_FILE).checksums}
    except BundleError as error:
        raise UsageError(f"{directory} holds something other than a model. {advice}") from error
    for path in (directory, *(directory / name for name in sorted(names))):
        if is_read_only(path):
            raise UsageError(f"{path} is read-only, so the model is not replaced. {advice}")
    return names


def _copy_permissions(source: Path, target: Path) -> None:
    copy_extended_attributes(source, target)
    Acl.read(source).write(target)
