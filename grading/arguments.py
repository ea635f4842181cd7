"""Normalises collection arguments of the Python API, so that a string is never iterated by character."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from grading.errors import UsageError


def _to_tuple(value: object) -> tuple[Any, ...]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return () if value is None else (value,)


def to_strings(value: object, parameter: str) -> tuple[str, ...]:
    """Convert one string or path, or an iterable of them, to a tuple. None gives an empty tuple."""
    items = _to_tuple(value)
    if not all(isinstance(item, str | PurePath) for item in items):
        raise UsageError(f"{parameter} must be a string or a list of strings, not {value!r}")
    return tuple(map(str, items))


def to_pairs(value: object, parameter: str) -> tuple[tuple[str, Any], ...]:
    """Convert a mapping, one (key, value) pair or an iterable of pairs to a tuple of pairs."""
    items = _to_tuple(value.items() if isinstance(value, Mapping) else value)
    if len(items) == 2 and isinstance(items[0], str):
        items = (items,)
    if not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
        # The value is omitted from the message because `Access.options` may hold a password.
        raise UsageError(f"{parameter} must be a dict or a list of (key, value) pairs")
    return tuple((str(key), item) for key, item in items)


def to_string_pairs(value: object, parameter: str) -> tuple[tuple[str, str], ...]:
    """Like `to_pairs`, with numbers and paths converted to strings."""
    pairs = to_pairs(value, parameter)
    for key, item in pairs:
        if not isinstance(item, str | int | float | PurePath):
            raise UsageError(f"{parameter}['{key}'] must be one string, not {item!r}")
    return tuple((key, str(item)) for key, item in pairs)
