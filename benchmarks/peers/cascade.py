"""Trains a ResNet-50 teacher and its cascade on some slides, and compares the two on the others."""

from collections.abc import Sequence
from pathlib import Path

from grading.bundles.bundle import load_bundle
from grading.inference.cascade.margins import compute_categories_and_margins
from grading.inference.prediction import Model
from grading.pipeline import grade_slide
from grading.readers import open_slide
from grading.training.distillation.options import CascadeOptions
from integration.datasets import LabelRules, TrainingOptions, train
from integration.datasets.adaptation import add_cascade
from integration.targets import Selection

_TWO_CLASSES = LabelRules(classes={"Tumor": "other"})  # as the published DenseNet-161


def write_cascade(directory: Path, tissue_directory: Path, slides: Sequence[Path]) -> None:
    selection, cache = Selection(names=tuple(slide.name for slide in slides)), directory.parent / "cache"
    options = TrainingOptions(backbone="resnet50.a1_in1k", augment=False, hard_negatives=False, cache=cache)
    if not (directory / "teacher").exists():
        train(
            tissue_directory,
            "necrosis",
            directory / "teacher",
            options=options,
            selection=selection,
            rules=_TWO_CLASSES,
        )
    add_cascade(
        tissue_directory,
        directory / "teacher",
        directory / "bundle",
        options=CascadeOptions(cache=cache),
        selection=selection,
    )


def measure_agreement(directory: Path, slides: Sequence[Path]) -> str:
    teacher, cascade = (Model(load_bundle(directory / name)) for name in ("teacher", "bundle"))
    teacher_batch_sizes, network = [], cascade.network
    cascade.network = lambda tiles: teacher_batch_sizes.append(len(tiles)) or network(tiles)
    tile_count = equal_tile_count = equal_slide_count = 0
    for path in slides:
        with open_slide(path) as slide:
            grades = [grade_slide(slide, model) for model in (teacher, cascade)]
        teacher_classes, cascade_classes = (
            compute_categories_and_margins(grade.tiles.probabilities[grade.tiles.graded], teacher.manifest)[0]
            for grade in grades
        )
        tile_count += len(teacher_classes)
        equal_tile_count += int((teacher_classes == cascade_classes).sum())
        equal_slide_count += (
            len({(grade.figures.label, grade.figures.necrosis_score) for grade in grades}) == 1
        )
    return (
        f"Cascade on {len(slides)} held-out slides: {equal_tile_count} of {tile_count} tile classes and "
        f"{equal_slide_count} slide results unchanged; "
        f"the teacher classified {sum(teacher_batch_sizes) / tile_count:.0%} of the tiles."
    )
