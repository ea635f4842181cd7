"""Writes the model card from the user's description and the cross-validation metrics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grading.bundles.manifest import FrozenModel, Manifest
from grading.evaluation.report import format_cell
from grading.scoring.negative_label import get_model_review_reason

CARD_FILE = "MODEL_CARD.md"

_METRIC_TITLES = {
    "tile_f1": "Tile F1",
    "tile_sensitivity": "Tile sensitivity",
    "tile_specificity": "Tile specificity",
    "tile_auc": "Tile AUC",
    "slide_auc": "Slide AUC",
    "labelled_rightly": "Slides labelled rightly (review counts against)",
    "given_labels_right": "Slide labels given that are right",
    "sent_to_review": "Slides sent to review",
    "positives_called_negative": "Positive slides called negative",
    "familiar": "Held-out slides that pass the familiarity check",
}


class About(FrozenModel):
    """The parts of the model card that the user supplies.

    Args:
        description: One sentence on what the model detects. By default the recipe's description.
        licence: The licence of the model.
        data: A description of the training data. The tile, slide and patient counts are appended.
        limits: Markdown for the section "Limits".
        notes: Markdown that follows the metrics.
        command: The command that rebuilds the model. By default it is generated from the options.

    Example:
        >>> about = slidegrade.About(description="Necrosis in sarcoma resections", licence="CC-BY-4.0")
        >>> slidegrade.train("~/slides", "necrosis", "~/models/necrosis", about=about)
    """

    description: str | None = None
    licence: str | None = None
    data: str | None = None
    limits: str = ""
    notes: str = ""
    command: str | None = None


def _describe_negative_label(manifest: Manifest) -> str:
    if reason := get_model_review_reason(manifest):
        return f"never ({reason})"
    text = f"below a slide probability of {manifest.decision.review_low:.3g}"
    if validation := manifest.decision.sensitivity_validation:
        text += (
            f"; this missed {validation.missed_patient_count} of {validation.positive_patient_count} held-out "
            "positive patients, which shows a sensitivity of 95% with 95% confidence"
        )
    return text


def write_card(
    directory: Path, manifest: Manifest, about: About, headlines: Mapping[str, Mapping[str, Any]]
) -> None:
    """Write the card to `directory`. `headlines` maps each cross-validation method to its summary metrics."""
    assert manifest.training and manifest.familiarity
    tiling, decision = manifest.tiling, manifest.decision
    metric_rows = (
        f"| {title} | {' | '.join(format_cell(headline.get(name)) for headline in headlines.values())} |"
        for name, title in _METRIC_TITLES.items()
    )
    table = "\n".join([f"| | {' | '.join(headlines)} |", "|---" * (len(headlines) + 1) + "|", *metric_rows])
    positive_rule = "never" if decision.review_high > 1 else f"from {decision.review_high:.3g}"
    properties = {
        "Licence": manifest.licence,
        "Classes": ", ".join(manifest.classes),
        "Network": manifest.network.architecture,
        "Tiles": f"{tiling.tile_px} px at {tiling.spacing_um:g} µm/px",
        "Tile threshold": f"{manifest.threshold:g}",
        "Weight of each neighbouring tile": f"{manifest.neighbour_weight:g}",
        f"Label `{decision.negative_label}`": _describe_negative_label(manifest),
        f"Label `{decision.positive_label}`": positive_rule,
        "Review": f"otherwise, or with over {manifest.familiarity.max_unfamiliar_fraction:.0%} of tiles unfamiliar",
    }
    sections = [
        f"# {manifest.name}",
        f"{manifest.description.rstrip('.')}. Research software, not a medical device.",
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in properties.items())]),
        "## Data",
        manifest.training.data.strip(),
        "## Figures",
        "Cross-validated on the training data, after threshold and clean-up. Each fold's threshold, review band and "
        f"familiarity limit were chosen without its labels.\n\n{table}"
        if headlines
        else "None: only the familiarity check was fitted, on slides without positive outlines.",
        about.notes.strip(),
        "## Limits",
        about.limits.strip() or "Valid only for the tissue, stain and scanners of the training data.",
        manifest.training.command and f"## Rebuilding\n\n    {manifest.training.command}",
    ]
    (directory / CARD_FILE).write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")
