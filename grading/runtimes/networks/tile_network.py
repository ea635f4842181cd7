"""A tile network in torch: a backbone followed by a classification head."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from grading.bundles.bundle import Bundle
from grading.bundles.manifest import NetworkSpec
from grading.runtimes.devices import TORCH_WEIGHTS_FILE
from grading.runtimes.networks.backbone import Backbone, BackboneSpec
from grading.runtimes.networks.scaling import compute_feature_scale


class LinearHead(nn.Module):
    """A linear layer from standardised features to logits."""

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, feature_count))
        self.register_buffer("scale", torch.ones(1, feature_count))
        self.layers = nn.Sequential(nn.Linear(feature_count, class_count))  # stored weights have this name

    def fit_standardisation(self, features: Tensor) -> None:
        """Fit `mean` and `scale` to `features`."""
        self.mean = features.mean(0, keepdim=True)
        self.scale = compute_feature_scale(features.std(0, keepdim=True, correction=0))

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.layers((features - self.mean) * self.scale)
        return logits


class StackedHead(nn.Module):
    """Logistic regression over the probabilities of several heads."""

    def __init__(self, members: Sequence[LinearHead], combiner: LinearHead) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.combiner = combiner

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.combiner(torch.cat([member(features).softmax(1) for member in self.members], 1))
        return logits


class TileNetwork(nn.Module):
    """A backbone and a head, which can be saved to a bundle and rebuilt from it."""

    def __init__(self, backbone: Backbone, head: LinearHead | StackedHead) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the features for the familiarity check."""
        features = self.backbone(images)
        return self.head(features), features

    @property
    def spec(self) -> NetworkSpec:
        head = {"stacked": len(self.head.members)} if isinstance(self.head, StackedHead) else {}
        spec = self.backbone.spec
        options = {"backbone": spec.model_dump(mode="json", exclude_defaults=True), **head}
        return NetworkSpec.model_validate({"architecture": spec.name, "options": options})

    def save(self, directory: Path) -> None:
        """Write the weights to `directory`, with the backbone's matrices and kernels in half precision."""
        half_precision_names = {
            f"backbone.{name}" for name, weight in self.backbone.named_parameters() if weight.dim() >= 2
        }
        # Cloned because safetensors rejects shared tensors, and a stack may contain one head twice.
        weights = {
            name: (value.half() if name in half_precision_names else value).cpu().contiguous().clone()
            for name, value in self.state_dict().items()
        }
        save_file(weights, directory / TORCH_WEIGHTS_FILE)


def load_tile_network(bundle: Bundle) -> TileNetwork:
    """Rebuild the torch module of a bundle created by `train`, without downloading anything."""
    options, class_count = bundle.manifest.network.options, len(bundle.manifest.classes)
    backbone = Backbone(BackboneSpec.model_validate(options["backbone"]), pretrained=False)
    member_count = int(str(options.get("stacked", 0)))
    members = [LinearHead(backbone.feature_count, class_count) for _ in range(member_count)]
    head = (
        StackedHead(members, LinearHead(member_count * class_count, class_count))
        if member_count
        else LinearHead(backbone.feature_count, class_count)
    )
    network = TileNetwork(backbone, head)
    network.load_state_dict(load_file(bundle.file(TORCH_WEIGHTS_FILE)))
    return network.eval()
