"""A third-party model as its files describe it. `ImportOptions` must supply the missing values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from grading.arrays import Floats
from grading.bundles.manifest import NetworkSpec, Preprocessing
from grading.errors import UsageError

# Returns the path of a model's file by name, downloading it if necessary.
FileFinder = Callable[[str], Path | None]


def get_side_px[Side](size_px: Sequence[Side], source: object = "The network") -> Side:
    """Return the side of the input `size_px` of `source`. Raise UsageError unless it is square."""
    if len(set(size_px)) > 1:
        raise UsageError(f"{source} takes {size_px[0]} × {size_px[1]} px, but tiles are square")
    return size_px[0]


class ExternalNetwork(Protocol):
    def __call__(self, images: Floats) -> Floats:
        """Return the original network's outputs for normalised, channels-last `images`."""

    def write_files(self, input_px: int, output_directory: Path, temporary_directory: Path) -> NetworkSpec:
        """Write the bundle's network files to `output_directory`."""


@dataclass(frozen=True)
class ExternalModel:
    kind: str
    load: Callable[[], ExternalNetwork]  # lazy, so that a missing option is reported before the weights load
    classes: tuple[str, ...] = ()
    spacing_um: float | None = None
    tile_px: int | None = None
    input_px: int | None = None
    resampling: str = "bilinear"
    preprocessing: Preprocessing | None = None
    scales_pixels: bool = False  # True: the network takes values from 0 to 255 and normalises them itself
    licence: str | None = None
    hub_name: str | None = (
        None  # for attribution; a local path is never stored, because it may identify the lab
    )
