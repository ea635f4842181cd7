"""Prints the progress and the results of training and evaluation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from grading.evaluation.samples import ReportTable
    from grading.training.progress import Progress
    from grading.training.run import TrainingResult


@contextmanager
def open_terminal_progress(as_json: bool = False) -> Iterator["Progress"]:
    """Yield a `Progress` that prints bars and warnings to stderr, and tables to stdout unless `as_json`."""
    from rich import box, progress, table
    from rich.console import Console

    from grading.evaluation.report import format_cell
    from grading.training.progress import Progress
    from integration.cli.display import sanitise_text

    stderr_console = Console(stderr=True, highlight=False, markup=False, emoji=False)
    table_console = stderr_console if as_json else Console(highlight=False, markup=False, emoji=False)
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=stderr_console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=3600,
    )

    class TerminalProgress(Progress):
        def track[Item](self, items: Sequence[Item], description: str) -> Iterable[Item]:
            if not stderr_console.is_terminal:
                yield from items
                return
            task = bars.add_task(description, total=len(items))
            bars.start()
            try:
                yield from bars.track(items, task_id=task)
            finally:
                bars.remove_task(task)
                if not bars.tasks:
                    bars.stop()

        def show_table(self, shown: "ReportTable") -> None:
            rich_table = table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
            for index, name in enumerate(shown.columns):
                rich_table.add_column(
                    sanitise_text(name), justify="right" if index else "left", overflow="fold"
                )
            for row in shown.rows:
                rich_table.add_row(*(sanitise_text(format_cell(cell)) for cell in row))
            table_console.print(shown.title, rich_table if shown.rows else "None.\n", sep=":\n")

        def warn(self, message: str) -> None:
            stderr_console.print(sanitise_text(message), soft_wrap=True)

    try:
        yield TerminalProgress()
    finally:
        if stderr_console.is_terminal:
            bars.stop()


def print_training_result(trained: "TrainingResult", progress: "Progress") -> None:
    """Print the cross-validated figures of `trained`, and the paths of its bundle and report."""
    from grading.evaluation.report import HTML_FILE
    from integration.datasets.evaluation import build_metrics_table

    if trained.headlines:
        progress.show_table(build_metrics_table(list(trained.headlines), list(trained.headlines.values())))
    click.echo(f"Model: {trained.bundle.folder}")
    if trained.report_directory:
        click.echo(f"Report: {trained.report_directory / HTML_FILE}")
