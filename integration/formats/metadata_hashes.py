"""The metadata value that lists the hashes of all values written with it, so that edits can be detected."""

import re
from collections.abc import Mapping

from integration.repository import compute_digest, key_prefix

HASHES_NAME = "hashes"
_HASH_LENGTH = 6


def hash_pair(key: str, value: str) -> str:
    """Return a short hash of one metadata `key` and its `value`."""
    return compute_digest(key, value)[:_HASH_LENGTH]


def parse_hashes(values: Mapping[str, str], model: str) -> set[str]:
    """Return the `hash_pair` of each value written with `values`; empty if `hashes` is missing or malformed."""
    key = key_prefix(model) + HASHES_NAME
    text = values.get(key, "")
    hashes = re.findall(rf"[0-9a-f]{{{_HASH_LENGTH}}}", text)
    return {*hashes, hash_pair(key, text)} if text and "".join(hashes) == text else set()
