"""Prints the progress and the results of a batch, as a table or as JSON lines."""

import json
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from integration.jobs.batch import Watcher
from integration.results.slide_result import SlideResult

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_STATUS_STYLES = {"graded": "green", "review": "yellow", "refused": "red", "failed": "red", "skipped": "dim"}
_MAX_TABLE_ROWS = 200
_LOG_WIDTH = 250  # wide enough that names are not wrapped in a log file


def sanitise_text(text: str) -> str:
    """Replace control characters and surrogates in `text`, so that a name cannot inject terminal escapes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


class BatchDisplay(Watcher):
    """Shows progress bars if stderr is a terminal. With `as_json`, prints one JSON line per slide to stdout."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._bars: tuple[Progress, TaskID, TaskID] | None = None
        self._completed_count = 0
        self.table_paths: list[Path] = []

    def close(self) -> None:
        if self._bars:
            self._bars[0].stop()

    def started(self, slides: int) -> None:
        if not sys.stderr.isatty():
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.completed:.0f}/{task.total:.0f}"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            speed_estimate_period=600,
        )
        self._bars = bars, bars.add_task("Slides", total=slides), bars.add_task("", total=0, visible=False)
        bars.start()

    def tiles_done(self, slide: str, done: int, total: int) -> None:
        if self._bars:
            bars, slide_task, tile_task = self._bars
            bars.update(
                tile_task,
                description=f"Tiles of {sanitise_text(slide)[-40:]}",
                completed=done,
                total=total,
                visible=True,
            )
            # Below 0.5, so that the rounded slide count does not advance before the slide is complete.
            bars.update(slide_task, completed=self._completed_count + 0.49 * done / total)

    def slide_done(self, result: SlideResult) -> None:
        self._completed_count += 1
        if self._bars:
            bars, slide_task, tile_task = self._bars
            bars.update(slide_task, completed=self._completed_count)
            bars.reset(tile_task, visible=False)
        if self._as_json:
            click.echo(json.dumps(result.as_dict()))

    def table_written(self, path: Path) -> None:
        self.table_paths.append(path)

    def warn(self, message: str) -> None:
        click.echo(sanitise_text(message), err=True)


def print_summary(results: Sequence[SlideResult]) -> None:
    """Print a table of `results`, their reasons and notes, and the count of each status."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    width = None if sys.stdout.isatty() else _LOG_WIDTH
    console = Console(highlight=False, markup=False, emoji=False, width=width)
    displayed_results = results[:_MAX_TABLE_ROWS]
    rows = [_format_row(result) for result in displayed_results]
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in columns:
        is_text = name in ("Slide", "Status", "Prediction", "Reviewed")
        table.add_column(name, justify="left" if is_text else "right", overflow="fold")
    for result, row in zip(displayed_results, rows, strict=True):
        table.add_row(
            *(Text(row[name], _STATUS_STYLES[result.status] if name == "Status" else "") for name in columns)
        )
    console.print(table)
    if len(results) > len(displayed_results):
        console.print(f"The table shows the first {len(displayed_results)} of {len(results)} slides.")

    slides_by_message: dict[str, list[str]] = {}
    for result in results:
        reason = result.reason if result.needs_review or result.is_error else None
        for message in filter(None, (reason, *result.notes)):
            slides_by_message.setdefault(message, []).append(result.slide)
    for message, slides in list(slides_by_message.items())[:_MAX_TABLE_ROWS]:
        slide_names = ", ".join(slides) if len(slides) <= 3 else f"{slides[0]} and {len(slides) - 1} more"
        console.print(sanitise_text(f"{slide_names}: {message}"), soft_wrap=True)
    status_counts = Counter[str](result.status for result in results)
    console.print(
        ", ".join(
            f"{status_counts[status]} {status}" for status in _STATUS_STYLES if status in status_counts
        ),
        style="bold",
    )


def _format_row(result: SlideResult) -> dict[str, str]:
    def format_number(value: float | None, pattern: str) -> str:
        return "" if value is None else pattern.format(value)

    reviewed = [result.reviewed_label, format_number(result.reviewed_fraction, "{:.0%}")]
    return {
        "Slide": sanitise_text(result.slide),
        "Status": result.status,
        "Prediction": sanitise_text(result.label or ("to review" if result.needs_review else "")),
        "Of tissue": format_number(result.positive_fraction, "{:.0%}"),
        "Of tumour": format_number(result.necrosis_percent, "{:.0f}%"),
        "Score": format_number(result.necrosis_score, "{}"),
        "Grade": format_number(result.grade, "{}"),
        "Regions": format_number(result.regions, "{}"),
        "Reviewed": sanitise_text(", ".join(filter(None, reviewed))),
    }
