"""The training options that a user can set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class TrainingOptions:
    """Options for `train` and `fit_model`. None selects the recipe's default.

    `fit_model` keeps the network, so it ignores the options that configure one.

    Args:
        preset: A published configuration: `rai2022` (necrosis) or `duran2021` (prostate).
        backbone: A timm model name, `local-dir:DIR`, or `shallow` for a small network without pretraining.
        stages: Truncate the backbone after this stage.
        tile_px: The side length of a tile, in pixels at `spacing_um`.
        spacing_um: The pixel size of a tile, in µm.
        input_px: The side length to which a tile is resized for the network.
        min_region_mm2: Predicted regions with a smaller area are removed.
        fine_tune: Train the backbone as well as the head.
        epochs: The maximum epoch count. Requires `fine_tune` or a preset.
        augment: Also train on randomly augmented tiles.
        hard_negatives: Give more weight to negative tiles that the model scores as positive.
        stacking: Combine several heads with logistic regression (necrosis recipe only).
        blend: Blend each tile's probabilities with its neighbours' if that raises the held-out F1.
        wide_and_deep: Label slides with a Wide & Deep network instead of by their regions.
        sensitivity: The target sensitivity of the Wide & Deep threshold, above 0 and at most 1.
        grid_search: Search for the layer and unit counts of Wide & Deep.
        tables: Add the publications' comparison tables, computed on these slides, to the report.
        folds: The maximum number of cross-validation folds.
        split_by: The unit that stays in one fold. With `slide`, folds by patient are reported too.
        seed: The random seed for folds, sampling and initialisation.
        device: A torch device such as `cpu` or `cuda`. By default an accelerator, if there is one.
        cache: The directory for tiles and features. By default the user's cache directory.

    Example:
        >>> options = slidegrade.TrainingOptions(fine_tune=True, epochs=5, cache="~/cache")
        >>> slidegrade.train("~/slides", "necrosis", "~/models/necrosis", options=options)
    """

    preset: str | None = None
    backbone: str | None = None
    stages: int | None = None
    tile_px: int | None = None
    spacing_um: float | None = None
    input_px: int | None = None
    min_region_mm2: float | None = None
    fine_tune: bool | None = None
    epochs: int | None = None
    augment: bool | None = None
    hard_negatives: bool | None = None
    stacking: bool | None = None
    blend: bool = True
    wide_and_deep: bool | None = None
    sensitivity: float = 0.99
    grid_search: bool = False
    tables: bool = False
    folds: int = 5
    split_by: Literal["patient", "slide"] = "patient"
    seed: int = 0
    device: str | None = None
    cache: str | Path | None = None
