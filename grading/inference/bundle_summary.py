"""A human-readable summary of a bundle."""

from grading.bundles.bundle import Bundle
from grading.bundles.manifest import Manifest
from grading.runtimes import select_runtime
from grading.scoring.negative_label import get_model_review_reason

_MAX_CLASSES_SHOWN = 20


def summarise_bundle(bundle: Bundle) -> dict[str, str]:
    """Return the lines of `slidegrade models show`, keyed by title."""
    manifest = bundle.manifest
    tiling, decision = manifest.tiling, manifest.decision
    positive_range = "never" if decision.review_high > 1 else f"from {decision.review_high:.2f}"
    summary = {
        "Name": manifest.name,
        "Description": manifest.description,
        "Licence": manifest.licence,
        "Classes": format_class_list(manifest.classes),
        "Positive": f"{format_class_list(manifest.positive_classes)}, "
        f"from a tile probability of {manifest.threshold:g}",
        "Tiles": f"{tiling.tile_px} px at {tiling.spacing_um:g} µm/px, seen at {tiling.input_px} px",
        "Network": f"{manifest.network.architecture}, run by {select_runtime(bundle)}",
        "Cascade": _describe_cascade(manifest),
        "Slide label": f"'{decision.negative_label}' below {decision.review_low:.2f}, '{decision.positive_label}' "
        f"{positive_range}, otherwise review" + (" (Wide & Deep)" if decision.wide_and_deep else ""),
        "Negative label": get_model_review_reason(manifest),
        "Guard": "stain, pen and focus" + (", and unfamiliar tissue" if manifest.familiarity else " only"),
        "Training data": manifest.training and " ".join(manifest.training.data.split()),
        "Checksum": bundle.checksum,
        "Folder": str(bundle.folder),
    }
    return {title: text for title, text in summary.items() if text}


def format_class_list(classes: tuple[str, ...]) -> str:
    """Return `classes` as a comma-separated list, truncated if it is long."""
    return ", ".join(classes[:_MAX_CLASSES_SHOWN]) + (", ..." if len(classes) > _MAX_CLASSES_SHOWN else "")


def _describe_cascade(manifest: Manifest) -> str | None:
    if manifest.cascade is None:
        return None
    match manifest.results.get("cascade"):
        case {
            "teacher_share": float(share),
            "tile_agreement": float(agreement),
            "slides_changed": int(changed),
            "slides": int(slides),
        }:
            return (
                f"held out in turn, the network saw {share:.0%} of the tiles; {agreement:.1%} of its tile calls "
                f"and {slides - changed} of {slides} slide results stayed the same"
            )
    return "a student decides the clear tiles"
