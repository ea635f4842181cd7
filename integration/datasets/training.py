"""`train`: trains a validated bundle on the annotations in any repository."""

import shlex
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from grading.errors import FailedError, UsageError
from grading.evaluation.report import check_report_directory
from grading.files.user_paths import expand_path
from grading.training.export.destination import resolve_destination
from grading.training.export.model_card import About
from grading.training.options import TrainingOptions
from grading.training.progress import Progress
from grading.training.recipe import Recipe, load_recipe
from integration.access import Access
from integration.datasets.cohort import Target, open_cohort
from integration.datasets.rules import LabelRules
from integration.targets import Selection

if TYPE_CHECKING:
    from grading.training.run import TrainingResult


def train(
    targets: Target | Iterable[Target],
    recipe: str | Recipe,
    out: str | Path,
    *,
    model_name: str | None = None,
    report: str | Path | None = None,
    options: TrainingOptions | None = None,
    rules: LabelRules | None = None,
    about: About | None = None,
    selection: Selection | None = None,
    access: Access | None = None,
    progress: Progress | None = None,
) -> "TrainingResult":
    """Train and cross-validate a model on annotated slides, and write its bundle and report.

    Args:
        targets: One or more slide files, directories, QuPath projects or OMERO addresses.
        recipe: `necrosis`, `prostate`, or a `Recipe` instance.
        out: The directory for the bundle. An existing bundle there is kept as `OUT.previous`.
        model_name: The name of the model. By default the name of `out`.
        report: The directory for the report, which shows patients and tissue. By default `OUT-report`.
        options: The network, cross-validation and cache settings.
        rules: How class names, metadata and annotations map to labels and patients.
        about: The description, licence and other text for the model card.
        selection: A filter on the slides of `targets`.
        access: The credentials and options for opening `targets`.
        progress: Receives progress, tables and warnings. By default they are discarded.

    Returns:
        An object with the new `bundle`, the tile counts, the cross-validation metrics and the report's path.

    Raises:
        UsageError: An argument is invalid, a labelled slide has no patient, or a class has under 2 patients.
        FailedError: A slide cannot be read, or the output cannot be written.

    Example:
        >>> trained = slidegrade.train("~/study/project.qpproj", "necrosis", "~/models/necrosis")
        >>> slidegrade.grade("~/new-slides", trained.bundle)
    """
    options, about, progress = options or TrainingOptions(), about or About(), progress or Progress()
    output_directory, name = resolve_destination(out, model_name)
    report_directory = expand_path(report or f"{output_directory}-report")
    for directory in (report_directory, report_directory / "by-patient")[: 1 + (options.split_by == "slide")]:
        check_report_directory(directory)
    with open_cohort(
        targets, access or Access(), selection or Selection(), rules or LabelRules(), progress
    ) as cohort:
        loaded_recipe = load_recipe(recipe, options) if isinstance(recipe, str) else recipe
        from grading.training.run import train_bundle  # after load_recipe, which reports a missing extra

        cohort.deselect_test_patients()
        dataset = cohort.load_dataset(
            loaded_recipe.manifest, for_training=True, include_unlabelled=loaded_recipe.uses_unlabelled_slides
        )
        slides = dataset.get_usable_slides(progress)
        seen_fingerprints = cohort.find_same_patient_fingerprints(loaded_recipe.get_training_fingerprints())
        # Unlabelled slides that the network has seen are omitted, unless there are no others.
        slides = [
            slide for slide in slides if slide.has_labels or slide.fingerprint not in seen_fingerprints
        ] or slides
        if names := [slide.name for slide in slides if slide.fingerprint in seen_fingerprints]:
            raise UsageError(
                f"The network was trained on {len(names)} of these slides or on their patients, such as "
                f"{names[0]}. Limits fitted to them would be too confident, so choose other patients."
            )
        if not slides:
            raise UsageError(
                f"No slide has a label or an outline of {', '.join(loaded_recipe.manifest.classes)}. "
                'Map your own class names with --class "YOURS=OURS".'
            )
        if about.command is None and isinstance(recipe, str):
            about = about.model_copy(update={"command": format_command(recipe, name, options)})
        try:
            return train_bundle(
                slides,
                loaded_recipe,
                name,
                output_directory,
                report_directory,
                about,
                progress,
                cohort.get_readers(),
            )
        except OSError as error:
            raise FailedError(f"The model or its report cannot be written: {error}") from error


def format_command(recipe: str, name: str, options: TrainingOptions) -> str:
    """Return the equivalent command line, without targets and paths, which may identify the lab."""
    arguments = ["slidegrade", "train", "TARGET", "--recipe", recipe, "--out", name]
    if (options.backbone or "").lower().startswith("local-dir:"):
        options = replace(options, backbone="local-dir:DIR")
    for field, value in asdict(options).items():
        if value != getattr(TrainingOptions(), field) and field not in ("cache", "device"):
            flag = field.replace("_", "-")
            arguments += (
                [f"--{'' if value else 'no-'}{flag}"]
                if isinstance(value, bool)
                else [f"--{flag}", str(value)]
            )
    return shlex.join(arguments)
