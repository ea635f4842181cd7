"""Prints the output of `slidegrade sweep`, as text or as JSON lines."""

import json
from collections import Counter, defaultdict
from math import ceil

import click

from grading.errors import SlidegradeError, UsageError
from integration.cli.display import sanitise_text
from integration.results.slide_result import SlideResult
from integration.server.estimate import SweepEstimate
from integration.server.once import Reporter


class SweepDisplay(Reporter):
    """Prints one line as each slide completes, which suits a log file, and tracks the exit status."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._status_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.exit_status = 0

    def slide(self, sweep: str, result: SlideResult) -> None:
        self._status_counts[sweep][result.status] += 1
        self.exit_status = max(self.exit_status, int(result.is_error))
        if self._as_json:
            click.echo(json.dumps({**vars(result), "sweep": sweep}))
        else:
            detail = result.label or result.reason
            if result.reviewed_label:
                detail = f"reviewed as {result.reviewed_label} (predicted {result.label or 'no label'})"
            click.echo(sanitise_text(f"{result.status:8} {result.slide}: {detail}"))

    def note(self, sweep: str, message: str) -> None:
        click.echo(sanitise_text(f"Sweep {sweep}: {message}"), err=True)

    def error(self, sweep: str, error: SlidegradeError) -> None:
        self.exit_status = max(self.exit_status, 2 if isinstance(error, UsageError) else 1)
        self.note(sweep, str(error))

    def print_summary(self) -> None:
        for sweep, counts in self._status_counts.items():
            summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
            click.echo(sanitise_text(f"Sweep {sweep}: {summary}"), err=self._as_json)

    def print_estimate(self, estimate: SweepEstimate) -> None:
        if self._as_json:
            click.echo(json.dumps(vars(estimate)))
            return
        click.echo(
            sanitise_text(
                f"Sweep {estimate.sweep}: {estimate.slides} slides. {estimate.to_grade} to grade, "
                f"{estimate.to_check} to check, {estimate.unchanged} unchanged, {estimate.left_out} excluded."
            )
        )
        if estimate.hours is None:
            click.echo(
                "  No estimate of hours and storage, because none of the sampled slides can be graded."
            )
        elif estimate.to_grade:
            duration = (
                f"{estimate.hours:g} hours" if estimate.hours >= 1 else f"{ceil(60 * estimate.hours)} min"
            )
            click.echo(
                f"  About {duration} on this machine and {estimate.storage_mb:g} MB of storage, "
                f"from {estimate.timed_slides} timed slides."
            )
