"""Lazy loading of the `slidegrade.*` entry points, through which built-in plugins are registered too."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, get_args

from grading.errors import SlidegradeError, UsageError

Group = Literal["repositories", "readers", "runtimes", "models"]

_log = logging.getLogger(__name__)


@cache
def _find_entry_points() -> dict[Group, dict[str, EntryPoint]]:
    all_entry_points = (
        entry_points()
    )  # scans every installed distribution, so it is called once for all groups
    return {
        group: {
            entry_point.name: entry_point
            for entry_point in all_entry_points.select(group=f"slidegrade.{group}")
        }
        for group in get_args(Group)
    }


def list_names(group: Group) -> list[str]:
    """Return the sorted names of the plugins in `group`, without importing them."""
    return sorted(_find_entry_points()[group])


def load(group: Group, name: str) -> Any:
    """Import the plugin `name` of `group`. Raises UsageError if it is not installed or its import fails."""
    if name not in _find_entry_points()[group]:
        raise UsageError(f"'{name}' is not among the installed {group}: {', '.join(list_names(group))}")
    try:
        return _find_entry_points()[group][name].load()
    except SlidegradeError:
        raise
    except Exception as error:
        raise UsageError(f"The plugin '{name}' ({group}) is broken: {error!r}") from error


@cache
def load_all(group: Group) -> dict[str, Any]:
    """Return the plugins of `group` by name. Those that fail to load are logged and omitted."""
    loaded = {}
    for name in list_names(group):
        try:
            loaded[name] = load(group, name)
        except SlidegradeError as error:
            _log.warning("%s", error)
    return loaded
