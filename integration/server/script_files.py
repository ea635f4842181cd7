"""The ownership check for the OMERO scripts, in a directory or in OMERO."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from grading.files.ownership import OutputFiles
from grading.files.permissions import EVERYONE

# SHA-256, without the SERVER_URL line, of the scripts that were written before checksums were recorded.
_VERSION_1_CHECKSUMS = {
    "fd16ded27fd0e4ab21138d01395cc70750d0f7b654af3d195163f44877ca3c5b",
    "bbe0b05fa376c6d1e585b8c70bbd3e80acf4691addd74918d08085fe63554e3b",
    "e813a17137cf2d5a62d1c8bd5e95514c7b3214163dac0240eb6e338481e8d379",
}
_SERVER_URL_LINE = r"(?m)^SERVER_URL = ('[^']*'|\"\")$"
_CHECKSUM_PREFIX = "# slidegrade checksum: "


def append_checksum(text: str) -> str:
    """Return `text` with a last line from which a later version can tell whether it was edited."""
    return f"{text}{_CHECKSUM_PREFIX}{_hash_script(text)}\n"


def is_unedited_script(stored_text: str, new_text: str) -> bool:
    """Return whether `stored_text` is a script of any version, with at most another SERVER_URL."""
    text, _, checksum = stored_text.partition(_CHECKSUM_PREFIX)
    if checksum:
        return checksum.strip() == _hash_script(text)
    return _hash_script(text) in {
        *_VERSION_1_CHECKSUMS,
        _hash_script(new_text.partition(_CHECKSUM_PREFIX)[0]),
    }


def write_scripts(directory: Path, texts: Mapping[str, str]) -> None:
    """Write `texts`, by file name. Raises UsageError, and writes none, if a script there was edited."""

    def is_unedited(path: Path) -> bool:
        return is_unedited_script(path.read_text("utf-8"), texts[path.name])

    contents = {name: text.encode() for name, text in texts.items()}
    OutputFiles(directory, "scripts", is_unedited).write(contents, EVERYONE)


def _hash_script(text: str) -> str:
    return hashlib.sha256(re.sub(_SERVER_URL_LINE, "", text).encode()).hexdigest()
