"""The recipe interface. Tiling, folds, thresholds, familiarity, review band and export are shared by all recipes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from grading.arrays import Floats, Pixels
from grading.bundles.manifest import Manifest, NetworkSpec
from grading.errors import UsageError, require_extra
from grading.runtimes import Output
from grading.training.datasets.dataset import SlideTiles
from grading.training.options import TrainingOptions

if TYPE_CHECKING:
    from grading.runtimes.networks.tile_network import TileNetwork
    from grading.training.datasets.workspace import Workspace

_log = logging.getLogger(__name__)

_RECIPES = {"necrosis": "NecrosisRecipe", "prostate": "ProstateRecipe"}


@dataclass(frozen=True)
class FittedTileModel:
    """A fitted tile model, with its held-out predictions for the training slides."""

    network: "TileNetwork | None"  # None only if the recipe overrides `save_network`
    predict: Callable[[SlideTiles], Output]  # returns probabilities and features for every tile
    # Class probabilities for training slides that were held out in an inner fold or for early stopping.
    # The threshold is selected on these.
    validation: Mapping[SlideTiles, Floats]
    variants: Mapping[str, "FittedTileModel"] = field(default_factory=dict)  # for the report's tables


class Recipe(ABC):
    """Defines a model's classes and tiling, and how its tile network is fitted."""

    # The initial manifest. Training adds the name, network, threshold, familiarity limits, review band
    # and results.
    manifest: Manifest
    has_fixed_classes = False  # True: keep every class, even one without annotations
    uses_unlabelled_slides = False  # True: they are included in the familiarity check

    def __init__(self, options: TrainingOptions) -> None:
        self.options = options

    def get_training_fingerprints(self) -> tuple[str, ...]:
        """Return the fingerprints of the slides that the network was trained on before this run."""
        return ()

    @abstractmethod
    def fit(self, slides: Sequence[SlideTiles], workspace: "Workspace") -> FittedTileModel:
        """Fit a tile model to `slides`. Called once with all slides, and once for each fold."""

    def save_network(
        self, fitted: FittedTileModel, manifest: Manifest, tiles: Pixels, directory: Path
    ) -> NetworkSpec:
        """Write the weights to `directory`, also for ncnn if its outputs match torch's on `tiles`."""
        from grading.training.export.network_files import NotExportableError, export_ncnn

        assert fitted.network
        spec = fitted.network.spec
        fitted.network.save(directory)
        try:
            export_ncnn(fitted.network, manifest.model_copy(update={"network": spec}), tiles, directory)
        except NotExportableError as error:
            _log.warning('%s. The model will need the "train" extra wherever it grades.', error)
            return spec.model_copy(update={"runtime": "torch"})
        return spec


def load_recipe(name: str, options: TrainingOptions) -> Recipe:
    """Instantiate the built-in recipe `name`. Raise `UsageError` if it does not exist."""
    if name not in _RECIPES:
        raise UsageError(f"There is no recipe '{name}'. Choose from {', '.join(_RECIPES)}.")
    require_extra("train")
    recipe: Recipe = getattr(import_module(f"grading.training.recipes.{name}"), _RECIPES[name])(options)
    return recipe
