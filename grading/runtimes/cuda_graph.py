"""Captures a network as a CUDA graph and replays it with one call.

Launched layer by layer, each kernel would contend for the GIL with the reader threads. A fixed batch size
also avoids a cuDNN plan for every size, and makes a tile's output independent of the other tiles in its
batch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ForwardFunction = Callable[[Tensor], Sequence[Tensor]]


def capture_cuda_graph(
    forward: ForwardFunction, shape: tuple[int, ...], device: torch.device
) -> ForwardFunction:
    """Capture `forward` for input of `shape`, and return a function that replays it.

    That function takes up to `shape[0]` tiles on any device. Each call overwrites the previous call's output.
    """
    batch, graph = torch.zeros(shape, dtype=torch.uint8, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            forward(batch)  # warm-up: library initialisation cannot be captured
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    outputs = forward(batch)
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError:  # the warm-up succeeded, so the network synchronises with the CPU
                return lambda tiles: forward(tiles.to(device))

    def replay(tiles: Tensor) -> list[Tensor]:
        with torch.cuda.device(device):
            batch[: len(tiles)].copy_(tiles)
            graph.replay()
        return [values[: len(tiles)] for values in outputs]

    return replay
