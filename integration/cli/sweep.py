"""The `slidegrade sweep` command."""

from pathlib import Path

import click

from integration.cli.options import cluster_option, config_option, json_option


@click.command("sweep")
@config_option
@click.option("--only", multiple=True, metavar="NAME", help="Run only the sweep of this name.")
@click.option("--dry-run", is_flag=True, help="Estimate slides, hours and storage, and write nothing.")
@click.option(
    "--retry", is_flag=True, help="Also try slides that were refused or set aside after repeated crashes."
)
@click.option("--resume", is_flag=True, help="Also run sweeps that were paused automatically.")
@click.option("--ignore-hours", is_flag=True, help="Run sweeps outside their configured hours.")
@cluster_option
@json_option(help="Print one line of JSON for each slide.")
def run_sweep(
    config_path: Path, only: tuple[str, ...], dry_run: bool, cluster: str | None, as_json: bool, **flags: bool
) -> None:
    """Run every sweep of a configuration once, for cron or Slurm."""
    from integration.cli.sweep_display import SweepDisplay
    from integration.server.config import load_config
    from integration.server.estimate import estimate_sweeps
    from integration.server.once import sweep_once
    from integration.server.signals import handle_stop_signals

    config = load_config(config_path).copy_with_cluster(cluster)
    sweep_names = [sweep.name for sweep in config.sweep]
    if not sweep_names:
        raise click.UsageError(f"{config_path} has no [[sweep]]")
    if unknown_names := set(only) - set(sweep_names):
        raise click.UsageError(
            f"{config_path} has no sweep named {unknown_names.pop()}. It has: {', '.join(sweep_names)}"
        )
    sweeps = [sweep for sweep in config.sweep if sweep.name in (only or sweep_names)]
    display = SweepDisplay(as_json)
    if dry_run:
        for estimate in estimate_sweeps(config, sweeps, display, flags["retry"]):
            display.print_estimate(estimate)
    else:
        with handle_stop_signals() as stopping:
            sweep_once(config, sweeps, display, stopping, **flags)
        display.print_summary()
    raise click.exceptions.Exit(display.exit_status)
