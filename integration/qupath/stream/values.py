"""The value types and tags of a Java object stream."""

import struct
from dataclasses import dataclass, field
from typing import Final, Self

MAGIC: Final = b"\xac\xed\x00\x05"
FIRST_HANDLE: Final = 0x7E0000
REFERENCE_BYTES: Final = 5
NO_HANDLE: Final = -1  # a new value, not read from a stream

NULL, REFERENCE, DESCRIPTOR, OBJECT, STRING, ARRAY, CLASS, BLOCK, END = range(0x70, 0x79)
LONG_BLOCK, LONG_STRING, ENUM = 0x7A, 0x7C, 0x7E

HAS_WRITE_METHOD, SERIALIZABLE, EXTERNALIZABLE, USES_BLOCKS, IS_ENUM = 1, 2, 4, 8, 16

PRIMITIVES: Final = {
    code: struct.Struct(">" + letter) for code, letter in zip("BCDFIJSZ", "bHdfiqh?", strict=True)
}


class StreamError(ValueError):
    """An invalid or unsupported stream. The message completes the sentence "The file ..."."""


class TruncatedStreamError(StreamError):
    def __init__(self) -> None:
        super().__init__("is cut short")


@dataclass(frozen=True, slots=True)
class Reference:
    handle: int


@dataclass(frozen=True, slots=True)
class SharedValue:
    """A new value that is written once and referenced afterwards."""

    value: "Value"


@dataclass(frozen=True, slots=True)
class JavaString:
    encoded: bytes  # modified UTF-8: each half of a surrogate pair on its own, and no zero byte
    handle: int = NO_HANDLE

    @classmethod
    def encode(cls, text: str) -> Self:
        """Return `text` in modified UTF-8."""
        if not text.isascii():
            units = text.encode("utf-16-be", "surrogatepass")
            text = "".join(chr(unit) for (unit,) in struct.iter_unpack(">H", units))
        return cls(text.encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80"))

    def __str__(self) -> str:
        if self.encoded.isascii():
            return self.encoded.decode()
        try:
            code_units = self.encoded.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            raise StreamError("holds damaged text") from error
        return code_units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@dataclass(frozen=True, slots=True)
class FieldDescriptor:
    code: str  # a key of PRIMITIVES, "L" or "["
    name: str
    type_name: "Value" = None


@dataclass(frozen=True, slots=True, eq=False)
class ClassDescriptor:
    name: str
    serial_version: int
    flags: int
    fields: tuple[FieldDescriptor, ...] = ()
    parent: "ClassDescriptor | None" = None
    handle: int = NO_HANDLE
    lineage: tuple["ClassDescriptor", ...] = field(init=False, repr=False)  # base class first, this one last

    def __post_init__(self) -> None:
        object.__setattr__(self, "lineage", (*(self.parent.lineage if self.parent else ()), self))


@dataclass(frozen=True, slots=True, eq=False)
class JavaObject:
    descriptor: ClassDescriptor
    fields: "list[Value]"  # of the whole lineage; a primitive is its bytes
    extras: "list[list[Value]]"  # the output of each class's custom write method
    handle: int = NO_HANDLE

    def get_field(self, name: str) -> "Value":
        """Return the value of the field `name`. Raises StreamError if the class has no such field."""
        declared = (field for declaring_class in self.descriptor.lineage for field in declaring_class.fields)
        for candidate, value in zip(declared, self.fields, strict=False):
            if candidate.name == name:
                return value
        raise StreamError(f"has a {self.descriptor.name} without '{name}'")


@dataclass(frozen=True, slots=True, eq=False)
class JavaArray:
    descriptor: ClassDescriptor
    elements: "bytes | list[Value]"
    handle: int = NO_HANDLE


@dataclass(frozen=True, slots=True, eq=False)
class JavaConstant:
    """An enum constant or, if `name` is None, a Class object."""

    descriptor: ClassDescriptor
    name: "Value"
    handle: int = NO_HANDLE


# Outside an instance's fields, bytes are a block of raw data.
Value = (
    None
    | bytes
    | Reference
    | SharedValue
    | JavaString
    | ClassDescriptor
    | JavaObject
    | JavaArray
    | JavaConstant
)
