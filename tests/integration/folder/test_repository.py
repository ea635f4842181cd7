import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import shapely
from shapely.geometry import mapping, shape

from grading.errors import FailedError, RefusedError
from integration.access import Access
from integration.contract import (
    OTHER_MODEL,
    SLIDE,
    RepositoryClient,
    build_sample_change,
    build_sample_slides,
    get_predictions,
)
from integration.formats import geojson
from integration.targets import connect
from tests.integration.folder.harness import (
    DirectoryHarness,
    build_feature,
    read_features,
    read_tree,
    write_features,
)

BOX = shapely.box(0, 0, 10, 10)


@pytest.fixture
def lab(tmp_path):
    harness = DirectoryHarness(tmp_path / "slides")
    harness.create(build_sample_slides())
    return RepositoryClient(harness)


@pytest.fixture
def regions(lab):
    lab.write(build_sample_change())
    return lab.harness.regions_file(SLIDE)


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_entries(target, out=None):
    return {entry.name: entry for entry in connect(str(target), Access(out=out)).entries()}


def simulate_qupath_export(features, version):
    """Return `features` as QuPath `version` would export them after an import, according to its type adapters."""
    features = json.loads(json.dumps(features))
    for item in features:
        item["geometry"] = mapping(shape(item["geometry"]).reverse())
        properties = item["properties"]
        properties.update(isLocked=False, measurements={"Area": 1.0})
        if version < (0, 5):
            del properties["metadata"], item["id"]
    return features


def test_thumbnails_and_heat_maps_are_not_listed(tmp_path):
    slides = ["a.tif", "case/b.svs", "project/data/c.svs", "data/1/d.svs"]
    create_files(tmp_path, *slides, "case/result.json", "case/regions.geojson", "project/p.qpproj")
    create_files(tmp_path, "project/data/1/thumbnail.jpg", "slidegrade-results/m/x/heatmap.png")
    create_files(tmp_path, "old/m/a_tif-0123abcd/heatmap.png")
    create_files(tmp_path, "renamed/heatmap.png", "renamed/tiles.csv", "renamed/result.json")
    assert sorted(list_entries(tmp_path)) == sorted(slides)
    assert not list_entries(tmp_path / "renamed")


@pytest.mark.parametrize("out", [None, "out"])
def test_result_directory_is_independent_of_the_target(tmp_path, monkeypatch, out):
    create_files(tmp_path, "x/a é.tif", "x/a_é.tif", "y/a é.tif")
    monkeypatch.chdir(tmp_path)

    def list_result_directories(target):
        repository = connect(target, Access(out=out and tmp_path / out))
        return [repository.get_result_directory(entry, "m") for entry in repository.entries()]

    assert len(set(list_result_directories("."))) == 3
    assert (
        list_result_directories(".")[0]
        == list_result_directories("y/../x/")[0]
        == list_result_directories("x/a é.tif")[0]
    )
    assert list_result_directories(".")[0].parents[1] == tmp_path / (out or "x/slidegrade-results")


def test_results_move_with_their_directory(lab, regions, tmp_path):
    moved = RepositoryClient(DirectoryHarness(Path(shutil.move(lab.harness.directory, tmp_path / "moved"))))
    assert len(get_predictions(moved.read())) == 3


def test_entry_id_outside_the_target_is_refused(lab, tmp_path):
    create_files(tmp_path, "outside.tif")
    for entry_id in ("../outside.tif", str(tmp_path / "outside.tif")):
        with pytest.raises(FailedError, match="not inside"):
            lab.harness.connect().entry(entry_id)


def test_with_out_nothing_is_written_beside_the_slides_and_clean_leaves_no_file(lab, tmp_path):
    lab.harness.out = tmp_path / "out"
    before = sorted(lab.harness.directory.rglob("*")), read_tree(tmp_path)
    lab.write(build_sample_change())
    assert sorted(lab.harness.directory.rglob("*")) == before[0]
    lab.clean()
    assert read_tree(tmp_path) == before[1]


@pytest.mark.parametrize("version", [(0, 3), (0, 7)])
def test_corrections_exported_over_the_regions_file(lab, regions, version):
    edited, _, untouched = simulate_qupath_export(read_features(regions), version)
    edited["properties"]["classification"] = {"name": "Stroma"}
    write_features(regions, [edited, untouched, build_feature(BOX, "Tumor")])
    snapshot = lab.read()
    assert [(a.mark and a.mark.region, a.edited) for a in snapshot.annotations] == [
        ("run1r0", True),
        ("run1r2", False),
        (None, False),
    ]
    assert snapshot.records["model"] == build_sample_change().record
    lab.clean()
    assert [f["properties"]["classification"]["name"] for f in read_features(regions)] == ["Stroma", "Tumor"]
    assert not lab.read().records


def test_export_without_any_prediction_is_not_a_deletion(lab, regions):
    write_features(regions, [build_feature(BOX, "Tumor")])
    assert not lab.read().records


@pytest.mark.parametrize("version", [(0, 3), (0, 7)])
def test_corrections_exported_beside_the_slide(lab, regions, version):
    features = simulate_qupath_export(read_features(regions), version)
    features[0]["geometry"] = mapping(BOX)
    export_path = lab.harness.directory / f"{SLIDE}.geojson"
    write_features(export_path, features)
    content = export_path.read_bytes()
    edited_flags = sorted((a.mark.region, a.edited) for a in lab.read().annotations)
    assert edited_flags == [("run1r0", True), ("run1r1", False), ("run1r2", False)]
    assert "your file" in lab.clean()[0]
    assert not regions.exists() and export_path.read_bytes() == content
    assert [(a.is_prediction, a.removable) for a in lab.read().annotations] == [
        (False, False),
        (True, False),
        (True, False),
    ]


def test_two_models_exported_into_one_file_are_each_cleaned(lab, regions):
    lab.write(build_sample_change(OTHER_MODEL))
    write_features(
        regions, read_features(regions) + read_features(lab.harness.regions_file(SLIDE, OTHER_MODEL))
    )
    assert len(lab.read().annotations) == 6
    lab.clean(OTHER_MODEL)
    assert [a.mark.model for a in lab.read().annotations] == ["model"] * 3


def test_user_content_in_the_regions_file_is_preserved(lab, regions):
    document = json.loads(regions.read_bytes())
    user_features = [build_feature(BOX, "Tumor", note="mine"), build_feature(BOX, objectType="cell")]
    document["features"][0]["properties"]["childObjects"] = user_features
    document["features"][1]["properties"]["comment"] = "too wide"
    regions.write_text(json.dumps({**document, "title": "checked"}))
    lab.write(build_sample_change(run="run2"))
    lab.clean()
    assert json.loads(regions.read_bytes()) == {
        "type": "FeatureCollection",
        "title": "checked",
        "features": json.loads(json.dumps([*user_features, document["features"][1]])),
    }


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-40], "incomplete"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2', 1), "newer slidegrade"),
    ],
)
def test_a_damaged_regions_file_is_never_overwritten(lab, regions, damage, cause):
    regions.write_text(damaged := damage(regions.read_text()))
    assert cause in lab.read().faults[0]
    with pytest.raises(FailedError, match=cause):
        lab.write(build_sample_change(run="run2"))
    lab.write(build_sample_change(OTHER_MODEL))
    assert regions.read_text() == damaged


def test_a_save_between_decision_and_write_is_not_lost(lab, regions):
    def decide(snapshot):
        if len(snapshot.annotations) == 3:
            write_features(regions, [*read_features(regions), build_feature(BOX, "Tumor")])
        return build_sample_change(run="run2")

    lab.harness.connect().update(lab.entry(), decide)
    assert "Tumor" in [annotation.class_name for annotation in lab.read().annotations]


@pytest.mark.parametrize("completed_renames", [0, 1])
def test_interrupted_write_leaves_one_complete_result(lab, regions, monkeypatch, completed_renames):
    replace, renames = Path.replace, iter(range(completed_renames))

    def replace_or_interrupt(source, target):
        if next(renames, None) is None:
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        lab.write(build_sample_change(run="run2"))
    snapshot = lab.read()
    assert snapshot.records["model"].run == f"run{1 + completed_renames}"
    assert [a.mark.run for a in snapshot.annotations] == [f"run{1 + completed_renames}"] * 3


def test_concurrent_writers_leave_one_result(lab):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: lab.write(build_sample_change(run=f"run{index}")), range(4)))
    snapshot = lab.read()
    assert [a.mark.run for a in snapshot.annotations] == [snapshot.records["model"].run] * 3


def test_regions_for_other_repositories_are_marked_locked_and_measured():
    change = build_sample_change()
    features = [geojson.build_prediction_feature(prediction, "model", "run1") for prediction in change.add]
    for (item, annotation), written in zip(geojson.read_features(features, ""), change.add, strict=True):
        assert annotation.is_prediction and annotation.geometry.equals(written.geometry)
        assert item["properties"]["isLocked"]
        assert item["properties"]["measurements"] == [{"name": "Probability", "value": 0.75}]
        assert item["properties"]["classification"]["colorRGB"] & 0xFFFFFF == 0xC81E1E


def test_nearest_table_that_names_a_slide_takes_precedence(tmp_path):
    create_files(tmp_path, "a.tif", "b.tif", "x/a.tif", "x/c.tif")
    rows = f"{tmp_path.name}/a,1\nold/b.tif,2\nx/a,3\nc,4"
    (tmp_path / "Slides.CSV").write_text(f"slide,patient\n{rows}")
    (tmp_path / "x/slides.csv").write_text("slide,patient\na,5")
    patients = {name: entry.metadata.get("patient") for name, entry in list_entries(tmp_path).items()}
    assert patients == {"a.tif": "1", "b.tif": None, "x/a.tif": "5", "x/c.tif": "4"}


def test_a_long_lived_connection_sees_new_files(lab):
    repository = lab.harness.connect()
    entry = next(repository.entries())
    lab.harness.set_metadata(SLIDE, "patient", "P1")
    lab.harness.add_outline(SLIDE, BOX, "Tumor")
    assert repository.entry(entry.id).metadata == {"patient": "P1"} and repository.read(entry).annotations


def test_invalid_table_is_reported_and_the_slide_still_opens(lab, caplog):
    (lab.harness.directory / "slides.csv").write_text("slide,patient\nfirst,a,b")
    assert "line 2" in lab.read().faults[0] and "line 2" in caplog.text
    lab.harness.connect().open(lab.entry()).close()


def test_table_pixel_size_takes_precedence_and_is_never_ignored(lab):
    repository, entry = lab.harness.connect(), lab.entry()
    before = repository.fingerprint(entry)
    lab.harness.set_metadata(SLIDE, "MPP", "0,75")
    with repository.open(entry) as slide:
        assert slide.spacing.x_um == 0.75 and repository.fingerprint(entry) != before
    lab.harness.set_metadata(SLIDE, "MPP", "40x")
    with pytest.raises(RefusedError, match="line 2"):
        repository.open(entry)
    (lab.harness.directory / "slides.csv").write_text("slide,mpp\nfirst,0,75")
    with pytest.raises(FailedError, match="pixel size"):
        repository.open(entry)


def test_dicom_directory_is_one_slide_for_every_target(shared_data, tmp_path):
    (tmp_path / "case").mkdir()
    for name in ("1.dcm", "2.dcm"):
        shutil.copy(shared_data / "scanners/overview-only.dcm", tmp_path / "case" / name)
    write_features(tmp_path / "case.geojson", [build_feature(BOX, "beside")])
    write_features(tmp_path / "case/outlines.geojson", [build_feature(BOX, "inside")])
    assert list_entries(tmp_path) == list_entries(tmp_path / "case") == list_entries(tmp_path / "case/2.dcm")
    repository = connect(str(tmp_path), Access())
    assert [a.class_name for a in repository.read(repository.entry("case")).annotations] == [
        "beside",
        "inside",
    ]
