"""The `slidegrade demo` command."""

import shutil
import sys
from contextlib import closing
from pathlib import Path

import click


@click.command("demo")
@click.argument("directory", default="slidegrade-demo", metavar="[DIR]", type=click.Path(path_type=Path))
def run_demo(directory: Path) -> None:
    """Generate six synthetic slides as a QuPath project and grade them."""
    from integration.api import demo
    from integration.cli.display import BatchDisplay, print_summary
    from integration.results.directory import REPORT_FILE

    with closing(BatchDisplay(as_json=False)) as display:
        project_path, results = demo(directory, display)
    print_summary(results)
    if any(result.is_error for result in results):
        raise click.exceptions.Exit(1)
    click.echo("\nThis tissue is synthetic, and the demo's model is valid only for such images.")
    click.echo(f"Open in a browser:  {Path(results[0].files or directory) / REPORT_FILE}")
    click.echo(f"Open in QuPath:     {project_path.absolute()}")
    program = "slidegrade" if shutil.which("slidegrade") else f"{sys.executable} -m slidegrade"
    click.echo(f"Grade your slides:  {program} grade YOUR.qpproj --model necrosis-starter")
