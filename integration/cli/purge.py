"""The `slidegrade purge` command."""

from pathlib import Path

import click

from integration.cli.options import config_option


@click.command("purge")
@config_option
@click.option("--dry-run", is_flag=True, help="List the slides, and remove nothing.")
def run_purge(config_path: Path, dry_run: bool) -> None:
    """Remove the server's stored results of slides that no longer exist."""
    from integration.cli.display import sanitise_text
    from integration.server.config import load_config
    from integration.server.sweeps.purge import purge_results

    reports = list(purge_results(load_config(config_path), dry_run))
    for report in reports:
        for slide in report.slides:
            click.echo(sanitise_text(f"{report.target}: {slide}"))
        if report.skip_reason:
            click.echo(sanitise_text(f"{report.target} was skipped: {report.skip_reason}"), err=True)
    result_count = sum(len(report.slides) for report in reports)
    click.echo(
        f"{'Would remove' if dry_run else 'Removed'} {result_count} results of slides that no longer exist."
    )
    if any(report.skip_reason for report in reports):
        raise click.exceptions.Exit(1)
