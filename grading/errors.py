"""User-facing exceptions. Each message states the cause and, if there is one, the remedy."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

# The top-level modules that each optional dependency group (extra) installs.
EXTRAS = {
    "omero": ("omero", "Ice"),
    "train": ("torch", "torchvision", "timm", "sklearn", "pnnx", "onnx", "huggingface_hub"),
    "server": ("fastapi", "prometheus_client", "uvicorn"),
    "cluster": ("distributed",),
    "tensorflow": ("tensorflow",),
    "paquo": ("paquo",),
    "vsi": ("slideio",),
    "isyntax": ("isyntax",),
}


class SlidegradeError(Exception):
    """Base class of all expected errors. Its only argument is the message that the user sees."""


class UsageError(SlidegradeError):
    """An argument or the configuration is invalid, so no slide can be processed (exit status 2)."""


class BundleError(UsageError):
    """A model bundle is missing, is corrupt or has an unsupported format version."""


class MissingExtraError(UsageError):
    """An optional dependency group is not installed.

    Args:
        extra: The name of the group, a key of `EXTRAS`.
    """

    def __init__(self, extra: str) -> None:
        super().__init__(extra)
        self.extra = extra

    @property
    def install_instructions(self) -> str:
        command = f'In the slidegrade checkout, run: pip install ".[{self.extra}]"'
        if self.extra == "omero":
            return f"PyPI has no usable Ice, so first run: conda install -c conda-forge zeroc-ice=3.6.5. {command}"
        return command

    def __str__(self) -> str:
        return f'This needs the "{self.extra}" extra. {self.install_instructions}'


class RefusedError(SlidegradeError):
    """The slide cannot be graded, and a retry would give the same error (status `refused`).

    Raise it for an unsupported format or series, for example. An outdated result of the slide is removed.
    """


class FailedError(SlidegradeError):
    """A transient error (status `failed`). The slide is retried later, and an existing result is kept.

    Raise it for network, disk and permission errors, and for a missing or truncated file.
    """


class DamagedRegionError(FailedError):
    """One region of a slide cannot be decoded. Raise it from `Slide.read` if other regions may be readable."""


def has_extra(extra: str) -> bool:
    """Return whether all modules of `extra` are installed, without importing them."""
    return all(map(find_spec, EXTRAS[extra]))


def require_extra(extra: str) -> None:
    """Raise MissingExtraError unless `extra` is installed."""
    if not has_extra(extra):
        raise MissingExtraError(extra)


def format_validation_cause(detail: Mapping[str, Any]) -> str:
    """Format one item of pydantic's `errors()` without the input value, which may be a password."""
    if detail["type"] == "missing":
        return "is missing"
    return str(detail["msg"]).removeprefix("Value error, ").removeprefix("Input ")


def format_validation_errors(details: Iterable[Mapping[str, Any]]) -> str:
    """Format pydantic's `errors()` as `field: cause` pairs, without the input values."""
    pairs = ((".".join(map(str, detail["loc"])), format_validation_cause(detail)) for detail in details)
    return "; ".join(f"{field}: {cause}" if field else cause for field, cause in pairs)
