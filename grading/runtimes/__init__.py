"""The runtime plugin API. A `slidegrade.runtimes` entry point is a callable from a Bundle to a Network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from grading import plugins
from grading.arrays import Floats, Pixels
from grading.bundles.bundle import Bundle
from grading.bundles.manifest import Preprocessing
from grading.parallel import get_core_count, map_in_threads
from grading.runtimes.devices import select_torch_device

_DEFAULT_BATCH_SIZE = 4  # small, so that even a biopsy has a batch for each core


@dataclass(frozen=True)
class Output:
    """A network's result for one batch of tiles.

    Attributes:
        probabilities: A float32 array of shape (tile_count, class_count), in the order of
            `manifest.classes`. Each row sums to 1.
        features: A float32 array of shape (tile_count, feature_count), usually the input of the last layer.
            Required by a bundle that has a familiarity check.
    """

    probabilities: Floats
    features: Floats | None = None

    @classmethod
    def join(cls, outputs: Sequence[Self]) -> Self:
        """Return the concatenation of several outputs.

        Args:
            outputs: The outputs of consecutive batches; at least one.
        """
        features = [output.features for output in outputs if output.features is not None]
        probabilities = np.concatenate([output.probabilities for output in outputs])
        return cls(probabilities, np.concatenate(features) if features else None)


class Network(Protocol):
    """A loaded tile classifier.

    Attributes:
        batch_tiles: Optional. The maximum number of tiles in one call; 4 by default.
        callers: Optional. The number of threads that call the network; one for each core by default.
    """

    def __call__(self, tiles: Pixels) -> Output:
        """Classify a batch of tiles. Must be thread-safe, unless `callers` is 1.

        Args:
            tiles: A uint8 RGB array of shape (tile_count, input_px, input_px, 3). The network applies the
                `mean`, `deviation` and `bgr` of `manifest.preprocessing`.

        Returns:
            The probabilities and optional features, with one row for each tile.
        """


def select_runtime(bundle: Bundle) -> str:
    """Return the name of the runtime that runs `bundle` on this machine."""
    return "torch" if select_torch_device(bundle) else bundle.manifest.network.runtime


def load_network(bundle: Bundle, runtime: str | None = None) -> Network:
    """Load the network of `bundle` with the named `runtime`, or with the automatically selected one."""
    network: Network = plugins.load("runtimes", runtime or select_runtime(bundle))(bundle)
    return network


def get_batch_settings(network: Network) -> tuple[int, int]:
    """Return the maximum batch size of `network` and the number of threads that should call it."""
    return getattr(network, "batch_tiles", _DEFAULT_BATCH_SIZE), getattr(network, "callers", get_core_count())


def run_in_batches(network: Network, tiles: Pixels) -> Output:
    """Classify any number of `tiles`, in batches of equal size distributed over the calling threads."""
    batch_size, thread_count = get_batch_settings(network)
    batch_count = min(len(tiles), thread_count * -(-len(tiles) // (batch_size * thread_count)))
    return Output.join(
        list(map_in_threads(network, map(np.array, np.array_split(tiles, batch_count)), thread_count))
    )


def normalise_tiles(tiles: Pixels, preprocessing: Preprocessing) -> Floats:
    """Return `tiles` as normalised float32 network input, with the channels last."""
    values = (tiles / 255 - preprocessing.mean) / preprocessing.deviation
    return np.ascontiguousarray(values[..., ::-1] if preprocessing.bgr else values, np.float32)


def to_probabilities(values: Floats, is_logits: bool = True) -> Floats:
    """Convert a network's raw output to class probabilities.

    Args:
        values: An array of shape (tile_count, class_count). A single column is interpreted as the second of
            two classes.
        is_logits: Whether `values` are logits, to which softmax is applied, or already probabilities.

    Returns:
        An array of shape (tile_count, max(2, class_count)).

    Example:
        >>> to_probabilities(np.float32([[0.0]])).tolist()
        [[0.5, 0.5]]
    """
    if values.shape[1] == 1:
        values = np.hstack([np.zeros_like(values) if is_logits else 1 - values, values])
    if not is_logits:
        return values
    exponentials = np.exp(values - values.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True), np.float32)
