"""The mark on each written object, which identifies it and shows whether a person edited it."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

FORMAT_VERSION = 1
_PATTERN = re.compile(r"slidegrade v(\d+) model=(\S+) run=(\S+) region=(\S+) hash=([0-9a-f]+)")


@dataclass(frozen=True)
class Mark:
    """Identifies a prediction. Store `str(mark)` with the object.

    Attributes:
        model: The model's name.
        run: `RunRecord.run`.
        region: `Prediction.id`.
        content_hash: The `content_hash` of the object as it was written.
    """

    model: str
    run: str
    region: str
    content_hash: str

    def __str__(self) -> str:
        return (
            f"slidegrade v{FORMAT_VERSION} model={self.model} run={self.run} "
            f"region={self.region} hash={self.content_hash}"
        )

    @property
    def identity(self) -> str:
        return f"{self.run}/{self.region}"

    @classmethod
    def find(cls, text: str | None) -> Self | None:
        """Return the mark that occurs in `text`, or None."""
        match = _PATTERN.search(text or "")
        return cls(*match.groups()[1:]) if match else None


def content_hash(geometry: BaseGeometry, *editable: object) -> str:
    """Return a hash of a shape and of everything else that a person can edit on its object.

    Ring order and differences below 0.01 px do not count, because viewers change both when they save.

    Args:
        geometry: The shape.
        *editable: JSON values, such as the class, name and description.
    """
    return hash_contents([geometry], *editable)[0]


def hash_contents(geometries: Sequence[BaseGeometry], *editable: object) -> list[str]:
    """Return the `content_hash` of each geometry, several times faster than one call each."""
    rounded = shapely.transform(np.array(geometries, object), lambda points: points.round(2) + 0.0)
    parts, indices = shapely.get_parts(rounded, return_index=True)
    encoded = shapely.to_wkb(shapely.normalize(parts), hex=True, byte_order=1, output_dimension=2)
    shapes: list[list[str]] = [[] for _ in geometries]
    for index, part in zip(indices.tolist(), encoded.tolist(), strict=True):
        shapes[index].append(part)
    encode = json.JSONEncoder(sort_keys=True).encode
    return [hashlib.sha256(encode([sorted(shape), *editable]).encode()).hexdigest()[:16] for shape in shapes]
