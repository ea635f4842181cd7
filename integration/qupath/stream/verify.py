"""Verifies a written stream against its source, using a new index instead of the writer's handle numbering."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from integration.qupath.stream import values as v
from integration.qupath.stream.index import IndexedStream
from integration.qupath.stream.writer import CopiedSpan, StreamWriter, replace_handles, serialise_standalone


class CopyVerifier:
    """A digest of what `writer` copied from `source`. It does not keep `source` in memory."""

    def __init__(self, source: IndexedStream, writer: StreamWriter) -> None:
        self._copies = writer.copies
        self._moved_positions = list(writer.moved.values())
        starts = [copy.source for copy in self._copies]
        self._digest = _hash_copies(source, starts, self._copies, map(v.Reference, writer.moved))

    def verify(self, written: IndexedStream) -> bool:
        """Return whether `written` has all copied bytes unchanged, and each copied reference has the same target."""
        starts = [copy.target for copy in self._copies]
        moved = (written.create_parser(position).read_value() for position in self._moved_positions)
        return _hash_copies(written, starts, self._copies, moved) == self._digest


def _hash_copies(
    stream: IndexedStream, starts: Sequence[int], copies: Sequence[CopiedSpan], moved: Iterable[v.Value]
) -> bytes:
    """Hash the spans `copies` at `starts`, with each reference replaced by an id that is independent of handles.

    That id is the target's offset in the copied bytes. Targets outside the spans are hashed in full.
    """
    lengths = np.array([copy.length for copy in copies], np.int64)
    span_starts, offsets = np.array(starts, np.int64), lengths.cumsum() - lengths
    outside_ids: dict[int, int] = {}
    digest = hashlib.sha256()
    for start, copy in zip(starts, copies, strict=True):
        end = start + copy.length
        for positions, handles in stream.iterate_references(start, end):
            target_positions = stream.handles[handles].astype(np.int64)
            span_indices = span_starts.searchsorted(target_positions, "right") - 1
            span_offsets = target_positions - span_starts[span_indices]
            target_ids = offsets[span_indices] + span_offsets
            is_outside = (span_indices < 0) | (span_offsets >= lengths[span_indices])
            target_ids[is_outside] = [
                -1 - outside_ids.setdefault(handle, len(outside_ids))
                for handle in handles[is_outside].tolist()
            ]
            stop = int(positions[-1]) + v.REFERENCE_BYTES
            digest.update(replace_handles(stream.data, start, stop, positions, np.zeros_like(handles)))
            digest.update(target_ids.tobytes())
            start = stop
        digest.update(memoryview(stream.data)[start:end])
    digest.update(serialise_standalone(stream, [*map(v.Reference, outside_ids), *moved]))
    return digest.digest()
