"""Skips objects that have the same layout as an earlier one, many times faster than parsing them.

The cells of a slide differ only in numbers, references and the lengths of strings and arrays. A layout has
one regular expression for each segment between two such strings or arrays.
"""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from integration.qupath.stream.parser import StreamParser
from integration.qupath.stream.values import ClassDescriptor

Positions = NDArray[np.uint32]


@dataclass
class _Segment:
    start: int
    pattern: list[bytes] = field(default_factory=list)
    element_size: int = 0  # in bytes, of the string or array that follows
    handles: list[int] = field(default_factory=list)  # offsets from the start
    references: list[int] = field(default_factory=list)


class ObjectLayout:
    """The byte pattern of one object, and the positions of all objects that matched it."""

    def __init__(self, segments: list[_Segment], descriptor: ClassDescriptor) -> None:
        self.descriptor = descriptor
        self.handle_count = sum(len(segment.handles) for segment in segments)
        self._segments = segments
        self._steps = [(re.compile(b"".join(s.pattern), re.DOTALL).match, s.element_size) for s in segments]
        self._starts = array("I")  # of each segment of each skipped object

    def skip_object(self, data: bytes, position: int) -> int:
        """Return the end of the object at `position`, or 0 if it does not match this layout."""
        starts = []
        for match, element_size in self._steps:
            result = match(data, position)
            if result is None:
                return 0
            starts.append(position)
            position = result.end() + int.from_bytes(result[1]) * element_size
        self._starts.extend(starts)
        return position

    def get_handle_positions(self) -> Iterator[Positions]:
        return (
            starts + offset for segment, starts in self._get_segment_starts() for offset in segment.handles
        )

    def get_reference_positions(self) -> Iterator[Positions]:
        return (
            starts + offset for segment, starts in self._get_segment_starts() for offset in segment.references
        )

    def _get_segment_starts(self) -> Iterator[tuple[_Segment, Positions]]:
        starts = np.frombuffer(self._starts, np.uint32).reshape(-1, len(self._segments))
        return zip(self._segments, starts.T, strict=True)


class _LayoutLearner(StreamParser):
    def __init__(
        self, data: bytes, start: int, descriptors: dict[int, ClassDescriptor], fixed_position: int
    ) -> None:
        super().__init__(data, start, 0, descriptors)
        self.segments = [_Segment(start)]
        self._pattern_end = start
        self._fixed_position = fixed_position

    def append_pattern(self, pattern: bytes, byte_count: int) -> None:
        """Append the bytes since the last call as a literal, then `pattern` for the next `byte_count` bytes."""
        self.segments[-1].pattern += [re.escape(self.data[self._pattern_end : self.position]), pattern]
        self._pattern_end = self.position + byte_count

    def _assign_handle(self, start: int, handle_position: int) -> int:
        self.segments[-1].handles.append(handle_position - self.segments[-1].start)
        return 0

    def _read_reference(self, *, is_descriptor: bool) -> int:
        self.segments[-1].references.append(self.position - 1 - self.segments[-1].start)
        if not is_descriptor:
            self.append_pattern(b".{4}", 4)
        return super()._read_reference(is_descriptor=is_descriptor)

    def _read_payload(self, count: int) -> bytes:
        if self.position != self._fixed_position:
            self.append_pattern(b".{%d}" % count, count)
        return super()._read_payload(count)

    def _read_sized(self, width: int, element_size: int) -> bytes:
        self.append_pattern(b"(.{%d})" % width, width)
        self.segments[-1].element_size = element_size
        content = super()._read_sized(width, element_size)
        self._pattern_end = self.position
        self.segments.append(_Segment(self.position))
        return content


def learn_layout(
    data: bytes,
    start: int,
    descriptor: ClassDescriptor,
    descriptors: dict[int, ClassDescriptor],
    fixed_position: int,
) -> ObjectLayout:
    """Return the layout of the object at `start`, which must contain no new class descriptor.

    The block whose content starts at `fixed_position` must be identical in every matching object.
    """
    learner = _LayoutLearner(data, start, descriptors, fixed_position)
    learner.read_value()
    learner.append_pattern(b"()", 0)
    return ObjectLayout(learner.segments, descriptor)
