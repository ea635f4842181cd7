"""Distils a bundle's network (the teacher) into a small student, using unlabelled slides."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from grading.arrays import Floats
from grading.bundles.bundle import Bundle, seal_bundle
from grading.errors import RefusedError, UsageError
from grading.inference.cascade.student import STUDENT_PREFIX, build_student_manifest, resize_tiles
from grading.inference.prediction import Model
from grading.runtimes.networks.backbone import Backbone, BackboneSpec
from grading.runtimes.networks.tile_network import LinearHead, TileNetwork
from grading.training.datasets.cache import TrainingCache, compute_cache_key
from grading.training.datasets.dataset import LabelledSlide, SlideTiles
from grading.training.datasets.folds import assign_folds, split_by_fold
from grading.training.datasets.tiles import load_tiles
from grading.training.datasets.workspace import Workspace
from grading.training.distillation.options import CascadeOptions
from grading.training.distillation.student_fit import estimate_cascade_limits, fit_regression
from grading.training.distillation.trial import CascadeValidator, DistillationSlide, HeldOutSlide
from grading.training.export.destination import move_bundle, open_staging_directory
from grading.training.export.model_card import CARD_FILE
from grading.training.export.network_files import export_ncnn
from grading.training.options import TrainingOptions
from grading.training.progress import Progress
from grading.training.recipes.fixed_network import predict_with_cache

_FOLDS = 5
_RESIZE_BATCH_TILES = 1024
_MAX_TEACHER_FRACTION = 0.9


def distil_bundle(
    bundle: Bundle,
    slides: Sequence[LabelledSlide],
    name: str,
    output_directory: Path,
    options: CascadeOptions,
    progress: Progress,
) -> Bundle:
    """Train and validate a student for `bundle`, and write both networks as a new bundle."""
    teacher, cache = Model(bundle), TrainingCache(options.cache)
    torch.manual_seed(0)
    stages = options.stages or None
    input_px = options.input_px or min(128, max(64, bundle.manifest.tiling.input_px // 2))
    backbone = Backbone(
        BackboneSpec(name=options.backbone, input_px=input_px, stages=stages, deviation=bool(stages))
    )
    manifest = build_student_manifest(bundle.manifest, input_px)
    workspace = Workspace(manifest, TrainingOptions(device=options.device), cache, progress)

    def extract_student_features(tiles: SlideTiles) -> Floats:
        parts = []
        for start in range(0, len(tiles), _RESIZE_BATCH_TILES):
            batch = np.s_[start : start + _RESIZE_BATCH_TILES]
            pixels, key = (
                resize_tiles(tiles.pixels[batch], input_px),
                compute_cache_key(tiles.key, input_px, start),
            )
            resized_tiles = replace(tiles, key=key, map_pixels=pixels.view, labels=tiles.labels[batch])
            parts.append(workspace.extract_features(backbone, resized_tiles))
        return np.concatenate(parts)

    teacher_outputs = _run_teacher(teacher, extract_student_features, slides, cache, progress)
    patients = [slide.tiles.slide.patient for slide in teacher_outputs]
    tile_count, min_tile_count = (
        sum(len(slide.tiles) for slide in teacher_outputs),
        round(4 / (1 - options.agreement)),
    )
    if len(set(patients)) < 2 or tile_count < min_tile_count:
        raise UsageError(
            f"Validating an agreement of {options.agreement:.1%} requires at least {min_tile_count} tiles from "
            f"2 patients. There are {tile_count} tiles from {len(set(patients))}."
        )
    held_out = _fit_fold_regressions(
        teacher_outputs, assign_folds(patients, [False] * len(teacher_outputs), _FOLDS, 0)
    )
    validation = CascadeValidator(
        teacher, held_out, estimate_cascade_limits(held_out, input_px, options.agreement), options.agreement
    )
    limits, estimate = validation.select_limits(), validation.estimate_score()
    teacher_fraction = validation.score_limits(limits, held_out).teacher_tiles / tile_count
    if teacher_fraction > _MAX_TEACHER_FRACTION:
        raise UsageError(
            f"To reach the agreement, {bundle.name} would still classify {teacher_fraction:.0%} of the tiles, so no "
            "cascade was written. Add slides, or enlarge the student with --input-px or --stages."
        )
    metrics = {
        "slides": len(teacher_outputs),
        "tiles": tile_count,
        "tile_agreement": round(1 - estimate.changed_tiles / tile_count, 4),
        "slides_changed": estimate.changed_slides,
        "teacher_share": round(estimate.teacher_tiles / tile_count, 4),
    }
    manifest_updates = {
        "name": name,
        "cascade": limits,
        "results": {**bundle.manifest.results, "cascade": metrics},
    }
    with open_staging_directory(output_directory) as temporary_directory:
        (staging_directory := temporary_directory / "bundle").mkdir()
        (student_directory := temporary_directory / "student").mkdir()
        check_tiles = resize_tiles(
            np.stack([slide.tiles.pixels[0] for slide in teacher_outputs[:16]]), input_px
        )
        # The head is a placeholder: the regression is adapted to each slide, so it runs outside ncnn.
        export_ncnn(
            TileNetwork(backbone, LinearHead(backbone.feature_count, 2)),
            manifest,
            check_tiles,
            student_directory,
        )
        fit_regression(teacher_outputs).save(student_directory)
        for file_name in [*bundle.manifest.checksums, CARD_FILE]:
            if not file_name.startswith(STUDENT_PREFIX) and (bundle.folder / file_name).is_file():
                shutil.copyfile(bundle.folder / file_name, staging_directory / file_name)
        for path in student_directory.iterdir():
            path.rename(staging_directory / (STUDENT_PREFIX + path.name))
        seal_bundle(staging_directory, bundle.manifest.model_copy(update=manifest_updates))
        return move_bundle(staging_directory, output_directory)


def _run_teacher(
    teacher: Model,
    extract_student_features: Callable[[SlideTiles], Floats],
    slides: Sequence[LabelledSlide],
    cache: TrainingCache,
    progress: Progress,
) -> list[DistillationSlide]:
    teacher_outputs, limits = [], teacher.manifest.familiarity
    for slide in progress.track(sorted(slides, key=lambda slide: slide.fingerprint), "Teacher"):
        with progress.skip_if_refused(slide.name):
            tiles = load_tiles(slide, teacher.manifest, cache)
            output = predict_with_cache(teacher, tiles, cache)
            unfamiliar = teacher.detect_unfamiliar_tiles(output)
            # The student must not be trained on tissue that the teacher's familiarity check rejects.
            if limits and unfamiliar.mean() > min(limits.max_unfamiliar_fraction, 0.99):
                raise RefusedError(f"its tissue is unfamiliar to {teacher.name}")
            teacher_outputs.append(
                DistillationSlide(tiles, output.probabilities, unfamiliar, extract_student_features(tiles))
            )
    return teacher_outputs


def _fit_fold_regressions(
    teacher_outputs: Sequence[DistillationSlide], folds: Sequence[int]
) -> list[HeldOutSlide]:
    regressions = [fit_regression(training) for training, _ in split_by_fold(teacher_outputs, folds)]
    return [
        HeldOutSlide(slide, fold, regressions[fold])
        for slide, fold in zip(teacher_outputs, folds, strict=True)
    ]
