"""Indexes the positions of all handles and references, so that any value can be decoded independently."""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from grading.arrays import Integers
from integration.qupath.limits import MAX_IRREGULAR_VALUES
from integration.qupath.stream import layouts
from integration.qupath.stream import values as v
from integration.qupath.stream.layouts import ObjectLayout, Positions
from integration.qupath.stream.parser import StreamParser
from integration.qupath.stream.values import StreamError, Value

_REFERENCE_BATCH_SIZE = 30_000
_MAX_LAYOUTS = 48
_MAX_LAYOUT_VALUES = 5000
_PARSED_PER_LAYOUT = 16  # learning a layout costs as much as parsing dozens of objects


def create_handle_view(data: bytes | bytearray) -> "np.ndarray[tuple[int], np.dtype[np.uint32]]":
    """Return a view of `data` whose element i is the handle that a reference at byte i would hold."""
    return np.ndarray((max(0, len(data) - 4),), ">u4", data, min(1, len(data)), (1,))


def count_before(positions: Positions, position: int) -> int:
    """Return the number of sorted `positions` that are less than `position`."""
    return int(positions.searchsorted(np.uint32(position)))  # any other type would convert the whole array


@dataclass(frozen=True, eq=False)
class IndexedStream:
    """The bytes of a stream, with the positions of its handles and references."""

    data: bytes
    handles: Positions  # where each handle is assigned: one byte into its value, unless in `starts`
    starts: dict[int, int]
    references: Positions  # sorted
    descriptors: dict[int, v.ClassDescriptor]

    def create_parser(self, position: int) -> StreamParser:
        """Return a parser that starts at byte `position`."""
        return StreamParser(self.data, position, count_before(self.handles, position), self.descriptors)

    def resolve(self, value: Value) -> Value:
        """Return the target of `value` if it is a reference, and otherwise `value`."""
        if not isinstance(value, v.Reference):
            return value
        return self.create_parser(
            self.starts.get(value.handle, int(self.handles[value.handle]) - 1)
        ).read_value()

    def iterate_references(self, start: int, end: int) -> Iterator[tuple[Integers, Integers]]:
        """Yield the positions and handles of the references from `start` to `end`, in batches."""
        first, last = count_before(self.references, start), count_before(self.references, end)
        for batch_start in range(first, last, _REFERENCE_BATCH_SIZE):
            positions = self.references[batch_start : min(last, batch_start + _REFERENCE_BATCH_SIZE)].astype(
                np.int64
            )
            yield positions, create_handle_view(self.data)[positions].astype(np.int64) - v.FIRST_HANDLE


class StreamIndexer(StreamParser):
    """Parses a whole stream once, and keeps positions instead of values."""

    max_values = MAX_IRREGULAR_VALUES

    def __init__(self, data: bytes) -> None:
        if not data.startswith(v.MAGIC):
            raise (
                v.TruncatedStreamError
                if v.MAGIC.startswith(data)
                else StreamError("is not a Java object stream")
            )
        super().__init__(data, len(v.MAGIC), 0, {})
        self._handles = array("I")
        self._references = array("I")
        self._starts: dict[int, int] = {}
        self._layouts: list[ObjectLayout] = []
        self._parsed_since_learning = 0
        self._last_descriptor_position = 0

    def skip_known_layout(self) -> ObjectLayout | None:
        """Skip the next object if it matches a learnt layout, and return that layout."""
        for index, layout in enumerate(self._layouts):
            if end := layout.skip_object(self.data, self.position):
                self.position = end
                self.next_handle += layout.handle_count
                if index:
                    self._layouts.insert(0, self._layouts.pop(index))
                return layout
        return None

    def try_learn_layout(
        self, start: int, descriptor: v.ClassDescriptor, fixed_position: int, value_count: int
    ) -> None:
        """Learn the layout of the object just parsed at `start`, unless a limit or the learning rate forbids it."""
        self._parsed_since_learning += 1
        if (
            self._parsed_since_learning >= _PARSED_PER_LAYOUT
            and len(self._layouts) < _MAX_LAYOUTS
            and value_count <= _MAX_LAYOUT_VALUES
            and self._last_descriptor_position < start
        ):
            self._parsed_since_learning = 0
            self._layouts.insert(
                0, layouts.learn_layout(self.data, start, descriptor, self.descriptors, fixed_position)
            )

    def build_stream(self) -> IndexedStream:
        """Return the index of the parsed stream. Raises StreamError for a dangling or forward reference."""
        handles = _merge_positions(
            self._handles, *(layout.get_handle_positions() for layout in self._layouts)
        )
        references = _merge_positions(
            self._references, *(layout.get_reference_positions() for layout in self._layouts)
        )
        stream = IndexedStream(self.data, handles, self._starts, references, self.descriptors)
        for positions, targets in stream.iterate_references(0, len(self.data)):
            if targets.min() < 0 or targets.max() >= len(handles) or (handles[targets] > positions).any():
                raise StreamError("has a reference to an undefined handle")
        return stream

    def _read_new_descriptor(self, start: int) -> v.ClassDescriptor:
        self._last_descriptor_position = start
        return super()._read_new_descriptor(start)

    def _assign_handle(self, start: int, handle_position: int) -> int:
        self._handles.append(handle_position)
        if handle_position != start + 1:
            self._starts[self.next_handle] = start
        return super()._assign_handle(start, handle_position)

    def _read_reference(self, *, is_descriptor: bool) -> int:
        self._references.append(self.position - 1)
        return super()._read_reference(is_descriptor=is_descriptor)

    def _collect_values(self, values: Iterator[Value]) -> list[Value]:
        deque(values, maxlen=0)
        return []


def _merge_positions(parsed: "array[int]", *skipped: Iterator[Positions]) -> Positions:
    """Append `skipped` to `parsed` and sort in place, which avoids a second copy in memory."""
    for parts in skipped:
        for part in parts:
            parsed.frombytes(part.tobytes())
    positions = np.asarray(parsed, np.uint32)
    positions.sort()
    return positions
