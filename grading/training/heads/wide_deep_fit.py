"""Fits a Wide & Deep network in torch, and converts it to the numpy network that grading runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor, nn

from grading.arrays import Booleans, Doubles, Floats
from grading.scoring.slide_features import INPUT_SLICES
from grading.scoring.wide_deep import WideAndDeep, compress_features
from grading.training.heads.fine_tuning import Schedule, optimise_module

_SCHEDULE = Schedule(
    epochs=10_000, learning_rate=1e-4, halve_every_epochs=10, batch_tiles=128, early_stopping_epochs=10
)
# On separable data the loss decreases indefinitely; rounding it lets early stopping trigger.
_LOSS_DIGITS = 3
_MIN_STEPS_PER_EPOCH = 5  # otherwise training on a small set stops before it converges


@dataclass(frozen=True)
class NetworkShape:
    """The architecture of a Wide & Deep network. The defaults are the published sizes."""

    layers: int = 2
    units: int = 300
    has_branches: bool = True  # False: a multilayer perceptron on all 18 features
    ablated_input: str | None = None


SEARCH_GRID = tuple(
    NetworkShape(layer_count, units) for layer_count, units in product(range(1, 6), range(100, 1001, 100))
)


@dataclass(frozen=True)
class SlideExamples:
    features: Floats
    is_positive: Booleans
    weights: Doubles

    def __getitem__(self, mask: Booleans) -> "SlideExamples":
        return SlideExamples(self.features[mask], self.is_positive[mask], self.weights[mask])

    def compute_balanced_weights(self) -> Doubles:
        """Return weights with equal totals for both classes and a mean of 1."""
        totals = np.bincount(self.is_positive, self.weights, minlength=2)
        weights = self.weights / totals[self.is_positive.astype(int)]
        return np.asarray(weights / weights.mean())


class _WideAndDeepModule(nn.Module):
    """The torch counterpart of `WideAndDeep`, which reads these parameters by name."""

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()

        def add_block(name: str, input_width: int, layer_count: int) -> int:
            sizes = [input_width, *[shape.units] * layer_count]
            self.add_module(name, nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes)))
            return sizes[-1]

        joined_width = 0
        for name, columns in INPUT_SLICES.items():
            is_deep = shape.has_branches and name != "MTR"
            joined_width += add_block(name, columns.stop - columns.start, shape.layers if is_deep else 0)
        self.output = nn.Linear(add_block("joined", joined_width, shape.layers), 2)

    def forward(self, scaled: Tensor) -> Tensor:
        branches = [self._apply_block(name, scaled[:, columns]) for name, columns in INPUT_SLICES.items()]
        logits: Tensor = self.output(self._apply_block("joined", torch.cat(branches, 1)))
        return logits

    def _apply_block(self, block_name: str, values: Tensor) -> Tensor:
        for layer in self.get_submodule(block_name).children():
            values = layer(values).relu()
        return values


def fit_network(
    training: SlideExamples, validation: SlideExamples, shape: NetworkShape, seed: int
) -> tuple[WideAndDeep, float]:
    """Return the network of the epoch with the lowest loss on `validation`, and that loss."""
    compressed = compress_features(training.features)
    mean, scale = compressed.mean(axis=0), 1 / (compressed.std(axis=0) + 0.05)
    if shape.ablated_input:
        scale[INPUT_SLICES[shape.ablated_input]] = 0

    def to_tensors(examples: SlideExamples) -> tuple[Tensor, ...]:
        scaled = (compress_features(examples.features) - mean) * scale
        weights = examples.compute_balanced_weights().astype(np.float32)
        return tuple(map(torch.from_numpy, (scaled, examples.is_positive.astype(np.int64), weights)))

    def compute_loss(scaled: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return (nn.functional.cross_entropy(network(scaled), labels, reduction="none") * weights).mean()

    def compute_batch_losses() -> Iterator[Tensor]:
        for batch in torch.split(torch.randperm(len(compressed)), batch_size):
            yield compute_loss(*(tensor[batch] for tensor in training_tensors))

    batch_size = min(_SCHEDULE.batch_tiles, max(4, len(compressed) // _MIN_STEPS_PER_EPOCH))
    training_tensors, validation_tensors = to_tensors(training), to_tensors(validation)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(seed)
        network = _WideAndDeepModule(shape)
        optimise_module(
            network,
            compute_batch_losses,
            lambda: round(float(compute_loss(*validation_tensors)), _LOSS_DIGITS),
            _SCHEDULE,
        )
    weights = {name: value.numpy() for name, value in network.state_dict().items()}
    return WideAndDeep({**weights, "mean": mean, "scale": scale}), float(
        compute_loss(*validation_tensors).detach()
    )
