"""The `slidegrade scripts` command."""

from pathlib import Path

import click

from integration.cli.options import DIRECTORY, config_option


@click.command("scripts")
@config_option
@click.option(
    "--url", metavar="URL", help="This server's URL, as seen from the OMERO host. Default: public_url."
)
@click.option("--user", metavar="NAME", help="Upload as this OMERO administrator, after a password prompt.")
@click.option(
    "--out",
    type=DIRECTORY,
    metavar="DIR",
    help="Write the scripts into this directory instead of uploading them.",
)
def run_scripts(config_path: Path, url: str | None, user: str | None, out: Path | None) -> None:
    """Install or update the three scripts in OMERO's script menu."""
    from integration.server.config import load_config
    from integration.server.menu import render_scripts, upload_scripts
    from integration.server.script_files import write_scripts

    config = load_config(config_path)
    url = url or config.server.public_url or config.server.local_url
    script_sources = render_scripts(url)
    if out:
        write_scripts(out, script_sources)
    else:
        password = user and click.prompt(f"Password of {user}", hide_input=True, err=True)
        upload_scripts(config, script_sources, user, password)
    click.echo(
        f"{'Wrote' if out else 'Installed'} {', '.join(script_sources)}. They submit their jobs to {url}"
    )
