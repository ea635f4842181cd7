"""Formats JSON as QuPath's Gson does, and edits single members without reformatting the rest of the text."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_SPACE = re.compile("[ \t\r\n\ufeff]*")  # Gson skips a byte-order mark
_ESCAPED_BY_GSON = re.compile("[<>&='\u2028\u2029\ud800-\udfff]")

Decode = Callable[[str, int], tuple[Any, int]]
decode: Decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class JsonMember:
    """A member of a JSON object, with its positions in the text."""

    name: str
    value: Any
    previous_end: int  # the end of the previous member
    start: int  # of the value
    end: int


def format_gson(value: object, *, depth: int | None = 0) -> str:
    """Return `value` as JSON, indented for nesting level `depth`, or on one line if `depth` is None."""
    if depth is None:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    else:
        text = json.dumps(value, ensure_ascii=False, indent=2).replace("\n", "\n" + "  " * depth)
    return _ESCAPED_BY_GSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def parse_members(
    text: str, decode_member: Callable[[str], Decode] = lambda _: decode
) -> Iterator[JsonMember]:
    """Yield the members of the JSON object `text`. `decode_member` selects the decoder by member name."""
    position = previous_end = _skip_token(text, 0, "{")
    while not text.startswith("}", position):
        name, position = decode(text, position)
        start = _skip_token(text, position, ":")
        value, end = decode_member(name)(text, start)
        yield JsonMember(name, value, previous_end, start, end)
        position, previous_end = _skip_separator(text, end, "}"), end
    if _skip_space(text, position + 1) != len(text):
        raise json.JSONDecodeError("Extra data", text, position + 1)


def parse_elements(text: str, start: int, decode_element: Decode) -> tuple[list[tuple[Any, int]], int]:
    """Return each element of the array at `start` with its position, and the end of the array."""
    items = []
    position = _skip_token(text, start, "[")
    while not text.startswith("]", position):
        value, end = decode_element(text, position)
        items.append((value, position))
        position = _skip_separator(text, end, "]")
    return items, position + 1


def set_member(text: str, name: str, value: object, depth: int) -> str:
    """Return the non-empty object `text` with `name` set to `value`, or removed if `value` is None."""
    all_members = list(parse_members(text))
    member = next((member for member in reversed(all_members) if member.name == name), None)
    if member is None:
        added = "" if value is None else f',\n{"  " * depth}"{name}": {format_gson(value, depth=depth)}'
        return text[: all_members[-1].end] + added + text[all_members[-1].end :]
    if value is None and member is not all_members[0]:
        return text[: member.previous_end] + text[member.end :]
    return text[: member.start] + format_gson(value, depth=depth) + text[member.end :]


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _skip_token(text: str, position: int, token: str) -> int:
    position = _skip_space(text, position)
    if not text.startswith(token, position):
        raise json.JSONDecodeError(f"Expecting '{token}'", text, position)
    return _skip_space(text, position + 1)


def _skip_separator(text: str, position: int, closing_token: str) -> int:
    position = _skip_space(text, position)
    return position if text.startswith(closing_token, position) else _skip_token(text, position, ",")
