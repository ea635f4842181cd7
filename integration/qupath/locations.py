"""Resolves an entry's URI to a local slide file, or to an image on a configured OMERO server."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from grading.errors import FailedError, RefusedError

_DRIVE = re.compile(r"/?[A-Za-z]:(?=/|$)")
_FILE_URI = re.compile(r"file:(?://(?P<host>[^/?#]*))?(?P<path>[^?#]*)", re.IGNORECASE)
_OMERO_IMAGE = re.compile(r"(?:[?&]show=image-|/img_detail/|[?&]images=)(\d+)")


def is_file(uri: str) -> bool:
    """Return whether `uri` has the `file` scheme."""
    return urlsplit(uri).scheme.lower() == "file"


def normalise_location(location: str) -> str:
    """Convert a file URI or a path to the form `/data/a.svs`, `C:/data/a.svs` or `//server/share/a.svs`."""
    if uri := _FILE_URI.match(location):
        host = "" if uri["host"] in (None, "localhost") else uri["host"]
        location = unquote(("//" if host and not _DRIVE.match(host) else "") + host + uri["path"])
    location = location.replace("\\", "/")
    return posixpath.normpath(location.lstrip("/") if _DRIVE.match(location) else location)


def find_file(uri: str, project: Path, saved_uri: str | None, path_map: Sequence[tuple[str, str]]) -> Path:
    """Return the local path of `uri`, or raise FailedError.

    Tries the stored path, then the same path relative to `project` as it had to `saved_uri`, then `path_map`.
    """
    stored = normalise_location(uri)
    for candidate in _list_candidates(stored, project, saved_uri, path_map):
        # macOS stores accents decomposed (NFD), and copying to another system may compose them (NFC).
        for spelling in (
            str(candidate),
            *(unicodedata.normalize(form, str(candidate)) for form in ("NFC", "NFD")),
        ):
            if os.path.exists(spelling):  # noqa: PTH110 (Path.exists can raise PermissionError)
                return Path(spelling)
    raise FailedError(
        f"The slide {stored} was not found, nor at the same path relative to the project. "
        f'Give its location with --path-map "{posixpath.dirname(stored)}=FOLDER"'
    )


def _list_candidates(
    stored: str, project: Path, saved_uri: str | None, path_map: Sequence[tuple[str, str]]
) -> Iterator[Path]:
    if Path(stored).is_absolute():
        yield Path(stored)
    parts = _split_path(stored)
    if saved_uri:
        saved_directory = _split_path(normalise_location(saved_uri))[:-1]
        if common_count := _count_common_parts(parts, saved_directory):
            steps = [".."] * (len(saved_directory) - common_count) + parts[common_count:]
            yield Path(os.path.normpath(project.parent.joinpath(*steps)))
    prefixes = [(_split_path(normalise_location(prefix)), directory) for prefix, directory in path_map]
    for prefix, directory in sorted(prefixes, key=lambda pair: -len(pair[0])):
        if _count_common_parts(parts, prefix) == len(prefix):
            yield Path(directory).joinpath(*parts[len(prefix) :])


def _split_path(path: str) -> list[str]:
    """Return the components of `path`. The first is the root: empty, a drive, or `//server`."""
    if path.startswith("//"):
        server, *rest = path[2:].split("/")
        return ["//" + server, *rest]
    return path.rstrip("/").split("/")


def _count_common_parts(first: Sequence[str], second: Sequence[str]) -> int:
    is_windows_path = first[0] != ""

    def normalise_part(part: str) -> str:
        return unicodedata.normalize("NFC", part.casefold() if is_windows_path else part)

    pairs = list(zip(first, second, strict=False))
    return next(
        (index for index, (a, b) in enumerate(pairs) if normalise_part(a) != normalise_part(b)), len(pairs)
    )


def parse_omero_link(uri: str) -> tuple[str, int] | None:
    """Return the web host and image id if `uri` links to an image in OMERO.web."""
    parts = urlsplit(uri)
    match = _OMERO_IMAGE.search(unquote(f"{parts.path}?{parts.query}"))
    if parts.scheme not in ("http", "https") or not match:
        return None
    return parts.netloc.rpartition("@")[2].lower(), int(match[1])


def get_omero_server(web_host: str, servers: Sequence[tuple[str, str]]) -> str:
    """Return the server that `servers` maps `web_host` to. Raises RefusedError for any other host.

    This prevents a project file from choosing where the user's credentials are sent.
    """
    configured = {host.lower(): server for host, server in servers}
    server = configured.get(web_host) or configured.get(urlsplit("//" + web_host).hostname or "")
    if not server:
        raise RefusedError(
            f"This entry's pixels are in OMERO at {web_host}. "
            f"Allow that server with --omero-server {web_host}=HOST[:PORT]"
        )
    return server
