"""A timm classifier built from an architecture name and safetensors weights, so that no file supplies code."""

from pathlib import Path

import timm
from pydantic import Field, JsonValue, field_validator
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from grading.bundles.bundle import Bundle
from grading.bundles.manifest import FrozenModel
from grading.errors import UsageError
from grading.runtimes.devices import TORCH_WEIGHTS_FILE


class TimmSpec(FrozenModel):
    """The name and keyword arguments for `timm.create_model`."""

    name: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _reject_weight_sources(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if any(name.startswith(("pretrained", "checkpoint", "cache")) for name in arguments):
            raise ValueError("may not name other weights to load")
        return arguments


class ClassifierWithFeatures(nn.Module):
    """Wraps a timm classifier so that it returns both logits and features."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        feature_maps = self.model.forward_features(images)  # type: ignore[operator]
        return self.model.forward_head(feature_maps), self.model.forward_head(feature_maps, pre_logits=True)  # type: ignore[operator]


def load_timm_network(bundle: Bundle) -> nn.Module:
    """Return the bundle's classifier as a module that outputs logits and features."""
    spec = TimmSpec.model_validate(bundle.manifest.network.options["timm"])
    return ClassifierWithFeatures(build_classifier(spec, bundle.file(TORCH_WEIGHTS_FILE))).eval()


def build_classifier(spec: TimmSpec, weights_path: Path) -> nn.Module:
    """Build the architecture `spec` and load `weights_path`. Raise UsageError if they do not match."""
    # A name such as hf-hub:... would be downloaded.
    if ":" in spec.name or not timm.is_model(spec.name):
        raise UsageError(f"timm has no architecture '{spec.name}'")
    try:
        state = load_file(weights_path)
    except SafetensorError as error:
        raise UsageError(f"{weights_path} is damaged or is not safetensors: {error}") from error
    classifier_names = getattr(timm.get_pretrained_cfg(spec.name), "classifier", "head")
    head_weight = state.get(
        f"{classifier_names[0] if isinstance(classifier_names, tuple) else classifier_names}.weight"
    )
    if head_weight is None:
        raise UsageError(
            f"{weights_path} has no classifier for {spec.name}. To train one on an encoder: slidegrade train --backbone"
        )
    model: nn.Module = timm.create_model(spec.name, **spec.arguments | {"num_classes": len(head_weight)})
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UsageError(
            f"{weights_path} does not fit {spec.name}: {' '.join(str(error).split())[:300]}"
        ) from error
    return model.eval()
