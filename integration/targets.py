"""Resolves a TARGET to its repository, and filters its slides."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice
from numbers import Integral
from pathlib import PurePosixPath
from typing import Any

from grading import plugins
from grading.arguments import to_string_pairs, to_strings
from grading.errors import UsageError
from integration.access import Access
from integration.primitives.cell_values import is_placeholder, is_rounded_number
from integration.primitives.metadata_keys import PATIENT_KEY, SLIDE_KEY, normalise_key, parse_key
from integration.primitives.names import normalise_name
from integration.repository import Entry, Repository, RepositoryPlugin

MAX_TARGETS = 20_000


def connect(target: str, access: Access) -> Repository:
    """Open the repository of a target.

    Args:
        target: A path, or an address such as `omero://HOST/Dataset:51`.
        access: The connection settings.

    Raises:
        UsageError: No installed plugin accepts `target`.
    """
    candidates: Iterable[RepositoryPlugin] = plugins.load_all("repositories").values()
    for plugin in sorted(candidates, key=lambda candidate: candidate.is_fallback):
        if plugin.accepts(target):
            return plugin.connect(target, access)
    # Only the scheme is repeated, because a mistyped address may hold a password.
    scheme, is_address, _ = target.partition("://")
    if is_address:
        raise UsageError(f"No installed repository opens {scheme}:// targets")
    raise UsageError(
        f"{target} does not exist. Give a slide, a directory, a .qpproj or omero://HOST/Dataset:51"
    )


@contextmanager
def open_repositories(targets: Sequence[str], access: Access) -> Iterator[list[tuple[str, Repository]]]:
    """Connect to each distinct target. The repositories share a cache, so N files cost the same as their directory."""
    if len(targets) > MAX_TARGETS:
        raise UsageError(
            f"{len(targets):,} targets exceed the limit of {MAX_TARGETS:,}. "
            "Name their directory instead, and narrow it with --name, --tag or --where"
        )
    cache: dict[object, Any] = {}
    with ExitStack() as stack:
        repositories = [(name, stack.enter_context(connect(name, access))) for name in dict.fromkeys(targets)]
        for _, repository in repositories:
            repository.share_cache(cache)
        yield repositories


@dataclass(frozen=True, init=False)
class Selection:
    """A slide must match one of the names, and every tag and every key. Letter case does not matter.

    Args:
        names: One pattern or several, with the wildcards * and ?. None selects any name, and an empty list none.
        tags: One tag or several.
        metadata: A dict, or (key, value) pairs.
        limit: The maximum number of slides.

    Example:
        >>> selection = slidegrade.Selection(names="P9-*", metadata={"site": "Oslo"})
        >>> slidegrade.grade("scans", "necrosis-starter", selection=selection)
    """

    names: tuple[str, ...] | None
    tags: tuple[str, ...]
    metadata: tuple[tuple[str, str], ...]
    limit: int | None

    def __init__(
        self,
        names: str | Iterable[str] | None = None,
        tags: str | Iterable[str] = (),
        metadata: Mapping[str, object] | Iterable[tuple[str, object]] = (),
        limit: int | None = None,
    ) -> None:
        if limit is not None and not (isinstance(limit, Integral) and limit >= 0):
            raise UsageError(f"Selection.limit must be a non-negative integer or None, not {limit!r}")
        object.__setattr__(self, "names", None if names is None else to_strings(names, "Selection.names"))
        object.__setattr__(self, "tags", to_strings(tags, "Selection.tags"))
        object.__setattr__(self, "metadata", to_string_pairs(metadata, "Selection.metadata"))
        object.__setattr__(self, "limit", limit)

    def filter_entries(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yield the matching `entries`, up to `limit`."""
        return islice(filter(self._matches_entry, entries), self.limit)

    def _matches_entry(self, entry: Entry) -> bool:
        name = entry.name.casefold()
        return (
            (self.names is None or any(_matches_pattern(name, pattern.casefold()) for pattern in self.names))
            and all(normalise_name(tag) in map(normalise_name, entry.tags) for tag in self.tags)
            and all(_has_value(entry, key, value) for key, value in self.metadata)
        )


@dataclass(frozen=True)
class Listing:
    """An open target and its selected slides."""

    target: str
    repository: Repository
    entries: tuple[Entry, ...]
    unselected: tuple[Entry, ...] = ()  # filled only with `include_unselected`


@contextmanager
def open_targets(
    targets: Sequence[str], selection: Selection, access: Access, *, include_unselected: bool = False
) -> Iterator[list[Listing]]:
    """Open and list all `targets` before yielding, so that an invalid one stops the call before any write."""
    with open_repositories(targets, access) as repositories:
        listings, seen_uris = [], set[str]()
        for target, repository in repositories:
            remaining_selection = replace(
                selection, limit=selection.limit and selection.limit - len(seen_uris)
            )
            # Without `include_unselected`, the listing stops at the limit.
            all_entries = tuple(repository.entries()) if include_unselected else ()
            candidates = all_entries if include_unselected else repository.entries()
            entries = tuple(
                remaining_selection.filter_entries(
                    entry for entry in candidates if entry.uri not in seen_uris
                )
            )
            seen_uris.update(entry.uri for entry in entries)
            unselected = tuple(entry for entry in all_entries if entry.uri not in seen_uris)
            listings.append(Listing(target, repository, entries, unselected))
        if not seen_uris:
            narrowed = "" if replace(selection, limit=None) == Selection() else " that match the filters"
            location = ", ".join(targets) if 0 < len(targets) <= 5 else f"the {len(targets):,} targets"
            raise UsageError(f"There are no slides{narrowed} in {location}")
        yield listings


def get_metadata_value(metadata: Mapping[str, str], key: str) -> str | None:
    """Return the value of `key` in any letter case, or else of one of its aliases. None if it is blank."""
    canonical_key = normalise_key(key)
    names = [name for name in metadata if normalise_key(name) == canonical_key]
    names.sort(key=lambda name: (normalise_name(name) != normalise_name(key), parse_key(name)))
    return next(filter(None, (metadata[name].strip() for name in names)), None)


def get_patient(metadata: Mapping[str, str], key: str = PATIENT_KEY) -> str | None:
    """Return the patient identifier, or None for a value that unrelated slides share, such as #N/A or 1.23E+10."""
    value = get_metadata_value(metadata, key)
    return None if value is None or is_placeholder(value) or is_rounded_number(value) else value


def _has_value(entry: Entry, key: str, expected: str) -> bool:
    """The slide and tags columns of a table are not metadata, but a filter can name them too."""
    values = [get_metadata_value(entry.metadata, key) or ""]
    if expected and normalise_key(key) == SLIDE_KEY:
        values += [entry.name, PurePosixPath(entry.name).name, PurePosixPath(entry.name).stem]
    elif expected and normalise_key(key) == "tags":
        values += entry.tags
    return normalise_name(expected) in map(normalise_name, values)


def _matches_pattern(name: str, pattern: str) -> bool:
    # Brackets stay text: OMERO names scenes "slide.svs [0]".
    return any(fnmatchcase(part, pattern.replace("[", "[[]")) for part in (name, name.rpartition("/")[2]))
