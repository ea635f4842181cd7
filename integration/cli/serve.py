"""The `slidegrade serve` command."""

from pathlib import Path

import click

from integration.cli.options import cluster_option, config_option


@click.command("serve")
@config_option
@cluster_option
def run_serve(config_path: Path, cluster: str | None) -> None:
    """Run the server: scheduled sweeps, OMERO's script menu, an HTTP API and pages."""
    import logging

    from integration.server.config import load_config
    from integration.server.signals import handle_stop_signals

    config = load_config(config_path).copy_with_cluster(cluster)
    config.require_extras("server")
    logging.basicConfig(format="%(asctime)s %(levelname)s: %(message)s", force=True)
    logger = logging.getLogger("integration.server")
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    with handle_stop_signals() as stopping:
        from integration.server.serving import serve

        serve(config, stopping)
