"""Checks the installation, models, configuration and repositories, and reports a fix for each problem."""

import os
import platform
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import ceil
from pathlib import Path
from typing import get_args

import numpy as np

from grading import plugins
from grading.bundles.bundle import Bundle
from grading.errors import EXTRAS, FailedError, MissingExtraError, SlidegradeError, has_extra
from grading.files.user_paths import expand_path, expand_targets
from grading.inference.prediction import Model, ModelArgument, resolve_bundle
from grading.parallel import get_core_count
from grading.pipeline import resolve_spacing
from grading.quality import checks
from grading.runtimes.keras_layers import import_keras
from grading.tissue.mask import find_tissue
from grading.version import __version__
from integration.access import Access
from integration.files import find_nearest_existing
from integration.primitives.error_messages import format_error
from integration.repository import Entry, Finding, Repository
from integration.targets import connect

_MAX_SAMPLED_SLIDES = 5
# The self-tests cover these runtimes where their extra is installed.
_OPTIONAL_RUNTIMES = ("tensorflow", "torch")


def diagnose(
    targets: str | Path | Iterable[str | Path] = (),
    models: ModelArgument | Iterable[ModelArgument] = (),
    config: str | Path | None = None,
    access: Access | None = None,
) -> Iterator[Finding]:
    """Check the installation, the installed models and the given arguments, without changing anything.

    Args:
        targets: Targets to connect to. A few slides of each are checked for readable pixels and write permission.
        models: Models to run besides the installed ones: paths, or loaded bundles or models.
        config: The path of a server configuration to check, with its models and targets.
        access: Path mappings and OMERO servers for `targets`.

    Yields:
        One finding for each check, with a `level` (`ok`, `note` or `problem`), a `subject` and a `detail`.

    Example:
        >>> problems = [finding for finding in slidegrade.doctor("scans") if finding.level == "problem"]
    """
    system = f"Python {platform.python_version()} on {platform.system()}, {get_core_count()} cores"
    yield Finding("ok", "install", f"slidegrade {__version__}, {system}")
    for extra in EXTRAS:
        detail = (
            "installed"
            if has_extra(extra)
            else f"not installed. {MissingExtraError(extra).install_instructions}"
        )
        yield Finding("ok" if has_extra(extra) else "note", f"extra {extra}", detail)
    for group in get_args(plugins.Group):
        for name in plugins.list_names(group) if group != "models" else ():
            if name not in _OPTIONAL_RUNTIMES:
                yield _run_check(f"{group} {name}", partial(_load_plugin, group, name))
    for extra, check in (("train", _check_export), ("tensorflow", _check_keras)):
        if has_extra(extra):
            yield _run_check(f"{extra} self-test", check)
    if isinstance(models, str | Path | Bundle | Model):
        models = [models]
    yield from _check_models([*plugins.list_names("models"), *(models or ())])
    for target in dict.fromkeys(expand_targets(targets)):
        yield from _check_target(target, access or Access())
    if config:
        yield from _check_config(expand_path(config))


def _check_models(models: Iterable[ModelArgument]) -> Iterator[Finding]:
    models_by_source = {
        str(resolve_bundle(model).folder if isinstance(model, Bundle | Model) else model): model
        for model in models
    }
    for source, model in models_by_source.items():
        yield _run_check(f"model {source}", partial(_run_model, model))


def _check_config(path: Path) -> Iterator[Finding]:
    from integration.server.config import load_config
    from integration.server.menu import diagnose_menu

    try:
        config = load_config(path)
        config.require_extras()
        bundles = config.load_bundles()
    except SlidegradeError as error:
        yield Finding("problem", "configuration", str(error))
        return
    yield Finding("ok", "configuration", f"is valid. Sweeps: {len(config.sweep)}")
    existing_parent = find_nearest_existing(config.server.state_dir)
    if not os.access(existing_parent, os.W_OK):
        yield Finding(
            "problem", "state_dir", f"No write permission for {existing_parent}. Choose another state_dir"
        )
    yield from _check_models(source for source in bundles if source not in plugins.list_names("models"))
    yield from diagnose_menu(config)
    for target in config.server.targets:
        yield from _check_target(target, config.build_access())
    for sweep in config.sweep:
        yield from _check_target(sweep.target, config.build_access(sweep))


def _run_check(subject: str, check: Callable[[], str]) -> Finding:
    """Return the detail that `check` returns as an `ok` finding, or its exception as a problem."""
    try:
        return Finding("ok", subject, check())
    except MissingExtraError as error:
        return Finding("problem" if subject.startswith("model") else "note", subject, str(error))
    except Exception as error:
        return Finding("problem", subject, format_error(error))


def _load_plugin(group: plugins.Group, name: str) -> str:
    plugins.load(group, name)
    return "loads"


def _check_export() -> str:
    from grading.training.export.self_test import check_export

    return check_export()


def _check_keras() -> str:
    return f"Keras {import_keras().__version__} imports"


def _run_model(source: ModelArgument) -> str:
    model = Model(resolve_bundle(source))
    input_px = model.manifest.tiling.input_px
    model.network(np.full((1, input_px, input_px, 3), 200, np.uint8))
    return "passes its checksums and runs"


def _check_target(target: str, access: Access) -> Iterator[Finding]:
    subject = target.rpartition("@")[2] if "://" in target else target  # omit any password
    try:
        with connect(target, access) as repository:
            entries = list(repository.entries())
            yield Finding("ok" if entries else "problem", subject, f"slides: {len(entries)}")
            stride = ceil(len(entries) / _MAX_SAMPLED_SLIDES) or 1
            for entry in entries[::stride]:
                yield _run_check(entry.name, partial(_check_slide, repository, entry))
            yield from repository.diagnose(entries)
    except Exception as error:
        yield Finding("problem", subject, format_error(error))


def _check_slide(repository: Repository, entry: Entry) -> str:
    if errors := repository.read(entry).faults:
        raise FailedError("; ".join(errors))
    repository.check_writable(entry)
    with repository.open(entry) as slide:
        spacing = resolve_spacing(slide, None)
        checks.check_slide(slide, spacing, find_tissue(slide, spacing))
        size = f"{slide.width_px} × {slide.height_px} px at {spacing.x_um:.3g} µm"
    return f"{size}; results can be written"
