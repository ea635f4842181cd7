"""Writes synthetic slides as a QuPath project."""

from pathlib import Path

import tifffile

from grading.errors import UsageError
from grading.parallel import get_core_count, map_in_threads
from grading.readers.sampling import resize
from integration.demo.drawing import HEIGHT_PX, SPACING_UM, WIDTH_PX, draw_slide
from integration.qupath.create import NewSlide, create_project

_NECROSIS_FRACTIONS = (0.25, 0.0, 0.7, 0.12, 0.0, 0.35)


def write_cohort(directory: Path, count: int, seed: int, with_outlines: bool = True) -> Path:
    """Write `count` slides and their QuPath project into `directory`, and return the project file's path.

    With `with_outlines`, the project holds the ground truth as annotations, for training.
    """
    (directory / "slides").mkdir(parents=True, exist_ok=True)

    def write_slide(index: int) -> NewSlide:
        necrosis_fraction = _NECROSIS_FRACTIONS[index % len(_NECROSIS_FRACTIONS)]
        drawing = draw_slide(seed * 1000 + index, necrosis_fraction)
        path = directory / "slides" / f"synthetic-{index + 1:02}.tif"
        with tifffile.TiffWriter(path) as tiff:
            for downsample in (1, 4):
                tiff.write(
                    resize(drawing.pixels, (WIDTH_PX // downsample, HEIGHT_PX // downsample)),
                    photometric="rgb",
                    tile=(256, 256),
                    compression="jpeg",
                    compressionargs={"level": 85},
                    subfiletype=int(downsample > 1),
                    resolution=(1e4 / SPACING_UM / downsample,) * 2,
                    resolutionunit="centimeter",
                    metadata=None,
                )
        metadata = {
            "patient": f"synthetic-{index + 1:02}",
            "label": "necrosis" if necrosis_fraction else "no necrosis",
        }
        return NewSlide(path, list(drawing.outlines.items()) if with_outlines else (), metadata)

    return create_project(
        directory / "qupath" / "project.qpproj", map_in_threads(write_slide, range(count), get_core_count())
    )


def prepare_demo_project(directory: Path) -> Path:
    """Return the demo project in `directory`, writing it first unless it exists."""
    project = directory / "qupath" / "project.qpproj"
    if project.is_file() and (directory / "slides" / "synthetic-01.tif").is_file():
        return project
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(
            f"{directory} is not an empty directory. Give a new or empty directory for the demo."
        )
    return write_cohort(directory, len(_NECROSIS_FRACTIONS), seed=0, with_outlines=False)
