"""Validates a student by simulating the cascade on held-out slides."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from operator import add

import numpy as np

from grading.arrays import Booleans, Floats
from grading.bundles.manifest import CascadeSettings
from grading.inference.cascade.decisive_tiles import DecisiveTileFinder
from grading.inference.cascade.margins import compute_categories_and_margins
from grading.inference.cascade.student import StudentRegression
from grading.inference.cascade.triage import GROUP_TILES, Triage
from grading.inference.cascade.verification import verify_student_predictions
from grading.inference.prediction import Model
from grading.pipeline import compute_grade
from grading.scoring.tile_map import TileMap
from grading.training.datasets.dataset import SlideTiles

# Multipliers of the student's measured error. The last one sends every tile to the teacher.
_SAFETY_FACTORS = (1, 1.25, 1.6, 2, 3, 5, 10_000)
_ERROR_FIELDS = ("tile_error", "look_error", "slide_error")


@dataclass(frozen=True, eq=False)
class DistillationSlide:
    """The teacher's outputs and the student's features for one slide."""

    tiles: SlideTiles
    probabilities: Floats
    unfamiliar: Booleans
    features: Floats

    def build_tile_map(self) -> TileMap:
        return self.tiles.build_tile_map(self.probabilities, self.unfamiliar)


@dataclass(frozen=True, eq=False)
class HeldOutSlide:
    slide: DistillationSlide
    fold: int
    regression: StudentRegression  # fitted to the other folds


@dataclass(frozen=True)
class CascadeScore:
    tiles: int = 0
    changed_tiles: int = 0
    teacher_tiles: int = 0
    changed_slides: int = 0  # the label, the necrosis score or the review status differs from the teacher's

    def __add__(self, other: "CascadeScore") -> "CascadeScore":
        return CascadeScore(*map(add, astuple(self), astuple(other)))


class CascadeValidator:
    """Selects cascade limits by comparing simulated cascades with the teacher alone."""

    def __init__(
        self, teacher: Model, held_out: Sequence[HeldOutSlide], measured: CascadeSettings, agreement: float
    ) -> None:
        self._teacher, self._held_out, self._agreement = teacher, held_out, agreement
        self._candidates = [
            measured.model_copy(
                update={name: round(getattr(measured, name) * factor, 4) for name in _ERROR_FIELDS}
            )
            for factor in _SAFETY_FACTORS
        ]
        self._scores: dict[tuple[HeldOutSlide, CascadeSettings], CascadeScore] = {}
        self._teacher_results = {
            item: self._compute_slide_result(item.slide.build_tile_map()) for item in held_out
        }

    def select_limits(self, without_fold: int | None = None) -> CascadeSettings:
        """Return the limits with the lowest safety factor that reach the agreement and change no slide result."""
        held_out = [item for item in self._held_out if item.fold != without_fold]
        for limits in self._candidates:
            score = self.score_limits(limits, held_out)
            if not score.changed_slides and score.changed_tiles <= (1 - self._agreement) * score.tiles:
                break
        return limits

    def estimate_score(self) -> CascadeScore:
        """Score each fold with the limits that are selected on the other folds."""
        return sum(
            (self.score_limits(self.select_limits(item.fold), [item]) for item in self._held_out),
            CascadeScore(),
        )

    def score_limits(self, limits: CascadeSettings, held_out: Sequence[HeldOutSlide]) -> CascadeScore:
        for item in held_out:
            if (item, limits) not in self._scores:
                self._scores[item, limits] = self._simulate_cascade(item, limits)
        return sum((self._scores[item, limits] for item in held_out), CascadeScore())

    def _simulate_cascade(self, held_out: HeldOutSlide, limits: CascadeSettings) -> CascadeScore:
        slide, tiles, teacher = held_out.slide, held_out.slide.tiles, self._teacher
        manifest = teacher.manifest.model_copy(update={"cascade": limits})
        triage = Triage(held_out.regression, manifest)
        groups = (np.s_[start : start + GROUP_TILES] for start in range(0, len(tiles), GROUP_TILES))
        triaged = [
            triage.classify_tiles(slide.features[group], slide.probabilities[group].__getitem__)
            for group in groups
        ]
        probabilities, uncertainties = map(np.concatenate, zip(*triaged, strict=True))
        teacher_map, cascade_map = (
            slide.build_tile_map(),
            tiles.build_tile_map(probabilities, slide.unfamiliar & (uncertainties == 0)),
        )
        is_student_tile = tiles.scatter_to_grid(uncertainties > 0, False)

        def apply_teacher(mask: Booleans) -> None:
            cascade_map.probabilities[mask] = teacher_map.probabilities[mask]
            cascade_map.unfamiliar[mask] = teacher_map.unfamiliar[mask]
            is_student_tile[mask] = False

        verify_student_predictions(
            cascade_map,
            tiles.scatter_to_grid(uncertainties, 0),
            DecisiveTileFinder(manifest, teacher.wide_and_deep),
            apply_teacher,
        )
        cascade_classes, teacher_classes = (
            compute_categories_and_margins(tile_map.probabilities[is_student_tile], manifest)[0]
            for tile_map in (cascade_map, teacher_map)
        )
        is_changed = self._compute_slide_result(cascade_map) != self._teacher_results[held_out]
        return CascadeScore(
            len(tiles),
            int((cascade_classes != teacher_classes).sum()),
            len(tiles) - len(cascade_classes),
            int(is_changed),
        )

    def _compute_slide_result(self, tiles: TileMap) -> tuple[object, ...]:
        grade = compute_grade(tiles.blend_neighbours(self._teacher.manifest), self._teacher)
        return grade.figures.label, grade.figures.necrosis_score, grade.is_unfit
