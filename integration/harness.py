"""What a repository's tests supply to the contract suite in `integration.contract`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import tifffile
from shapely.geometry.base import BaseGeometry

from grading.arrays import Pixels
from integration.repository import Annotation, Repository


@dataclass(frozen=True, eq=False)
class SampleSlide:
    """A slide that `Harness.create` must store."""

    name: str  # the entry's name must be this, with or without a directory and an extension
    pixels: Pixels
    spacing_um: float

    def write_tiff(self, folder: Path) -> Path:
        """Write the slide as a lossless TIFF into the directory `folder`, and return its path."""
        path = folder / f"{self.name}.tif"
        per_cm = 1e4 / self.spacing_um
        tifffile.imwrite(
            path,
            self.pixels,
            photometric="rgb",
            tile=(128, 128),
            resolution=(per_cm, per_cm),
            resolutionunit="centimeter",
        )
        return path


@dataclass(frozen=True)
class Edit:
    """A change to a prediction. Exactly one field is set."""

    geometry: BaseGeometry | None = None  # a polygon without holes
    class_name: str | None = None
    name: str | None = None
    description: str | None = None


class Harness(ABC):
    """Sets a repository up and acts on it as a person would, without going through `Repository.update`.

    `slide` is a `SampleSlide.name`.
    """

    # The fields of `Edit` that a person can change in this kind of repository.
    editable: ClassVar[tuple[str, ...]] = ("geometry", "class_name", "name", "description")

    @abstractmethod
    def create(self, slides: Sequence[SampleSlide]) -> None:
        """Create a target that contains exactly `slides`. Called once."""

    @abstractmethod
    def connect(self) -> Repository:
        """Return a new connection to the target. The suite closes it."""

    @abstractmethod
    def add_outline(self, slide: str, geometry: BaseGeometry, class_name: str) -> None:
        """Draw `geometry`, a polygon without holes, with `class_name` on `slide`."""

    @abstractmethod
    def edit_prediction(self, slide: str, prediction: Annotation, edit: Edit) -> None:
        """Apply `edit` to `prediction` of `slide`, as the repository returned it, and keep its mark."""

    @abstractmethod
    def delete_prediction(self, slide: str, prediction: Annotation) -> None:
        """Delete `prediction` from `slide`."""

    @abstractmethod
    def set_metadata(self, slide: str, key: str, value: str) -> None:
        """Set the metadata `key` of `slide` to `value`."""
