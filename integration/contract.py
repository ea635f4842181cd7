"""The tests that every repository passes. Needs pytest.

Subclass `RepositoryContract` under a name that starts with `Test`, and give it a fixture `harness` that
returns an `integration.harness.Harness`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import PurePosixPath

import numpy as np
import pytest
import shapely

from grading.errors import SlidegradeError
from grading.scoring.figures import SlideMeasurements
from grading.scoring.tile_map import TileClassification
from grading.slide import Spacing
from grading.tissue.tiling import Grid
from integration.harness import Edit, Harness, SampleSlide
from integration.record import LabelSchema, Provenance, RunRecord, pack_classification
from integration.repository import (
    Annotation,
    Change,
    Entry,
    Prediction,
    Repository,
    Snapshot,
    key_prefix,
    tag_prefix,
)

# The other slide must be left alone. One model's name starts with the other's.
SLIDE, OTHER_SLIDE = "first", "second é"
MODEL, OTHER_MODEL = "model", "model-2"

OUTLINE = shapely.Polygon([(20.5, 150), (90, 160.25), (40, 220)])
_RING = shapely.box(10, 10, 110, 110).difference(shapely.box(30, 30, 90, 90))
_SHAPES = (
    shapely.box(200, 20, 260, 70),
    _RING,
    shapely.MultiPolygon([shapely.box(x, 130, x + 20, 150) for x in (200, 240)]),
)
_EDITS = {
    "geometry": Edit(geometry=shapely.box(200, 20, 261, 70)),
    "class_name": Edit(class_name="Stroma"),
    "name": Edit(name="checked"),
    "description": Edit(description="Looks like an artefact"),
}


def build_sample_slides() -> list[SampleSlide]:
    pixels = np.random.default_rng(0).integers(0, 256, (2, 256, 384, 3), dtype=np.uint8)
    return [SampleSlide(SLIDE, pixels[0], 0.5), SampleSlide(OTHER_SLIDE, pixels[1], 0.25)]


def build_sample_change(model: str = MODEL, run: str = "run1", label: str = "necrosis") -> Change:
    """Return a result with three regions: a box, a ring and a multipolygon."""
    regions = tuple(
        Prediction(f"{run}r{index}", shape, "Nécrose (predicted)", (200, 30, 30), {"Probability": 0.75})
        for index, shape in enumerate(_SHAPES)
    )
    grid = Grid(384, 256, 64.0, Spacing(0.5, 0.5))
    record = RunRecord(
        model=model,
        run=run,
        version="1.0",
        time=datetime(2020, 1, 2, 3, 4, int(run[-1]), tzinfo=UTC),
        origin=Provenance(
            key=f"key-{run}",
            fingerprint="fingerprint",
            grid=grid,
            checksum="0123abcd",
            settings={"threshold": 0.5, "within": None, "note": "<b> & 'é' 🔬"},
        ),
        vocabulary=LabelSchema(
            region_class="Nécrose", positive_label="necrosis", negative_label="no necrosis"
        ),
        probability=0.75,
        tissue_mm2=1.5,
        tiles=6,
        figures=SlideMeasurements(label=label, positive_fraction=0.25, positive_mm2=0.375),
        packed_calls=pack_classification(
            TileClassification(grid, grid.compute_areas_mm2(), np.ones(grid.shape, bool), None)
        ),
        regions={region.id: region.geometry for region in regions},
    )
    metadata = {f"{key_prefix(model)}label": label, f"{key_prefix(model)}{run}": "<b> & 'é'"}
    return Change(model, record, add=regions, metadata=metadata, tag=f"{tag_prefix(model)}predicted: {label}")


def get_predictions(snapshot: Snapshot, model: str = MODEL) -> list[Annotation]:
    """Return the unedited predictions of `model`, in the order in which `build_sample_change` adds them."""
    annotation = [
        (a.mark.region, a) for a in snapshot.annotations if a.mark and a.mark.model == model and not a.edited
    ]
    return [annotation for _, annotation in sorted(annotation, key=lambda pair: pair[0])]


def _get_content(snapshot: Snapshot, *, with_predictions: bool = True) -> object:
    shapes = sorted(
        (a.geometry.normalize().wkt, str(a.class_name), str(a.name), str(a.mark), a.edited)
        for a in snapshot.annotations
        if with_predictions or not a.is_prediction
    )
    return (
        (shapes, dict(snapshot.records), dict(snapshot.metadata), sorted(snapshot.tags))
        if with_predictions
        else shapes
    )


@dataclass(frozen=True)
class RepositoryClient:
    """Runs each step on a new connection, so that no cached state can make a test pass."""

    harness: Harness

    def entry(self, slide: str = SLIDE) -> Entry:
        with self.harness.connect() as repository:
            return _find_entry(repository, slide)

    def read(self, slide: str = SLIDE) -> Snapshot:
        with self.harness.connect() as repository:
            return repository.read(_find_entry(repository, slide))

    def write(self, change: Change, slide: str = SLIDE) -> Sequence[str]:
        """Apply `change` in place of the model's unedited predictions, as the slide job does."""

        def decide(snapshot: Snapshot) -> Change:
            return replace(
                change, remove=tuple(annotation.id for annotation in get_predictions(snapshot, change.model))
            )

        with self.harness.connect() as repository:
            return repository.update(_find_entry(repository, slide), decide)

    def clean(self, model: str = MODEL) -> Sequence[str]:
        return self.write(Change(model, None))


def _find_entry(repository: Repository, slide: str) -> Entry:
    (entry,) = (entry for entry in repository.entries() if PurePosixPath(entry.name).stem == slide)
    return entry


def _assert_holds(snapshot: Snapshot, change: Change) -> None:
    """Assert that `snapshot` has exactly this result of `change.model`."""
    annotation = get_predictions(snapshot, change.model)
    assert len(annotation) == len(change.add), f"{len(annotation)} predictions, expected {len(change.add)}"
    for stored, written in zip(annotation, change.add, strict=True):
        assert stored.mark and change.record
        assert (stored.mark.run, stored.mark.region) == (change.record.run, written.id), stored.mark
        assert stored.geometry.is_valid and stored.geometry.equals(written.geometry), stored.geometry
        assert stored.class_name == written.class_name, stored.class_name
        assert stored.removable
    assert snapshot.records.get(change.model) == change.record, snapshot.records
    model_metadata = {
        key: value for key, value in snapshot.metadata.items() if key.startswith(key_prefix(change.model))
    }
    assert model_metadata == change.metadata, model_metadata
    tags = [tag for tag in snapshot.tags if tag.startswith(tag_prefix(change.model))]
    assert tags == ([change.tag] if change.tag else []), tags
    assert not snapshot.untidy and not snapshot.faults, snapshot


class RepositoryContract:
    """The contract tests. A subclass provides the fixture `harness`."""

    @pytest.fixture
    def lab(self, harness: Harness) -> RepositoryClient:
        harness.create(build_sample_slides())
        return RepositoryClient(harness)

    def test_lists_each_slide_once_and_finds_it_again(self, lab: RepositoryClient) -> None:
        with lab.harness.connect() as repository:
            entries = list(repository.entries())
        assert sorted(PurePosixPath(entry.name).stem for entry in entries) == [SLIDE, OTHER_SLIDE], entries
        assert len({entry.id for entry in entries}) == len({entry.uri for entry in entries}) == 2, entries
        with lab.harness.connect() as repository:
            assert [repository.entry(entry.id) for entry in entries] == entries
            assert list(repository.entries()) == entries
            assert (
                len({repository.get_result_directory(e, m) for e in entries for m in (MODEL, OTHER_MODEL)})
                == 4
            )
            with pytest.raises(SlidegradeError):
                repository.entry("987654321")

    def test_gives_the_pixels_and_their_size(self, lab: RepositoryClient) -> None:
        with lab.harness.connect() as repository:
            for sample in build_sample_slides():
                with (
                    repository.open(_find_entry(repository, sample.name)) as slide,
                    ThreadPoolExecutor(3) as pool,
                ):
                    assert (slide.height_px, slide.width_px) == sample.pixels.shape[:2], slide.levels
                    assert slide.spacing
                    assert (slide.spacing.x_um, slide.spacing.y_um) == pytest.approx((sample.spacing_um,) * 2)
                    reads = {x: pool.submit(slide.read, 0, x, 100, 150, 156) for x in (0, 101, 234)}
                    for x, read in reads.items():
                        np.testing.assert_array_equal(read.result(), sample.pixels[100:, x : x + 150])

    def test_fingerprint_follows_only_the_pixels(self, lab: RepositoryClient) -> None:
        def read_fingerprints() -> list[str]:
            with lab.harness.connect() as repository:
                return [repository.fingerprint(entry) for entry in repository.entries()]

        before = read_fingerprints()
        lab.write(build_sample_change())
        lab.harness.add_outline(SLIDE, OUTLINE, "Tumor")
        lab.harness.set_metadata(SLIDE, "patient", "P1")
        assert read_fingerprints() == before and len(set(before)) == 2, before

    def test_reads_what_a_person_made(self, lab: RepositoryClient) -> None:
        lab.harness.add_outline(SLIDE, OUTLINE, "Tumeur é")
        lab.harness.set_metadata(SLIDE, "patient", "P 1é")
        snapshot = lab.read()
        (outline,) = snapshot.annotations
        assert outline.geometry.equals(OUTLINE) and outline.class_name == "Tumeur é", outline
        assert outline.mark is None and not outline.edited, outline
        assert snapshot.metadata["patient"] == lab.entry().metadata["patient"] == "P 1é"
        other = lab.read(OTHER_SLIDE)
        assert not other.annotations and "patient" not in other.metadata, other

    def test_a_result_comes_back_with_where_it_came_from(self, lab: RepositoryClient) -> None:
        change, other = build_sample_change(), _get_content(lab.read(OTHER_SLIDE))
        with lab.harness.connect() as repository:
            repository.check_writable(_find_entry(repository, SLIDE))
        assert not lab.write(change)
        snapshot, entry = lab.read(), lab.entry()
        _assert_holds(snapshot, change)
        assert len({annotation.id for annotation in snapshot.annotations}) == len(snapshot.annotations) == 3
        assert (dict(entry.metadata), set(entry.tags)) == (dict(snapshot.metadata), set(snapshot.tags)), entry
        assert _get_content(lab.read(OTHER_SLIDE)) == other

    def test_a_new_result_replaces_the_old_one(self, lab: RepositoryClient) -> None:
        lab.write(build_sample_change())
        newer = build_sample_change(run="run2", label="no necrosis")
        lab.write(newer)
        _assert_holds(lab.read(), newer)
        assert newer.record
        empty = replace(newer, add=(), record=newer.record.model_copy(update={"regions": {}}))
        lab.write(empty)
        _assert_holds(lab.read(), empty)

    def test_models_coexist(self, lab: RepositoryClient) -> None:
        first, second = build_sample_change(), build_sample_change(OTHER_MODEL)
        lab.write(first)
        lab.write(second)
        snapshot = lab.read()
        _assert_holds(snapshot, first)
        _assert_holds(snapshot, second)
        lab.clean()
        snapshot = lab.read()
        _assert_holds(snapshot, Change(MODEL, None))
        _assert_holds(snapshot, second)

    def test_clean_leaves_all_that_people_made_before_and_after(self, lab: RepositoryClient) -> None:
        lab.harness.add_outline(SLIDE, OUTLINE, "Tumor")
        lab.harness.set_metadata(SLIDE, "patient", "P1")
        lab.write(build_sample_change())
        # With the very shape and class of a prediction.
        lab.harness.add_outline(SLIDE, _SHAPES[0], build_sample_change().add[0].class_name)
        lab.harness.set_metadata(SLIDE, "slidegrade opinion", "unsure")
        user_annotations = _get_content(lab.read(), with_predictions=False)
        lab.write(build_sample_change(run="run2"))
        for _ in range(2):
            lab.clean()
            snapshot = lab.read()
            _assert_holds(snapshot, Change(MODEL, None))
            assert (
                len(snapshot.annotations) == 2
                and _get_content(snapshot, with_predictions=False) == user_annotations
            ), snapshot
            assert (snapshot.metadata["patient"], snapshot.metadata["slidegrade opinion"]) == ("P1", "unsure")

    @pytest.mark.parametrize("kind", _EDITS)
    def test_an_edited_prediction_is_the_persons(self, lab: RepositoryClient, kind: str) -> None:
        if kind not in lab.harness.editable:
            pytest.skip(f"This repository has no {kind} to edit")
        lab.write(build_sample_change())
        original = get_predictions(lab.read())[0]
        lab.harness.edit_prediction(SLIDE, original, _EDITS[kind])
        snapshot = lab.read()
        user_annotations = [annotation for annotation in snapshot.annotations if not annotation.is_prediction]
        assert len(user_annotations) == 1, f"Editing the {kind} must make that prediction the person's"
        edited = user_annotations[0]
        assert edited.edited and edited.mark == original.mark, edited
        assert edited.geometry.equals(_EDITS[kind].geometry or original.geometry), edited
        assert kind != "class_name" or edited.class_name == _EDITS[kind].class_name, edited
        assert len(get_predictions(snapshot)) == 2
        lab.write(build_sample_change(run="run2"))
        lab.clean()
        after = lab.read()
        assert len(after.annotations) == 1 and _get_content(after, with_predictions=False) == _get_content(
            snapshot, with_predictions=False
        )

    def test_a_deleted_region_is_missing_beside_its_record(self, lab: RepositoryClient) -> None:
        change = build_sample_change()
        lab.write(change)
        lab.harness.delete_prediction(SLIDE, get_predictions(lab.read())[0])
        _assert_holds(lab.read(), replace(change, add=change.add[1:]))
        # Storing the record again neither brings it back nor takes the others away.
        with lab.harness.connect() as repository:
            repository.update(_find_entry(repository, SLIDE), lambda _: replace(change, add=()))
        _assert_holds(lab.read(), replace(change, add=change.add[1:]))

    def test_update_decides_on_the_slide_as_it_is_now(self, lab: RepositoryClient) -> None:
        lab.write(build_sample_change())
        seen: list[Snapshot] = []
        with lab.harness.connect() as repository:
            entry = _find_entry(repository, SLIDE)
            original = get_predictions(repository.read(entry))[0]
            lab.harness.edit_prediction(SLIDE, original, _EDITS["geometry"])
            lab.harness.add_outline(SLIDE, OUTLINE, "Tumor")
            before = lab.entry().revision
            repository.update(entry, seen.append)
        assert _get_content(seen[-1]) == _get_content(lab.read())
        assert len(seen[-1].annotations) == 4 and len(get_predictions(seen[-1])) == 2, seen[-1]
        assert lab.entry().revision == before, "Deciding on no change must write nothing"

    def test_revision_moves_with_every_change(self, lab: RepositoryClient) -> None:
        steps: dict[str, Callable[[], object]] = {
            "an outline": lambda: lab.harness.add_outline(SLIDE, OUTLINE, "Tumor"),
            "metadata": lambda: lab.harness.set_metadata(SLIDE, "patient", "P1"),
            "a result": lambda: lab.write(build_sample_change()),
            "an edit": lambda: lab.harness.edit_prediction(
                SLIDE, get_predictions(lab.read())[0], _EDITS["geometry"]
            ),
            "a deletion": lambda: lab.harness.delete_prediction(SLIDE, get_predictions(lab.read())[0]),
            "clean": lab.clean,
        }
        other, revision = lab.entry(OTHER_SLIDE).revision, lab.entry().revision
        for name, step in steps.items():
            step()
            earlier, revision = revision, lab.entry().revision
            assert revision != earlier, f"The revision did not change with {name}"
        assert lab.entry(OTHER_SLIDE).revision == other, "Work on one slide changed another's revision"
