"""The `slidegrade doctor` command."""

from pathlib import Path
from typing import Any

import click

from integration.cli.options import add_access_options, model_option

_LEVEL_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


@click.command("doctor")
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@model_option("--model", "models", multiple=True, help="Also check this bundle.")
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Also check a server's configuration, with its models and targets.",
)
@add_access_options
def run_doctor(**arguments: Any) -> None:
    """Check the installation, models, configuration and repositories.

    A few slides of each TARGET are checked for readable pixels and write permission. Nothing is changed.
    """
    from integration.cli.display import sanitise_text
    from integration.doctor import diagnose

    problem_count = 0
    for finding in diagnose(**arguments):
        problem_count += finding.level == "problem"
        level = click.style(f"{finding.level:8}", fg=_LEVEL_COLOURS[finding.level])
        click.echo(level + sanitise_text(f"{finding.subject}: {finding.detail}"))
    click.echo(f"Problems: {problem_count or 'none'}")
    if problem_count:
        raise click.exceptions.Exit(1)
