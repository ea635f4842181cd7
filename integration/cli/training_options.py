"""Options shared by the commands that train, fit or evaluate a model."""

import functools
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

import click

from integration.cli.options import (
    DIRECTORY,
    EXISTING_DIRECTORY,
    CommandFunction,
    apply_options,
    mpp_option,
    parse_pairs,
)

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

SPACING_UM_RANGE = click.FloatRange(0.05, 40)

report_option = click.option(
    "--report", type=DIRECTORY, metavar="DIR", help="The directory for the report. Default: BUNDLE-report."
)
wide_and_deep_option = click.option(
    "--wide-and-deep/--no-wide-and-deep", default=None, help="Label slides with a Wide & Deep network."
)
sensitivity_option = click.option(
    "--sensitivity",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="S",
    help="The fraction of positive slides that Wide & Deep must not label negative. Default: 0.99.",
)
folds_option = click.option(
    "--folds", type=click.IntRange(min=2), metavar="N", help="The maximum number of folds. Default: 5."
)
out_option = click.option(
    "--out", required=True, type=DIRECTORY, metavar="BUNDLE", help="The output directory for the bundle."
)
model_name_option = click.option(
    "--model-name", metavar="NAME", help="The model's name. Default: that of its directory."
)
cache_option = click.option(
    "--cache",
    type=DIRECTORY,
    metavar="DIR",
    help="The cache of tiles and features. Default: the user's cache.",
)
patient_key_option = click.option(
    "--patient-key", default="patient", metavar="KEY", help="The metadata key that names the patient."
)


_LABEL_OPTIONS = (
    click.option(
        "--class",
        "classes",
        multiple=True,
        callback=parse_pairs,
        metavar="YOURS=OURS",
        help="Map an annotation class to one of the model's classes, negative, complete, ignore or unused.",
    ),
    click.option(
        "--label",
        "labels",
        multiple=True,
        callback=parse_pairs,
        metavar="YOURS=OURS",
        help="Map a slide label to one of the model's labels.",
    ),
    click.option(
        "--complete", is_flag=True, help="Everything positive is outlined, so unmarked tissue is negative."
    ),
    click.option(
        "--consensus", type=click.IntRange(min=2), metavar="N", help="Use only what N annotators agree on."
    ),
    click.option(
        "--table", type=EXISTING_FILE, metavar="CSV", help="A table with the columns slide, patient, label."
    ),
    click.option(
        "--pattern", metavar="REGEX", help="Matches (?P<patient>...) or (?P<label>...) in a slide's name."
    ),
    patient_key_option,
    click.option(
        "--label-key", default="label", metavar="KEY", help="The metadata key that holds the slide's label."
    ),
    click.option(
        "--slide-is-patient", is_flag=True, help="Treat each slide without a patient as a separate patient."
    ),
    mpp_option,
    click.option(
        "--results",
        type=EXISTING_DIRECTORY,
        metavar="DIR",
        help="The --out that a directory was graded with, which holds its corrected regions.",
    ),
)


def add_label_options(command: CommandFunction) -> CommandFunction:
    """Add the label options, and pass them to `command` as `rules`."""

    @functools.wraps(command)
    def run_with_rules(**values: Any) -> Any:
        from integration.datasets import LabelRules

        values.update(classes=dict(values["classes"]), labels=dict(values["labels"]))
        rules = extract_options(LabelRules, values)
        return command(rules=rules, **values)

    return apply_options(run_with_rules, _LABEL_OPTIONS)


def extract_options[Options](options_class: Callable[..., Options], arguments: dict[str, Any]) -> Options:
    """Remove the parameters of `options_class` from `arguments`, and build it. None selects the default."""
    values = {name: arguments.pop(name, None) for name in signature(options_class).parameters}
    return options_class(**{name: value for name, value in values.items() if value is not None})
