"""Recursive-descent parser for the grammar of a Java object stream."""

from collections.abc import Iterator

from integration.qupath.limits import MAX_DECODED_VALUES, MAX_NESTING
from integration.qupath.stream import values as v
from integration.qupath.stream.values import StreamError, Value

MAX_DEPTH = MAX_NESTING + 20  # allows for the values nested in the deepest PathObject
_MAX_INHERITANCE_DEPTH = 32
_MAX_CLASSES = 10_000


class StreamParser:
    """Reads values from `position` on. References are left unresolved."""

    max_values = MAX_DECODED_VALUES

    def __init__(
        self, data: bytes, position: int, next_handle: int, descriptors: dict[int, v.ClassDescriptor]
    ) -> None:
        self.data = data
        self.position = position
        self.next_handle = next_handle
        self.descriptors = descriptors
        self.is_regular = True  # encoded as Java encodes it, so StreamWriter would produce the same bytes
        self._depth = 0
        self._value_count = 0

    def read_value(self) -> Value:
        """Read the next value. Raises StreamError."""
        self._value_count += 1
        if self._value_count > self.max_values:
            raise StreamError(f"exceeds the limit of {self.max_values:,} values")
        start = self.position
        tag = self.get_next_tag()
        self.position += 1
        if tag == v.REFERENCE:
            return v.Reference(self._read_reference(is_descriptor=False))
        if tag == v.NULL:
            return None
        if tag == v.STRING:
            handle = self._assign_handle(start, start + 1)
            return v.JavaString(self._read_sized(2, 1), handle)
        if tag == v.BLOCK:
            return self._read_payload(self._read_unsigned(1))
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise StreamError(f"exceeds the nesting limit of {MAX_NESTING} levels")
        result = self._read_compound(tag, start)
        self._depth -= 1
        return result

    def get_next_tag(self) -> int:
        """Return the next tag without consuming it."""
        if self.position >= len(self.data):
            raise v.TruncatedStreamError
        return self.data[self.position]

    def read_until_end(self) -> Iterator[Value]:
        """Yield the values up to the next END tag, and consume that tag."""
        while self.get_next_tag() != v.END:
            yield self.read_value()
        self.position += 1

    def read_until_block(self) -> Iterator[Value]:
        """Yield the values up to the next block of raw data."""
        while self.get_next_tag() not in (v.BLOCK, v.LONG_BLOCK):
            yield self.read_value()

    def read_header(self) -> tuple[v.ClassDescriptor, int]:
        """Return the class descriptor and handle of the object, array or constant whose tag was just read."""
        start = self.position - 1
        is_known_class = self.get_next_tag() == v.REFERENCE
        descriptor = self._read_descriptor()
        if descriptor is None:
            raise StreamError("has an object without a class")
        return descriptor, self._assign_handle(start, start + 1 if is_known_class else self.position - 1)

    def _read_compound(self, tag: int, start: int) -> Value:
        if tag == v.OBJECT:
            return self._read_instance(*self.read_header(), start)
        if tag == v.ARRAY:
            return self._read_array(*self.read_header())
        if tag in (v.ENUM, v.CLASS):
            descriptor, handle = self.read_header()
            name = self.read_value() if tag == v.ENUM else None
            self.is_regular &= tag == v.CLASS or name is not None
            return v.JavaConstant(descriptor, name, handle)
        if tag == v.DESCRIPTOR:
            return self._read_new_descriptor(start)
        if tag == v.LONG_STRING:
            handle = self._assign_handle(start, start + 1)
            text = v.JavaString(self._read_bytes(self._read_unsigned(8)), handle)
            self.is_regular &= len(text.encoded) > 0xFFFF
            return text
        if tag == v.LONG_BLOCK:
            block = self._read_payload(self._read_unsigned(4))
            self.is_regular &= len(block) > 0xFF
            return block
        raise StreamError(f"has an unknown item ({tag:#x}) at byte {start:,}")

    def _read_instance(self, descriptor: v.ClassDescriptor, handle: int, start: int) -> Value:
        if descriptor.flags & v.EXTERNALIZABLE:
            if not descriptor.flags & v.USES_BLOCKS:
                raise StreamError("uses the stream protocol of Java 1.1")
            return v.JavaObject(descriptor, [], [self._collect_values(self.read_until_end())], handle)
        fields: list[Value] = []
        extras = []
        for declaring_class in descriptor.lineage:
            self._value_count += len(declaring_class.fields)
            for field in declaring_class.fields:
                primitive = v.PRIMITIVES.get(field.code)
                fields.append(self._read_payload(primitive.size) if primitive else self._read_object())
            if declaring_class.flags & v.HAS_WRITE_METHOD:
                extras.append(self._collect_values(self.read_until_end()))
        return v.JavaObject(descriptor, fields, extras, handle)

    def _read_array(self, descriptor: v.ClassDescriptor, handle: int) -> v.JavaArray:
        if primitive := v.PRIMITIVES.get(descriptor.name[1:2]):
            return v.JavaArray(descriptor, self._read_sized(4, primitive.size), handle)
        return v.JavaArray(
            descriptor,
            self._collect_values(self._read_object() for _ in range(self._read_unsigned(4))),
            handle,
        )

    def _read_object(self) -> Value:
        value = self.read_value()
        if isinstance(value, bytes):
            raise StreamError("has raw data in place of an object")
        return value

    def _read_descriptor(self) -> v.ClassDescriptor | None:
        if self.get_next_tag() == v.REFERENCE:
            self.position += 1
            if descriptor := self.descriptors.get(self._read_reference(is_descriptor=True)):
                return descriptor
        elif (value := self.read_value()) is None or isinstance(value, v.ClassDescriptor):
            return value
        raise StreamError(f"lacks a class at byte {self.position:,}")

    def _read_new_descriptor(self, start: int) -> v.ClassDescriptor:
        handle = self._assign_handle(start, start + 1)
        name, serial_version, flags = self._read_name(), self._read_unsigned(8), self._read_unsigned(1)
        fields = []
        for _ in range(self._read_unsigned(2)):
            code, field_name = chr(self._read_unsigned(1)), self._read_name()
            fields.append(
                v.FieldDescriptor(code, field_name, None if code in v.PRIMITIVES else self._read_object())
            )
        self._value_count += len(fields)
        if self._read_unsigned(1) != v.END:
            raise StreamError("has an annotated class")
        descriptor = v.ClassDescriptor(
            name, serial_version, flags, tuple(fields), self._read_descriptor(), handle
        )
        if len(descriptor.lineage) > _MAX_INHERITANCE_DEPTH or len(self.descriptors) > _MAX_CLASSES:
            raise StreamError(
                f"exceeds the limit of {_MAX_CLASSES:,} classes or {_MAX_INHERITANCE_DEPTH} superclasses"
            )
        return self.descriptors.setdefault(handle, descriptor)

    def _read_name(self) -> str:
        # Latin-1 preserves any bytes, and all names of interest are ASCII.
        return self._read_bytes(self._read_unsigned(2)).decode("latin-1")

    def _read_bytes(self, count: int) -> bytes:
        start = self.position
        self.position = end = start + count
        if end > len(self.data):
            raise v.TruncatedStreamError
        return self.data[start:end]

    def _read_unsigned(self, width: int) -> int:
        return int.from_bytes(self._read_bytes(width))

    # Subclasses override the following methods to record positions.

    def _assign_handle(self, start: int, handle_position: int) -> int:
        """Assign the next handle to the value at `start`. An inline class descriptor precedes its object."""
        self.next_handle += 1
        return self.next_handle - 1

    def _read_reference(self, *, is_descriptor: bool) -> int:
        return self._read_unsigned(4) - v.FIRST_HANDLE

    def _read_payload(self, count: int) -> bytes:
        """Read `count` bytes whose content does not affect parsing."""
        return self._read_bytes(count)

    def _read_sized(self, width: int, element_size: int) -> bytes:
        """Read a length of `width` bytes, then that many elements of `element_size` bytes."""
        return self._read_bytes(self._read_unsigned(width) * element_size)

    def _collect_values(self, values: Iterator[Value]) -> list[Value]:
        return list(values)
