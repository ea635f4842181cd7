"""The input data of an evaluation report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from grading.arrays import Booleans, Floats, Integers, Pixels

UNLABELLED = -1

TableCell = str | int | float | None


@dataclass(frozen=True)
class TilePredictions:
    """One model's predictions on one slide's tile grid."""

    probabilities: Floats  # rows by columns, NaN where there is no graded tile
    threshold: float  # chosen without this slide's fold
    positive: Booleans  # after threshold and clean-up


@dataclass(frozen=True)
class FractionAgreement:
    """A slide's positive fraction and score: `true_` from the annotations, otherwise predicted."""

    true_fraction: float
    fraction: float
    true_score: int | None = None
    score: int | None = None


@dataclass(frozen=True)
class EvaluatedSlide:
    """The predictions and ground truth of one slide."""

    name: str
    patient: str
    tiles: TilePredictions
    truth: Integers  # the same grid: 1 positive, 0 negative or UNLABELLED
    is_positive: bool | None = None  # the ground-truth label, if there is one
    probability: float | None = None
    predicted_positive: bool | None = None  # None: sent to review
    fold: int | None = None
    is_familiar: bool | None = None
    was_trained_on: bool = False  # excluded from the metrics, unless all slides are training slides
    variants: Mapping[str, TilePredictions] = field(default_factory=dict)  # such as plain, augmented, stacked
    agreement: FractionAgreement | None = None
    overview: Pixels | None = None  # of any size, covering the grid exactly
    read_tile: Callable[[int, int], Pixels] | None = None  # takes row and column, for the error galleries


@dataclass(frozen=True)
class ReportTable:
    """An additional table of the report."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[TableCell, ...], ...]
    note: str = ""


@dataclass(frozen=True)
class Evaluation:
    """The evaluated slides of one model."""

    model: str
    positive_label: str
    negative_label: str
    method: str  # describes the source of the predictions, such as "5 folds by patient."
    slides: tuple[EvaluatedSlide, ...]
    tables: tuple[ReportTable, ...] = ()  # rendered unchanged
