"""Writes a stream from spans of an old one and new values."""

import io
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np

from grading.arrays import Integers
from integration.qupath.stream import values as v
from integration.qupath.stream.index import IndexedStream, count_before, create_handle_view
from integration.qupath.stream.parser import MAX_DEPTH
from integration.qupath.stream.values import StreamError, Value


@dataclass(frozen=True)
class CopiedSpan:
    """A span that differs from its source only in the handles of its references."""

    source: int
    target: int
    length: int


class StreamWriter:
    """Writes new values and spans of `source` to `file`. Spans must be copied in their original order.

    If a span references an omitted value, that value is written instead of the reference.
    """

    def __init__(self, file: IO[bytes], source: IndexedStream | None = None) -> None:
        self._file = file
        self._source = source
        self._renumbered = np.full(len(source.handles) if source else 0, v.NO_HANDLE, np.int32)
        self._new_handles: dict[Value, int] = {}
        self._next_handle = 0
        self._depth = 0
        self.copies: list[CopiedSpan] = []
        self.moved: dict[int, int] = {}  # old handle -> position of the value written in place of a reference
        self.write_raw = file.write
        self.write_raw(v.MAGIC)

    def copy_span(self, start: int, end: int) -> None:
        """Copy the source bytes from `start` to `end`, renumbering their references."""
        source = self._require_source()
        handle = count_before(source.handles, start)
        first_handle = handle
        for positions, targets in source.iterate_references(start, end):
            is_omitted = (targets < first_handle) & (self._renumbered[targets] == v.NO_HANDLE)
            for position, target in zip(
                positions[is_omitted].tolist(), targets[is_omitted].tolist(), strict=True
            ):
                if self._renumbered[target] == v.NO_HANDLE:
                    handle = self._copy_renumbered(start, position, handle)
                    self.moved[target] = self._file.tell()
                    self.write_value(v.Reference(target))
                    start = position + v.REFERENCE_BYTES
        self._copy_renumbered(start, end, handle)

    def _copy_renumbered(self, start: int, end: int, first_handle: int) -> int:
        source = self._require_source()
        end_handle = count_before(source.handles, end)
        count = end_handle - first_handle
        self._renumbered[first_handle:end_handle] = np.arange(count, dtype=np.int32) + self._next_handle
        self._next_handle += count
        self.copies.append(CopiedSpan(start, self._file.tell(), end - start))
        for positions, targets in source.iterate_references(start, end):
            stop = int(positions[-1]) + v.REFERENCE_BYTES
            self.write_raw(
                replace_handles(
                    source.data, start, stop, positions, self._renumbered[targets].astype(np.int64)
                )
            )
            start = stop
        self.write_raw(memoryview(source.data)[start:end])
        return end_handle

    def _require_source(self) -> IndexedStream:
        if self._source is None:
            raise StreamError("refers to a value of another file")
        return self._source

    def write_value(self, value: Value) -> None:
        """Write `value`, or a reference if it has been written already."""
        if value is None:
            self.write_raw(b"\x70")
        elif isinstance(value, bytes):
            self._write_sized(value, (">BB", v.BLOCK) if len(value) <= 0xFF else (">BI", v.LONG_BLOCK))
        elif (handle := self._get_written_handle(value)) != v.NO_HANDLE:
            self.write_raw(struct.pack(">BI", v.REFERENCE, v.FIRST_HANDLE + handle))
        elif isinstance(value, v.Reference):
            self.write_value(self._require_source().resolve(value))
        else:
            self._depth += 1
            if self._depth > MAX_DEPTH:
                raise StreamError("is nested too deeply")
            if isinstance(value, v.SharedValue):
                self._new_handles[value] = self._write_definition(value.value)
            else:
                self._write_definition(value)
            self._depth -= 1

    def _get_written_handle(
        self,
        value: v.Reference
        | v.SharedValue
        | v.JavaString
        | v.ClassDescriptor
        | v.JavaObject
        | v.JavaArray
        | v.JavaConstant,
    ) -> int:
        if isinstance(value, v.SharedValue):
            return self._new_handles.get(value, v.NO_HANDLE)
        if value.handle != v.NO_HANDLE:
            return int(self._renumbered[value.handle])
        return (
            self._new_handles.get(value, v.NO_HANDLE) if isinstance(value, v.ClassDescriptor) else v.NO_HANDLE
        )

    def _assign_handle(self, old_handle: int) -> int:
        if old_handle != v.NO_HANDLE:
            self._renumbered[old_handle] = self._next_handle
        self._next_handle += 1
        return self._next_handle - 1

    def _write_definition(self, value: Value) -> int:
        if isinstance(value, v.JavaString):
            is_short = len(value.encoded) <= 0xFFFF
            self._write_sized(value.encoded, (">BH", v.STRING) if is_short else (">BQ", v.LONG_STRING))
            return self._assign_handle(value.handle)
        if isinstance(value, v.JavaObject):
            handle = self._write_header(v.OBJECT, value)
            self._write_content(value)
        elif isinstance(value, v.JavaArray):
            handle = self._write_header(v.ARRAY, value)
            self._write_elements(value)
        elif isinstance(value, v.JavaConstant):
            handle = self._write_header(v.CLASS if value.name is None else v.ENUM, value)
            if value.name is not None:
                self.write_value(value.name)
        elif isinstance(value, v.ClassDescriptor):
            handle = self._new_handles[value] = self._assign_handle(value.handle)
            self._write_descriptor(value)
        else:
            raise TypeError(f"{value!r} has no handle to share")
        return handle

    def _write_header(self, tag: int, value: v.JavaObject | v.JavaArray | v.JavaConstant) -> int:
        self.write_raw(tag.to_bytes())
        self.write_value(value.descriptor)
        return self._assign_handle(value.handle)

    def _write_content(self, instance: v.JavaObject) -> None:
        fields, extras = iter(instance.fields), iter(instance.extras)
        if instance.descriptor.flags & v.EXTERNALIZABLE:
            self._write_sequence(next(extras))
            return
        for declaring_class in instance.descriptor.lineage:
            for _, value in zip(declaring_class.fields, fields, strict=False):
                if isinstance(value, bytes):
                    self.write_raw(value)
                else:
                    self.write_value(value)
            if declaring_class.flags & v.HAS_WRITE_METHOD:
                self._write_sequence(next(extras))

    def _write_sequence(self, values: list[Value]) -> None:
        for value in values:
            self.write_value(value)
        self.write_raw(v.END.to_bytes())

    def _write_elements(self, array: v.JavaArray) -> None:
        if isinstance(array.elements, bytes):
            count = len(array.elements) // v.PRIMITIVES[array.descriptor.name[1]].size
            self.write_raw(count.to_bytes(4) + array.elements)
            return
        self.write_raw(len(array.elements).to_bytes(4))
        for element in array.elements:
            self.write_value(element)

    def _write_descriptor(self, descriptor: v.ClassDescriptor) -> None:
        self._write_sized(descriptor.name.encode("latin-1"), (">BH", v.DESCRIPTOR))
        self.write_raw(
            struct.pack(">QBH", descriptor.serial_version, descriptor.flags, len(descriptor.fields))
        )
        for field in descriptor.fields:
            self._write_sized(field.name.encode("latin-1"), (">BH", ord(field.code)))
            if field.code not in v.PRIMITIVES:
                self.write_value(field.type_name)
        self.write_raw(v.END.to_bytes())
        self.write_value(descriptor.parent)

    def _write_sized(self, content: bytes, header: tuple[str, int]) -> None:
        self.write_raw(struct.pack(*header, len(content)) + content)


def replace_handles(data: bytes, start: int, end: int, positions: Integers, handles: Integers) -> bytearray:
    """Return `data[start:end]` with the references at `positions` set to `handles`."""
    span = bytearray(memoryview(data)[start:end])
    create_handle_view(span)[positions - start] = handles + v.FIRST_HANDLE
    return span


def serialise_standalone(stream: IndexedStream, values: Iterable[Value]) -> bytes:
    """Serialise `values` with all that they reference. Equal values give equal bytes, whatever their handles."""
    file = io.BytesIO()
    writer = StreamWriter(file, stream)
    for value in values:
        writer.write_value(value)
    return file.getvalue()
