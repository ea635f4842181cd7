"""Applies an edit to a data file, and verifies that nothing else changed."""

import io
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from grading.arrays import Integers
from integration.qupath.data_file import ROOT, DataFile, ImageProperty, index_data_file
from integration.qupath.limits import MAX_DATA_BYTES
from integration.qupath.stream import values as v
from integration.qupath.stream.values import StreamError, Value
from integration.qupath.stream.verify import CopyVerifier
from integration.qupath.stream.writer import StreamWriter


@dataclass(frozen=True)
class DataFileEdit:
    """Objects and image properties to remove and to add. `add_count` is the length of `add`."""

    remove: Collection[int] = ()  # object indices; their children move to the nearest remaining ancestor
    add: Iterable[Value] = ()  # under the root
    add_count: int = 0
    remove_properties: Collection[ImageProperty] = ()
    add_properties: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Splice:
    start: int
    end: int
    raw: bytes = b""
    values: Iterable[Value] = ()


class DataFileDraft:
    """The edited file in `spool`, not yet verified. It keeps no reference to `source`, to limit memory use.

    Added values are written last and share nothing with the rest, so removing them restores the original
    bytes.
    """

    def __init__(self, source: DataFile, edit: DataFileEdit, spool: IO[bytes]) -> None:
        if not source.is_reproducible or source.properties is None:
            raise StreamError("is not encoded as QuPath writes it, so it cannot be reproduced byte for byte")
        new_parents = _find_new_parents(source, edit.remove)
        writer = StreamWriter(spool, source.stream)
        position = len(v.MAGIC)
        for splice in sorted(
            _build_splices(source, edit, new_parents), key=lambda splice: (splice.start, splice.end)
        ):
            if splice.start > position:
                writer.copy_span(position, splice.start)
            writer.write_raw(splice.raw)
            for value in splice.values:
                writer.write_value(value)
            position = splice.end
        writer.copy_span(position, len(source.stream.data))
        self._spool = spool
        self._copy_verifier = CopyVerifier(source.stream, writer)
        self._kinds, self._parents = _compute_expected_tree(source, new_parents, edit.add_count)
        self._properties = edit.add_properties

    def verify(self) -> DataFile:
        """Index the spooled file, check it against the edit, and return it. Raises StreamError on a mismatch."""
        size = self._spool.tell()
        if size > MAX_DATA_BYTES:
            raise StreamError(f"would exceed the limit of {MAX_DATA_BYTES:,} bytes")
        self._spool.seek(0)
        edited = index_data_file(self._spool.read(size))
        if not (
            self._copy_verifier.verify(edited.stream)
            and edited.objects.kinds.startswith(self._kinds)
            and np.array_equal(edited.objects.parents[1:], self._parents)
            and self._properties.items() <= {(key, text) for key, text, _ in edited.find_text_properties("")}
        ):
            raise StreamError("did not read back as expected after the edit")
        return edited


def apply_edit(source: DataFile, edit: DataFileEdit) -> DataFile:
    """Apply `edit` in memory, and return the verified file."""
    return DataFileDraft(source, edit, io.BytesIO()).verify()


def _find_new_parents(file: DataFile, removed: Collection[int]) -> dict[int, int]:
    """Map each index in `removed` to that of its nearest remaining ancestor."""
    new_parents: dict[int, int] = {}
    for index in sorted(removed):
        parent = file.objects.parents[index]
        new_parents[index] = new_parents.get(parent, parent)
    return new_parents


def _build_splices(file: DataFile, edit: DataFileEdit, new_parents: Mapping[int, int]) -> Iterable[_Splice]:
    table = file.objects
    count_changes = Counter({ROOT: edit.add_count})
    for index, new_parent in new_parents.items():
        count_changes[new_parent] -= 1
        if children := table.children.get(index):
            count_changes[new_parent] += children.count
            yield _Splice(table.starts[index], children.start)
            yield _Splice(children.end, table.ends[index])
        else:
            yield _Splice(table.starts[index], table.ends[index])
    for index, difference in count_changes.items():
        yield _build_count_splice(
            table.children[index].count_position, table.children[index].count + difference
        )
    yield _Splice(table.children[ROOT].end, table.children[ROOT].end, values=edit.add)

    if properties := file.properties:
        difference = len(edit.add_properties) - len(edit.remove_properties)
        yield _build_count_splice(properties.count_position, len(properties.entries) + difference)
        yield from (_Splice(entry.start, entry.end) for entry in edit.remove_properties)
        texts = [v.JavaString.encode(text) for pair in edit.add_properties.items() for text in pair]
        yield _Splice(properties.end, properties.end, values=texts)


def _build_count_splice(position: int, count: int) -> _Splice:
    return _Splice(position, position + 4, count.to_bytes(4))


def _compute_expected_tree(
    source: DataFile, new_parents: Mapping[int, int], added_count: int
) -> tuple[bytes, Integers]:
    """Return the kinds of the remaining objects, and the parents of all objects, expected after the edit."""
    is_kept = np.ones(len(source.objects.kinds), bool)
    is_kept[list(new_parents)] = False
    new_indices = is_kept.cumsum() - 1
    new_indices[list(new_parents)] = new_indices[list(new_parents.values())]
    parents = new_indices[np.asarray(source.objects.parents)[is_kept][1:]]
    kinds = np.frombuffer(source.objects.kinds, np.uint8)[is_kept]
    return kinds.tobytes(), np.concatenate([parents, np.full(added_count, ROOT)])
