"""The inputs of one inference, and their comparison with those of a stored result."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Self

import shapely
from shapely.geometry.base import BaseGeometry

from grading.bundles.bundle import Bundle
from grading.errors import FailedError
from grading.slide import Spacing
from grading.tissue.tiling import Grid
from integration.marks import content_hash
from integration.primitives.names import is_class
from integration.record import Provenance
from integration.repository import Snapshot


def merge_outlines(snapshot: Snapshot, class_name: str) -> BaseGeometry:
    """Return the union of people's outlines of `class_name`."""
    drawn = (a for a in snapshot.annotations if not a.is_prediction and is_class(a.class_name, class_name))
    return shapely.union_all([annotation.geometry for annotation in drawn if annotation.geometry.area > 0])


def has_changed_since(
    origin: Provenance, fingerprint: str, snapshot: Snapshot, header_spacing: Spacing | None = None
) -> bool:
    """Return whether the pixels, the pixel size or the `--within` outlines differ from `origin`."""
    if _has_other_spacing(origin, header_spacing):
        return True
    outlines_hash = origin.within and content_hash(merge_outlines(snapshot, origin.within))
    return (fingerprint, outlines_hash) != (origin.fingerprint, origin.outlines_hash)


def _has_other_spacing(origin: Provenance, header_spacing: Spacing | None) -> bool:
    if header_spacing is None or (header_spacing.nominal and origin.spacing_given):
        return False
    return _round_spacing(header_spacing) != _round_spacing(origin.grid.spacing)


def _round_spacing(spacing: Spacing) -> list[float]:
    return [round(float(spacing.x_um), 6), round(float(spacing.y_um), 6)]


@dataclass(frozen=True)
class InferenceRequest:
    """The bundle, slide and options to run inference with."""

    bundle: Bundle
    fingerprint: str
    mpp: float | None
    within: str | None
    outlines: BaseGeometry | None  # empty if the slide has none of that class
    header_spacing: Spacing | None = None

    @classmethod
    def from_snapshot(
        cls, bundle: Bundle, fingerprint: str, snapshot: Snapshot, mpp: float | None, within: str | None
    ) -> Self:
        if within is None:
            return cls(bundle, fingerprint, mpp, None, None)
        if snapshot.faults:
            raise FailedError("; ".join(snapshot.faults))
        return cls(bundle, fingerprint, mpp, within, merge_outlines(snapshot, within))

    def build_provenance(self, grid: Grid, spacing_given: bool, thumbnail: str) -> Provenance:
        """Return the provenance to store with the result."""
        return Provenance.model_validate(
            {
                "key": self._compute_key(grid.spacing),
                "fingerprint": self.fingerprint,
                "grid": grid,
                "spacing_given": spacing_given,
                "within": self.within,
                "outlines_hash": self._outlines_hash,
                "checksum": self.bundle.checksum,
                "settings": self.bundle.settings,
                "thumbnail": thumbnail,
            }
        )

    def is_met_by(self, stored: Provenance) -> bool:
        """Return whether `stored` is the result of this request."""
        return self._compute_key(self._resolve_spacing(stored)) == stored.key

    def has_same_image(self, stored: Provenance) -> bool:
        return self.fingerprint == stored.fingerprint and not _has_other_spacing(stored, self.header_spacing)

    def has_same_input(self, stored: Provenance) -> bool:
        """Return whether `stored` has the same slide, pixel size and outlines, regardless of the model."""
        requested = (self.fingerprint, self._outlines_hash, self._resolve_spacing(stored))
        return requested == (stored.fingerprint, stored.outlines_hash, stored.grid.spacing)

    def inherit_mpp(self, stored: Provenance | None) -> Self:
        """Return this request with the `--mpp` that `stored` was graded with, unless it has its own."""
        if self.mpp is None and stored and stored.spacing_given and stored.fingerprint == self.fingerprint:
            return replace(self, mpp=stored.grid.spacing.x_um)
        return self

    @property
    def _outlines_hash(self) -> str | None:
        return None if self.outlines is None else content_hash(self.outlines)

    def _resolve_spacing(self, stored: Provenance) -> Spacing:
        """Return the pixel size that grading would use now."""
        spacing, is_replaceable = stored.grid.spacing, stored.spacing_given or stored.grid.spacing.nominal
        if self.header_spacing and _has_other_spacing(stored, self.header_spacing):
            spacing, is_replaceable = self.header_spacing, self.header_spacing.nominal
        return Spacing(self.mpp, self.mpp) if self.mpp is not None and is_replaceable else spacing

    def _compute_key(self, spacing: Spacing) -> str:
        size = _round_spacing(spacing)
        parts = [self.fingerprint, size, self.bundle.checksum, self.bundle.settings, self._outlines_hash]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
