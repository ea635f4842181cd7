"""Applies `TrainingOptions` to a recipe's settings."""

from collections.abc import Mapping
from dataclasses import asdict

from grading.errors import UsageError
from grading.runtimes.networks.backbone import SHALLOW
from grading.training.options import TrainingOptions


def get_preset[Settings](
    options: TrainingOptions, presets: Mapping[str, Settings], default: Settings
) -> Settings:
    """Return the preset that `options.preset` names, or `default` if it is None."""
    if options.preset is not None and options.preset not in presets:
        raise UsageError(f"This recipe has no preset '{options.preset}', only {', '.join(presets)}")
    return default if options.preset is None else presets[options.preset]


def apply_options[Settings](settings: Settings, options: TrainingOptions) -> Settings:
    """Return `settings` with each field replaced by the option of the same name, unless that is None."""
    overrides = {name: value for name, value in asdict(options).items() if value is not None}
    fields = vars(settings) | {name: overrides[name] for name in vars(settings).keys() & overrides}
    if fields["backbone"] == SHALLOW and not fields["fine_tune"]:
        raise UsageError("The shallow network has no pretrained weights, so it cannot be frozen")
    return type(settings)(**fields)
