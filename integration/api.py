"""The commands as Python functions. The `slidegrade` package exports them."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from grading import plugins
from grading.bundles.bundle import Bundle
from grading.errors import SlidegradeError
from grading.files.user_paths import expand_path, expand_targets
from grading.inference.prediction import (
    Model,
    ModelArgument,
    resolve_bundle,
    resolve_model,
    resolve_model_name,
)
from integration.access import Access
from integration.jobs.batch import Watcher, grade_targets
from integration.jobs.export import Tables, check_destination, export_tables
from integration.jobs.result_removal import RemovalResult, clean_targets
from integration.jobs.slide_job import GradingOptions
from integration.results.slide_result import SlideResult
from integration.targets import Selection

Targets = str | Path | Iterable[str | Path]


def grade(
    targets: Targets,
    model: ModelArgument,
    *,
    out: str | Path | None = None,
    within: str | None = None,
    mpp: float | None = None,
    dry_run: bool = False,
    files_only: bool = False,
    force: bool = False,
    tiles: bool = False,
    selection: Selection | None = None,
    access: Access | None = None,
    watcher: Watcher | None = None,
) -> list[SlideResult]:
    """Grade slides and write the results back to their repositories.

    Args:
        targets: One or more slide files, directories, `.qpproj` files or `omero://` addresses.
        model: An installed model's name, a bundle's path, or the result of `load_bundle` or `load_model`.
        out: The root of the result directories. By default, `slidegrade-results` beside the slides or the project.
        within: Grade only inside the annotations of this class.
        mpp: The pixel size in µm, for slides that have none.
        dry_run: Return the results without writing anything.
        files_only: Write the result directories, but nothing into QuPath or OMERO.
        force: Also grade slides that already have this result.
        tiles: Also write each tile into QuPath.
        selection: Filters the slides of `targets`.
        access: Path mappings and OMERO servers.
        watcher: Receives progress and warnings.

    Returns:
        One result for each slide. A slide that cannot be graded has the status `refused` or `failed`, and a reason.

    Raises:
        UsageError: A target, the model or an option is invalid, or no slide is selected.

    Example:
        >>> results = slidegrade.grade("scans", model="necrosis-starter")
        >>> labels = {result.slide: result.label for result in results}
    """
    return grade_targets(
        expand_targets(targets),
        load_model(model),
        GradingOptions(
            within=within, mpp=mpp, force=force, dry_run=dry_run, files_only=files_only, tiles=tiles
        ),
        selection or Selection(),
        _build_access(access, out),
        watcher or Watcher(),
    )


def clean(
    targets: Targets,
    model: ModelArgument | None = None,
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    discard_verdicts: bool = False,
    selection: Selection | None = None,
    access: Access | None = None,
) -> list[RemovalResult]:
    """Remove unedited predictions, tags and result directories. Users' annotations and verdicts are kept.

    Args:
        targets: One or more slide files, directories, `.qpproj` files or `omero://` addresses.
        model: Remove only this model's results. A name is enough if the bundle no longer exists.
        out: The `out` that the slides were graded with.
        dry_run: Report what would be removed without removing it.
        discard_verdicts: Also remove the record of deleted regions, so that they are predicted again.
        selection: Filters the slides of `targets`.
        access: Path mappings and OMERO servers.

    Returns:
        One report for each slide, with the models whose results were removed, notes and any error.

    Raises:
        UsageError: A target or the model is invalid, or no slide is selected.

    Example:
        >>> reports = slidegrade.clean("scans", model="necrosis-starter", dry_run=True)
    """
    return list(
        clean_targets(
            expand_targets(targets),
            None if model is None else resolve_model_name(model),
            selection or Selection(),
            _build_access(access, out),
            dry_run,
            discard_verdicts,
        )
    )


def export(
    targets: Targets,
    out: str | Path | None = None,
    *,
    model: ModelArgument | None = None,
    selection: Selection | None = None,
    access: Access | None = None,
) -> Tables:
    """Return the current slide and case tables, including verdicts made since the last `grade`.

    Args:
        targets: One or more slide files, directories, `.qpproj` files or `omero://` addresses.
        out: Also write the slide table to this `NAME.csv`, and the case table to `NAME-cases.csv`.
        model: Export only this model's results.
        selection: Filters the slides of `targets`.
        access: Path mappings and OMERO servers. Set `Access.out` if a directory was graded with `out`.

    Returns:
        The tables, as the lists of dicts `slides` and `cases`.

    Raises:
        UsageError: A target or the model is invalid, or `out` would overwrite a protected file.

    Example:
        >>> tables = slidegrade.export("scans", "study.csv")
        >>> statuses = [row["status"] for row in tables.slides]
    """
    output_path = None if out is None else expand_path(out)
    if output_path:
        check_destination(output_path)
    model_name = None if model is None else resolve_model_name(model)
    tables = export_tables(expand_targets(targets), model_name, selection or Selection(), access or Access())
    if output_path:
        tables.write(output_path)
    return tables


def demo(
    folder: str | Path = "slidegrade-demo", watcher: Watcher | None = None
) -> tuple[Path, list[SlideResult]]:
    """Generate six synthetic slides as a QuPath project, and grade them with `synthetic-demo`.

    Args:
        folder: A new or empty directory, or that of an earlier demo.
        watcher: Receives progress and warnings.

    Returns:
        The path of the project file, and one result for each slide.

    Raises:
        UsageError: `folder` contains other files.

    Example:
        >>> project_path, results = slidegrade.demo("demo")
    """
    from integration.demo.cohort import prepare_demo_project

    project_path = prepare_demo_project(expand_path(folder))
    return project_path, grade(project_path, "synthetic-demo", watcher=watcher)


def list_models() -> list[Bundle]:
    """Load the bundles of all installed models.

    Returns:
        One bundle for each model.

    Raises:
        UsageError: An installed bundle is damaged.

    Example:
        >>> licences = {bundle.name: bundle.manifest.licence for bundle in slidegrade.list_models()}
    """
    return [resolve_bundle(name) for name in plugins.list_names("models")]


def load_bundle(model: ModelArgument) -> Bundle:
    """Read a model's manifest and verify its checksums, without loading its networks.

    Args:
        model: An installed model's name, a bundle's path, or a loaded bundle or model.

    Returns:
        The bundle, with the attributes `name`, `manifest`, `checksum` and `folder`.

    Raises:
        UsageError: The bundle is missing or damaged, or its format version is too new.

    Example:
        >>> classes = slidegrade.load_bundle("necrosis-starter").manifest.classes
    """
    return resolve_bundle(model)


def load_model(model: ModelArgument) -> Model:
    """Return a model whose networks stay loaded between calls of `grade`.

    Args:
        model: An installed model's name, a bundle's path, or a loaded bundle or model.

    Returns:
        An object to pass as `model`. Its networks load at first use.

    Raises:
        UsageError: The bundle is missing or damaged, or its format version is too new.

    Example:
        >>> model = slidegrade.load_model("necrosis-starter")
        >>> results = slidegrade.grade("scans", model, dry_run=True)
    """
    return resolve_model(model)


def sweep(config: str | Path) -> list[SlideResult]:
    """Run every sweep of a configuration once. Workers are spawned, so a script needs the `__main__` guard.

    Args:
        config: The path of the TOML configuration.

    Returns:
        One result for each slide of each sweep.

    Raises:
        SlidegradeError: The configuration is invalid, or a sweep could not start. The other sweeps run first.

    Example:
        >>> results = slidegrade.sweep("slidegrade.toml")
    """
    from integration.server.config import load_config
    from integration.server.once import Reporter, sweep_once

    results: list[SlideResult] = []
    errors: list[SlidegradeError] = []

    class ResultCollector(Reporter):
        def slide(self, sweep: str, result: SlideResult) -> None:
            results.append(result)

        def error(self, sweep: str, error: SlidegradeError) -> None:
            errors.append(error)

    configuration = load_config(expand_path(config))
    sweep_once(configuration, configuration.sweep, ResultCollector(), threading.Event())
    if errors:
        raise errors[0]
    return results


def serve(config: str | Path, stopping: threading.Event | None = None) -> None:
    """Run the server, and block until `stopping` is set.

    Args:
        config: The path of the TOML configuration.
        stopping: An event that another thread sets to stop the server.

    Raises:
        UsageError: The configuration is invalid, or the `server` extra is not installed.

    Example:
        >>> stopping = threading.Event()
        >>> threading.Thread(target=slidegrade.serve, args=("slidegrade.toml", stopping)).start()
        >>> stopping.set()
    """
    from integration.server.config import load_config

    configuration = load_config(expand_path(config))
    configuration.require_extras("server")
    from integration.server import serving

    serving.serve(configuration, stopping or threading.Event())


def _build_access(access: Access | None, output_directory: str | Path | None) -> Access:
    access = access or Access()
    return access if output_directory is None else replace(access, out=expand_path(output_directory))
