"""The `slidegrade train` command."""

from pathlib import Path
from typing import Any

import click

from integration.cli.options import add_target_options
from integration.cli.training_display import open_terminal_progress, print_training_result
from integration.cli.training_options import (
    EXISTING_FILE,
    SPACING_UM_RANGE,
    add_label_options,
    cache_option,
    extract_options,
    folds_option,
    model_name_option,
    out_option,
    report_option,
    sensitivity_option,
    wide_and_deep_option,
)

_SIDE_PX_RANGE = click.IntRange(32, 2048)


@click.command("train")
@click.option(
    "--recipe", required=True, type=click.Choice(["necrosis", "prostate"]), help="The training recipe."
)
@out_option
@model_name_option
@report_option
@click.option(
    "--about", type=EXISTING_FILE, metavar="TOML", help="Licence, data and limits, for the model card."
)
@click.option(
    "--test-patients",
    type=EXISTING_FILE,
    metavar="FILE",
    help="Patients, one on each line, to exclude from this and every later training.",
)
@add_target_options
@add_label_options
@click.option("--preset", metavar="NAME", help="A published configuration, such as rai2022 for necrosis.")
@click.option("--backbone", metavar="NAME", help="A timm model, torchvision:NAME, or shallow.")
@click.option(
    "--stages",
    type=click.IntRange(min=0),
    metavar="N",
    help="Truncate the backbone after stage N; 0 is the stem.",
)
@click.option("--tile-px", type=_SIDE_PX_RANGE, metavar="PX", help="The side of a tile.")
@click.option("--spacing-um", type=SPACING_UM_RANGE, metavar="UM", help="The size of a tile's pixel in µm.")
@click.option(
    "--input-px",
    type=_SIDE_PX_RANGE,
    metavar="PX",
    help="The side to which a tile is resized for the network.",
)
@click.option(
    "--min-region-mm2",
    type=click.FloatRange(0, 1000),
    metavar="MM2",
    help="Smaller regions are dropped in clean-up.",
)
@click.option("--fine-tune/--no-fine-tune", default=None, help="Also train the backbone's weights.")
@click.option("--epochs", type=click.IntRange(min=1), metavar="N", help="The maximum number of epochs.")
@click.option("--augment/--no-augment", default=None, help="Also train on flipped and recoloured tiles.")
@click.option(
    "--hard-negatives/--no-hard-negatives", default=None, help="Add false positives and train again."
)
@click.option(
    "--stacking/--no-stacking", default=None, help="Stack the plain, augmented and hard-negative models."
)
@click.option("--blend/--no-blend", default=None, help="Blend neighbouring tiles, if that raises F1.")
@wide_and_deep_option
@sensitivity_option
@click.option("--grid-search", is_flag=True, help="Search for Wide & Deep's layer sizes.")
@click.option("--tables", is_flag=True, help="Add the papers' comparisons, on this data, to the report.")
@folds_option
@click.option(
    "--split-by",
    type=click.Choice(["patient", "slide"]),
    help="With very few patients, `slide` also reports figures for new slides of the same patients.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    metavar="N",
    help="The random seed for folds, sampling and augmentation.",
)
@click.option("--device", metavar="NAME", help="Such as cpu or cuda:1. Default: a GPU if there is one.")
@cache_option
def run_train(about: Path | None, **arguments: Any) -> None:
    """Train and cross-validate a model on annotations and labels.

    TARGET is a slide, a directory, a .qpproj, or omero://HOST[:PORT]/Dataset:51. Its annotations are only read.
    """
    from integration.datasets import About, TrainingOptions, train
    from integration.formats.toml_file import read_settings

    options = extract_options(TrainingOptions, arguments)
    card_text = read_settings(about, About, allow_multiline=True) if about else None
    with open_terminal_progress() as progress:
        print_training_result(
            train(options=options, about=card_text, progress=progress, **arguments), progress
        )
