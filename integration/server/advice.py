"""Replaces command-line advice in results by a step that a user of the server can take."""

import re
from dataclasses import replace

from integration.omero.address import is_omero_target
from integration.results.slide_result import SlideResult

_GRADE_AGAIN = {"omero": "by Grade Slides with Grade Again", "other": "by a submission with `force`"}
_IN_CONFIGURATION = "under [server] in the configuration, restart the server"
# For each pattern, its replacement by repository kind. `other` is the default.
_REPLACEMENTS: dict[str, dict[str, str]] = {
    r"Give it in µm with --mpp\.": {
        "omero": "Run Grade Slides on it, and enter the Pixel Size in µm.",
        "qupath": "Set the pixel width and height on QuPath's Image tab, save, and run the sweep.",
        "directory": "List the slide in slides.csv with its pixel size in µm in the column mpp, and run the sweep.",
        "other": "Set `mpp` in its sweep's configuration, or in its submission.",
    },
    r"--mpp was not used": {"other": "The given pixel size was not used"},
    r"only with --force": {kind: f"only {step}" for kind, step in _GRADE_AGAIN.items()},
    r"; --files-only writes one": {kind: f". It is written {step}" for kind, step in _GRADE_AGAIN.items()},
    r"Use --files-only with --out to grade anyway": {
        "other": "Give the server's account write access, and run the sweep"
    },
    r"\.? --files-only grades without writing back": {"other": ""},
    r"Name another directory with --out|Have its owner run this command, or give --out": {
        "other": "Make the server's account its owner, and run the sweep"
    },
    r'Give its location with --path-map "(.*)=\w+"': {
        "other": rf'Add "\1" to path_map {_IN_CONFIGURATION}, and run the sweep'
    },
    r"Allow that server with --omero-server (\S+)=HOST\[:PORT\]": {
        "other": rf'Add "\1" to omero_servers {_IN_CONFIGURATION}, and run `slidegrade sweep --retry`'
    },
    r" \(--verbose shows where\)": {"other": ""},
}


def adapt_advice(text: str, uri: str) -> str:
    """Return the reason or note `text` of the slide at `uri`, without options of `slidegrade grade`."""
    if "--" not in text:
        return text
    kind = "omero" if is_omero_target(uri) else "other"
    if uri.startswith("file:"):
        kind = "qupath" if "#" in uri else "directory"
    for pattern, replacements in _REPLACEMENTS.items():
        text = re.sub(pattern, replacements.get(kind, replacements["other"]), text)
    return text


def adapt_result_advice(result: SlideResult) -> SlideResult:
    """Apply `adapt_advice` to the reason and the notes of `result`."""
    uri = result.uri or ""
    return replace(
        result,
        reason=result.reason and adapt_advice(result.reason, uri),
        notes=tuple(adapt_advice(note, uri) for note in result.notes),
    )
