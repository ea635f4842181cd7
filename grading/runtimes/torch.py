"""The GPU runtime. Tiles are transferred as uint8, normalised on the device and classified in half precision."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from grading.arrays import Pixels
from grading.bundles.bundle import Bundle
from grading.errors import BundleError, FailedError
from grading.runtimes import Output, to_probabilities
from grading.runtimes.batch_merging import BatchMerger
from grading.runtimes.cuda_graph import ForwardFunction, capture_cuda_graph
from grading.runtimes.devices import DEVICE_VARIABLE, open_device, select_torch_device
from grading.runtimes.networks.tile_network import load_tile_network
from grading.runtimes.networks.timm_classifier import load_timm_network

MAX_HALF_ERROR = 0.005  # in probability
_BATCH_PIXELS = 64 * 256**2
_PRECISION_CHECK_TILE_COUNT = 64
_FORWARD_LOCK = threading.Lock()  # cuDNN flags and graph capture are process-wide


class TorchNetwork:
    """A `Network` that runs on a torch device. `is_half` defaults to true on every device but the CPU."""

    batch_tiles = 64
    callers = 2

    def __init__(self, bundle: Bundle, is_half: bool | None = None) -> None:
        manifest = bundle.manifest
        self._device = open_device(select_torch_device(bundle) or "cpu", f"{DEVICE_VARIABLE}=cpu")
        try:
            module = (load_timm_network if "timm" in manifest.network.options else load_tile_network)(bundle)
        except (KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
            raise BundleError(f"torch cannot load the network in {bundle.folder}: {error}") from error
        self._module = module.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._mean, self._deviation = (
            255 * torch.tensor(values, device=self._device)[:, None, None]
            for values in (manifest.preprocessing.mean, manifest.preprocessing.deviation)
        )
        self._is_bgr = manifest.preprocessing.bgr
        self.is_half = self._device.type != "cpu" if is_half is None else is_half
        self._remaining_check_count = _PRECISION_CHECK_TILE_COUNT
        self._max_batch_size = max(1, _BATCH_PIXELS // manifest.tiling.input_px**2)
        if self._device.type == "cpu":
            # torch parallelises each batch over the cores.
            self.batch_tiles, self._max_batch_size = 8, 16
        self._cuda_graphs: dict[bool, ForwardFunction] = {}  # keyed by `is_half`
        self._merger = BatchMerger(self._run_with_precision_check, self._max_batch_size)

    def __call__(self, tiles: Pixels) -> Output:
        return self._merger(tiles)

    def _run_with_precision_check(self, tiles: Pixels) -> Output:
        """Disable half precision permanently if it overflows, or exceeds MAX_HALF_ERROR on the first tiles."""
        output = self._run_in_batches(tiles, self.is_half)
        if self.is_half and (self._remaining_check_count > 0 or not np.isfinite(output.probabilities).all()):
            full_precision = self._run_in_batches(tiles, False)
            self.is_half = bool(
                np.abs(output.probabilities - full_precision.probabilities).max() <= MAX_HALF_ERROR
            )
            self._remaining_check_count -= len(tiles)
            return output if self.is_half else full_precision
        return output

    def _run_in_batches(self, tiles: Pixels, is_half: bool) -> Output:
        """Classify `tiles`, halving the batch size whenever the device runs out of memory."""
        while True:
            starts = range(0, len(tiles), self._max_batch_size)
            try:
                outputs = [
                    self._run_batch(tiles[start : start + self._max_batch_size], is_half) for start in starts
                ]
            except RuntimeError as error:
                if "out of memory" not in str(error) or self._max_batch_size == 1:
                    raise FailedError(f"The network failed on {self._device}: {error}") from error
                self._max_batch_size = max(1, min(self._max_batch_size, len(tiles)) // 2)
                self._cuda_graphs.clear()
            else:
                logits, features = (np.concatenate(column) for column in zip(*outputs, strict=True))
                return Output(to_probabilities(logits), features)

    def _run_batch(self, tiles: Pixels, is_half: bool) -> list[np.ndarray]:
        forward = partial(self._run_module, is_half=is_half)
        with _FORWARD_LOCK, torch.inference_mode():
            if self._device.type != "cuda":
                outputs: Sequence[Tensor] = forward(torch.from_numpy(tiles).to(self._device))
            else:
                if is_half not in self._cuda_graphs:
                    shape = (self._max_batch_size, *tiles.shape[1:])
                    self._cuda_graphs[is_half] = capture_cuda_graph(forward, shape, self._device)
                outputs = self._cuda_graphs[is_half](torch.from_numpy(tiles))
            return [values.cpu().numpy() for values in outputs]

    def _run_module(self, tiles: Tensor, is_half: bool) -> list[Tensor]:
        with (
            torch.autocast(self._device.type, torch.float16, enabled=is_half, cache_enabled=False),
            # TF32 would round float32 to the 10-bit mantissa of float16.
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            images = (tiles.permute(0, 3, 1, 2) - self._mean) / self._deviation
            return [values.float() for values in self._module(images.flip(1) if self._is_bgr else images)]
