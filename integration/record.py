"""The run record, which a repository stores beside the regions: one for each model on a slide."""

import base64
import json
import zlib
from datetime import datetime
from typing import Annotated, Any, Literal, Self

import numpy as np
import shapely
from pydantic import BaseModel, ConfigDict, JsonValue, PlainSerializer, PlainValidator
from shapely.geometry.base import BaseGeometry

from grading.bundles.manifest import Manifest, NecrosisScoring
from grading.errors import FailedError
from grading.scoring.figures import SlideMeasurements
from grading.scoring.tile_map import TileClassification
from grading.tissue.tiling import Grid
from integration.primitives.names import normalise_name
from integration.primitives.wkb import parse_wkb

FORMAT_VERSION = 2
_MAX_UNPACKED_BYTES = 64 * 2**20
_TILE_DTYPE = np.dtype([("area_mm2", "<f8"), ("positive", "?"), ("viable", "?")])


def pack_bytes(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content)).decode()


def unpack_bytes(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES)


def _decode_shape(value: Any) -> BaseGeometry:
    try:
        return value if isinstance(value, BaseGeometry) else parse_wkb(unpack_bytes(value))
    except (TypeError, zlib.error) as error:
        raise ValueError("not a packed shape") from error


def _encode_shape(geometry: BaseGeometry) -> str:
    return pack_bytes(shapely.to_wkb(geometry, byte_order=1))


Shape = Annotated[
    BaseGeometry, PlainValidator(_decode_shape), PlainSerializer(_encode_shape, when_used="json")
]
# Of a verdict that names no model: it applies, it belongs to another model, or it fits both and is not applied.
Scope = Literal["applied", "foreign", "ambiguous"]


class _StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Provenance(_StoredModel):
    """The inputs from which the tiles were computed."""

    key: str  # slide, pixel size, weights, settings and outlines
    fingerprint: str
    grid: Grid
    spacing_given: bool = False  # by --mpp
    within: str | None = None  # the class
    outlines_hash: str | None = None
    checksum: str  # of the weights
    settings: dict[str, JsonValue]
    thumbnail: str | None = None  # identifies the scan when the fingerprint changes; None in version 1


class LabelSchema(_StoredModel):
    """The part of the manifest that review needs, so that review works without the model."""

    region_class: str
    positive_label: str
    negative_label: str
    necrosis: NecrosisScoring | None = None

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        return cls(
            region_class=manifest.region_class,
            positive_label=manifest.decision.positive_label,
            negative_label=manifest.decision.negative_label,
            necrosis=manifest.necrosis,
        )

    @property
    def predicted_class(self) -> str:
        return f"{self.region_class} (predicted)"

    def has_same_labels(self, other: Self) -> bool:
        """Return whether both models have the same region class and positive label, so that they share verdicts."""
        return all(
            normalise_name(getattr(self, name)) == normalise_name(getattr(other, name))
            for name in ("region_class", "positive_label")
        )


class EarlierAcceptance(_StoredModel):
    """An acceptance of the slide that predates this run, and so does not cover it."""

    figures: SlideMeasurements | None = None  # what was accepted, if it was this model's result
    verdicts_hash: str | None = None


class History(_StoredModel):
    """Verdicts that the repository's objects no longer show. Unknown fields are ignored: never rename one."""

    dismissed: tuple[Shape, ...] = ()  # earlier runs' regions that were deleted, rejected or redrawn
    carried: dict[str, Shape] = {}  # earlier runs' regions that were accepted or redrawn, by `Mark.identity`
    forerunners: tuple[str, ...] = ()  # models with the same labels, whose verdicts this one inherited
    deleted: tuple[str, ...] = ()  # by `Mark.identity`; kept in case all other regions are deleted later
    # Hashes of the outlines that predate the first result; None while annotations are unreadable.
    earlier_outlines: tuple[str, ...] | None = ()
    acceptance: EarlierAcceptance | None = None
    is_settled: bool = False  # the slide had a verdict before all its regions were deleted
    verdict_scopes: dict[str, Scope] | None = None  # by a key of the verdict; None in version 1


class RunRecord(_StoredModel):
    """One model's result on one slide. A repository stores `model_dump_json()` and reads it with `parse`."""

    format_version: int = FORMAT_VERSION
    model: str
    run: str
    version: str
    time: datetime
    origin: Provenance
    vocabulary: LabelSchema
    review_reason: str | None = None
    is_unfit: bool = False  # the model cannot classify this tissue, so the areas are unreliable
    notes: tuple[str, ...] = ()
    probability: float | None = None
    likely_label: str | None = None
    excluded_mm2: float | None = None  # None if a version 1 result has no stored tiles
    rule_revision: int = 1  # the `RULE_REVISION` that last checked the label
    tissue_mm2: float
    tiles: int
    figures: SlideMeasurements
    packed_calls: str
    regions: dict[str, Shape] = {}  # as written, by the `region` of their marks
    has_tile_objects: bool = False
    history: History = History()
    is_tombstone: bool = False  # the result was removed, and only people's verdicts on it are kept

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Parse and migrate a stored record.

        Args:
            text: The output of `model_dump_json`, of this or an earlier format version.

        Raises:
            FailedError: The record is damaged or of a newer format version.
        """
        try:
            fields = json.loads(text)
            if fields["format_version"] > FORMAT_VERSION:
                raise FailedError("A newer slidegrade wrote this slide's result. Upgrade slidegrade.")
            if fields["format_version"] == 1:
                fields |= {"format_version": FORMAT_VERSION, "likely_label": fields["figures"].get("label")}
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise FailedError(f"This slide's slidegrade record is damaged: {error}") from error

    @property
    def status(self) -> Literal["graded", "review"]:
        return "review" if self.review_reason else "graded"

    def get_tracked_regions(self) -> dict[str, BaseGeometry]:
        """Return the regions that the repository should hold, by `Mark.identity`."""
        return self.history.carried | {f"{self.run}/{key}": shape for key, shape in self.regions.items()}

    def decode_classification(self) -> TileClassification:
        """Decode the stored class of each tile."""
        tiles = np.frombuffer(unpack_bytes(self.packed_calls), _TILE_DTYPE).reshape(self.origin.grid.shape)
        viable = None if self.figures.tumour_mm2 is None else tiles["viable"]
        return TileClassification(self.origin.grid, tiles["area_mm2"], tiles["positive"], viable)


def pack_classification(classification: TileClassification) -> str:
    tiles = np.zeros(classification.grid.shape, _TILE_DTYPE)
    tiles["area_mm2"], tiles["positive"] = classification.area_mm2, classification.positive
    if classification.viable is not None:
        tiles["viable"] = classification.viable
    return pack_bytes(tiles.tobytes())
