"""The necrosis recipe, after Rai et al. (2022): sampling, augmentation, hard negatives and stacking."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from grading.bundles.manifest import (
    CleanupSettings,
    DecisionRule,
    Manifest,
    NecrosisScoring,
    NetworkSpec,
    Tiling,
    Triple,
)
from grading.runtimes.networks.backbone import SHALLOW, Backbone, BackboneSpec
from grading.runtimes.networks.tile_network import LinearHead, TileNetwork
from grading.training.datasets.dataset import SlideTiles, TileSample
from grading.training.datasets.folds import INNER_FOLDS
from grading.training.datasets.workspace import Workspace
from grading.training.heads.fine_tuning import fine_tune
from grading.training.heads.fitting import fit_logistic
from grading.training.options import TrainingOptions
from grading.training.recipe import FittedTileModel, Recipe
from grading.training.recipes.necrosis_settings import resolve_settings
from grading.training.recipes.necrosis_variants import PENALTY, HeadFitter, sample_tiles


class NecrosisRecipe(Recipe):
    def __init__(self, options: TrainingOptions) -> None:
        super().__init__(options)
        settings = self.settings = resolve_settings(options)
        self._frozen_backbones: dict[BackboneSpec, Backbone] = {}
        self.manifest = Manifest(
            name="necrosis",
            description="Necrosis in H&E sections",
            licence="not stated",
            classes=("necrosis", "viable tumour", "other"),
            positive_classes=("necrosis",),
            region_class="Necrosis",
            tiling=Tiling(
                tile_px=settings.tile_px, spacing_um=settings.spacing_um, input_px=settings.input_px
            ),
            network=NetworkSpec(architecture=settings.backbone),
            threshold=0.5,
            cleanup=CleanupSettings(min_region_mm2=settings.min_region_mm2),
            decision=DecisionRule(
                positive_label="necrosis",
                negative_label="no necrosis",
                min_negative_tissue_mm2=0.25,
                review_low=0.5,
                review_high=0.5,
            ),
            necrosis=NecrosisScoring(viable_classes=("viable tumour",)),
        )

    def fit(self, slides: Sequence[SlideTiles], workspace: Workspace) -> FittedTileModel:
        splits = workspace.split_slides(slides, INNER_FOLDS)
        training_slides, validation_slides = slides, slides
        if splits and (self.settings.fine_tune or self.settings.head_schedule):
            # The early-stopping slides are also used to select the threshold.
            training_slides, validation_slides = splits[0]
            splits = []
        backbone = self._prepare_backbone(training_slides, validation_slides, workspace)
        fitter = HeadFitter(backbone, self.settings, workspace)
        heads = fitter.fit_heads(training_slides, validation_slides)
        inner_fits = [(fitter.fit_heads(inner, held_out), held_out) for inner, held_out in splits]
        if validation_slides is not training_slides:
            inner_fits = [(heads, list(validation_slides))]
        fitted = {}
        for name, head in heads.items():
            network = TileNetwork(backbone, head)
            validation = {
                tiles: workspace.predict_tiles(TileNetwork(backbone, inner[name]), tiles).probabilities
                for inner, held_out in inner_fits
                for tiles in held_out
            }
            fitted[name] = FittedTileModel(network, partial(workspace.predict_tiles, network), validation)
        return replace(fitted[fitter.selected_variant], variants=fitted if self.options.tables else {})

    def _prepare_backbone(
        self,
        training_slides: Sequence[SlideTiles],
        validation_slides: Sequence[SlideTiles],
        workspace: Workspace,
    ) -> Backbone:
        settings = self.settings
        sample = sample_tiles(training_slides, settings.negatives_per_slide, workspace)
        is_truncated = settings.stages is not None
        spec = BackboneSpec(
            name=settings.backbone,
            input_px=settings.input_px,
            stages=settings.stages,
            deviation=is_truncated,
            maximum=is_truncated,
            texture=is_truncated,
            rgb=_compute_rgb_statistics(sample) if settings.rgb_from_fold else None,
        )
        if not settings.fine_tune:
            if spec not in self._frozen_backbones:
                self._frozen_backbones = {spec: Backbone(spec)}
                fitter = HeadFitter(self._frozen_backbones[spec], settings, workspace)
                for tiles in workspace.progress.track(training_slides, "Features"):
                    fitter.prepare_features(tiles)
            return self._frozen_backbones[spec]
        backbone = Backbone(spec)
        if spec.name == SHALLOW:
            head = LinearHead(backbone.feature_count, len(workspace.manifest.classes))
        else:
            # Initialise the head first: gradients from a random head would degrade the pretrained weights.
            head = fit_logistic(
                HeadFitter(backbone, settings, workspace).build_examples(sample), PENALTY, workspace
            )
        fine_tune(
            TileNetwork(backbone, head),
            sample,
            sample_tiles(validation_slides, settings.negatives_per_slide, workspace),
            workspace,
            settings.augmentation if settings.augment else None,
        )
        return backbone


def _compute_rgb_statistics(sample: TileSample) -> tuple[Triple, Triple]:
    pixels = np.concatenate(
        [tiles.pixels[:, ::16, ::16][indices].reshape(-1, 3) for tiles, indices in sample]
    )
    mean, deviation = (np.round(values / 255, 2).clip(0.01) for values in (pixels.mean(0), pixels.std(0)))
    return cast(tuple[Triple, Triple], (tuple(mean.tolist()), tuple(deviation.tolist())))
