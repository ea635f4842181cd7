"""The training pipeline: from labelled slides and a recipe to a sealed bundle and its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from grading.arrays import Pixels
from grading.bundles.bundle import Bundle, seal_bundle
from grading.bundles.manifest import MIN_POSITIVE_PATIENT_COUNT, Manifest, NetworkSpec, TrainingProvenance
from grading.errors import RefusedError, UsageError
from grading.evaluation.report import write_report
from grading.evaluation.samples import ReportTable
from grading.evaluation.summary import summarise_evaluation
from grading.files.permissions import WRITER_ONLY, Readers
from grading.scoring.negative_label import get_model_review_reason
from grading.training.calibration.cross_validation import (
    CrossValidation,
    estimate_familiarity_limits,
    fit_familiarity_to_slides,
)
from grading.training.datasets.cache import TrainingCache
from grading.training.datasets.dataset import UNKNOWN, LabelledSlide, SlideTiles
from grading.training.datasets.label_counts import (
    check_label_counts,
    check_slide_labels,
    count_labels,
    merge_negative_classes,
)
from grading.training.datasets.tiles import load_tiles
from grading.training.datasets.workspace import Workspace
from grading.training.export.destination import move_bundle, open_staging_directory
from grading.training.export.model_card import About, write_card
from grading.training.progress import Progress
from grading.training.recipe import Recipe
from grading.training.recipes.fixed_network import FixedNetworkRecipe

_EXPORT_CHECK_TILE_COUNT = 16


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train` or `fit_model`."""

    bundle: Bundle
    label_counts: ReportTable  # tile counts by patient and class
    headlines: Mapping[str, Mapping[str, Any]]  # the summary metrics of each cross-validation, by method
    report_directory: Path | None  # None if only the familiarity check was fitted


def train_bundle(
    slides: Sequence[LabelledSlide],
    recipe: Recipe,
    name: str,
    output_directory: Path,
    report_directory: Path,
    about: About,
    progress: Progress,
    report_readers: Readers = WRITER_ONLY,
) -> TrainingResult:
    """Fit and cross-validate `recipe` on `slides`, then write the bundle and its report."""
    options, cache = recipe.options, TrainingCache(recipe.options.cache)
    torch.manual_seed(options.seed)
    manifest, slides = merge_negative_classes(recipe.manifest, slides, recipe.has_fixed_classes)
    decision = manifest.decision
    if options.wide_and_deep is not None:
        decision = decision.model_copy(update={"wide_and_deep": options.wide_and_deep})
    cleanup = manifest.cleanup
    if options.min_region_mm2 is not None:
        cleanup = cleanup.model_copy(update={"min_region_mm2": options.min_region_mm2})
    manifest = manifest.model_copy(update={"name": name, "decision": decision, "cleanup": cleanup})
    workspace = Workspace(manifest, options, cache, progress)
    slide_tiles = _load_training_tiles(slides, manifest, cache, progress, recipe.uses_unlabelled_slides)
    progress.show_table(label_counts := count_labels(slide_tiles, manifest))
    has_positives = any(workspace.is_positive(tiles.labels).any() for tiles in slide_tiles)
    if isinstance(recipe, FixedNetworkRecipe) and not has_positives and options.wide_and_deep is None:
        return TrainingResult(
            _fit_familiarity_only(slide_tiles, recipe, workspace, about, output_directory),
            label_counts,
            {},
            None,
        )
    for warning in check_label_counts(slide_tiles, manifest, recipe.has_fixed_classes):
        progress.warn(warning)
    if decision.wide_and_deep:
        check_slide_labels(slide_tiles, manifest)

    with open_staging_directory(output_directory) as staging_directory:
        # Fit the final model first, so that an export error is raised before the slow cross-validation.
        for _ in progress.track([None], "Model on all slides"):
            fitted = recipe.fit(slide_tiles, workspace)
            fit_familiarity_to_slides(fitted, slide_tiles, options.seed).save(staging_directory)
            network = recipe.save_network(
                fitted, manifest, _select_check_tiles(slide_tiles), staging_directory
            )

        validation = patient_validation = CrossValidation(slide_tiles, recipe, workspace)
        if validation.slide_classifier:
            validation.slide_classifier.network.save(staging_directory)
        evaluation = validation.build_evaluation()
        evaluations = {validation.method: replace(evaluation, tables=(*evaluation.tables, label_counts))}
        if options.split_by == "slide":
            patient_workspace = Workspace(
                manifest, replace(options, split_by="patient", tables=False), cache, progress
            )
            patient_validation = CrossValidation(slide_tiles, recipe, patient_workspace)
            evaluations[patient_validation.method] = patient_validation.build_evaluation()
        headlines = {
            method: summarise_evaluation(result)["headline"] for method, result in evaluations.items()
        }

        scores = patient_validation.score_positive_patients()
        manifest = _add_training_record(
            validation.build_calibrated_manifest(scores), network, slide_tiles, recipe, about, headlines
        )
        if manifest.decision.rule_out_label and not manifest.decision.sensitivity_validation:
            progress.warn(
                f"The model will never give the label '{manifest.decision.rule_out_label}': validating its "
                f"sensitivity requires {MIN_POSITIVE_PATIENT_COUNT} positive patients, and there are {len(scores)}."
            )
        write_card(staging_directory, manifest, about, headlines)
        seal_bundle(staging_directory, manifest)
        bundle = move_bundle(staging_directory, output_directory)
    for result, directory in zip(
        evaluations.values(), (report_directory, report_directory / "by-patient"), strict=False
    ):
        write_report(result, directory, report_readers)
    return TrainingResult(bundle, label_counts, headlines, report_directory)


def _fit_familiarity_only(
    slide_tiles: Sequence[SlideTiles],
    recipe: FixedNetworkRecipe,
    workspace: Workspace,
    about: About,
    output_directory: Path,
) -> Bundle:
    """Write a bundle with a new familiarity check, and the threshold and review band of the recipe's model."""
    manifest, options = workspace.manifest, workspace.options
    workspace.progress.warn(
        f"No slide has an outline of {' or '.join(manifest.positive_classes)}, so only the familiarity check is "
        "fitted. The threshold and the review band are not checked."
    )
    with open_staging_directory(output_directory) as staging_directory:
        fitted = recipe.fit(slide_tiles, workspace)
        network = recipe.save_network(fitted, manifest, _select_check_tiles(slide_tiles), staging_directory)
        recipe.copy_slide_classifier(staging_directory)
        limits = estimate_familiarity_limits(fitted, slide_tiles, options)
        fit_familiarity_to_slides(fitted, slide_tiles, options.seed).save(staging_directory)
        about = about.model_copy(update={"description": recipe.describe_familiarity_fit()})
        manifest = _add_training_record(
            manifest.model_copy(update={"familiarity": limits}), network, slide_tiles, recipe, about, {}
        )
        if reason := get_model_review_reason(manifest):
            workspace.progress.warn(f"The model gives no negative label ({reason}).")
        write_card(staging_directory, manifest, about, {})
        seal_bundle(staging_directory, manifest)
        return move_bundle(staging_directory, output_directory)


def _load_training_tiles(
    slides: Sequence[LabelledSlide],
    manifest: Manifest,
    cache: TrainingCache,
    progress: Progress,
    include_unlabelled: bool,
) -> list[SlideTiles]:
    """Load the tiles of each slide, skipping refused slides and, by default, those without labels."""
    loaded = []
    # Sort by fingerprint, so that the model does not depend on the repository's listing order.
    for slide in progress.track(sorted(slides, key=lambda slide: slide.fingerprint), "Tiles"):
        with progress.skip_if_refused(slide.name):
            tiles = load_tiles(slide, manifest, cache)
            if not include_unlabelled and slide.is_positive is None and (tiles.labels == UNKNOWN).all():
                raise RefusedError("its outlines cover too little of any tile")
            loaded.append(tiles)
    if not loaded:
        raise UsageError(f"None of the {len(slides)} slides is usable for training")
    return loaded


def _select_check_tiles(slides: Sequence[SlideTiles]) -> Pixels:
    return np.stack([tiles.pixels[len(tiles) // 2] for tiles in slides[:_EXPORT_CHECK_TILE_COUNT]])


def _add_training_record(
    manifest: Manifest,
    network: NetworkSpec,
    slide_tiles: Sequence[SlideTiles],
    recipe: Recipe,
    about: About,
    headlines: Mapping[str, Any],
) -> Manifest:
    """Return `manifest` with the network, training record, description, licence and results."""
    labelled_count = sum(int((tiles.labels != UNKNOWN).sum()) for tiles in slide_tiles)
    patient_count = len({tiles.slide.patient for tiles in slide_tiles})
    size_text = f"{labelled_count} labelled tiles on {len(slide_tiles)} slides of {patient_count} patients."
    training = TrainingProvenance(
        data=f"{about.data.strip()} {size_text}" if about.data else size_text,
        slides=(*recipe.get_training_fingerprints(), *(tiles.slide.fingerprint for tiles in slide_tiles)),
        command=about.command,
    )
    return manifest.model_copy(
        update={
            "description": about.description or manifest.description,
            "licence": about.licence or manifest.licence,
            "network": network,
            "training": training,
            "results": dict(headlines),
        }
    )
