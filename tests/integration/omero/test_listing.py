"""Targets, pixel sizes, labels, revisions and the number of calls."""

import numpy as np
import pytest

pytest.importorskip("omero")

import omero.model
from omero.rtypes import rdouble, rstring

from grading.errors import FailedError, RefusedError, UsageError
from integration.contract import OTHER_SLIDE, SLIDE, build_sample_change, get_predictions
from integration.omero import queries
from integration.omero import repository as omero_repository
from integration.omero.labels import RECORD_NAMESPACE
from tests.integration.omero.lab import build_object
from tests.omero_standin.stores import ArrayPixels

pytestmark = pytest.mark.omero

SMALL_PIXELS = np.zeros((8, 8, 3), np.uint8)


def list_entries(account, object_name, **settings):
    with account.connect(object_name, **settings) as repository:
        return list(repository.entries())


def test_all_target_types_resolve_outside_default_group(site):
    other_group = site.create_group()
    user = site.create_account("owner", site.create_group(), other_group)
    user.group_id = other_group
    project, datasets = user.create_container("Project"), [user.create_container(), user.create_container()]
    first, second, orphan = (user.create_image(name, SMALL_PIXELS) for name in ("first", "second", "loose"))
    for dataset, image in ((0, first), (1, first), (1, second)):
        user.link("Dataset", datasets[dataset], "Image", image)
    for dataset in datasets:
        user.link("Project", project, "Dataset", dataset)
    tag = user.add_tag(orphan, "to grade")
    user.link("Dataset", datasets[0], "TagAnnotation", tag)
    for object_name, expected in {
        f"Image:{second}": ["second"],
        f"Dataset:{datasets[0]}": ["first"],
        f"Project:{project}": ["first", "second"],
        f"Tag:{tag}": ["first", "loose"],
        f"Group:{other_group}": ["first", "second", "loose"],
    }.items():
        assert [entry.name for entry in list_entries(user, object_name)] == expected, object_name
    with user.connect(f"Image:{first}") as repository:
        entry = next(repository.entries())
        repository.open(entry).close()
        repository.update(entry, lambda _: build_sample_change())
        assert len(get_predictions(repository.read(entry))) == 3


def test_missing_or_invisible_target_raises_usage_error(site, owner, lab):
    outsider = site.create_account("outsider", site.create_group())
    for object_name in (f"Dataset:{lab.harness.dataset_id}", f"Group:{owner.group_id}", "Image:999999999"):
        with pytest.raises(UsageError, match="may not see"):
            outsider.connect(object_name)


def test_entries_include_owner_link_and_user_labels(site, owner, lab):
    reviewer, image = site.create_account("reviewer", owner.group_id), lab.harness.ids[SLIDE]
    values = owner.set_values(image, {"review": "accept", "patient": "P1"})
    reviewer.set_values(image, {"review": "no necrosis"})
    reviewer.add_tag(image, "review: accept")
    (entry,) = list_entries(owner, f"Image:{image}", web_url="https://web.invalid/omero/")
    assert (entry.owner, entry.link) == (
        owner.name,
        f"https://web.invalid/omero/webclient/?show=image-{image}",
    )
    assert (entry.metadata, entry.tags) == ({"review": "no necrosis", "patient": "P1"}, ("review: accept",))
    authors = {
        key: authorship.author
        for key, authorship in lab.read().authorship.items()
        if authorship.modified.tzinfo
    }
    assert authors == {"patient": owner.name, "review": reviewer.name, "review: accept": reviewer.name}
    values.setMapValue([omero.model.NamedValue("review", "necrosis")])
    owner.save(values)
    assert lab.read().metadata == lab.entry().metadata == {"review": "necrosis"}


@pytest.mark.parametrize(
    ("size", "spacing_um"),
    [
        ((250, "NANOMETER"), 0.25),
        ((0.0005, "MILLIMETER"), 0.5),
        ((1, "PIXEL"), None),
        ((1, "INCH"), None),
        (None, None),
    ],
)
def test_pixel_size_is_converted_to_micrometres(owner, size, spacing_um):
    image = owner.create_image("slide", SMALL_PIXELS, size)
    with owner.connect(f"Image:{image}") as repository, repository.open(next(repository.entries())) as slide:
        assert (slide.spacing and slide.spacing.y_um) == pytest.approx(spacing_um)


def test_objective_power_gives_nominal_pixel_size(standin, owner):
    image = standin.db.get("Image", owner.create_image("slide", SMALL_PIXELS, None))
    objective = standin.db.insert("Objective", image.owner, image.group, nominalMagnification=rdouble(20))
    settings = standin.db.insert("ObjectiveSettings", image.owner, image.group, objective=objective)
    standin.db.write(image, {"objectiveSettings": settings})
    with (
        owner.connect(f"Image:{image.id}") as repository,
        repository.open(next(repository.entries())) as slide,
    ):
        assert (slide.spacing.x_um, slide.spacing.nominal) == (0.5, True)


def test_changed_pixel_size_changes_fingerprint(owner, lab):
    def read_fingerprint():
        with lab.harness.connect() as repository:
            return repository.fingerprint(next(repository.entries()))

    before = read_fingerprint()
    owner.set_spacing(lab.harness.ids[SLIDE], 500, "NANOMETER")
    assert read_fingerprint() == before
    owner.set_spacing(lab.harness.ids[SLIDE], 0.25, "MICROMETER")
    assert read_fingerprint() != before


def test_listing_omits_label_images_and_keeps_scenes(standin, owner):
    dataset = owner.create_container()
    large = ArrayPixels(np.broadcast_to(np.uint8(0), (9000, 9000, 3)))
    scenes = ["a.svs [0]", "a.czi [Scene #2]", "label study.svs", "b.vsi [20x overview]"]
    for name in scenes:
        standin.add_image(owner.name, name, large, dataset_id=dataset)
    for name in (
        "a.svs [label image]",
        "a.ndpi [macro mask image]",
        "a.czi [thumbnail image]",
        "b.vsi [label]",
    ):
        label = standin.add_image(owner.name, name, ArrayPixels(SMALL_PIXELS), dataset_id=dataset)
    standin.add_image(owner.name, "b.vsi [overview]", large, (3.5, 3.5), dataset)
    assert [entry.name for entry in list_entries(owner, f"Dataset:{dataset}")] == scenes
    with owner.connect(f"Image:{label}") as repository, pytest.raises(RefusedError, match="photograph"):
        repository.open(next(repository.entries()))


def test_call_count_scales_with_pages_not_images(standin, owner, monkeypatch):
    monkeypatch.setattr(queries, "MAX_IDS", 30)
    monkeypatch.setattr(omero_repository, "READ_PAGE_IMAGES", 10)
    dataset = owner.create_container()
    for index in range(40):
        standin.add_image(owner.name, str(index), ArrayPixels(SMALL_PIXELS), dataset_id=dataset)
    with owner.connect(f"Dataset:{dataset}") as repository:
        for entry in repository.entries():
            repository.update(entry, lambda _: build_sample_change())
        standin.calls.clear()
        entries = list(repository.entries())
        assert len({repository.fingerprint(entry) for entry in entries}) == 40
        assert len(standin.calls) <= 1 + 2 * 9
        standin.calls.clear()
        for entry in entries:
            assert len(get_predictions(repository.read(entry))) == 3
            repository.check_writable(entry)
        assert len(standin.calls) <= 4 * 9


def test_damaged_or_deleted_image_does_not_fail_its_page(owner, lab):
    lab.write(build_sample_change())
    record = owner.list_annotations(lab.harness.ids[SLIDE], RECORD_NAMESPACE)[0]
    record.textValue = rstring("<record>{</record>")
    owner.save(record)
    deleted = owner.create_image("deleted", SMALL_PIXELS, dataset_id=lab.harness.dataset_id)
    with lab.harness.connect() as repository:
        entries = {entry.name: entry for entry in repository.entries()}
        owner.delete("Image", deleted)
        with pytest.raises(FailedError, match="damaged"):
            repository.read(entries[SLIDE])
        assert not repository.read(entries[OTHER_SLIDE]).records
        with pytest.raises(FailedError, match="not in OMERO"):
            repository.read(entries["deleted"])


@pytest.mark.parametrize("parent_kind", ["Roi", "Shape", "Folder"])
def test_prediction_with_user_link_counts_as_edited(owner, lab, parent_kind):
    lab.write(build_sample_change())
    roi, revision = owner.get_roi(get_predictions(lab.read())[0]), lab.entry().revision
    if parent_kind == "Folder":
        owner.link("Folder", owner.create_container("Folder"), "Roi", roi.id.val)
    else:
        parent = roi if parent_kind == "Roi" else roi.getShape(0)
        comment = build_object("CommentAnnotation", textValue="See this")
        owner.save(build_object(f"{parent_kind}AnnotationLink", parent=parent.proxy(), child=comment))
    assert lab.entry().revision != revision
    lab.clean()
    assert [(annotation.id, annotation.edited) for annotation in lab.read().annotations] == [
        (f"Roi:{roi.id.val}", True)
    ]
