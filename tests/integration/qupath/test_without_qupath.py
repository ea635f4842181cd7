"""Entries that only QuPath can read, and `doctor`, on a machine without paquo."""

import shutil

import pytest

from grading.errors import FailedError, RefusedError
from integration.qupath.builders import OPENSLIDE
from integration.repository import Change
from tests.integration.qupath import support
from tests.integration.qupath.support import (
    build_bio_formats_builder,
    diagnose_project,
    get_fingerprint,
    open_project,
    read_whole_slide,
    use_builder,
    write_result,
)

INSTALL_HINT = r'through QuPath.*pip install "\.\[paquo\]".*PAQUO_QUPATH_DIR'


@pytest.fixture
def project(tmp_path):
    return support.copy_project(tmp_path)


@pytest.fixture
def czi(tmp_path):
    (path := tmp_path / "scans" / "a.czi").parent.mkdir()
    path.write_bytes(b"ZISRAWFILE")
    return path


def test_a_refusal_says_when_qupath_would_help(project, czi, tmp_path):
    png = tmp_path / "slides" / support.SLIDE_NAME
    builders = {
        "Zeiss CZI": build_bio_formats_builder(czi, (9, 9)),
        "misplaced": build_bio_formats_builder(png, (9, 9)),
        "'affine'": {"builderType": "affine", "builder": build_bio_formats_builder(png, (2048, 1536))},
    }
    for reason, builder in builders.items():
        use_builder(project, builder)
        with pytest.raises(RefusedError, match=f"{reason}.*{INSTALL_HINT}"):
            read_whole_slide(project, 1)


@pytest.mark.parametrize(
    ("metadata", "fields", "reason"),
    [
        ({"isRGB": False, "channels": [{}] * 5}, {}, "fluorescence"),
        ({"isRGB": False, "pixelType": "UINT16"}, {}, "3 channels of UINT16"),
        ({"sizeZ": 7}, {}, "7 focal planes"),
        ({"name": "a.czi - label image"}, {}, "photograph"),
        ({}, {"providerClassName": OPENSLIDE}, "CZI"),
        ({}, {"uri": "s3://bucket/a.czi"}, "'s3:' address"),
    ],
)
def test_refusal_does_not_suggest_qupath_when_it_cannot_help(project, czi, metadata, fields, reason):
    use_builder(project, build_bio_formats_builder(czi, (9, 9), **metadata) | fields)
    with pytest.raises(RefusedError, match=reason) as refusal:
        read_whole_slide(project, 1)
    assert "paquo" not in str(refusal.value)


def test_qupath_is_given_files_only(project, czi):
    remote = build_bio_formats_builder(czi, (9, 9), "--password", "secret") | {
        "uri": "https://images.invalid/a.czi"
    }
    use_builder(
        project,
        {"builderType": "channels", "builder": build_bio_formats_builder(czi, (9, 9)), "channels": [remote]},
    )
    with pytest.raises(RefusedError, match=r"'channels' entry.*flipped entries$"):
        read_whole_slide(project, 1)


def test_missing_qupath_does_not_remove_an_existing_result(project, czi):
    use_builder(project, build_bio_formats_builder(czi, (9, 9)))
    record = support.build_record()
    origin = record.origin.model_copy(update={"fingerprint": get_fingerprint(project)})
    repository = open_project(project)
    repository.update(
        repository.entry("1"), lambda _: Change("m", record.model_copy(update={"origin": origin}))
    )
    with pytest.raises(FailedError, match=INSTALL_HINT):
        read_whole_slide(project, 1)
    czi.write_bytes(b"ZISRAWFILE of another scan")
    with pytest.raises(RefusedError):
        read_whole_slide(project, 1)


def test_the_fingerprint_follows_every_file_and_the_builder_but_not_a_move(project, czi, tmp_path):
    other = shutil.copy(czi, czi.with_name("b.czi"))

    def compute_fingerprint(*arguments, x=0, directory=czi.parent, **metadata):
        files = [
            build_bio_formats_builder(directory / name, (9, 9), *arguments, **metadata)
            for name in ("a.czi", "b.czi")
        ]
        regions = [{"region": {"x": x}, "resolutions": [{"serverBuilder": file}]} for file in files]
        use_builder(project, {"builderType": "sparse", "path": str(directory), "regions": regions})
        return get_fingerprint(project)

    first = compute_fingerprint()
    assert (
        compute_fingerprint(directory=shutil.copytree(czi.parent, tmp_path / "moved"), name="renamed")
        == first
    )
    fingerprints = {
        first,
        compute_fingerprint(x=1),
        compute_fingerprint("--series", "1"),
        compute_fingerprint(pixelCalibration={}),
    }
    other.write_bytes(b"another scan")
    assert len(fingerprints | {compute_fingerprint()}) == 5
    use_builder(project, build_bio_formats_builder(czi, (9, 9)))
    plain = get_fingerprint(project)
    use_builder(project, build_bio_formats_builder(czi, (9, 9), "--bfOptions", "zeissczi.autostitch=false"))
    assert get_fingerprint(project) != plain


def test_doctor_names_one_fix_for_a_directory_of_missing_slides(project, tmp_path):
    assert diagnose_project(project) == []
    shutil.move(tmp_path / "slides", tmp_path / "elsewhere")
    (finding,) = diagnose_project(project)
    assert finding.level == "problem" and f'--path-map "{finding.subject}=FOLDER"' in finding.detail
    assert diagnose_project(project, path_map=((finding.subject, str(tmp_path / "elsewhere")),)) == []


def test_doctor_reports_overwritten_and_damaged_files_and_changes_nothing(project, tmp_path):
    repository = open_project(project)
    data = support.get_data_path(project, 1).read_bytes()
    for entry_id in (1, 2, 3, 6):
        write_result(repository, entry_id)
    support.get_data_path(project, 1).write_bytes(data)
    support.edit_entry(project, 2, lambda entry: entry.update(metadata={}))
    support.get_data_path(project, 4).with_name("data.qpdata.bkp").touch()
    support.get_data_path(project, 6).write_bytes(data[:500])
    before = support.read_tree(tmp_path)
    expected = [
        "The result of m is missing",
        "The label of m is missing",
        "bkp exists",
        "cut short",
        "[paquo]",
    ]
    reported = diagnose_project(project)
    assert [text in finding.detail for text, finding in zip(expected, reported, strict=True)] == [True] * 5
    assert [finding.level for finding in reported] == ["problem"] * 4 + ["note"]
    assert support.read_tree(tmp_path) == before
