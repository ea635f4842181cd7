"""The object stream codec: property tests on generated streams, and damaged or malicious input."""

import io
import random

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from integration.primitives.wkb import parse_wkb
from integration.qupath import compose, data_file, rewrite
from integration.qupath.data_file import ROOT, index_data_file
from integration.qupath.limits import MAX_NESTING
from integration.qupath.rewrite import DataFileEdit, apply_edit
from integration.qupath.stored_annotations import QuPathAnnotations
from integration.qupath.stream import values as v
from integration.qupath.stream.index import StreamIndexer
from integration.qupath.stream.values import StreamError
from integration.qupath.stream.verify import CopyVerifier
from integration.qupath.stream.writer import StreamWriter, serialise_standalone
from integration.repository import Change
from tests.integration.qupath.cells import build_data_with_cells
from tests.integration.qupath.support import FIXTURES, list_objects

SAVED_BY_QUPATH = sorted(FIXTURES.rglob("*.qpdata"))
EMPTY = index_data_file(compose.build_empty_data_file(None))

PAIR = compose._build_class_descriptor("Pair", "number:J left:Pair right:Pair")
texts = st.text(max_size=8).map(v.JavaString.encode)
leaves = st.one_of(
    st.none(),
    texts,
    st.sampled_from(["a", "b", "c"]).map(lambda text: v.SharedValue(v.JavaString.encode(text))),
    st.sampled_from(list(compose._BOOLEANS.values())),
    st.binary(max_size=20).map(lambda content: v.JavaArray(compose._BYTES, content)),
    texts.map(lambda name: v.JavaConstant(compose._IMAGE_TYPE, name)),
    st.just(v.JavaConstant(PAIR, None)),
)
blocks = st.sampled_from([0, 1, 255, 256]).map(lambda size: b"\x71" * size)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(lambda items: v.JavaArray(compose._OBJECTS, items)),
        st.tuples(st.binary(min_size=8, max_size=8), inner, inner).map(
            lambda f: v.JavaObject(PAIR, list(f), [])
        ),
        st.lists(inner | blocks, max_size=3).map(lambda items: v.JavaObject(compose._TILE, [], [items])),
        st.lists(inner | blocks, max_size=3).map(
            lambda items: v.JavaObject(compose._LIST, [bytes(4)], [items])
        ),
    ),
    max_leaves=8,
)


def serialise(items, source=None):
    file = io.BytesIO()
    writer = StreamWriter(file, source)
    for item in items:
        writer.write_value(item)
    return file.getvalue()


def index_stream(data):
    """Return the indexed stream, and the span of each top-level item."""
    indexer, spans = StreamIndexer(data), []
    while (start := indexer.position) < len(data):
        indexer.read_value()
        spans.append((start, indexer.position))
    return indexer.build_stream(), spans


@given(st.text())
def test_text_survives_modified_utf8(text):
    assert str(v.JavaString.encode(text)) == text and b"\0" not in v.JavaString.encode(text).encoded


def test_an_emoji_is_a_surrogate_pair_and_long_text_is_a_long_string():
    assert v.JavaString.encode("🔬").encoded == bytes.fromhex("eda0bdedb4ac")
    assert [serialise([v.JavaString(b"x" * size)])[4] for size in (0xFFFF, 0x10000)] == [
        v.STRING,
        v.LONG_STRING,
    ]


@given(st.lists(values, max_size=6))
def test_decoding_and_writing_again_gives_the_same_bytes(items):
    data = serialise(items)
    stream, spans = index_stream(data)
    assert serialise([stream.create_parser(start).read_value() for start, _ in spans], stream) == data


@given(st.lists(st.tuples(values, st.booleans()), max_size=8))
def test_omitting_items_from_a_copy_equals_never_writing_them(items):
    stream, spans = index_stream(serialise(item for item, _ in items))
    file = io.BytesIO()
    writer = StreamWriter(file, stream)
    for span, (_, keep) in zip(spans, items, strict=True):
        if keep:
            writer.copy_span(*span)
    assert file.getvalue() == serialise(item for item, keep in items if keep)
    assert CopyVerifier(stream, writer).verify(index_stream(file.getvalue())[0])


@pytest.mark.parametrize("path", SAVED_BY_QUPATH, ids=lambda path: "-".join(path.relative_to(FIXTURES).parts))
def test_files_of_qupath_are_reproduced_from_their_decoded_values(path):
    stream, spans = index_stream(path.read_bytes())
    assert serialise([stream.create_parser(start).read_value() for start, _ in spans], stream) == stream.data


@given(st.sampled_from(SAVED_BY_QUPATH), st.data())
def test_removing_any_objects_leaves_the_others_as_they_were(path, data):
    file = index_data_file(path.read_bytes())
    before = list_objects(file.stream.data)
    remove = data.draw(st.sets(st.sampled_from(range(1, len(before) + 1)))) if before else set()
    after = list_objects(apply_edit(file, DataFileEdit(remove)).stream.data)
    assert after == [item for index, item in enumerate(before, 1) if index not in remove]


def test_skipping_by_layout_finds_what_parsing_finds(monkeypatch):
    data = build_data_with_cells(300)
    skipped = []
    skip = StreamIndexer.skip_known_layout
    monkeypatch.setattr(
        StreamIndexer, "skip_known_layout", lambda self: skipped.append(skip(self)) or skipped[-1]
    )
    fast = index_data_file(data)
    assert sum(layout is not None for layout in skipped) > 250
    monkeypatch.setattr(StreamIndexer, "skip_known_layout", lambda _: None)
    slow = index_data_file(data)
    assert fast.objects == slow.objects
    np.testing.assert_array_equal(fast.stream.handles, slow.stream.handles)
    np.testing.assert_array_equal(fast.stream.references, slow.stream.references)


def test_cells_keep_the_classes_and_names_that_a_removed_object_introduced():
    file = index_data_file(build_data_with_cells(200))
    assert (
        list_objects(apply_edit(file, DataFileEdit(range(1, 31))).stream.data)
        == list_objects(file.stream.data)[30:]
    )


@pytest.mark.parametrize("corruption", ["byte", "reference"])
def test_verification_detects_a_corrupt_copy(monkeypatch, corruption):
    file = index_data_file(build_data_with_cells(40))

    def index_damaged(data):
        intact = index_data_file(data)
        if corruption == "byte":
            return index_data_file(data.replace(b"Tumor", b"Tumer"))
        # Redirect every reference from one class to the other.
        tumor, stroma = (
            (v.FIRST_HANDLE + intact.stream.handles.searchsorted(data.index(name)) - 3).item()
            for name in (b"Tumor", b"Stroma")
        )
        swapped = data.replace(b"\x71" + tumor.to_bytes(4), b"\x71" + stroma.to_bytes(4))
        assert swapped != data
        return index_data_file(swapped)

    monkeypatch.setattr(rewrite, "index_data_file", index_damaged)
    with pytest.raises(StreamError, match="did not read back"):
        apply_edit(file, DataFileEdit(add_properties={"key": "value"}))


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        position = rng.randrange(len(data))
        match rng.randrange(6):
            case 0:
                data[position] = rng.randrange(256)
            case 1:
                data[position] = rng.randrange(0x70, 0x7F)
            case 2:
                data[position : position + 4] = rng.choice(
                    [b"\xff" * 4, b"\x7f\xff\xff\xff", bytes(4), b"\x7f\xc0\0\0"]
                )
            case 3:
                del data[position : position + rng.randrange(1, 30)]
            case 4:
                data[position:position] = data[
                    (source := rng.randrange(len(data))) : source + rng.randrange(1, 60)
                ]
            case 5 if (position := data.find(b"\x71\x00\x7e\x00", position)) >= 0:
                data[position + 4 : position + 5] = [rng.randrange(120)]
    return bytes(data)


def read_and_edit(data):
    stored = QuPathAnnotations(index_data_file(data))
    assert all(annotation.geometry.is_valid for annotation in stored.annotations.values())
    stored.build_edit(Change("m", None))
    apply_edit(
        stored.file, DataFileEdit(range(1, len(stored.file.objects.kinds), 2), add_properties={"a": "b"})
    )


@pytest.mark.filterwarnings("error")
def test_fuzzed_files_work_or_give_a_stream_error():
    rng = random.Random(0)
    seeds = [path.read_bytes() for path in SAVED_BY_QUPATH] + [build_data_with_cells(60)]
    refused_count = 0
    for _ in range(1500):
        try:
            read_and_edit(mutate(rng.choice(seeds), rng))
        except StreamError:
            refused_count += 1
    assert 300 < refused_count < 1400  # both outcomes are reached


def test_truncated_file_is_never_read_as_fewer_objects():
    data = (FIXTURES / "v0.7.0/project/data/2/data.qpdata").read_bytes()
    for length in [*range(0, len(data), 23), *range(len(data) - 8, len(data))]:
        with pytest.raises(v.TruncatedStreamError):
            index_data_file(data[:length])


def replace_root_children(content, count):
    root, data = EMPTY.objects.children[ROOT], EMPTY.stream.data
    return data[: root.count_position] + count.to_bytes(4) + content + data[root.end :]


def build_nested_file(levels):
    item = None
    for _ in range(levels):
        children = [(1).to_bytes(4), item] if item else [bytes(4)]
        item = compose.build_annotation(shapely.box(0, 0, 1, 1), None, {}, {}, locked=False)
        item.extras[0][4:5] = children
    root = v.JavaObject(compose._ROOT, [], [[None, None, None, (1).to_bytes(4), item]])
    hierarchy = v.JavaObject(compose._HIERARCHY, [root, None], [])
    return serialise([data_file.VERSION_BLOCK, v.JavaString(b"{}"), hierarchy, v.JavaString(b"EOF")])


def test_nesting_works_up_to_its_limit():
    assert len(list_objects(build_nested_file(MAX_NESTING))) == MAX_NESTING
    with pytest.raises(StreamError, match="limit of 100 levels"):
        index_data_file(build_nested_file(MAX_NESTING + 1))


def test_counts_and_depths_above_the_limits_are_refused():
    with pytest.raises(StreamError, match="limit of 5,000,000 objects"):
        index_data_file(replace_root_children(b"", 2**31 - 1))
    start = serialise([data_file.VERSION_BLOCK, v.JavaArray(compose._OBJECTS, [])])
    array_in_array = b"\x75\x71\x00\x7e\x00\x00\x00\x00\x00\x01"
    with pytest.raises(StreamError, match="limit of 100 levels"):
        index_data_file(start + array_in_array * 100_000)
    with pytest.raises(v.TruncatedStreamError):
        index_data_file(start + b"\x7c" + b"\x7f" * 8)


def test_expansion_of_shared_values_is_limited():
    name = v.SharedValue(v.JavaString(b"x" * 1_000_000))
    items = [
        compose.build_annotation(shapely.box(0, 0, 1, 1), None, {}, {}, locked=False) for _ in range(100)
    ]
    for item in items:
        item.extras[0][0] = name
    with pytest.raises(StreamError, match="20 times its size"):
        assert QuPathAnnotations(apply_edit(EMPTY, DataFileEdit(add=items, add_count=len(items)))).annotations


def test_self_referencing_value_is_written_once():
    data = serialise([v.JavaArray(compose._OBJECTS, [None])])[:-1] + b"\x71\x00\x7e\x00\x01"
    assert serialise_standalone(index_stream(data)[0], [v.Reference(1)]) == data


@pytest.mark.parametrize("kind", [6, 7])
def test_shapes_nested_deeply_enough_to_crash_geos_are_refused(kind):
    with pytest.raises(ValueError, match="nested too deeply"):
        parse_wkb((b"\0" + kind.to_bytes(4) + (1).to_bytes(4)) * 300_000)
