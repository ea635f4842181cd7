"""End-to-end tests of the CLI against OMERO."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

pytest.importorskip("omero")

from grading.readers import open_slide
from integration.access import Access
from integration.cli import main
from integration.omero.labels import ATTACHMENT_NAMESPACE, RECORD_NAMESPACE, TABLE_NAMESPACE
from integration.targets import connect
from tests.bundles import CLASSES, draw_mosaic, write_bundle
from tests.integration.datasets import cohort
from tests.integration.omero.lab import build_object, format_points
from tests.integration.qupath.support import copy_project, edit_entry, open_project
from tests.omero_standin.server import StandIn
from tests.omero_standin.stores import SlidePixels

pytestmark = pytest.mark.omero

NECROTIC, VIABLE = "NNTTTN NNTTTN TTTTTN", "TTTTTT TTTTTT TTTTTT"


@pytest.fixture
def run_cli(owner, monkeypatch):
    for name, value in {
        "HOST": owner.build_settings().server,
        "USER": owner.name,
        "PASSWORD": owner.password,
    }.items():
        monkeypatch.setenv(f"OMERO_{name}", value)
    write_bundle(Path("model"))
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)


def grade(run_cli, target, arguments=""):
    result = run_cli(f"grade {target} --model model --json {arguments}")
    assert result.stdout, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_grade_review_regrade_and_clean(site, owner, run_cli):
    dataset = owner.create_container()
    image, _ = (
        owner.create_image("slide", draw_mosaic(layout), dataset_id=dataset) for layout in (NECROTIC, VIABLE)
    )
    target = owner.format_target(f"Dataset:{dataset}")
    first = grade(run_cli, target)
    assert [(row["status"], row["label"]) for row in first] == [
        ("graded", "necrosis"),
        ("graded", "no necrosis"),
    ]
    files = {
        file.file.name.val: owner.download(file)
        for file in owner.list_annotations(image, ATTACHMENT_NAMESPACE)
    }
    assert files == {
        f"slidegrade-test-{name}": Path(first[0]["files"], name).read_bytes()
        for name in ("heatmap.png", "report.html")
    }
    assert b"no necrosis" in owner.download(*owner.list_annotations(dataset, TABLE_NAMESPACE, "Dataset"))

    site.create_account("reviewer", owner.group_id).create_roi(
        image, build_object("Label", x=100, y=100, textValue="reject")
    )
    second = grade(run_cli, target)
    assert [row["status"] for row in second] == ["skipped"] * 2
    assert second[0]["reviewed_fraction"] == pytest.approx(3 / 18, abs=1e-3)

    write_bundle(Path("model"), sharpness=500.0)
    assert [row["status"] for row in grade(run_cli, target)] == ["graded"] * 2
    assert run_cli(f"clean {target}").exit_code == 0
    assert not owner.list_annotations(dataset, TABLE_NAMESPACE, "Dataset")
    (link,) = owner.find("select l from ImageAnnotationLink l where l.parent.id = :id", image)
    (tombstone,) = owner.list_annotations(image, RECORD_NAMESPACE)
    assert link.child.id.val == tombstone.id.val and '"is_tombstone":true' in tombstone.textValue.val
    assert len(owner.find("select r from Roi r where r.image.id = :id", image)) == 1


def test_lost_connection_fails_slide_and_next_run_completes_it(standin, owner, run_cli):
    target = owner.format_target(f"Image:{owner.create_image('slide', draw_mosaic(NECROTIC))}")
    for operation, status in (
        ("write", "failed"),
        ("saveArray", "failed"),
        ("submit", "failed"),
        (None, "skipped"),
    ):
        if operation:
            standin.faults.schedule_disconnect(0, operation, after_commit=operation == "saveArray")
        assert [row["status"] for row in grade(run_cli, target)] == [status], operation
    with owner.connect(target.rpartition("/")[2]) as repository:
        snapshot = repository.read(next(repository.entries()))
    assert len(snapshot.annotations) == len(snapshot.records["test"].regions) > 0 and not snapshot.untidy


@pytest.mark.parametrize("name", ["sarcoma/Case-3-A17.tif", "scanners/skin-he.svs"])
def test_real_slide_matches_its_file_in_tiles_and_regions(standin, owner, run_cli, shared_data, name):
    path = Path(shutil.copy(shared_data / name, "."))
    with open_slide(path) as slide:
        image = standin.add_image(
            owner.name, path.name, SlidePixels(slide), (slide.spacing.x_um, slide.spacing.y_um)
        )
        (remote,) = grade(run_cli, owner.format_target(f"Image:{image}"))
    (local,) = grade(run_cli, path)
    assert remote["tiles"] == local["tiles"] > 0 and remote["regions"] == local["regions"] > 0
    assert Path(remote["files"], "tiles.csv").read_text() == Path(local["files"], "tiles.csv").read_text()

    def read_outlines(target):
        with connect(target, Access()) as repository:
            annotations = repository.read(next(repository.entries())).annotations
        return {region.mark.region: region.geometry for region in annotations}

    stored, expected = read_outlines(owner.format_target(f"Image:{image}")), read_outlines(str(path))
    assert stored.keys() == expected.keys() and all(stored[key].equals(expected[key]) for key in expected)


def test_qupath_entry_reads_pixels_from_omero(owner, run_cli, tmp_path):
    image, project = owner.create_image("slide", draw_mosaic(NECROTIC)), copy_project(tmp_path)

    def point_at_omero(entry):
        builder = entry["serverBuilder"]
        builder["uri"] = f"https://web.invalid/webclient/?show=image-{image}"
        builder.pop("metadata", None)
        entry["imageName"] = "remote"

    edit_entry(project, 1, point_at_omero)
    assert grade(run_cli, project, "--name remote")[0]["status"] == "refused"
    (row,) = grade(
        run_cli, project, f"--name remote --omero-server web.invalid={owner.build_settings().server}"
    )
    assert (row["status"], row["label"]) == ("graded", "necrosis")
    with open_project(project) as repository:
        assert "test" in repository.read(repository.entry("1")).records
    assert not owner.find("select r from Roi r where r.image.id = :id", image)


def test_evaluate_uses_user_annotations_as_ground_truth(owner, run_cli):
    dataset = owner.create_container()
    for index, (layout, label) in enumerate(
        [(cohort.POSITIVE, "necrosis"), (cohort.NEGATIVE, "no necrosis")]
    ):
        image = owner.create_image(f"s{index}", draw_mosaic(cohort.POSITIVE), dataset_id=dataset)
        owner.set_values(image, {"Patient": f"p{index}", "label": label})
        for letter in set(layout) & CLASSES.keys():
            owner.create_roi(
                image,
                build_object("Polygon", points=format_points(cohort.build_outline(layout, letter))),
                name=CLASSES[letter],
            )
    target = owner.format_target(f"Dataset:{dataset}")

    def evaluate():
        rows = map(json.loads, run_cli(f"evaluate {target} --model model --json").stdout.splitlines())
        return [(row["true_label"], row["tp"], row["fp"]) for row in rows]

    before = evaluate()
    grade(run_cli, target)
    assert evaluate() == before == [("necrosis", 4, 0), ("no necrosis", 0, 4)]


def test_unreachable_server_reports_connection_error(run_cli, monkeypatch):
    with StandIn() as stopped:
        server = f"{stopped.host}:{stopped.port}"
    monkeypatch.setenv("OMERO_HOST", server)
    result = run_cli(f"grade omero://{server}/Image:1 --model model --json")
    assert (result.exit_code, result.stdout) == (1, "") and "No connection" in result.stderr


def test_train_learns_from_outlines_and_key_values(owner, run_cli):
    pytest.importorskip("torch").set_num_threads(1)
    dataset = owner.create_container()
    for index, layout in enumerate(["NNNTT NNNTT NNNTT NNNTT", cohort.NEGATIVE] * 2):
        image = owner.create_image(f"s{index}", cohort.render_layout(layout, index), dataset_id=dataset)
        owner.set_values(image, {"patient": f"p{index}"})
        for letter in set(layout) & CLASSES.keys():
            owner.create_roi(
                image,
                build_object(
                    "Polygon",
                    points=format_points(cohort.build_outline(layout, letter)),
                    textValue=CLASSES[letter],
                ),
            )
    target = owner.format_target(f"Dataset:{dataset}")
    options = "--stages 1 --tile-px 128 --input-px 32 --folds 2 --no-augment --cache cache"
    trained = run_cli(f"train {target} --recipe necrosis --out trained {options}")
    assert trained.exit_code == 0, trained.output
    rows = map(json.loads, run_cli(f"evaluate {target} --model trained --json").stdout.splitlines())
    assert [(row["tp"], row["fp"]) for row in rows] == [(12, 0), (0, 0)] * 2
