"""The options of `add_cascade`."""

from dataclasses import dataclass
from pathlib import Path

from grading.errors import UsageError


@dataclass(frozen=True)
class CascadeOptions:
    """Options for `add_cascade`.

    Args:
        agreement: The fraction of tiles that must keep the original network's class, from 0.5 to below 1.
        backbone: The timm name of the student's backbone.
        stages: Truncate the backbone after this stage. 0 keeps all of it.
        input_px: The student's input size. By default half the original network's, clamped to 64 to 128.
        device: A torch device such as `cpu` or `cuda`. By default an accelerator, if there is one.
        cache: The directory for tiles and features. By default the user's cache directory.

    Raises:
        UsageError: `agreement` is out of range.

    Example:
        >>> options = slidegrade.CascadeOptions(agreement=0.995)
        >>> slidegrade.add_cascade("~/slides", "~/models/large", "~/models/fast", options=options)
    """

    agreement: float = 0.99
    backbone: str = "resnet18.a1_in1k"
    stages: int = 2
    input_px: int | None = None
    device: str | None = None
    cache: str | Path | None = None

    def __post_init__(self) -> None:
        if not 0.5 <= self.agreement < 1:
            raise UsageError(f"--agreement must be at least 0.5 and below 1, not {self.agreement}")
