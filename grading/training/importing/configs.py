"""Reads the config.json of a WSInfer model or of a timm classifier."""

import logging
from typing import Any, Literal

import timm
from pydantic import BaseModel, JsonValue

from grading.bundles.manifest import Preprocessing, Triple
from grading.errors import UsageError
from grading.runtimes.networks.timm_classifier import TimmSpec
from grading.training.importing.external_model import ExternalModel, ExternalNetwork, FileFinder, get_side_px
from grading.training.importing.options import NORMALISATIONS
from grading.training.importing.timm_network import TimmNetwork
from grading.training.importing.torchscript import ScriptedNetwork

_SAFETENSORS_FILE = "model.safetensors"
_TORCHSCRIPT_FILE = "torchscript_model.pt"
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}

_log = logging.getLogger(__name__)


class _WsinferTransform(BaseModel):
    name: Literal["Resize", "ToTensor", "Normalize"]
    arguments: dict[str, Any] | None = None


class _ResizeArguments(BaseModel, extra="forbid"):
    size: int | tuple[int] | tuple[int, int]
    interpolation: Literal[0, 1, 2, 3] = 2
    antialias: bool = True  # Pillow always antialiases


class _NormalizeArguments(BaseModel):
    mean: Triple | tuple[float] | float
    std: Triple | tuple[float] | float


class _WsinferConfig(BaseModel):
    architecture: str
    class_names: tuple[str, ...]
    patch_size_pixels: int
    spacing_um_px: float
    transform: list[_WsinferTransform]


class _TimmPretrainedConfig(BaseModel):
    input_size: tuple[Literal[3], int, int] | None = None
    fixed_input_size: bool = False
    interpolation: str = "bilinear"
    mean: Triple | None = None
    std: Triple | None = None
    license: str | None = None


class _TimmConfig(BaseModel):
    architecture: str
    label_names: tuple[str, ...] = ()
    global_pool: str | None = None
    model_args: dict[str, JsonValue] = {}


def read_wsinfer(fields: dict[str, Any], find_file: FileFinder) -> ExternalModel:
    """Parse the `fields` of a WSInfer config.json."""
    config = _WsinferConfig.model_validate(fields)
    steps = {step.name: step.arguments or {} for step in config.transform}
    if len(steps) < len(config.transform):
        raise UsageError("A transform that has the same step twice cannot be imported")
    resize = _ResizeArguments.model_validate(steps.get("Resize", {"size": config.patch_size_pixels}))
    preprocessing = NORMALISATIONS["0-1"]
    if "Normalize" in steps:
        statistics = _NormalizeArguments.model_validate(steps["Normalize"])
        preprocessing = Preprocessing(mean=_to_triple(statistics.mean), deviation=_to_triple(statistics.std))

    def load_network() -> ExternalNetwork:
        reason = f"it has neither {_SAFETENSORS_FILE} nor {_TORCHSCRIPT_FILE}"
        if weights := find_file(_SAFETENSORS_FILE):
            try:
                return TimmNetwork(TimmSpec(name=config.architecture), weights)
            except UsageError as error:
                reason = f"it has no {_TORCHSCRIPT_FILE}, and {error}"
                _log.debug("%s", error)
        if script := find_file(_TORCHSCRIPT_FILE):
            return ScriptedNetwork(script, config.architecture)
        raise UsageError(f"The model cannot be imported: {reason}")

    return ExternalModel(
        "WSInfer",
        load_network,
        config.class_names,
        config.spacing_um_px,
        config.patch_size_pixels,
        get_side_px((resize.size,) if isinstance(resize.size, int) else resize.size),
        _PILLOW_FILTERS[resize.interpolation],
        preprocessing,
    )


def read_timm(fields: dict[str, Any], find_file: FileFinder) -> ExternalModel:
    """Parse the `fields` of a timm config.json."""
    config = _TimmConfig.model_validate(fields)
    # Older configs have these fields at the top level. Weights without a config have none of them.
    pretrained = _TimmPretrainedConfig.model_validate(fields.get("pretrained_cfg", fields))
    arguments = config.model_args | ({"global_pool": config.global_pool} if config.global_pool else {})
    if pretrained.fixed_input_size and pretrained.input_size:
        arguments.setdefault("img_size", pretrained.input_size[1])
    if not timm.is_model(config.architecture):
        raise UsageError(f"timm has no architecture '{config.architecture}'")

    def load_network() -> ExternalNetwork:
        weights = find_file(_SAFETENSORS_FILE)
        if weights is None:
            raise UsageError(
                f"The model has no {_SAFETENSORS_FILE}. Pickles can run code and are not opened."
            )
        return TimmNetwork(TimmSpec(name=config.architecture, arguments=arguments), weights)

    has_statistics = pretrained.mean and pretrained.std
    return ExternalModel(
        "timm",
        load_network,
        config.label_names,
        input_px=get_side_px(pretrained.input_size[1:]) if pretrained.input_size else None,
        resampling=pretrained.interpolation,
        preprocessing=Preprocessing(mean=pretrained.mean, deviation=pretrained.std)
        if has_statistics
        else None,
        licence=pretrained.license,
    )


def _to_triple(values: tuple[float, ...] | float) -> Triple:
    red, green, blue = ((values if isinstance(values, tuple) else (values,)) * 3)[:3]
    return red, green, blue
