"""Indexes `data.qpdata`: the byte positions of its object hierarchy and image properties."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from integration.qupath.limits import MAX_NESTING, MAX_OBJECTS
from integration.qupath.stream import values as v
from integration.qupath.stream.index import IndexedStream, StreamIndexer
from integration.qupath.stream.values import StreamError, Value

VERSION_LINE = b"Data file version 3"
VERSION_BLOCK = len(VERSION_LINE).to_bytes(2) + VERSION_LINE
END_OF_FILE = "EOF"
OBJECTS_PACKAGE = "qupath.lib.objects."
ROOT = 0  # the index of the PathRootObject

KINDS = (
    "PathRootObject",
    "PathAnnotationObject",
    "PathTileObject",
    "PathCellObject",
    "PathDetectionObject",
    "TMACoreObject",
)
_, ANNOTATION, TILE, CELL, DETECTION, _ = range(len(KINDS))


@dataclass(frozen=True)
class ChildSpan:
    """The position of an object's children. An object is serialised as head, child count, children and tail."""

    count: int
    count_position: int
    end: int

    @property
    def start(self) -> int:
        return self.count_position + 4


@dataclass
class ObjectTable:
    """All PathObjects, indexed in file order: parents precede their children."""

    starts: "array[int]" = field(default_factory=lambda: array("I"))
    ends: "array[int]" = field(default_factory=lambda: array("I"))
    parents: "array[int]" = field(default_factory=lambda: array("i"))
    kinds: bytearray = field(default_factory=bytearray)
    # For the root, and for objects that have children.
    children: dict[int, ChildSpan] = field(default_factory=dict)

    def add_object(self, start: int, end: int, parent: int, kind: int) -> None:
        self.starts.append(start)
        self.ends.append(end)
        self.parents.append(parent)
        self.kinds.append(kind)

    def find_indices(self, kind: int) -> list[int]:
        """Return the indices of the objects of `kind`, an index into KINDS."""
        return [int(index) for index in np.flatnonzero(np.frombuffer(self.kinds, np.uint8) == kind)]


@dataclass(frozen=True)
class ImageProperty:
    """The key and byte positions of one image property."""

    key: Value
    start: int
    value_position: int
    end: int


@dataclass(frozen=True)
class ImageProperties:
    """The byte positions of the map of image properties."""

    count_position: int
    entries: tuple[ImageProperty, ...]
    end: int


@dataclass(frozen=True, eq=False)
class DataFile:
    """An indexed `data.qpdata`."""

    stream: IndexedStream
    header: str  # JSON about the image and the QuPath that saved it
    objects: ObjectTable
    properties: ImageProperties | None
    is_reproducible: bool  # StreamWriter would produce exactly these bytes for this content

    def find_text_properties(self, prefix: str) -> Iterator[tuple[str, str, ImageProperty]]:
        """Yield the key, value and position of each string property whose key starts with `prefix`."""
        for entry in self.properties.entries if self.properties else ():
            key = self.stream.resolve(entry.key)
            if isinstance(key, v.JavaString) and key.encoded.startswith(prefix.encode()):
                value = self.stream.resolve(self.stream.create_parser(entry.value_position).read_value())
                if isinstance(value, v.JavaString):
                    yield str(key), str(value), entry


def index_data_file(data: bytes) -> DataFile:
    """Index the content of a data file. Raises StreamError."""
    indexer = _DataFileIndexer(data)
    version = indexer.read_value()
    if not isinstance(version, bytes) or not version[2:].startswith(VERSION_LINE[:-1]):
        raise StreamError("is not QuPath data")
    if version != VERSION_BLOCK:
        data_version = version[len(VERSION_BLOCK) - 1 :].decode("ascii", "replace")
        raise StreamError(
            f"has data version {data_version}; QuPath 0.3 to 0.7 save version 3, the only supported one"
        )
    header = indexer.read_value()
    while not (isinstance(item := indexer.read_value(), v.JavaString) and str(item) == END_OF_FILE):
        # The final "EOF" is a reference if that string occurred earlier, as a name.
        if isinstance(item, v.Reference) and indexer.position == len(data):
            break
    if not isinstance(header, v.JavaString) or not indexer.objects.kinds:
        raise StreamError("has no object hierarchy")
    is_reproducible = indexer.is_regular and indexer.position == len(data)
    return DataFile(indexer.build_stream(), str(header), indexer.objects, indexer.properties, is_reproducible)


class _DataFileIndexer(StreamIndexer):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.objects = ObjectTable()
        self.properties: ImageProperties | None = None
        self._kinds: dict[v.ClassDescriptor, int] = {}
        self._object_count = 0

    def _read_instance(self, descriptor: v.ClassDescriptor, handle: int, start: int) -> Value:
        if self._depth == 1 and descriptor.name == "java.util.HashMap":
            self._read_properties()
        elif self._depth == 1 and descriptor.name.endswith(".PathObjectHierarchy"):
            if self.objects.kinds or [field.name for field in descriptor.fields] != ["rootObject", "tmaGrid"]:
                raise StreamError("has an unknown kind of object hierarchy")
            self._read_path_object(parent=-1, nesting=0)
            self.read_value()
        else:
            return super()._read_instance(descriptor, handle, start)
        return v.JavaObject(descriptor, [], [], handle)

    def _read_count(self, byte_count: int) -> int:
        """Read a block of `byte_count` bytes, and return its last four as an integer."""
        block = self.read_value()
        if not isinstance(block, bytes) or len(block) != byte_count:
            raise StreamError(f"lacks a count at byte {self.position:,}")
        return int.from_bytes(block[-4:])

    def _read_properties(self) -> None:
        self._read_bytes(8)  # load factor and threshold
        count = self._read_count(8)
        count_position = self.position - 4
        if count > self.max_values // 100:
            raise StreamError("has too many image properties")
        entries = []
        for _ in range(count):
            start, key, value_position = self.position, self._read_object(), self.position
            self._read_object()
            entries.append(ImageProperty(key, start, value_position, self.position))
        self.properties = ImageProperties(count_position, tuple(entries), self.position)
        if self._read_unsigned(1) != v.END:
            raise StreamError("has damaged image properties")

    def _read_path_object(self, parent: int, nesting: int) -> None:
        if nesting > MAX_NESTING:
            raise StreamError(f"exceeds the nesting limit of {MAX_NESTING} levels")
        start, initial_value_count, table = self.position, self._value_count, self.objects
        if self._read_unsigned(1) != v.OBJECT:
            raise StreamError(f"lacks an object at byte {start:,}")
        descriptor, _ = self.read_header()
        index = len(table.kinds)
        table.add_object(start, 0, parent, self._get_kind(descriptor))
        for value in self.read_until_block():
            if isinstance(value, v.JavaObject) and value.descriptor.name == "java.util.UUID":
                raise StreamError("has objects in the layout of data version 4; only version 3 is supported")
        count = self._read_count(4)
        count_position = self.position - 4
        self._read_children(index, count, nesting + 1)
        if count or index == ROOT:
            table.children[index] = ChildSpan(count, count_position, self.position)
        self._collect_values(self.read_until_end())
        table.ends[index] = self.position
        if not count and index != ROOT:
            self.try_learn_layout(start, descriptor, count_position, self._value_count - initial_value_count)

    def _read_children(self, parent: int, count: int, nesting: int) -> None:
        self._check_object_count(count)
        add, kinds = self.objects.add_object, self._kinds
        for _ in range(count):
            start = self.position
            if layout := self.skip_known_layout():
                add(start, self.position, parent, kinds[layout.descriptor])
            else:
                self._read_path_object(parent, nesting)

    def _check_object_count(self, added_count: int) -> None:
        self._object_count += added_count
        if self._object_count > MAX_OBJECTS:
            raise StreamError(f"exceeds the limit of {MAX_OBJECTS:,} objects")

    def _get_kind(self, descriptor: v.ClassDescriptor) -> int:
        if descriptor not in self._kinds:
            names = (ancestor.name.removeprefix(OBJECTS_PACKAGE) for ancestor in reversed(descriptor.lineage))
            kind = next((KINDS.index(name) for name in names if name in KINDS), None)
            if kind is None or descriptor.flags != v.EXTERNALIZABLE | v.USES_BLOCKS:
                raise StreamError(f"holds an unknown kind of object, {descriptor.name!r}")
            self._kinds[descriptor] = kind
        return self._kinds[descriptor]
