"""Distinguishes a truncated MIRAX index from a corrupt one, for which OpenSlide reports the same errors."""

import configparser
import struct
from pathlib import Path

from grading.readers.read_errors import MAX_SEGMENT_COUNT

_VERSION = b"01.02"
_TILE_RECORD_BYTES = 16
_MAX_INDEX_BYTES = 2 * MAX_SEGMENT_COUNT * _TILE_RECORD_BYTES
_ZERO_TAIL_BYTES = 4096


def has_truncated_index(path: Path) -> bool:
    """Return whether the index of the `.mrxs` file at `path` may be an incomplete copy."""
    directory, header = path.with_suffix(""), configparser.ConfigParser(strict=False, interpolation=None)
    try:
        header.read(directory / "Slidedat.ini", "utf-8-sig")
        hierarchy, signature = header["HIERARCHICAL"], _VERSION + header["GENERAL"]["SLIDE_ID"].encode()
        with (directory / hierarchy["INDEXFILE"]).open("rb") as file:
            index = file.read(_MAX_INDEX_BYTES)
        level_count = int(hierarchy["HIER_0_COUNT"])
    except (configparser.Error, KeyError, OSError, ValueError):
        return True
    if not any(index[-min(_ZERO_TAIL_BYTES, len(index) // 2 + 1) :]):  # a preallocated copy
        return True
    if not index.startswith(signature):
        return signature.startswith(index)
    try:
        _visit_tile_records(index, len(signature), level_count)
    except (struct.error, ValueError) as error:
        return isinstance(error, struct.error)
    return False


def _visit_tile_records(index: bytes, root_offset: int, level_count: int) -> None:
    """Raise struct.error for a record past the end of `index`, and ValueError for an impossible offset."""

    def read_integer(offset: int) -> int:
        if not 0 <= offset < _MAX_INDEX_BYTES:
            raise ValueError(offset)
        return int(struct.unpack_from("<i", index, offset)[0])

    visited_offsets = {0}
    for level in range(level_count):
        # Each level has a linked list of pages: a record count, the next page's offset, and the records.
        page_offset = read_integer(read_integer(root_offset) + 4 * level)
        while page_offset not in visited_offsets:
            visited_offsets.add(page_offset)
            read_integer(page_offset + 4 + _TILE_RECORD_BYTES * read_integer(page_offset))
            page_offset = read_integer(page_offset + 4)
    read_integer(read_integer(root_offset + 4))  # the table of the label and the tile positions
