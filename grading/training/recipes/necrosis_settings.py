"""The default settings of the necrosis recipe, and the published configuration as a preset."""

from dataclasses import dataclass, replace

from grading.errors import UsageError
from grading.runtimes.networks.backbone import SHALLOW
from grading.training.datasets.augmentation import Augmentation
from grading.training.heads.fine_tuning import Schedule
from grading.training.options import TrainingOptions
from grading.training.settings import apply_options, get_preset


@dataclass(frozen=True)
class NecrosisSettings:
    backbone: str = "resnet18.a1_in1k"
    stages: int | None = 3
    tile_px: int = 256
    spacing_um: float = 1.0
    input_px: int = 128
    fine_tune: bool = False
    augment: bool = False
    hard_negatives: bool = True
    stacking: bool = False
    negatives_per_slide: int = 800
    augmentation: Augmentation = Augmentation(stain=0.1)  # noqa: RUF009 - it is frozen
    views: int = 3  # augmented copies of each sampled tile
    head_schedule: Schedule | None = None  # None: logistic regression
    rgb_from_fold: bool = False
    min_region_mm2: float = 0.15


PRESETS = {
    "rai2022": NecrosisSettings(
        backbone="densenet161.tv_in1k",
        stages=None,
        input_px=256,
        augment=True,
        stacking=True,
        augmentation=Augmentation(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1),
        head_schedule=Schedule(epochs=100, learning_rate=1e-4, halve_every_epochs=20, batch_tiles=32),
        rgb_from_fold=True,
        min_region_mm2=0,
    )
}


def resolve_settings(options: TrainingOptions) -> NecrosisSettings:
    """Combine the preset and `options`. Raise `UsageError` for an option that would have no effect."""
    settings = get_preset(options, PRESETS, NecrosisSettings())
    if options.tile_px:
        scaled_input_px = options.tile_px * settings.input_px // settings.tile_px
        settings = replace(settings, input_px=max(scaled_input_px, min(options.tile_px, settings.input_px)))
    if options.backbone not in (None, settings.backbone):
        # The default `stages` and `input_px` are specific to the default backbone.
        is_untrained = options.backbone == SHALLOW
        settings = replace(
            settings, stages=None, input_px=options.tile_px or settings.tile_px, fine_tune=is_untrained
        )
    settings = apply_options(settings, options)
    if options.augment is None and (settings.fine_tune or settings.stacking):
        settings = replace(settings, augment=True)
    if options.epochs and settings.head_schedule:
        settings = replace(settings, head_schedule=replace(settings.head_schedule, epochs=options.epochs))
    if options.epochs and not (settings.fine_tune or settings.head_schedule):
        raise UsageError("--epochs needs --fine-tune or a preset: logistic regression has no epochs")
    if settings.stacking and not (settings.augment or settings.hard_negatives):
        raise UsageError("--stacking needs a second model to stack: --augment or --hard-negatives")
    return settings
