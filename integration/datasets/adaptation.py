"""`models fit` and `models cascade`: adapt a bundle to a lab's slides without changing its network."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from grading.bundles.bundle import Bundle
from grading.errors import require_extra
from grading.inference.prediction import ModelArgument, resolve_bundle
from grading.training.distillation.options import CascadeOptions
from grading.training.export.destination import resolve_destination
from grading.training.export.model_card import About
from grading.training.options import TrainingOptions
from grading.training.progress import Progress
from grading.training.recipes.fixed_network import FixedNetworkRecipe
from integration.access import Access
from integration.datasets import LabelRules, train
from integration.datasets.cohort import Target, open_cohort
from integration.targets import Selection

if TYPE_CHECKING:
    from grading.training.run import TrainingResult


def fit_model(
    targets: Target | Iterable[Target],
    model: ModelArgument,
    out: str | Path,
    *,
    model_name: str | None = None,
    report: str | Path | None = None,
    options: TrainingOptions | None = None,
    rules: LabelRules | None = None,
    selection: Selection | None = None,
    access: Access | None = None,
    progress: Progress | None = None,
) -> "TrainingResult":
    """Fit a model's threshold, familiarity check and review band to a lab's slides, keeping its network.

    Without positive annotations only the familiarity check is fitted, and no report is written.

    Args:
        targets: One or more slide files, directories, QuPath projects or OMERO addresses.
        model: An installed model's name, a bundle's path, or a loaded `Bundle` or `Model`.
        out: The directory for the new bundle. An existing bundle there is kept as `OUT.previous`.
        model_name: The name of the new model. By default the name of `out`.
        report: The directory for the report. By default `OUT-report`.
        options: The folds, seed and cache. `wide_and_deep=True` also fits a slide classifier.
        rules: How class names, metadata and annotations map to labels and patients.
        selection: A filter on the slides of `targets`.
        access: The credentials and options for opening `targets`.
        progress: Receives progress, tables and warnings. By default they are discarded.

    Returns:
        An object with the new `bundle`, the tile counts, the cross-validation metrics and the report's path.

    Raises:
        UsageError: An argument is invalid, there are too few patients, or the network was trained on them.
        FailedError: A slide cannot be read, or the output cannot be written.

    Example:
        >>> fitted = slidegrade.fit_model("~/slides", "necrosis-starter", "~/models/fitted")
        >>> slidegrade.grade("~/new-slides", fitted.bundle)
    """
    require_extra("train")
    bundle, options = resolve_bundle(model), options or TrainingOptions()
    recipe = FixedNetworkRecipe(bundle, options)
    about = About(
        data=f"The network is that of {bundle.name}. Its limits were fitted to:",
        command=f"slidegrade models fit TARGET --model {bundle.name} --out BUNDLE",
    )
    return train(
        targets,
        recipe,
        out,
        model_name=model_name,
        report=report,
        options=options,
        rules=rules,
        about=about,
        selection=selection,
        access=access,
        progress=progress,
    )


def add_cascade(
    targets: Target | Iterable[Target],
    model: ModelArgument,
    out: str | Path,
    *,
    model_name: str | None = None,
    options: CascadeOptions | None = None,
    rules: LabelRules | None = None,
    selection: Selection | None = None,
    access: Access | None = None,
    progress: Progress | None = None,
) -> Bundle:
    """Add a small student network that classifies the easy tiles, so that `model` runs only on the rest.

    Args:
        targets: One or more slide files, directories, QuPath projects or OMERO addresses. No labels are needed.
        model: An installed model's name, a bundle's path, or a loaded `Bundle` or `Model`.
        out: The directory for the new bundle. An existing bundle there is kept as `OUT.previous`.
        model_name: The name of the new model. By default the name of `out`.
        options: The required agreement with `model`, and the student's architecture.
        rules: Only the pixel size and the fields that identify patients are used.
        selection: A filter on the slides of `targets`.
        access: The credentials and options for opening `targets`.
        progress: Receives progress and warnings. By default they are discarded.

    Returns:
        The new bundle, which contains both networks.

    Raises:
        UsageError: There are too few tiles or patients, or the student would save too little work.
        FailedError: A slide cannot be read.

    Example:
        >>> fast = slidegrade.add_cascade("~/slides", "~/models/large", "~/models/fast")
        >>> slidegrade.grade("~/new-slides", fast)
    """
    require_extra("train")
    bundle, progress = resolve_bundle(model), progress or Progress()
    output_directory, name = resolve_destination(out, model_name)
    with open_cohort(
        targets, access or Access(), selection or Selection(), rules or LabelRules(), Progress()
    ) as cohort:
        from grading.training.distillation.run import distil_bundle

        cohort.deselect_test_patients()
        dataset = cohort.load_dataset(bundle.manifest, for_training=False)
        slides = [replace(slide, areas=()) for slide in dataset.get_usable_slides(progress)]
        return distil_bundle(bundle, slides, name, output_directory, options or CascadeOptions(), progress)
