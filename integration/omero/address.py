"""Parser for OMERO targets such as omero://HOST[:PORT]/Dataset:51."""

import re
from dataclasses import dataclass
from typing import Self

from grading.errors import UsageError

DEFAULT_PORT = 4064
TARGET_KINDS = ("Image", "Dataset", "Project", "Tag", "Group")

_SCHEME = "omero://"
# Strict, because the host ends up in an Ice endpoint, where a space would start an option.
_SERVER_PATTERN = re.compile(r"(\w[\w.-]*|\[[0-9a-f:.]+\])(?::(\d{1,5}))?", re.ASCII)
_OBJECT_PATTERN = re.compile(r"([a-z]+):(\d{1,18})/?", re.ASCII)


def is_omero_target(target: str) -> bool:
    """Return whether `target` has the omero:// scheme."""
    return target.lower().startswith(_SCHEME)


def split_server(text: str) -> tuple[str, int | None]:
    """Return the host and port of HOST[:PORT], or raise `ValueError` if `text` has another form."""
    match = _SERVER_PATTERN.fullmatch(text.strip().lower())
    if not match or (match[2] and not 0 < int(match[2]) < 2**16):
        raise ValueError("the server must be written as HOST or HOST:PORT")
    return match[1], int(match[2]) if match[2] else None


@dataclass(frozen=True)
class OmeroAddress:
    """A parsed OMERO target: the server, and the type and id of an object on it."""

    host: str
    port: int | None  # None selects the port that is configured for `host`
    kind: str
    id: int

    @classmethod
    def parse(cls, target: str) -> Self:
        """Parse `target` or raise `UsageError`. Messages omit `target`, which may contain a password."""
        if "@" in target:
            raise UsageError(
                "An OMERO target holds no user or password. Run `omero login`, "
                "or set OMERO_HOST, OMERO_USER and OMERO_PASSWORD"
            )
        server, _, path = target.strip().lower().removeprefix(_SCHEME).partition("/")
        match = _OBJECT_PATTERN.fullmatch(path)
        if not is_omero_target(target) or not match or match[1].title() not in TARGET_KINDS:
            raise UsageError(
                f"Write an OMERO target as omero://HOST/KIND:ID, with one of {', '.join(TARGET_KINDS)}"
            )
        try:
            return cls(*split_server(server), match[1].title(), int(match[2]))
        except ValueError as error:
            raise UsageError(f"In an OMERO target, {error}") from None
