import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grading.errors import UsageError
from integration.formats.slide_table import read_slide_table
from integration.repository import Entry

PLAIN_TABLE = "slide,patient,label\na.svs,P1,normal\nb.svs,P2,Nécrose\n"


@pytest.fixture
def parse_table(tmp_path):
    def parse_table(text, encoding="utf-8"):
        (tmp_path / "slides.csv").write_bytes(text.encode(encoding))
        return read_slide_table(tmp_path / "slides.csv")

    return parse_table


def build_entries(*names):
    return [Entry(str(index), f"x://{index}", name, "") for index, name in enumerate(names)]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_TABLE,
        "\ufeff" + PLAIN_TABLE.replace(",", ";").replace("\n", "\r\n"),
        PLAIN_TABLE.replace(",", "\t").replace("\n", "\r"),
        "sep=;\n" + PLAIN_TABLE.replace(",", ";"),
        "Slide,,\nCohort 2020; part 1,,\n,,\n" + PLAIN_TABLE,
        PLAIN_TABLE.replace("\n", ",,\n\n,,\n"),
        PLAIN_TABLE.replace(",", " ,\u00a0").replace("P1", "P1\u200b"),
        PLAIN_TABLE.replace("slide,patient,label", "Slide Name,Patient_ID,LABEL"),
        PLAIN_TABLE.replace("b.svs", "# second batch\nslide,patient,label\nb.svs"),
        'label,slide,patient\n"normal", "a.svs",P1\nNécrose,b.svs,P2',
    ],
)
def test_csv_variants_give_the_same_rows(parse_table, text):
    assert [(row.slide, row.metadata) for row in parse_table(text).rows] == [
        ("a.svs", {"patient": "P1", "label": "normal"}),
        ("b.svs", {"patient": "P2", "label": "Nécrose"}),
    ]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (PLAIN_TABLE, "cp1252", "line 3: this is not UTF-8"),
        ("name,label\na,b", "utf-8", "no header with a column 'slide'"),
        ("slide,label,Label\na,b,c", "utf-8", "line 1: there are two columns named 'label'"),
        (PLAIN_TABLE.replace("P1", "Smith, J"), "utf-8", "line 2: 4 cells under 3 columns"),
        (PLAIN_TABLE.replace("P1", '"P1'), "utf-8", "line 2: a quote is not closed"),
    ],
)
def test_error_names_file_line_and_cause(parse_table, text, encoding, message):
    with pytest.raises(UsageError, match=f"slides.csv.*{message}"):
        parse_table(text, encoding)


@given(
    st.lists(st.text('ab,;"\n\té=', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_quoted_text_round_trips(tmp_path_factory, notes, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("slide", "note"), *enumerate(notes)])
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    path.write_bytes(text.getvalue().encode())
    assert [row.metadata["note"] for row in read_slide_table(path).rows] == notes


@pytest.mark.parametrize(
    ("cell", "expected_name"),
    [
        ("a.svs", "a.svs"),
        ("A", "a.svs"),
        ("x\\A.SVS", "x/a.svs"),
        ("./x/a", "x/a.svs"),
        ("D:\\scans\\x\\a.svs", "x/a.svs"),
        ("e\u0301 1", "y/é 1.ome.tif"),
        ("S1.2", "S1.2.ndpi"),
        ("x://1", "x/a.svs"),
        ("S1", None),
        ("a.tif", None),
        ("z/é 1", None),
    ],
)
def test_row_is_matched_to_its_slide(parse_table, cell, expected_name):
    slides = build_entries("a.svs", "x/a.svs", "y/é 1.ome.tif", "S1.2.ndpi")
    matches = parse_table(f"slide,label\n{cell},normal").match_entries(slides)
    assert [entry.name for entry in slides if entry.uri in matches.rows] == (
        [expected_name] if expected_name else []
    )
    assert not matches.errors and len(matches.unmatched) == (expected_name is None)


def test_ambiguous_rows_are_reported_and_not_resolved_by_order(parse_table):
    slides = build_entries("x/a.svs", "y/a.svs", "b.svs", "c.svs")
    matches = parse_table(
        "slide,label\na,normal\nb,normal\nb.svs,malignant\nc,normal\nc,Normal"
    ).match_entries(slides)
    assert list(matches.rows) == ["x://3"]
    assert "line 2: 'a' fits 2 slides" in matches.errors["x://0"] == matches.errors["x://1"]
    assert "lines 3 and 4 disagree" in matches.errors["x://2"]


def test_row_is_merged_into_an_entry(parse_table):
    (row,) = parse_table('slide,patient,tags\na,P1,"train; to do"').rows
    entry = row.merge_into(Entry("1", "u", "a", "", {"Patient": "old", "site": "x"}, ("train",)))
    assert (entry.metadata, entry.tags) == ({"patient": "P1", "site": "x"}, ("train", "to do"))
