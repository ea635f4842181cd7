"""The `slidegrade evaluate` command."""

import json
from typing import Any

import click

from integration.cli.options import DIRECTORY, add_target_options, json_option, model_option
from integration.cli.training_display import open_terminal_progress
from integration.cli.training_options import add_label_options


@click.command("evaluate")
@model_option(
    "--model",
    "models",
    required=True,
    multiple=True,
    help="A model's name or a bundle's path. Give two to see which labels would change.",
)
@click.option(
    "--out",
    type=DIRECTORY,
    default="slidegrade-evaluation",
    show_default=True,
    metavar="DIR",
    help="The directory for the report.",
)
@json_option(help="Print one line of JSON for each slide and model.")
@add_target_options
@add_label_options
def run_evaluate(models: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Measure a model against annotations and labels.

    TARGET is a slide, a directory, a .qpproj, or omero://HOST[:PORT]/Dataset:51. Nothing is written to it.
    """
    from grading.evaluation.report import HTML_FILE
    from integration.datasets import evaluate

    with open_terminal_progress(as_json) as progress:
        result = evaluate(model=models, progress=progress, **arguments)
        for table in filter(None, (result.figures, result.changes)):
            progress.show_table(table)
    for row in result.slides if as_json else ():
        click.echo(json.dumps(row))
    for directory in result.report_directories:
        click.echo(f"Report: {directory / HTML_FILE}", err=as_json)
    if result.has_errors:
        raise click.exceptions.Exit(1)
