"""A slide's report: one HTML file with no scripts and no outside assets."""

import json
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from shapely.geometry.base import BaseGeometry

from grading.arrays import Booleans, Pixels
from grading.bundles.manifest import Manifest
from grading.pipeline import count_exclusions
from grading.readers.encoding import encode_data_uri
from integration.results.heat_map import (
    EXCLUDED_COLOUR,
    HEAT_COLOURS,
    REGION_COLOUR,
    encode_png,
    get_rings,
    render_heat_layer,
)
from integration.results.stored_inference import StoredInference
from integration.review.reviewed_result import ReviewedResult

if TYPE_CHECKING:
    from jinja2 import Template

_UNFAMILIAR_COLOUR = (255, 120, 0)


def render_report(
    name: str, result: ReviewedResult, inference_result: StoredInference, manifest: Manifest
) -> str:
    tiles, record = inference_result.tiles, result.record
    probability = tiles.get_positive_probability(manifest)
    peaks = tiles.get_peak_probabilities(manifest)
    suspicious = [
        {
            "image": encode_data_uri(jpeg, "jpeg"),
            "probability": float(peaks[position]),
            "box": tiles.grid.get_box(*position),
        }
        for position, jpeg in inference_result.tile_images.items()
    ]
    return _load_template().render(
        name=name,
        result=result,
        record=record,
        manifest=manifest,
        grid=tiles.grid,
        overview=encode_data_uri(inference_result.overview, "jpeg"),
        heat=encode_data_uri(encode_png(render_heat_layer(probability)), "png"),
        flagged=encode_data_uri(
            encode_png(_render_flagged_layer(tiles.exclusions > 0, tiles.unfamiliar)), "png"
        ),
        outlines=[_encode_svg_path(shape) for shape in record.regions.values()],
        rejected=_encode_svg_path(result.verdicts.rejected),
        added=_encode_svg_path(result.verdicts.added),
        suspicious=suspicious,
        excluded={kind.description: count for kind, count in count_exclusions(tiles).items() if kind},
        unfamiliar=int(tiles.unfamiliar.sum()),
        settings=json.dumps(record.origin.settings, indent=2),
        colours={
            "heat": [f"rgb{colour}" for colour in HEAT_COLOURS],
            "region": f"rgb{REGION_COLOUR}",
            "excluded": f"rgb{EXCLUDED_COLOUR}",
            "unfamiliar": f"rgb{_UNFAMILIAR_COLOUR}",
        },
    )


@cache
def _load_template() -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("integration.results", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("report.html")


def _render_flagged_layer(excluded: Booleans, unfamiliar: Booleans) -> Pixels:
    layer = np.zeros((*excluded.shape, 4), np.uint8)
    layer[excluded], layer[unfamiliar] = (*EXCLUDED_COLOUR, 150), (*_UNFAMILIAR_COLOUR, 130)
    return layer


def _encode_svg_path(geometry: BaseGeometry) -> str:
    return "".join(
        "M" + " ".join(f"{x:.0f},{y:.0f}" for x, y in ring.tolist()) + "Z" for ring in get_rings(geometry)
    )
