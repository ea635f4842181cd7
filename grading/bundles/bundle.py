"""A model bundle: a directory with a manifest and weights, and no executable code."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from grading import plugins
from grading.bundles.manifest import FORMAT_VERSION, NAME_PATTERN, Manifest, infer_rule_out_label
from grading.errors import BundleError, format_validation_errors
from grading.files.ownership import compute_sha256
from grading.files.user_paths import expand_path

MANIFEST_FILE = "manifest.json"
# Model cards and reports have no checksum, so they can be edited without changing any result.
_UNHASHED_SUFFIXES = {".json", ".md", ".html", ".txt"}
_DESCRIPTIVE_FIELDS = {"format_version", "name", "description", "licence", "training", "results", "checksums"}


@dataclass(frozen=True)
class Bundle:
    """A model on disk, as returned by `load_bundle`.

    Attributes:
        folder: The absolute path of the bundle's directory.
        manifest: The validated contents of `manifest.json`: classes, tiling, preprocessing and thresholds.
    """

    folder: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        """The model name, which prefixes its tags and metadata keys."""
        return self.manifest.name

    @cached_property
    def checksum(self) -> str:
        """A SHA-256 digest that identifies the weight files."""
        return hashlib.sha256(json.dumps(self.manifest.checksums, sort_keys=True).encode()).hexdigest()

    @cached_property
    def settings(self) -> dict[str, object]:
        """The manifest fields that affect a result. Defaults are omitted, so new fields keep old result keys."""
        settings = self.manifest.model_dump(mode="json", exclude=_DESCRIPTIVE_FIELDS, exclude_defaults=True)
        if self.manifest.format_version == 1:  # the migration must not change result keys
            settings["decision"].pop("rule_out_label", None)
        return settings

    def file(self, name: str) -> Path:
        """Return the path of a file that the manifest's checksums cover.

        Args:
            name: The file name within the bundle, such as `network.onnx`.

        Raises:
            BundleError: If the manifest does not list `name`.
        """
        if name not in self.manifest.checksums:
            raise BundleError(f"The model in {self.folder} has no {name}")
        return self.folder / name


def load_bundle(model: str | Path) -> Bundle:
    """Load a bundle's manifest and verify the checksums of its files. The network is not loaded.

    Args:
        model: The name of an installed model, or the path of a bundle directory. A leading `~` is expanded.
            An installed name takes precedence over a directory, unless `model` is a `Path`.

    Returns:
        The verified bundle.

    Raises:
        BundleError: If the model does not exist, its manifest is invalid, or a checksum does not match.

    Example:
        >>> import slidegrade
        >>> bundle = slidegrade.load_bundle("necrosis-starter")
        >>> bundle.name
        'necrosis-starter'
    """
    installed_names = plugins.list_names("models")
    location = plugins.load("models", model) if isinstance(model, str) and model in installed_names else model
    directory = expand_path(location)
    if not (directory / MANIFEST_FILE).is_file():
        raise BundleError(
            f"'{model}' is neither a directory with a {MANIFEST_FILE} "
            f"nor an installed model ({', '.join(installed_names)})"
        )
    manifest = read_manifest(directory / MANIFEST_FILE)
    for name, expected_checksum in manifest.checksums.items():
        path = directory / name
        if path.resolve().parent != directory.resolve():
            raise BundleError(f"{directory / MANIFEST_FILE} names '{name}', which is outside the bundle")
        if not path.is_file() or compute_sha256(path) != expected_checksum:
            raise BundleError(f"{path} is missing or fails its checksum. Copy the bundle again.")
    return Bundle(directory.resolve(), manifest)


def get_model_name(model: str | Path) -> str:
    """Return the name under which `model` stores results. A bare name needs no bundle, which may be deleted."""
    is_name = isinstance(model, str) and re.fullmatch(NAME_PATTERN, model)
    return str(model) if is_name and not Path(model, MANIFEST_FILE).is_file() else load_bundle(model).name


def seal_bundle(directory: Path, manifest: Manifest) -> Bundle:
    """Write `manifest` to `directory`, with the checksums of the weight files there, and return the bundle."""
    checksums = {
        path.name: compute_sha256(path)
        for path in sorted(directory.iterdir())
        if path.is_file() and path.suffix not in _UNHASHED_SUFFIXES
    }
    sealed = manifest.model_copy(update={"checksums": checksums, "format_version": FORMAT_VERSION})
    (directory / MANIFEST_FILE).write_text(sealed.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return Bundle(directory.resolve(), sealed)


def read_manifest(path: Path) -> Manifest:
    """Return the validated manifest at `path`, migrated to the current format. Raise BundleError if invalid."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise BundleError(f"{path} has format version {version}. Upgrade slidegrade to use it.")
        return _migrate_manifest(Manifest.model_validate(fields))
    except ValidationError as error:
        raise BundleError(
            f"{path} is not a valid manifest: {format_validation_errors(error.errors())}"
        ) from error
    except (OSError, ValueError, RecursionError) as error:
        raise BundleError(f"{path} cannot be read: {error}") from error


def _migrate_manifest(manifest: Manifest) -> Manifest:
    """Add `rule_out_label`, which format version 1 did not store."""
    if "rule_out_label" in manifest.decision.model_fields_set:
        return manifest
    label = infer_rule_out_label(manifest.decision.negative_label)
    decision = manifest.decision.model_copy(update={"rule_out_label": label})
    return manifest.model_copy(update={"decision": decision})
