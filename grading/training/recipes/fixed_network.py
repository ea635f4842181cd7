"""Reuses a bundle's network unchanged: as a cascade's teacher, or to fit new limits and Wide & Deep."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from grading.arrays import Pixels
from grading.bundles.bundle import Bundle
from grading.bundles.manifest import Manifest, NetworkSpec
from grading.errors import UsageError
from grading.inference.cascade.student import STUDENT_PREFIX
from grading.inference.prediction import Model
from grading.quality.familiarity import FAMILIARITY_FILE
from grading.runtimes import Output, run_in_batches, select_runtime
from grading.scoring.wide_deep import WEIGHTS_FILE as WIDE_AND_DEEP_FILE
from grading.training.datasets.cache import TrainingCache, compute_cache_key
from grading.training.datasets.dataset import SlideTiles
from grading.training.importing.manifest_builder import NOT_VALIDATED_SUFFIX
from grading.training.options import TrainingOptions
from grading.training.recipe import FittedTileModel, Recipe

if TYPE_CHECKING:
    from grading.training.datasets.workspace import Workspace

_FITTED_SUFFIX = ", with its limits fitted to a lab's slides"
_FAMILIARITY_FITTED_SUFFIX = ", with only its familiarity check fitted to a lab's slides"
_OUTPUT_FILE = "output.npz"


def get_network_checksums(bundle: Bundle) -> dict[str, str]:
    """Return the checksums of the tile network's files, by file name."""
    return {
        name: checksum
        for name, checksum in bundle.manifest.checksums.items()
        if name not in (FAMILIARITY_FILE, WIDE_AND_DEEP_FILE) and not name.startswith(STUDENT_PREFIX)
    }


def predict_with_cache(model: Model, tiles: SlideTiles, cache: TrainingCache) -> Output:
    """Return the output of `model` for `tiles`, from `cache` if an earlier fit or distillation computed it."""

    def write_output(directory: Path) -> None:
        output = run_in_batches(model.network, tiles.pixels)
        model.detect_unfamiliar_tiles(output)  # raises for an invalid output, before it is cached
        features = output.probabilities if output.features is None else output.features
        np.savez(directory / _OUTPUT_FILE, probabilities=output.probabilities, features=features)

    manifest, bundle = model.manifest, model.bundle
    key = compute_cache_key(
        get_network_checksums(bundle),
        select_runtime(bundle),
        manifest.network,
        manifest.preprocessing,
        tiles.key,
    )
    with np.load(cache.get_or_create(key, write_output) / _OUTPUT_FILE) as stored:
        return Output(stored["probabilities"], stored["features"])


class FixedNetworkRecipe(Recipe):
    """Fits everything except the network. Removes a cascade, which was validated for the old threshold."""

    has_fixed_classes = True
    uses_unlabelled_slides = True

    def __init__(self, bundle: Bundle, options: TrainingOptions) -> None:
        super().__init__(options)
        self._model, self._cache = Model(bundle), TrainingCache(options.cache)
        self._description = bundle.manifest.description
        for suffix in (NOT_VALIDATED_SUFFIX, _FITTED_SUFFIX, _FAMILIARITY_FITTED_SUFFIX):
            self._description = self._description.removesuffix(suffix)
        # A sensitivity that was validated on other tissue does not hold for the tissue that becomes familiar.
        decision = bundle.manifest.decision.model_copy(update={"sensitivity_validation": None})
        self.manifest = bundle.manifest.model_copy(
            update={"cascade": None, "description": self._description + _FITTED_SUFFIX, "decision": decision}
        )

    def get_training_fingerprints(self) -> tuple[str, ...]:
        """Empty for an imported network: its `training.slides` were used only to fit its limits."""
        manifest = self._model.manifest
        return (
            manifest.training.slides if manifest.training and "backbone" in manifest.network.options else ()
        )

    def fit(self, slides: Sequence[SlideTiles], workspace: "Workspace") -> FittedTileModel:
        def predict(tiles: SlideTiles) -> Output:
            return predict_with_cache(self._model, tiles, self._cache)

        tracked = workspace.progress.track(slides, "Network")
        return FittedTileModel(None, predict, {tiles: predict(tiles).probabilities for tiles in tracked})

    def describe_familiarity_fit(self) -> str:
        return self._description + _FAMILIARITY_FITTED_SUFFIX

    def copy_slide_classifier(self, directory: Path) -> None:
        if self._model.manifest.decision.wide_and_deep:
            shutil.copyfile(self._model.bundle.file(WIDE_AND_DEEP_FILE), directory / WIDE_AND_DEEP_FILE)

    def save_network(
        self, fitted: FittedTileModel, manifest: Manifest, tiles: Pixels, directory: Path
    ) -> NetworkSpec:
        if self._model.network(tiles[:1]).features is None:
            raise UsageError(f"The network of {self._model.name} gives no features for a familiarity check")
        for name in get_network_checksums(self._model.bundle):
            shutil.copyfile(self._model.bundle.file(name), directory / name)
        return manifest.network
