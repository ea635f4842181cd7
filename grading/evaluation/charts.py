"""Charts, error maps and tile galleries, as data for the report template."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from grading.arrays import Booleans, Floats, Pixels
from grading.evaluation import metrics
from grading.evaluation.samples import EvaluatedSlide
from grading.evaluation.summary import collect_slide_scores, collect_tile_scores, get_labelled_mask
from grading.readers.encoding import encode_data_uri, encode_jpeg
from grading.readers.sampling import resize

# The Okabe-Ito palette, which is distinguishable with colour vision deficiency.
OUTCOME_COLOURS = {
    "true positive": (0, 158, 115),
    "false positive": (240, 228, 66),
    "false negative": (0, 114, 178),
}
MAX_MAPS = 60
_MAP_PX = 420
_TILE_PX = 160
_MAX_GALLERY_TILES = 16
_MAX_GALLERY_TILES_PER_SLIDE = 4


@dataclass(frozen=True)
class Chart:
    """The data of one SVG line chart."""

    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, str]  # SVG points in a square of 200, by legend entry
    dots: Sequence[Sequence[float]] = ()
    y_range: tuple[float, float] = (0, 1)


@dataclass(frozen=True)
class CaptionedImage:
    caption: str
    uri: str


def build_charts(slides: Sequence[EvaluatedSlide], limits: Mapping[str, float | None] | None) -> list[Chart]:
    """Return the tile and slide charts, and a Bland-Altman chart if `limits` of agreement are given."""
    score_charts = [
        *_build_score_charts("Tiles", *collect_tile_scores(slides)),
        *_build_score_charts("Slides", *collect_slide_scores(slides)),
    ]
    return [*score_charts, _build_bland_altman_chart(slides, limits)] if limits else score_charts


def _to_svg_points(x: ArrayLike, y: ArrayLike) -> list[list[float]]:
    points = 200 * np.column_stack([np.asarray(x, float), 1 - np.asarray(y, float)])
    svg_points: list[list[float]] = points[~np.isnan(points).any(axis=1)].round(1).tolist()
    return svg_points


def _format_polyline(x: ArrayLike, y: ArrayLike) -> str:
    return " ".join(f"{svg_x:g},{svg_y:g}" for svg_x, svg_y in _to_svg_points(x, y))


def _build_score_charts(level: str, truth: Booleans, probabilities: Floats) -> list[Chart]:
    if truth.all() or not truth.any():
        return []
    thresholds = [*np.quantile(probabilities, np.linspace(0, 1, 400), method="nearest"), np.inf]
    roc = metrics.count_at_thresholds(truth, probabilities, thresholds)
    roc_line = _format_polyline(
        [1 - counts.specificity for counts in roc], [counts.sensitivity for counts in roc]
    )
    threshold_counts = metrics.count_at_thresholds(truth, probabilities)
    curves = {
        name: _format_polyline(
            metrics.THRESHOLDS, [getattr(counts, name.lower()) for counts in threshold_counts]
        )
        for name in ("sensitivity", "specificity", "F1")
    }
    edges = np.linspace(0, 1, 21)
    histograms = {
        name: _format_polyline(
            edges.repeat(2)[1:-1], np.histogram(probabilities[mask], edges)[0].repeat(2) / mask.sum()
        )
        for name, mask in (("positive", truth), ("negative", ~truth))
    }
    auc_label = f"AUC {metrics.compute_auc(truth, probabilities):.3f}"
    return [
        Chart(f"{level}: ROC", "false positive rate", "sensitivity", {auc_label: roc_line}),
        Chart(f"{level}: by threshold", "threshold", "", curves),
        Chart(f"{level}: probabilities", "probability", "share of the class", histograms),
    ]


def _build_bland_altman_chart(slides: Sequence[EvaluatedSlide], limits: Mapping[str, float | None]) -> Chart:
    expected, predicted = np.array(
        [(slide.agreement.true_fraction, slide.agreement.fraction) for slide in slides if slide.agreement]
    ).T
    levels = {
        name: value for name in ("bias", "lower_limit", "upper_limit") if (value := limits[name]) is not None
    }
    y_limit = max(0.1, float(np.ceil(10 * np.abs([*(predicted - expected), *levels.values()]).max()) / 10))
    return Chart(
        "Positive share: Bland-Altman",
        "mean of model and person",
        "model minus person",
        {
            name.replace("_", " "): _format_polyline((0, 1), [0.5 + value / y_limit / 2] * 2)
            for name, value in levels.items()
        },
        _to_svg_points((expected + predicted) / 2, 0.5 + (predicted - expected) / y_limit / 2),
        (-y_limit, y_limit),
    )


def render_error_maps(slides: Sequence[EvaluatedSlide]) -> list[CaptionedImage]:
    """Return error maps of the MAX_MAPS slides with the most misclassified tiles."""

    def count_errors(slide: EvaluatedSlide) -> int:
        return int(np.count_nonzero(get_labelled_mask(slide) & ((slide.truth == 1) != slide.tiles.positive)))

    worst = heapq.nlargest(
        MAX_MAPS, (slide for slide in slides if get_labelled_mask(slide).any()), key=count_errors
    )
    return [
        CaptionedImage(
            f"{slide.name}: {count_errors(slide)} wrong", _encode_data_uri(_render_error_map(slide), _MAP_PX)
        )
        for slide in worst
    ]


def _render_error_map(slide: EvaluatedSlide) -> Pixels:
    rows, columns = slide.truth.shape
    size = (max(1, _MAP_PX * columns // max(rows, columns)), max(1, _MAP_PX * rows // max(rows, columns)))

    def resize_mask(tiles: Booleans) -> Booleans:
        """Resize `tiles` to the map, so that every marked tile covers at least one pixel."""
        interpolation = cv2.INTER_AREA if columns > size[0] else cv2.INTER_NEAREST_EXACT
        return np.asarray(cv2.resize(tiles.astype(np.float32), size, interpolation=interpolation) > 0)

    if slide.overview is None:
        image = np.full((size[1], size[0], 3), 255, np.uint8)
        image[resize_mask(~np.isnan(slide.tiles.probabilities))] = 210
    else:
        image = resize(slide.overview, size).copy()
    is_labelled, truth, predicted = get_labelled_mask(slide), slide.truth == 1, slide.tiles.positive
    outcomes = (truth & predicted, ~truth & predicted, truth & ~predicted)
    for colour, tiles in zip(OUTCOME_COLOURS.values(), outcomes, strict=True):
        marked = resize_mask(is_labelled & tiles)
        image[marked] = image[marked] * 0.3 + np.multiply(colour, 0.7)
    return image


def render_worst_tiles(slides: Sequence[EvaluatedSlide], truth: bool) -> list[CaptionedImage]:
    """Return the most confidently misclassified tiles of the class `truth`, with a limit for each slide."""
    candidates = []
    for slide in slides:
        if slide.read_tile:
            probabilities = slide.tiles.probabilities
            is_wrong = (probabilities >= slide.tiles.threshold) != truth
            positions = np.argwhere(get_labelled_mask(slide) & (slide.truth == truth) & is_wrong)
            errors = np.abs(probabilities[tuple(positions.T)] - truth)
            candidates += [
                (errors[index], slide, slide.read_tile, positions[index].tolist())
                for index in np.argsort(-errors)[:_MAX_GALLERY_TILES_PER_SLIDE]
            ]
    return [
        CaptionedImage(
            f"{slide.name}, row {row}, column {column}: {slide.tiles.probabilities[row, column]:.2f}",
            _encode_data_uri(read_tile(row, column), _TILE_PX),
        )
        for _, slide, read_tile, (row, column) in heapq.nlargest(
            _MAX_GALLERY_TILES, candidates, key=lambda candidate: candidate[0]
        )
    ]


def _encode_data_uri(rgb: Pixels, longest_px: int) -> str:
    return encode_data_uri(encode_jpeg(rgb, longest_px), "jpeg")
