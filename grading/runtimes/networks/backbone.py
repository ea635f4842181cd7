"""The feature extractor of a tile network."""

import logging
from itertools import pairwise
from typing import Any, Self

import timm
import torch
import torchvision
from pydantic import JsonValue
from pydantic_core import to_jsonable_python
from timm.models._hub import load_model_config_from_path
from torch import Tensor, nn

from grading.bundles.manifest import FrozenModel, Preprocessing, Triple
from grading.errors import FailedError, UsageError
from grading.runtimes.networks.hub import configure_hub_client

SHALLOW = "shallow"
_NEWTON_SCHULZ_STEP_COUNT = 6
_MAX_TEXTURE_CHANNELS = 96  # the feature count is quadratic in the channel count
_TORCHVISION_PREFIX = "torchvision:"

_CHANNELS = (3, 16, 32, 64, 96, 128)
_DENSE_UNITS = (128, 128, 128, 128)


class BackboneSpec(FrozenModel):
    """The architecture and pooling of a backbone, as stored in the manifest."""

    name: str  # timm's name, `torchvision:NAME` or `shallow`
    input_px: int
    stages: int | None = None  # keep this many stages, and pool the stem and each of them
    depths: tuple[int, ...] | None = None  # fewer blocks in each stage, for timm models that allow it
    deviation: bool = False  # also pool each channel's standard deviation
    maximum: bool = False  # also pool each channel's maximum
    texture: bool = False  # also pool the channel covariance of the first stage
    rgb: tuple[Triple, Triple] | None = None  # input mean and deviation; overrides the pretrained ones
    timm_arguments: dict[str, JsonValue] | None = None  # for `timm.create_model`

    def remove_local_path(self) -> Self:
        """Return the spec to store in a bundle, with a `local-dir:` name replaced by its architecture."""
        source, _, directory = self.name.partition(":")
        if source.lower() != "local-dir":
            return self
        config, name, arguments = load_model_config_from_path(directory)
        overlay = {
            key: config[key] for key in ("input_size", "fixed_input_size", "mean", "std") if key in config
        }
        arguments = to_jsonable_python({**arguments, "pretrained_cfg_overlay": overlay})
        return self.model_copy(update={"name": name, "timm_arguments": arguments})


class Backbone(nn.Module):
    """Maps RGB tiles, normalised with the default `Preprocessing`, to one feature vector for each tile."""

    shift: Tensor
    gain: Tensor

    def __init__(self, spec: BackboneSpec, pretrained: bool = True) -> None:
        super().__init__()
        self.spec = spec
        self.body = _create_body(spec, pretrained)
        default, pretrained_config = Preprocessing(), getattr(self.body, "pretrained_cfg", {})
        mean, deviation = spec.rgb or (
            pretrained_config.get("mean", default.mean),
            pretrained_config.get("std", default.deviation),
        )
        self._renormalises = (tuple(mean), tuple(deviation)) != (default.mean, default.deviation)
        values = torch.tensor([default.mean, default.deviation, mean, deviation])[:, None, :, None, None]
        self.register_buffer("gain", values[1] / values[3])
        self.register_buffer("shift", (values[0] - values[2]) / values[3])
        # Round to the half precision of the bundle, so that the head is trained on the stored weights.
        for weight in self.parameters():
            if weight.dim() >= 2:
                weight.data = weight.data.half().float()
        self.eval()
        try:
            with torch.no_grad():
                self.feature_count: int = self(torch.zeros(1, 3, spec.input_px, spec.input_px)).shape[1]
        except (AssertionError, RuntimeError) as error:
            raise UsageError(f"{spec.name} cannot take an input of {spec.input_px} px: {error}") from error

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.body(images * self.gain + self.shift if self._renormalises else images)
        pooled = []
        for stage, output in enumerate(outputs if isinstance(outputs, list | tuple) else [outputs]):
            values = output if output.dtype == torch.float32 else output.float()  # after mixed precision
            if values.dim() == 2:
                pooled.append(values)
                continue
            if getattr(self.body, "output_fmt", None) == "NHWC":
                values = values.permute(0, 3, 1, 2)
            mean = _pool_mean(values)
            pooled.append(mean)
            if self.spec.deviation:
                pooled.append(torch.sqrt(torch.relu(_pool_mean(values * values) - mean * mean) + 1e-4))
            if self.spec.maximum:
                pooled.append(nn.functional.adaptive_max_pool2d(values, 1).flatten(1))
            if self.spec.texture and stage == 1 and values.shape[1] <= _MAX_TEXTURE_CHANNELS:
                pooled.append(self._pool_covariance(values))
        return torch.cat(pooled, 1) if len(pooled) > 1 else pooled[0]

    def _pool_covariance(self, feature_maps: Tensor) -> Tensor:
        """Return the square root of the channel covariance, by Newton-Schulz iteration, which ncnn can run."""
        channel_count, position_count = (
            int(feature_maps.shape[1]),
            int(feature_maps.shape[2] * feature_maps.shape[3]),
        )
        with torch.autocast(feature_maps.device.type, enabled=False):
            centred = (feature_maps - nn.functional.adaptive_avg_pool2d(feature_maps, 1)).flatten(2)
            covariance = centred @ centred.transpose(1, 2) / position_count
            identity = torch.eye(channel_count, device=feature_maps.device)[None]
            trace = (covariance * identity).sum((1, 2), keepdim=True) + 1e-6
            root = covariance / trace
            inverse = 1.5 * identity - 0.5 * root
            root = root @ inverse
            for _ in range(_NEWTON_SCHULZ_STEP_COUNT - 1):
                step = 1.5 * identity - 0.5 * (inverse @ root)
                root, inverse = root @ step, step @ inverse
            root = root * trace.sqrt()
        # The matrix is symmetric, so most of the lower triangle is omitted.
        band_height = -(-channel_count // 4)
        return torch.cat(
            [
                root[:, top : top + band_height, top:].flatten(1)
                for top in range(0, channel_count, band_height)
            ],
            1,
        )


def _pool_mean(feature_maps: Tensor) -> Tensor:
    return nn.functional.adaptive_avg_pool2d(feature_maps, 1).flatten(1)


def _create_body(spec: BackboneSpec, pretrained: bool) -> nn.Module:
    if spec.name == SHALLOW:
        return ShallowCnn(spec.input_px)
    try:
        return (_create_torchvision_body if spec.name.startswith(_TORCHVISION_PREFIX) else _create_timm_body)(
            spec, pretrained
        )
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        raise UsageError(f"The backbone {spec.name} cannot be built: {error}") from error
    except OSError as error:
        raise FailedError(f"The weights of {spec.name} cannot be downloaded: {error}") from error


def _create_timm_body(spec: BackboneSpec, pretrained: bool) -> nn.Module:
    configure_hub_client()
    # timm warns about the classifier's weights, which are omitted deliberately.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    arguments: dict[str, Any] = dict(spec.timm_arguments or {})
    if spec.stages is None:
        arguments["num_classes"] = 0
    else:
        arguments |= {"features_only": True, "out_indices": tuple(range(spec.stages + 1))}
        arguments |= {"depths": spec.depths, "pretrained_strict": False} if spec.depths else {}
    body: nn.Module = timm.create_model(spec.name, pretrained=pretrained, **arguments)
    return body


def _create_torchvision_body(spec: BackboneSpec, pretrained: bool) -> nn.Module:
    if spec.stages is not None:
        raise ValueError(f"stages={spec.stages} is supported only for timm backbones")
    name = spec.name.removeprefix(_TORCHVISION_PREFIX)
    body: nn.Module = torchvision.models.get_model(name, weights="DEFAULT" if pretrained else None)
    layers = [name for name, layer in body.named_modules() if isinstance(layer, nn.Linear)]
    if layers:
        body.set_submodule(layers[-1], nn.Identity())
    return body


class ShallowCnn(nn.Sequential):
    """Five convolutions and three dense layers, after PROMETEO (Duran-Lopez et al.), with slidegrade's own sizes."""

    def __init__(self, input_px: int) -> None:
        layers: list[nn.Module] = []
        for index, (input_width, output_width) in enumerate(pairwise(_CHANNELS)):
            layers += [
                nn.Conv2d(input_width, output_width, 3, padding=1, bias=False),
                nn.BatchNorm2d(output_width),
                nn.ReLU(),
            ]
            if input_px >> index >= 8:
                layers.append(nn.MaxPool2d(2))
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        for input_width, output_width in pairwise(_DENSE_UNITS):
            layers += [nn.Linear(input_width, output_width), nn.ReLU()]
        super().__init__(*layers)
