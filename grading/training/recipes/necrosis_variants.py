"""The plain, augmented, hard-negative and stacked models of Rai et al., as heads on one backbone."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from grading.arrays import Floats, Integers
from grading.runtimes.networks.backbone import Backbone
from grading.runtimes.networks.tile_network import LinearHead, StackedHead, TileNetwork
from grading.training.datasets.dataset import UNKNOWN, LabelSource, SlideTiles, TileSample
from grading.training.datasets.workspace import Workspace
from grading.training.heads.fitting import TileExamples, fit_by_epochs, fit_logistic
from grading.training.recipes.necrosis_settings import NecrosisSettings

PENALTY = 0.01
_STACKING_PENALTY = 0.02


def sample_tiles(slides: Sequence[SlideTiles], negatives_per_slide: int, workspace: Workspace) -> TileSample:
    """Sample all positive tiles, all rejected tiles, and up to `negatives_per_slide` random negative tiles."""
    indices = []
    for tiles in slides:
        is_labelled = tiles.labels != UNKNOWN
        is_sampled = workspace.is_positive(tiles.labels) | (
            is_labelled & (tiles.origins == LabelSource.REJECTED)
        )
        # Seed by slide, so that its sample and the cached features are the same in every fold.
        order = np.random.default_rng([workspace.options.seed, int(tiles.key[:8], 16)]).permutation(
            len(tiles)
        )
        is_sampled[order[(is_labelled & ~is_sampled)[order]][:negatives_per_slide]] = True
        indices.append(np.flatnonzero(is_sampled))
    return TileSample(slides, indices)


class HeadFitter:
    """Fits the enabled head variants on one backbone."""

    def __init__(self, backbone: Backbone, settings: NecrosisSettings, workspace: Workspace) -> None:
        self._backbone, self._settings, self._workspace = backbone, settings, workspace
        variants = {
            "plain": True,
            "augmented": settings.augment,
            "hard negatives": settings.hard_negatives,
            "stacked": settings.stacking,
        }
        self._enabled_variants = [name for name, is_enabled in variants.items() if is_enabled]
        self.selected_variant = self._enabled_variants[-1]

    def fit_heads(
        self, slides: Sequence[SlideTiles], validation_slides: Sequence[SlideTiles]
    ) -> Mapping[str, LinearHead | StackedHead]:
        settings, workspace = self._settings, self._workspace
        sample = sample_tiles(slides, settings.negatives_per_slide, workspace)
        fit_head = partial(fit_logistic, penalty=PENALTY, workspace=workspace)
        if schedule := settings.head_schedule:
            validation = self.build_examples(
                sample_tiles(validation_slides, settings.negatives_per_slide, workspace)
            )
            fit_head = partial(fit_by_epochs, validation=validation, schedule=schedule, workspace=workspace)
        names = self._enabled_variants
        if workspace.options.tables:
            names = ["plain", "augmented", "hard negatives", "stacked"]
        # Without stacking, hard-negative mining starts from the augmented head, so that both take effect.
        mining_variant = "augmented" if settings.augment and not settings.stacking else "plain"

        examples = {"plain": self.build_examples(sample)}
        if "augmented" in names:
            views = (self.build_examples(sample, view) for view in range(settings.views))
            examples["augmented"] = _concatenate_examples([examples["plain"], *views])
        if mining_variant != "plain" and "stacked" not in names:
            del examples["plain"]
        heads = {name: fit_head(variant_examples) for name, variant_examples in examples.items()}
        if "hard negatives" in names:
            hard_negatives = self.build_examples(self._find_false_positives(heads[mining_variant], sample))
            heads["hard negatives"] = (
                fit_head(_concatenate_examples([examples[mining_variant], hard_negatives]))
                if len(hard_negatives.labels)
                else heads[mining_variant]
            )
        if "stacked" not in names:
            return heads
        members = [
            head for name, head in heads.items() if name in self._enabled_variants or not settings.stacking
        ]
        return {**heads, "stacked": self._fit_stack(members, TileSample.from_labelled_tiles(slides))}

    def prepare_features(self, tiles: SlideTiles) -> None:
        """Cache the features of one slide in advance, so that the slowest step can report progress."""
        sample = sample_tiles([tiles], self._settings.negatives_per_slide, self._workspace)
        for view in (None, *range(self._settings.views if self._settings.augment else 0)):
            self.build_examples(sample, view)

    def build_examples(self, sample: TileSample, view: int | None = None) -> TileExamples:
        augmentation = None if view is None else self._settings.augmentation
        features = [
            self._workspace.extract_features(self._backbone, tiles, tile_indices, augmentation, view or 0)
            for tiles, tile_indices in sample
        ]
        return TileExamples(np.concatenate(features), sample.labels)

    def _predict_probabilities(self, head: LinearHead, tiles: SlideTiles) -> Floats:
        return self._workspace.predict_tiles(TileNetwork(self._backbone, head), tiles).probabilities

    def _find_false_positives(self, head: LinearHead, sample: TileSample) -> TileSample:
        """Return the labelled tiles outside `sample`, which are all negative, that `head` scores as positive."""
        manifest = self._workspace.manifest
        indices: list[Integers] = []
        for tiles, tile_indices in sample:
            unsampled = np.setdiff1d(np.flatnonzero(tiles.labels != UNKNOWN), tile_indices)
            if len(unsampled):
                positive = self._predict_probabilities(head, tiles)[:, manifest.positive_indices]
                unsampled = unsampled[positive.sum(axis=1)[unsampled] >= 0.5]
            indices.append(unsampled)
        return TileSample(sample.slides, indices)

    def _fit_stack(self, members: Sequence[LinearHead], sample: TileSample) -> StackedHead:
        member_probabilities = [
            np.hstack([self._predict_probabilities(member, tiles)[tile_indices] for member in members])
            for tiles, tile_indices in sample
        ]
        examples = TileExamples(np.concatenate(member_probabilities), sample.labels)
        return StackedHead(members, fit_logistic(examples, _STACKING_PENALTY, self._workspace))


def _concatenate_examples(parts: Sequence[TileExamples]) -> TileExamples:
    return TileExamples(
        np.concatenate([part.features for part in parts]), np.concatenate([part.labels for part in parts])
    )
