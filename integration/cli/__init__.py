"""The `slidegrade` command. Module NAME defines the subcommand `run_NAME`, and defers its slow imports."""

import atexit
import gc
import io
import logging
import sys
from importlib import import_module
from typing import Any

import click

from grading.errors import SlidegradeError, UsageError
from grading.version import __version__

_COMMAND_NAMES = (
    "demo",
    "grade",
    "clean",
    "export",
    "train",
    "evaluate",
    "models",
    "serve",
    "sweep",
    "scripts",
    "purge",
    "doctor",
)


class _UsageException(click.ClickException):
    exit_code = 2


class _LazyCommandGroup(click.Group):
    """Imports subcommands on demand, and converts expected errors to exit statuses."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        # Escape the characters that the output encoding lacks. Standard error does so by default.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_NAMES:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), f"run_{cmd_name}")
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise _UsageException(str(error)) from error
        except BrokenPipeError:
            raise  # click handles it without a message
        except (SlidegradeError, OSError) as error:
            raise click.ClickException(str(error)) from error


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # torch imports it, and it prints every uncollected object as a leak
        gc.freeze()


@click.group(
    cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="slidegrade")
@click.option("--verbose", is_flag=True, help="Show details of unexpected errors.")
def main(verbose: bool) -> None:
    """Grade H&E slides in OMERO, QuPath projects or directories, and write the result back.

    Research software, not a medical device. Start with `slidegrade demo`.
    """
    # Garbage collection during imports and at exit would take a tenth of the time for a small slide.
    gc.set_threshold(20_000)
    atexit.register(_skip_final_collection)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    for library in () if verbose else ("pydicom", "tifffile"):  # their logs duplicate our error messages
        logging.getLogger(library).setLevel(logging.CRITICAL)
    for package in ("grading", "integration") if verbose else ():
        logging.getLogger(package).setLevel(logging.DEBUG)
