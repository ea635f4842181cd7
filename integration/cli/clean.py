"""The `slidegrade clean` command."""

from typing import Any

import click

from integration.cli.options import add_target_options, model_option, results_option


@click.command("clean")
@model_option("--model", help="Remove only this model's results.")
@results_option
@click.option("--dry-run", is_flag=True, help="Count what would be removed, and remove nothing.")
@click.option(
    "--discard-verdicts",
    is_flag=True,
    help="Also remove the record of deleted regions, so that they are predicted again.",
)
@add_target_options
def run_clean(model: str | None, dry_run: bool, **arguments: Any) -> None:
    """Remove unedited predictions, tags and result directories.

    Annotations that a user drew or edited are kept, as are regions with an "accept" point on them. A reviewed
    slide keeps a record of its verdicts, so deleted regions stay deleted when it is graded again.
    """
    from grading.bundles.bundle import get_model_name
    from integration.cli.display import sanitise_text
    from integration.jobs.result_removal import clean_targets

    reports = []
    for report in clean_targets(model=model and get_model_name(model), dry_run=dry_run, **arguments):
        reports.append(report)
        for message in filter(None, (report.error, *report.notes)):
            click.echo(sanitise_text(f"{report.slide}: {message}"), err=True)
    slide_count = sum(bool(report.models) for report in reports)
    region_count = sum(report.regions for report in reports)
    verb = "Would remove" if dry_run else "Removed"
    click.echo(f"{verb} the results of {slide_count} of {len(reports)} slides, with {region_count} regions.")
    if any(report.error for report in reports):
        raise click.exceptions.Exit(1)
