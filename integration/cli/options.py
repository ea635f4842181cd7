"""Options that several commands share."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from integration.access import Access

CommandFunction = Callable[..., Any]


def parse_pairs(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[tuple[str, str], ...]:
    """Parse the `values` of an option of the form NAME=VALUE."""
    partitions = [value.partition("=") for value in values]
    if not all(separator and name.strip() for name, separator, _ in partitions):
        raise click.BadParameter(f"expected the form {parameter.metavar}")
    return tuple((name.strip(), value.strip()) for name, _, value in partitions)


def list_model_completions(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    """Return the installed models that start with `incomplete`, for shell completion."""
    from grading import plugins

    return [name for name in plugins.list_names("models") if name.startswith(incomplete)]


DIRECTORY = click.Path(file_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)

# Each of these takes further arguments of `click.option`, such as `help`.
model_option = functools.partial(click.option, metavar="M", shell_complete=list_model_completions)
json_option = functools.partial(click.option, "--json", "as_json", is_flag=True)

results_option = click.option(
    "--out",
    "results",
    type=DIRECTORY,
    metavar="DIR",
    help="The root of the result directories. Default: slidegrade-results beside the slides or the project.",
)
config_option = click.option(
    "--config",
    "config_path",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The configuration file, usually slidegrade.toml.",
)
cluster_option = click.option("--cluster", metavar="ADDRESS", help="Grade on this Dask scheduler's workers.")
mpp_option = click.option(
    "--mpp", type=float, metavar="UM", help="The pixel size in µm, for slides that have none."
)

_TARGET_OPTIONS = (
    click.argument("targets", nargs=-1, required=True, metavar="TARGET...", type=click.Path(readable=False)),
    click.option(
        "--name", "names", multiple=True, metavar="PATTERN", help="Only slides of this name; * and ? work."
    ),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only slides with this tag."),
    click.option(
        "--where",
        multiple=True,
        callback=parse_pairs,
        metavar="KEY=VALUE",
        help="Only slides with this metadata.",
    ),
    click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N slides."),
)

_ACCESS_OPTIONS = (
    click.option(
        "--path-map",
        multiple=True,
        callback=parse_pairs,
        metavar="PREFIX=DIR",
        help="Look in DIR for slides that a QuPath project has under PREFIX.",
    ),
    click.option(
        "--omero-server",
        "omero_servers",
        multiple=True,
        callback=parse_pairs,
        metavar="WEBHOST=HOST[:PORT]",
        help="The OMERO server behind a web address in a QuPath project.",
    ),
)


def add_access_options(command: CommandFunction) -> CommandFunction:
    """Add the connection options, and pass them to `command` as `access`. `results_option` sets `access.out`."""

    @functools.wraps(command)
    def run_with_access(**values: Any) -> Any:
        access = Access(
            out=values.pop("results", None),
            path_map=values.pop("path_map"),
            omero_servers=values.pop("omero_servers"),
            interactive=sys.stdin is not None and sys.stdin.isatty(),
        )
        return command(access=access, **values)

    return apply_options(run_with_access, _ACCESS_OPTIONS)


def add_target_options(command: CommandFunction) -> CommandFunction:
    """Add TARGET... and its options, and pass `targets`, `selection` and `access` to `command`."""

    @functools.wraps(command)
    def run_with_selection(**values: Any) -> Any:
        from integration.targets import Selection

        selection = Selection(values.pop("names") or None, *map(values.pop, ("tags", "where", "limit")))
        return command(selection=selection, **values)

    return apply_options(add_access_options(run_with_selection), _TARGET_OPTIONS)


def apply_options(
    command: CommandFunction, options: Sequence[Callable[[CommandFunction], CommandFunction]]
) -> CommandFunction:
    """Decorate `command` so that its help lists `options` in order."""
    for option in reversed(options):
        command = option(command)
    return command
