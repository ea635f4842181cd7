"""Writes an evaluation as JSON and as a self-contained HTML page."""

import json
from pathlib import Path

import jinja2

from grading.errors import UsageError
from grading.evaluation import charts
from grading.evaluation.samples import Evaluation, TableCell
from grading.evaluation.summary import Json, select_counted_slides, summarise_evaluation
from grading.files.ownership import OutputFiles, is_modified_after
from grading.files.permissions import WRITER_ONLY, Readers

HTML_FILE = "evaluation.html"
JSON_FILE = "evaluation.json"


def check_report_directory(directory: Path) -> None:
    """Raise UsageError if a report in `directory` would replace a protected file."""
    if directory.is_file():
        raise UsageError(f"{directory} is a file, but a report needs a directory")
    _get_report_files(directory).require_replaceable([HTML_FILE, JSON_FILE])


def write_report(evaluation: Evaluation, directory: Path, readers: Readers = WRITER_ONLY) -> Json:
    """Write the report for `readers`, and return its JSON. `headline` holds the main metrics."""
    summary = summarise_evaluation(evaluation)
    slides = select_counted_slides(evaluation)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"cell": format_cell, "heading": _format_heading}
    page = templates.get_template("report.html.jinja").render(
        summary=summary,
        evaluation=evaluation,
        charts=charts.build_charts(slides, summary["agreement"]),
        maps=charts.render_error_maps(slides),
        max_maps=charts.MAX_MAPS,
        colours=charts.OUTCOME_COLOURS,
        galleries={
            "Worst false negatives": charts.render_worst_tiles(slides, True),
            "Worst false positives": charts.render_worst_tiles(slides, False),
        },
    )
    _get_report_files(directory).write(
        {JSON_FILE: _encode_json(summary), HTML_FILE: page.encode(errors="replace")}, readers
    )
    return summary


def _encode_json(summary: Json) -> bytes:
    return (json.dumps(summary, indent=1, allow_nan=False) + "\n").encode()


def _get_report_files(directory: Path) -> OutputFiles:
    return OutputFiles(directory, "evaluation", _is_unedited_report)


def _is_unedited_report(path: Path) -> bool:
    """Recognise a report without checksums by its exact layout and the modification times of both files."""
    json_path, html_path = path.with_name(JSON_FILE), path.with_name(HTML_FILE)
    text = json_path.read_text(encoding="utf-8")
    summary = json.loads(text)
    if path == json_path:
        keys = list(summary)
        has_report_keys = (
            keys[:4] == ["format_version", "model", "method", "headline"] and keys[-1] == "slides"
        )
        is_newer = html_path.exists() and is_modified_after(path, html_path)
        return has_report_keys and text.encode() == _encode_json(summary) and not is_newer
    page = path.read_text(encoding="utf-8").rstrip()
    has_report_layout = "<title>Evaluation of " in page and page.endswith("</body>\n</html>")
    return has_report_layout and not is_modified_after(path, json_path)


def format_cell(value: TableCell) -> str:
    """Format a table cell for display, with three decimals for a float."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "–" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _format_heading(name: str) -> str:
    acronyms = {"auc", "f1", "tp", "fn", "fp", "tn"}
    return " ".join(word.upper() if word in acronyms else word for word in name.split("_"))
