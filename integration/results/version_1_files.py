"""Recognises unedited result files that have no recorded checksum, as format version 1 wrote them."""

import json
from pathlib import Path

from grading.files.ownership import is_modified_after
from integration.results.stored_inference import FILE_NAME, StoredInference

_RESULT_FILE, _REPORT_FILE = "result.json", "report.html"
_FILE_ENDINGS = {"heatmap.png": b"IEND\xaeB`\x82", _REPORT_FILE: b"</details>\n</html>", "tiles.csv": b"\r\n"}
_MAX_WRITE_DELAY_S = 30  # between the report and result.json, which directly follows it


def is_unedited_result_file(path: Path) -> bool:
    """True if `path` has the exact layout that slidegrade writes, and is no newer than `result.json`."""
    if path.name == FILE_NAME:
        return StoredInference.load(path.parent) is not None
    content = path.read_bytes()
    if path.suffix == ".json":
        return _is_unedited_json(path, content)
    if path.suffix == ".csv" and not content.partition(b"\n")[0].endswith(b",unfamiliar\r"):
        return False
    is_newer = is_modified_after(path, path.with_name(_RESULT_FILE))
    return content.endswith(_FILE_ENDINGS[path.name]) and not is_newer


def _is_unedited_json(path: Path, content: bytes) -> bool:
    document = json.loads(content)
    if path.name != _RESULT_FILE:
        return list(document) == ["format_version", "record"] and content == json.dumps(document).encode()
    report = path.with_name(_REPORT_FILE)
    return (
        content == json.dumps(document, indent=2).encode()
        and list(document)[-1] == "record"
        and all(document.get(name, value) == value for name, value in document["record"]["figures"].items())
        and not (report.exists() and is_modified_after(path, report, _MAX_WRITE_DELAY_S))
    )
