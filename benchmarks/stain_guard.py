"""Derive the guard's stain limits and measure them leave-one-data-set-out.

    python benchmarks/stain_guard.py DATA_DIRECTORY

Each subdirectory of DATA_DIRECTORY is one data set of real H&E slides. Every slide also yields synthetic unfit
samples: its five wrong channel orders, and its eosin replaced by DAB. For each score, from the other data sets:

- the refusal limit is midway between the lowest real score and the 90th percentile of the unfit samples that
  the score is meant to detect. For the channel order it is their 99th percentile, because that refusal also
  requires a second sign;
- the warning limit is the lowest real score, raised until every unfit sample is refused or warned about.

The last line gives the limits from all data sets, which are the defaults of `StainLimits`.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from grading.arrays import Pixels
from grading.errors import RefusedError
from grading.quality.slide_content import find_colour_error, sample_stain
from grading.quality.stain_check import ScoreLimits, StainLimits, StainSample
from grading.readers import open_slide
from grading.slide import Spacing
from grading.tissue.mask import Tissue, find_tissue

# Optical density in red, green and blue (Ruifrok and Johnston 2001).
HAEMATOXYLIN, EOSIN, DAB = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
GREEN_SWAPS = (1, 0, 2), (0, 2, 1), (1, 2, 0), (2, 0, 1)
SLIDE_SUFFIXES = ".tif", ".svs"
NOT_HE_FILES = {"ki67.ome.tif"}


@dataclass(frozen=True)
class SlideSamples:
    tissue: Tissue
    real: StainSample
    unfit: dict[str, list[StainSample]]  # by the name of the score that is meant to detect them


def replace_eosin_with_dab(pixels: Pixels) -> Pixels:
    density = -np.log(np.minimum((pixels + 1.0) / 245, 1))
    amounts = np.maximum(density @ np.linalg.pinv(np.stack([HAEMATOXYLIN, EOSIN])), 0)
    return np.asarray(244 * np.exp(-amounts @ np.stack([HAEMATOXYLIN, 0.9 * DAB])), np.uint8)


def read_samples(path: Path) -> SlideSamples | None:
    """Return None if a check without fitted limits refuses the slide."""
    with open_slide(path) as slide:
        spacing = slide.spacing or Spacing(1, 1)
        tissue = find_tissue(slide, spacing)
        try:
            real = sample_stain(slide, spacing, tissue)
        except RefusedError:
            return None
    unfit = {
        "hue": [StainSample(real.pixels[..., order]) for order in GREEN_SWAPS],
        "eosin": [StainSample(replace_eosin_with_dab(real.pixels))],
        "channel_order": [StainSample(real.pixels[..., (2, 1, 0)])],
    }
    return SlideSamples(tissue, real, unfit)


def get_score(sample: StainSample, name: str) -> float:
    return float(getattr(sample, f"{name}_score"))


def derive_limits(slides: list[SlideSamples]) -> StainLimits:
    unfit = {name: [sample for slide in slides for sample in slide.unfit[name]] for name in slides[0].unfit}
    limits = {}
    for name, samples in unfit.items():
        lowest_real = min(get_score(slide.real, name) for slide in slides)
        scores = [get_score(sample, name) for sample in samples]
        midpoint = (lowest_real + np.quantile(scores, 0.9)) / 2
        refusal = np.quantile(scores, 0.99) if name == "channel_order" else midpoint
        limits[name] = ScoreLimits(round(float(refusal), 2), round(max(lowest_real, float(refusal)), 2))
    for name, samples in unfit.items():
        for sample in samples:
            score = get_score(sample, name)
            if score >= limits[name].warning and not replace(sample, limits=StainLimits(**limits)).is_unusual:
                limits[name] = replace(limits[name], warning=round(score + 0.005, 2))
    return StainLimits(**limits)


def classify_sample(sample: StainSample, tissue: Tissue, limits: StainLimits) -> str:
    sample = replace(sample, limits=limits)
    if tissue.is_faded:
        return "faded"
    if find_colour_error(sample, tissue):
        return "refused"
    if sample.may_have_red_and_blue_swapped:
        return "review"
    return "warned" if sample.is_unusual else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    data_sets: dict[str, list[SlideSamples | None]] = {}
    for path in sorted(parser.parse_args().data_directory.glob("*/*")):
        if path.suffix in SLIDE_SUFFIXES and path.name not in NOT_HE_FILES:
            data_sets.setdefault(path.parent.name, []).append(read_samples(path))

    def collect_slides(held_out: str | None) -> list[SlideSamples]:
        return [slide for name, slides in data_sets.items() if name != held_out for slide in slides if slide]

    totals: dict[str, Counter[str]] = {}
    for name, slides in data_sets.items():
        limits = derive_limits(collect_slides(name))
        counts = {"real": Counter(["refused"] * slides.count(None))}
        for slide in filter(None, slides):
            for kind, samples in {"real": [slide.real], **slide.unfit}.items():
                outcomes = (classify_sample(sample, slide.tissue, limits) for sample in samples)
                counts.setdefault(kind, Counter()).update(outcomes)
        print(f"{name}: {limits}")
        for kind, outcome_counts in counts.items():
            totals.setdefault(kind, Counter()).update(outcome_counts)
            print(f"  {kind}: {dict(outcome_counts)}")
    for kind, outcome_counts in totals.items():
        print(f"total {kind}: {dict(outcome_counts)}")
    print(derive_limits(collect_slides(None)))


if __name__ == "__main__":
    main()
