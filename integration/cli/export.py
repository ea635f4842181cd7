"""The `slidegrade export` command."""

from pathlib import Path
from typing import Any

import click

from integration.cli.options import EXISTING_DIRECTORY, add_target_options, model_option


@click.command("export")
@click.option(
    "--out",
    "output_path",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The slide table. The case table is written beside it, as NAME-cases.csv.",
)
@model_option("--model", help="Only this model's results.")
@click.option(
    "--results", type=EXISTING_DIRECTORY, metavar="DIR", help="The --out that a directory was graded with."
)
@add_target_options
def run_export(output_path: Path, model: str | None, **arguments: Any) -> None:
    """Write the current slide and case tables as CSV."""
    from grading.bundles.bundle import get_model_name
    from integration.jobs.export import check_destination, export_tables

    check_destination(output_path)
    tables = export_tables(model=model and get_model_name(model), **arguments)
    slide_path, case_path = tables.write(output_path)
    click.echo(f"{len(tables.slides)} slide rows: {slide_path}\n{len(tables.cases)} case rows: {case_path}")
    if unassigned_count := sum(row["patient"] is None for row in tables.slides):
        click.echo(
            f"{unassigned_count} slide rows are in no case, because they have no 'patient' in their metadata."
        )
    if incomplete_count := sum(bool(row["slides_excluded"]) for row in tables.cases):
        click.echo(
            f"{incomplete_count} case rows do not cover all of the patient's slides; 'excluded' says why."
        )
    if any(row["status"] == "failed" for row in tables.slides):
        click.echo("Some slides could not be read; the column 'excluded' says why.", err=True)
        raise click.exceptions.Exit(1)
