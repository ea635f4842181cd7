"""Measure a model on held-out slides before and after it is retrained on a simulated review of others.

    python benchmarks/retraining.py DATA_DIRECTORY [--repeats N]

DATA_DIRECTORY contains slides, their GeoJSON outlines and a slides.csv. Each repeat splits the slides at random.
The simulated reviewer accepts true positive areas, rejects false positives and outlines false negatives. True
negatives are not annotated, so they do not contribute to retraining.
"""

import argparse
import csv
import json
import random
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import shapely
from shapely.geometry import mapping, shape
from shapely.geometry.base import BaseGeometry

import slidegrade

CLASSES = ("Necrosis", "Tumor", "Non-tumor")
METRICS = ("tile_f1", "tile_sensitivity", "tile_specificity", "labelled_rightly", "given_labels_right")
INITIAL_SLIDE_COUNT = 5


def read_outlines(path: Path, class_name: str | None = None) -> BaseGeometry:
    features = json.loads(path.read_bytes())["features"]
    selected = (
        feature
        for feature in features
        if class_name in (None, feature["properties"]["classification"]["name"])
    )
    return shapely.union_all([shapely.Polygon(), *(shape(feature["geometry"]) for feature in selected)])


def split_slides(patients: dict[Path, str], seed: int) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the initial, review and test slides. The initial ones have each class from two patients."""
    slides, rng = sorted(patients), random.Random(seed)
    slide_classes = {
        (slide, name)
        for slide in slides
        for name in CLASSES
        if read_outlines(slide.with_suffix(".geojson"), name).area
    }
    for _ in range(100_000):
        initial_slides = rng.sample(slides, INITIAL_SLIDE_COUNT)
        covers_classes = all(
            len({patients[slide] for slide in initial_slides if (slide, name) in slide_classes}) >= 2
            for name in CLASSES
        )
        if covers_classes and sum((slide, "Necrosis") in slide_classes for slide in initial_slides) == 2:
            remaining_slides = [
                slide for slide in rng.sample(slides, len(slides)) if slide not in initial_slides
            ]
            remaining_slides.sort(key=lambda slide: (slide, "Necrosis") not in slide_classes)
            return initial_slides, remaining_slides[1::2], remaining_slides[::2]
    raise SystemExit(f"No {INITIAL_SLIDE_COUNT} slides have each class from two patients")


def create_dataset(
    directory: Path, slides: Sequence[Path], patients: dict[Path, str], with_outlines: bool
) -> Path:
    directory.mkdir()
    for slide in slides:
        for path in (slide, slide.with_suffix(".geojson"))[: 1 + with_outlines]:
            shutil.copyfile(path, directory / path.name)
    with (directory / "slides.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("slide", "patient"), *((slide.name, patients[slide]) for slide in slides)]
        )
    return directory


def simulate_review(directory: Path, data_directory: Path, model: Path) -> None:
    for result in slidegrade.grade(directory, model):
        if result.files is None:
            continue
        name = Path(result.slide).with_suffix(".geojson")
        predicted, ground_truth = (
            read_outlines(Path(result.files) / "regions.geojson"),
            read_outlines(data_directory / name, "Necrosis"),
        )
        verdicts = {
            "accept": predicted & ground_truth,
            "reject": predicted - ground_truth,
            "Necrosis": ground_truth - predicted,
        }
        features = [
            {
                "type": "Feature",
                "geometry": mapping(part),
                "properties": {"classification": {"name": class_name}},
            }
            for class_name, geometry in verdicts.items()
            for part in shapely.get_parts(geometry)
            if part.area
        ]
        (directory / name).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def run_experiment(
    data_directory: Path, patients: dict[Path, str], seed: int, work_directory: Path
) -> list[dict[str, float | None]]:
    initial_slides, reviewed, test = split_slides(patients, seed)
    initial_directory = create_dataset(work_directory / "start", initial_slides, patients, with_outlines=True)
    review_directory = create_dataset(work_directory / "later", reviewed, patients, with_outlines=False)
    slidegrade.train(initial_directory, "necrosis", work_directory / "before")
    simulate_review(review_directory, data_directory, work_directory / "before")
    slidegrade.train([initial_directory, review_directory], "necrosis", work_directory / "after")
    # Use one patient id for each slide: with only four patients, all test patients also occur in training.
    test_directory = create_dataset(
        work_directory / "test", test, {slide: slide.stem for slide in test}, with_outlines=True
    )
    rules = slidegrade.LabelRules(complete=True)
    result = slidegrade.evaluate(
        test_directory, [work_directory / "before", work_directory / "after"], rules=rules
    )
    return [summary["headline"] for summary in result.summaries]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--repeats", type=int, default=8)
    arguments = parser.parse_args()
    with (arguments.data_directory / "slides.csv").open(encoding="utf-8") as file:
        patients = {arguments.data_directory / row["slide"]: row["patient"] for row in csv.DictReader(file)}
    runs = []
    for seed in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as work_directory:
            runs.append(run_experiment(arguments.data_directory, patients, seed, Path(work_directory)))
        print(
            f"split {seed}: tile F1 {runs[-1][0]['tile_f1']:.3f} -> {runs[-1][1]['tile_f1']:.3f}", flush=True
        )
    for name in METRICS:
        before, after = (
            statistics.mean(value for run in runs if (value := run[run_index][name]) is not None)
            for run_index in (0, 1)
        )
        print(f"mean {name}: {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
