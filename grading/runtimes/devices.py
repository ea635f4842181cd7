"""Device selection. torch is imported only if a GPU may be present, because the import takes seconds."""

import os
import platform
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from grading.bundles.bundle import Bundle
from grading.errors import MissingExtraError, UsageError

if TYPE_CHECKING:
    import torch

TORCH_WEIGHTS_FILE = "network.safetensors"
DEVICE_VARIABLE = "SLIDEGRADE_DEVICE"


def select_torch_device(bundle: Bundle) -> str | None:
    """Return the torch device for `bundle`, or None if the runtime in its manifest should run it."""
    is_gpu_possible = may_use_gpu(bundle)
    if (is_gpu_possible or bundle.manifest.network.runtime == "torch") and not _has_torch():
        raise MissingExtraError("train")
    return (
        (get_requested_device().removeprefix("torch:") or detect_accelerator()) if is_gpu_possible else None
    )


def may_use_gpu(bundle: Bundle) -> bool:
    """Return whether `bundle` may run on a GPU, as far as can be determined without importing torch."""
    is_rebuildable = {"backbone", "timm"} & bundle.manifest.network.options.keys()
    if (
        get_requested_device() == "cpu"
        or not is_rebuildable
        or TORCH_WEIGHTS_FILE not in bundle.manifest.checksums
    ):
        return False
    return bool(get_requested_device()) or (_has_driver() and _has_torch())


def get_requested_device() -> str:
    """Return the value of SLIDEGRADE_DEVICE, or an empty string."""
    return os.environ.get(DEVICE_VARIABLE, "")


@cache
def detect_accelerator() -> str | None:
    """Return "cuda" or "mps" if that backend is available, otherwise None."""
    import torch

    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


def open_device(name: str, fallback_hint: str) -> "torch.device":
    """Return the device `name`. If it is unusable, raise UsageError suggesting `fallback_hint`."""
    import torch

    try:
        return torch.ones(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"The device '{name}' cannot be used: {str(error).splitlines()[0]} To run without it: {fallback_hint}"
        ) from error


def _has_torch() -> bool:
    return all(map(find_spec, ("torch", "torchvision", "timm")))


def _has_driver() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    if sys.platform == "win32":
        return Path(os.environ["SYSTEMROOT"], "System32", "nvcuda.dll").exists()
    # NVIDIA, any GPU under WSL, and AMD, whose ROCm torch also calls "cuda".
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd"))
