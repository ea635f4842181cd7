"""What the release stored opens whole and keeps its figures."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import shapely

import slidegrade
from grading.readers import open_slide
from integration.access import Access
from integration.harness import SampleSlide
from integration.server.queue.ledger import Ledger
from integration.targets import connect

FIXTURES = Path(__file__).parent / "version1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
TARGETS = {"directory": "slides", "qupath": "qupath/project.qpproj"}
DELETED_REGION = shapely.box(0, 0, 768, 256)


def assert_release_figures(results, repository_kind):
    actual = {Path(result.slide).stem: json.loads(json.dumps(result.as_dict())) for result in results}
    assert actual.keys() == EXPECTED[repository_kind].keys()
    for name, expected in EXPECTED[repository_kind].items():
        fields = expected.keys() - {"notes"} - ({"reason", "needs_review"} if name == "blurred" else set())
        assert {key: actual[name][key] for key in fields} == {key: expected[key] for key in fields}, name


def read_corrected_slide(target, access):
    with connect(str(target), access) as repository:
        return repository.read(next(entry for entry in repository.entries() if "corrected" in entry.name))


def assert_verdicts_survive_regrading(target, bundle, access):
    results = slidegrade.grade(target, bundle, force=True, access=access)
    reviewed = {Path(result.slide).stem: result.reviewed_fraction for result in results}
    assert (reviewed["corrected"], reviewed["accepted"]) == (0.333333, 0.375)
    annotations = read_corrected_slide(target, access).annotations
    assert len(annotations) == 4
    assert not any(annotation.geometry.intersection(DELETED_REGION).area for annotation in annotations)


def test_bundle_keeps_its_checksum(release_directory):
    bundle = slidegrade.load_bundle(release_directory / "bundle")
    assert bundle.checksum == EXPECTED["directory"]["viable"]["checksum"]


@pytest.mark.parametrize("repository_kind", TARGETS)
def test_results_are_skipped_with_unchanged_figures(release_directory, repository_kind):
    target, bundle = release_directory / TARGETS[repository_kind], release_directory / "bundle"
    for _ in range(2):
        assert_release_figures(slidegrade.grade(target, bundle), repository_kind)
    assert_verdicts_survive_regrading(target, bundle, Access())


@pytest.mark.parametrize("repository_kind", TARGETS)
def test_export_reads_results_that_were_never_rewritten(release_directory, repository_kind):
    rows = slidegrade.export(release_directory / TARGETS[repository_kind]).slides
    fields = ("label", "positive_fraction", "reviewed_label", "reviewed_fraction")
    assert {Path(row["slide"]).stem: [row[key] for key in fields] for row in rows} == {
        name: [expected[key] for key in fields] for name, expected in EXPECTED[repository_kind].items()
    }


def test_ledger_opens_and_a_sweep_skips_its_slides(release_directory):
    state_directory = release_directory / "state"
    state_directory.mkdir(mode=0o700)
    with closing(sqlite3.connect(state_directory / "ledger.sqlite")) as connection:
        dump = (FIXTURES / "ledger.sql").read_text("utf-8")
        connection.executescript(dump.replace("/srv/lab", release_directory.as_posix()))
    with Ledger(state_directory) as ledger:
        assert_release_figures([entry.result for entry in ledger.slides.iterate_entries()], "qupath")
        assert ledger.queue.get_batch(1).counts["skipped"] == 4
    assert_release_figures(slidegrade.sweep(release_directory / "slidegrade.toml"), "qupath")


@pytest.mark.omero
def test_omero_record_is_skipped_with_unchanged_figures(release_directory, owner, monkeypatch):
    import omero.model
    from omero.rtypes import rint

    from integration.omero.images import OmeroImage
    from tests.integration.omero.harness import OmeroHarness
    from tests.integration.omero.lab import build_object

    images = json.loads((FIXTURES / "omero.json").read_bytes())
    # An image's fingerprint covers its pixels id and import time, which a client cannot set.
    monkeypatch.setattr(OmeroImage, "fingerprint", property(lambda image: images[image.name]["fingerprint"]))
    samples = []
    for name in images:
        with open_slide(release_directory / "slides" / f"{name}.tif") as slide:
            samples.append(SampleSlide(name, slide.read(0, 0, 0, slide.width_px, slide.height_px), 1.0))
    harness = OmeroHarness(owner)
    harness.create(samples)
    for name, image in images.items():
        for stored in image["annotations"]:
            annotation = build_object(stored["kind"], **stored["fields"])
            if stored["pairs"]:
                annotation.setMapValue([omero.model.NamedValue(*pair) for pair in stored["pairs"]])
            owner.link("Image", harness.ids[name], stored["kind"], annotation)
        for roi in image["rois"]:
            shapes = []
            for fields in roi["shapes"]:
                converted = {key: rint(value) for key, value in fields.items() if key.endswith("Color")}
                if "strokeWidth" in fields:
                    converted["strokeWidth"] = omero.model.LengthI(fields["strokeWidth"], "PIXEL")
                shapes.append(build_object("Polygon", **fields | converted))
            owner.create_roi(harness.ids[name], *shapes, **roi["fields"])

    target, bundle = owner.format_target(f"Dataset:{harness.dataset_id}"), release_directory / "bundle"
    access = Access(options=(("omero", owner.build_settings()),))
    for _ in range(2):
        assert_release_figures(slidegrade.grade(target, bundle, access=access), "omero")
    assert_verdicts_survive_regrading(target, bundle, access)


@pytest.mark.parametrize("repository_kind", TARGETS)
@pytest.mark.parametrize("has_stored_tiles", [True, False])
def test_an_unsupported_negative_label_needs_review(release_directory, repository_kind, has_stored_tiles):
    for path in () if has_stored_tiles else list(release_directory.rglob("tiles.npz")):
        path.unlink()
    target = release_directory / TARGETS[repository_kind]
    results = {result.slide: result for result in slidegrade.grade(target, release_directory / "bundle")}
    blurred, viable = results["blurred.tif"], results["viable.tif"]
    assert (blurred.status, blurred.needs_review, blurred.excluded_mm2) == ("skipped", True, 0.262144)
    assert blurred.reason.startswith("tissue not classified")
    assert (viable.needs_review, viable.likely_label, viable.excluded_mm2) == (False, "no necrosis", 0)
    labels = {row["patient"]: row["label"] for row in slidegrade.export(target).cases}
    assert (labels["P-blurred"], labels["P-viable"]) == (None, "no necrosis")


def test_deletions_survive_a_rename_and_a_header_edit(release_directory):
    slides, bundle = release_directory / "slides", release_directory / "bundle"
    for suffix in (".tif", ".geojson"):
        (slides / f"corrected{suffix}").rename(slides / f"corrected-2{suffix}")
    with (slides / "accepted.tif").open("ab") as file:
        file.write(b"a rewritten header")
    results = {result.slide: result for result in slidegrade.grade(slides, bundle)}
    assert results["corrected-2.tif"].reviewed_fraction == 0.333333
    assert (results["accepted.tif"].status, results["accepted.tif"].reviewed_label) == ("graded", "necrosis")
