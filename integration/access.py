"""The connection settings that all slides of a call share."""

from dataclasses import dataclass
from pathlib import Path

from grading.arguments import to_pairs, to_string_pairs
from grading.files.user_paths import expand_path

# A file in `Access.out` that implies `is_out_fallback`, so that commands find results where a server does.
FALLBACK_MARKER_FILE = ".fallback"


@dataclass(frozen=True)
class Access:
    """How to reach repositories. Each mapping is a dict or a sequence of pairs.

    Args:
        out: The root of the result directories, as `--out`.
        path_map: Maps a path prefix stored in a QuPath project to a local directory.
        omero_servers: Maps an OMERO.web host in a QuPath project to the server's HOST[:PORT].
        interactive: Whether a password may be prompted for.
        options: Settings by repository plugin name, which that plugin validates.
        is_out_fallback: Whether a directory target uses `out` only where it cannot write next to the slide.

    Example:
        >>> access = slidegrade.Access(path_map={"D:/scans": "/mnt/scans"})
        >>> slidegrade.grade("project.qpproj", "necrosis-starter", access=access)
    """

    out: Path | None = None
    path_map: tuple[tuple[str, str], ...] = ()
    omero_servers: tuple[tuple[str, str], ...] = ()
    interactive: bool = False
    options: tuple[tuple[str, object], ...] = ()
    is_out_fallback: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "out", None if self.out is None else expand_path(self.out))
        object.__setattr__(self, "options", to_pairs(self.options, "Access.options"))
        for name in ("path_map", "omero_servers"):
            object.__setattr__(self, name, to_string_pairs(getattr(self, name), f"Access.{name}"))
        path_map = tuple((prefix, str(expand_path(directory))) for prefix, directory in self.path_map)
        object.__setattr__(self, "path_map", path_map)
