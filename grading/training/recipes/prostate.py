"""The prostate recipe, after Duran-Lopez et al. (2021). The shared training pipeline adds Wide & Deep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from grading.arrays import Floats
from grading.bundles.manifest import (
    CleanupSettings,
    DecisionRule,
    Manifest,
    NetworkSpec,
    Preprocessing,
    StainStatistics,
    Tiling,
)
from grading.errors import UsageError
from grading.runtimes import to_probabilities
from grading.runtimes.networks.backbone import SHALLOW, Backbone, BackboneSpec
from grading.runtimes.networks.tile_network import LinearHead, StackedHead, TileNetwork
from grading.training.datasets.augmentation import Style
from grading.training.datasets.dataset import UNKNOWN, SlideTiles
from grading.training.datasets.folds import INNER_FOLDS
from grading.training.datasets.workspace import Workspace
from grading.training.heads.fine_tuning import fine_tune
from grading.training.heads.noisy_label_head import (
    Bag,
    HeadSettings,
    LinearScorer,
    estimate_epithelium,
    fit_head,
    fit_platt_scaling,
)
from grading.training.options import TrainingOptions
from grading.training.recipe import FittedTileModel, Recipe
from grading.training.recipes.necrosis_variants import sample_tiles
from grading.training.settings import apply_options, get_preset

# The mean of 89 biopsies from the PANDA set. It is fixed, so that new slides leave cached features valid.
STAIN_TARGET = StainStatistics(mean=(145.6, 165.8, 112.1), deviation=(37.1, 11.4, 6.6))

_NORMAL_TILES_PER_SLIDE = 800


@dataclass(frozen=True)
class ProstateSettings:
    backbone: str = "convnext_tiny.fb_in22k"
    stages: int | None = 2
    depths: tuple[int, ...] | None = (3, 3, 3, 3)  # later blocks are slower, and no better on tissue
    tile_px: int = 128
    spacing_um: float = 1.0
    input_px: int | None = None  # None: `tile_px`
    fine_tune: bool = False
    augment: bool = True
    hard_negatives: bool = True
    views: int = 2  # augmented copies of each tile, for a frozen backbone


PRESETS = {
    "duran2021": ProstateSettings(backbone=SHALLOW, stages=None, depths=None, tile_px=100, fine_tune=True)
}


def resolve_settings(options: TrainingOptions) -> ProstateSettings:
    """Combine the preset and `options`. Raise `UsageError` for an option that would have no effect."""
    if options.stacking:
        raise UsageError("--stacking belongs to the necrosis recipe")
    settings = get_preset(options, PRESETS, ProstateSettings())
    if options.backbone not in (None, settings.backbone):
        settings = replace(settings, stages=None, fine_tune=options.backbone == SHALLOW)
    if options.stages is not None or settings.stages is None:
        settings = replace(settings, depths=None)
    settings = apply_options(settings, options)
    if options.epochs and not settings.fine_tune:
        raise UsageError("--epochs needs --fine-tune or a preset: a linear classifier has no epochs")
    return settings


class ProstateRecipe(Recipe):
    def __init__(self, options: TrainingOptions) -> None:
        super().__init__(options)
        settings = self.settings = resolve_settings(options)
        input_px = settings.input_px or settings.tile_px
        self._spec = BackboneSpec(
            name=settings.backbone,
            input_px=input_px,
            stages=settings.stages,
            depths=settings.depths,
            deviation=settings.stages is not None,
        )
        self._head_settings = (
            HeadSettings() if settings.hard_negatives else HeadSettings(hard_negative_exponent=0)
        )
        self._frozen_backbone: Backbone | None = None
        self._bags: WeakKeyDictionary[SlideTiles, Bag] = WeakKeyDictionary()
        self.manifest = Manifest(
            name="prostate",
            description="Cancer in H&E prostate biopsies",
            licence="not stated",
            classes=("normal", "malignant"),
            positive_classes=("malignant",),
            region_class="Malignant",
            tiling=Tiling(tile_px=settings.tile_px, spacing_um=settings.spacing_um, input_px=input_px),
            preprocessing=Preprocessing(stain_target=STAIN_TARGET, min_tile_score=0.3),
            network=NetworkSpec(architecture=settings.backbone),
            threshold=0.5,
            cleanup=CleanupSettings(),
            decision=DecisionRule(
                positive_label="malignant",
                negative_label="normal",
                rule_out_label="normal",
                wide_and_deep=True,
                min_negative_tissue_mm2=0.5,
                review_low=0.5,
                review_high=0.5,
            ),
        )

    def fit(self, slides: Sequence[SlideTiles], workspace: Workspace) -> FittedTileModel:
        slides = [tiles for tiles in slides if (tiles.labels != UNKNOWN).any()]
        fit = self._fine_tune if self.settings.fine_tune else self._fit_frozen
        network, validation = fit(slides, workspace)
        return FittedTileModel(network, partial(workspace.predict_tiles, network), validation)

    def _fit_frozen(
        self, slides: Sequence[SlideTiles], workspace: Workspace
    ) -> tuple[TileNetwork, dict[SlideTiles, Floats]]:
        backbone = self._frozen_backbone = self._frozen_backbone or Backbone(self._spec)
        if missing := [tiles for tiles in slides if tiles not in self._bags]:
            for tiles in workspace.progress.track(missing, "Features"):
                self._bags[tiles] = self._build_bag(tiles, backbone, workspace)

        def predict_scores(linear: LinearScorer, held_out: Sequence[SlideTiles]) -> dict[SlideTiles, Floats]:
            return {tiles: linear(workspace.extract_features(backbone, tiles)) for tiles in held_out}

        def fit(training: Sequence[SlideTiles]) -> LinearScorer:
            return fit_head([self._bags[tiles] for tiles in training], self._head_settings)

        linear = fit(slides)
        scores: dict[SlideTiles, Floats] = {}
        for training, held_out in workspace.split_slides(slides, INNER_FOLDS):
            scores |= predict_scores(fit(training), held_out)
        slope, offset = _fit_platt_scaling(scores or predict_scores(linear, slides), workspace)
        head = LinearHead(backbone.feature_count, 2)
        weight, bias = map(torch.nn.init.zeros_, head.parameters())
        with torch.no_grad():
            weight[1], bias[1] = torch.from_numpy(linear.weight * slope), linear.bias * slope + offset
        validation = {
            tiles: to_probabilities(slide_scores[:, None] * slope + offset)
            for tiles, slide_scores in scores.items()
        }
        return TileNetwork(backbone, head.eval()), validation

    def _build_bag(self, tiles: SlideTiles, backbone: Backbone, workspace: Workspace) -> Bag:
        (indices,) = sample_tiles([tiles], _NORMAL_TILES_PER_SLIDE, workspace).indices
        views = [workspace.extract_features(backbone, tiles, indices)]
        for view in range(self.settings.views if self.settings.augment else 0):
            views.append(workspace.extract_features(backbone, tiles, indices, Style(), view))
        cue = np.array([estimate_epithelium(tiles.pixels[index]) for index in indices])
        return Bag(np.stack(views), workspace.is_positive(tiles.labels[indices]), cue)

    def _fine_tune(
        self, slides: Sequence[SlideTiles], workspace: Workspace
    ) -> tuple[TileNetwork, dict[SlideTiles, Floats]]:
        splits = workspace.split_slides(slides, INNER_FOLDS)
        training, validation_slides = splits[0] if splits else (slides, slides)
        backbone = Backbone(self._spec)
        head: LinearHead | StackedHead
        if self._spec.name == SHALLOW:
            head = LinearHead(backbone.feature_count, 2)
        else:
            # Initialise the head first: gradients from a random head would degrade the pretrained weights.
            head = self._fit_frozen(training, workspace)[0].head
        network = TileNetwork(backbone, head)
        fine_tune(
            network,
            replace(sample_tiles(training, _NORMAL_TILES_PER_SLIDE, workspace), is_overlapping=True),
            sample_tiles(validation_slides, _NORMAL_TILES_PER_SLIDE, workspace),
            workspace,
            Style() if self.settings.augment else None,
        )
        held_out = validation_slides if splits else ()
        return network, {tiles: workspace.predict_tiles(network, tiles).probabilities for tiles in held_out}


def _fit_platt_scaling(scores: dict[SlideTiles, Floats], workspace: Workspace) -> tuple[float, float]:
    labels = np.concatenate([tiles.labels for tiles in scores])
    is_labelled = labels != UNKNOWN
    return fit_platt_scaling(
        np.concatenate(list(scores.values()))[is_labelled], workspace.is_positive(labels[is_labelled])
    )
