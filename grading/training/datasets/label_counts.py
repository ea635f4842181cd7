"""Counts the labelled tiles, and checks that they are sufficient for training."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grading.bundles.manifest import Manifest
from grading.errors import UsageError
from grading.evaluation.samples import ReportTable, TableCell
from grading.training.datasets.dataset import NOT_POSITIVE, UNKNOWN, LabelledSlide, LabelSource, SlideTiles

_RECOMMENDED_TILES = 200
_RECOMMENDED_PATIENTS = 5
_ANY_NEGATIVE = "any negative"


def merge_negative_classes(
    manifest: Manifest, slides: Sequence[LabelledSlide], has_fixed_classes: bool = False
) -> tuple[Manifest, list[LabelledSlide]]:
    """Merge all negative classes into the last one, unless each of them has annotations."""
    positives = manifest.positive_indices
    negatives = [index for index in range(len(manifest.classes)) if index not in positives]
    annotated_labels = {area.label for slide in slides for area in slide.areas}
    if has_fixed_classes or (len(negatives) > 1 and set(negatives) <= annotated_labels):
        return manifest, list(slides)
    kept_indices = sorted([*positives, negatives[-1]])
    merged = []
    for slide in slides:
        labels = (
            kept_indices.index(area.label if area.label in kept_indices else negatives[-1])
            for area in slide.areas
        )
        areas = tuple(replace(area, label=label) for area, label in zip(slide.areas, labels, strict=True))
        merged.append(replace(slide, areas=areas))
    scoring = manifest.necrosis and manifest.necrosis.model_copy(update={"viable_classes": ()})
    classes = tuple(manifest.classes[index] for index in kept_indices)
    return manifest.model_copy(update={"classes": classes, "necrosis": scoring}), merged


def count_labels(slides: Sequence[SlideTiles], manifest: Manifest) -> ReportTable:
    """Tabulate tile counts by patient and class, with separate columns for accepted and rejected tiles."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    names = {**dict(enumerate(manifest.classes)), NOT_POSITIVE: _ANY_NEGATIVE, UNKNOWN: "unlabelled"}
    review_columns = {LabelSource.ACCEPTED: "of these accepted", LabelSource.REJECTED: "of these rejected"}
    for tiles in slides:
        patient_counts = counts[tiles.slide.patient]
        patient_counts["slides"] += 1
        patient_counts.update(names[label] for label in tiles.labels.tolist())
        patient_counts.update(
            {name: int((tiles.origins == origin).sum()) for origin, name in review_columns.items()}
        )
    total = sum(counts.values(), Counter[str]())
    columns = [
        name
        for name in ("slides", *manifest.classes, _ANY_NEGATIVE, *review_columns.values(), "unlabelled")
        if total[name] or name in manifest.classes
    ]
    rows: list[tuple[TableCell, ...]] = [
        (patient, *(patient_counts[name] for name in columns))
        for patient, patient_counts in (*sorted(counts.items()), ("all", total))
    ]
    return ReportTable("Tiles by patient and class", ("patient", *columns), tuple(rows))


def check_label_counts(
    slides: Sequence[SlideTiles], manifest: Manifest, has_fixed_classes: bool = False
) -> list[str]:
    """Return a warning for each class with few tiles or patients. Raise `UsageError` below 2 patients.

    With `has_fixed_classes`, only positive and negative tiles are required, not tiles of every class.
    """
    required_labels = {name: [index] for index, name in enumerate(manifest.classes)}
    if has_fixed_classes:
        positives = manifest.positive_indices
        negatives = [
            NOT_POSITIVE,
            *(index for index in range(len(required_labels)) if index not in positives),
        ]
        required_labels = {manifest.positive_classes[0]: positives, "negative": negatives}
    warnings = []
    for name, labels in required_labels.items():
        patients = {tiles.slide.patient for tiles in slides if np.isin(tiles.labels, labels).any()}
        tile_count = sum(int(np.isin(tiles.labels, labels).sum()) for tiles in slides)
        if len(patients) < 2:
            problem = f"comes only from patient {patients.pop()}" if patients else "has no tile"
            raise UsageError(
                f"The class '{name}' {problem}. Cross-validation requires at least 2 patients for each class. "
                f"{_format_advice(name, manifest)}"
            )
        for count, recommended, unit in (
            (tile_count, _RECOMMENDED_TILES, "tiles"),
            (len(patients), _RECOMMENDED_PATIENTS, "patients"),
        ):
            if count < recommended:
                warnings.append(f"'{name}' has only {count} {unit}: aim for {recommended} or more.")
    return warnings


def _format_advice(name: str, manifest: Manifest) -> str:
    advice = (
        f'Outline it on another patient\'s slide, or map your own name for it with --class "NAME={name}".'
    )
    if name in manifest.positive_classes:
        return advice
    if name == "negative" or len(manifest.classes) - len(manifest.positive_classes) == 1:
        return f"{advice} Unmarked tissue counts on slides that are labelled negative or tagged complete."
    return f'{advice} To train without this class, use --class "NAME=negative".'


def check_slide_labels(slides: Sequence[SlideTiles], manifest: Manifest) -> None:
    """Raise `UsageError` unless both slide labels occur in at least 2 patients, as Wide & Deep requires."""
    for is_positive, label in (
        (True, manifest.decision.positive_label),
        (False, manifest.decision.negative_label),
    ):
        patient_count = len(
            {tiles.slide.patient for tiles in slides if tiles.slide.is_positive == is_positive}
        )
        if patient_count < 2:
            raise UsageError(
                f"Wide & Deep needs slides labelled '{label}' from at least 2 patients, not {patient_count}. "
                "Give slides the metadata key `label`, or use --no-wide-and-deep."
            )
