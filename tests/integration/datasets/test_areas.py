import itertools

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from shapely import box

from grading.errors import UsageError
from grading.slide import Spacing
from grading.tissue.tiling import Grid
from grading.training.datasets.dataset import NOT_POSITIVE, UNKNOWN, LabelledArea, LabelSource, label_tiles
from integration.datasets.areas import build_labelled_areas, read_slide_annotations
from integration.datasets.rules import AnnotationRole, ClassNameMapper, LabelRules
from integration.marks import Mark
from integration.repository import Annotation, Snapshot

NECROSIS, TUMOUR, STROMA = range(3)
MARK = Mark("other-model", "run", "1", "0")


def make_annotation(left, right, class_name, **fields):
    return Annotation("id", box(left, 0, right, 1), class_name, **fields)


@pytest.fixture(scope="session")
def compute_areas(manifest):
    def compute_areas(annotations, complete=False, **rules):
        mapper = ClassNameMapper(manifest, LabelRules(**rules))
        outlines = read_slide_annotations([Snapshot(tuple(annotations))], mapper)
        return build_labelled_areas(outlines, mapper, complete, rules.get("consensus"))

    return compute_areas


@pytest.fixture(scope="session")
def render_labels(compute_areas):
    """Render eight unit squares as class letters, with - for any negative class and ? for unlabelled."""

    def render_labels(*annotations, **options):
        areas = compute_areas(annotations, **options)
        points = (shapely.Point(x + 0.5, 0.5) for x in range(8))
        return "".join(next(("NTS-?"[a.label] for a in areas if a.geometry.covers(p)), "?") for p in points)

    return render_labels


def test_unmarked_tissue_is_negative_only_where_the_slide_or_a_region_is_complete(render_labels):
    necrosis = make_annotation(1, 3, "Necrosis")
    assert render_labels(necrosis) == "?NN?????"
    assert render_labels(necrosis, complete=True) == "-NN-----"
    assert render_labels(necrosis, make_annotation(0, 5, "Complete")) == "-NN--???"


@pytest.mark.parametrize(
    "unexplained",
    [
        make_annotation(4, 6, "Necrosis (predicted)", mark=MARK),
        make_annotation(4, 6, "Nekrose"),
        make_annotation(4, 6, None),
        make_annotation(4, 6, "Ignore*"),
    ],
)
def test_predictions_and_outlines_of_unknown_meaning_are_neither_labels_nor_unmarked(
    render_labels, unexplained
):
    assert render_labels(make_annotation(1, 3, "Necrosis"), unexplained, complete=True) == "-NN-??--"


def test_a_corrected_prediction_is_a_label_even_after_its_record_is_gone(render_labels):
    corrected = make_annotation(0, 2, "Necrosis (predicted)", mark=MARK, edited=True)
    reclassified = make_annotation(2, 4, "Tumor", mark=MARK, edited=True)
    rejected = make_annotation(4, 6, "Necrosis (predicted)", name="reject", mark=MARK, edited=True)
    assert render_labels(corrected, reclassified, rejected) == "NNTT????"


def test_smaller_annotation_takes_precedence_and_equal_ones_cancel(render_labels):
    assert (
        render_labels(
            make_annotation(0, 7, "Tumor"), make_annotation(1, 6, "Necrosis"), make_annotation(3, 4, "Tumor")
        )
        == "TNNTNNT?"
    )
    assert (
        render_labels(make_annotation(0, 2, "Tumor"), make_annotation(0, 2, "Necrosis"), complete=True)
        == "??------"
    )


def test_consensus_keeps_agreement_and_drops_disagreement(render_labels):
    annotations = (
        make_annotation(0, 4, "Necrosis", author="first"),
        make_annotation(2, 6, "Necrosis", author="second"),
    )
    assert render_labels(*annotations, consensus=2, complete=True) == "??NN??--"
    assert (
        render_labels(
            *annotations, make_annotation(5, 7, "Necrosis", author="third"), consensus=2, complete=True
        )
        == "??NN?N?-"
    )
    assert render_labels(*annotations, consensus=3, complete=True) == "??????--"
    assert render_labels(*annotations, complete=True) == "NNNNNN--"


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        (" NECROSIS ", 0),
        ("Tumor: Necrosis", 0),
        ("Tumor: Positive", 1),
        ("Non-tumor: x", None),
        ("Tod", 0),
        ("region*", AnnotationRole.COMPLETE),
    ],
)
def test_class_names_are_mapped(manifest, name, meaning):
    rules = LabelRules(classes={"tod": "necrosis", "Region*": "complete"})
    assert ClassNameMapper(manifest, rules).map_class(name) == meaning


def test_mapping_to_an_unknown_class_is_a_usage_error(manifest):
    with pytest.raises(UsageError, match="one of Necrosis, Tumor, Stroma"):
        ClassNameMapper(manifest, LabelRules(classes={"Tod": "dead"}))


@pytest.mark.parametrize(
    ("value", "label"), [("No Necrosis", False), ("1", True), ("-1", None), ("G3", True)]
)
def test_slide_labels_are_mapped(manifest, value, label):
    assert ClassNameMapper(manifest, LabelRules(labels={"g3": "necrosis"})).map_label(value) is label


_annotations = st.builds(
    lambda x, y, side, name, author, mark: Annotation(
        "id", box(x, y, x + side, y + side), name, author=author, mark=mark
    ),
    *[st.integers(1, 6)] * 3,
    st.sampled_from(["Necrosis", "Tumor", "Stroma", "Complete", "Ignore", "Other"]),
    st.sampled_from(["first", "second", "third"]),
    st.sampled_from([None, None, MARK]),
)


@given(st.lists(_annotations, max_size=8), st.booleans(), st.sampled_from([None, 2]))
def test_areas_are_disjoint_and_positives_come_only_from_annotations(
    compute_areas, annotations, complete, consensus
):
    areas = compute_areas(annotations, complete, consensus=consensus)
    for first, second in itertools.combinations(areas, 2):
        assert first.geometry.intersection(second.geometry).area == 0
    drawn = shapely.union_all([a.geometry for a in annotations if a.class_name == "Necrosis" and not a.mark])
    predicted = shapely.union_all([a.geometry for a in annotations if a.mark])
    for area in areas:
        assert area.label != NECROSIS or drawn.covers(area.geometry)
        assert (
            area.origin != LabelSource.UNMARKED
            or area.geometry.intersection(drawn.union(predicted)).area == 0
        )


def test_a_tile_is_necrosis_from_30_percent_and_negative_from_half(manifest):
    grid = Grid(400, 100, 100.0, Spacing(1, 1))
    areas = [
        LabelledArea(box(70, 0, 129, 100), NECROSIS, LabelSource.ACCEPTED),
        LabelledArea(box(0, 0, 70, 100).union(box(129, 0, 249, 100)), TUMOUR),
        LabelledArea(box(350, 0, 400, 100), NOT_POSITIVE, LabelSource.REJECTED),
    ]
    labels, origins = label_tiles(grid, np.ones(grid.shape, bool), areas, manifest)
    assert labels.tolist() == [[NECROSIS, TUMOUR, UNKNOWN, NOT_POSITIVE]]
    assert origins.tolist() == [
        [LabelSource.ACCEPTED, LabelSource.DRAWN, LabelSource.DRAWN, LabelSource.REJECTED]
    ]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("Other", "Tumor"), [1, 1, 0]),
        (("other", "cancer"), [1, None, 0]),
        (("other", "lymphocytes"), [None, None, 0]),
        (("other", "necrosis"), [0, 0, 0]),
        (("other", "necrosis", "tumor"), [2, 2, 0]),
    ],
)
def test_tumour_is_other_tissue_only_to_a_model_of_necrosis(manifest, classes, expected):
    fields = {"classes": classes, "positive_classes": classes[1:2], "region_class": classes[1]}
    map_class = ClassNameMapper(manifest.model_copy(update=fields), LabelRules()).map_class
    assert [map_class(name) for name in ("Tumour", "Viable tumor", "Stroma")] == expected
