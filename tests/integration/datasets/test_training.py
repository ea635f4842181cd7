import json
import shutil

import numpy as np
import pytest

from grading.errors import UsageError
from grading.readers.sampling import resize
from grading.runtimes import load_network
from grading.training.datasets.dataset import NOT_POSITIVE, LabelSource
from integration.datasets import LabelRules, TrainingOptions, evaluate
from integration.harness import Edit, SampleSlide
from tests.bundles import write_bundle
from tests.grading.training.importing.support import run_cli
from tests.integration.datasets.cohort import (
    POSITIVE,
    build_outline,
    render_layout,
    write_cohort,
    write_slide,
)
from tests.integration.folder.harness import read_tree
from tests.integration.qupath.test_contract import QuPathHarness

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("unseen"), 4, first=10)


def read_report(trained):
    return json.loads((trained.report_directory / "evaluation.json").read_text())


def assert_runtimes_agree(bundle):
    from grading.runtimes.networks.tile_network import load_tile_network

    manifest = bundle.manifest
    tiles = np.stack([resize(render_layout(letter, 50), (manifest.tiling.input_px,) * 2) for letter in "NTS"])
    images = (tiles / 255 - manifest.preprocessing.mean) / manifest.preprocessing.deviation
    with torch.no_grad():
        logits, _ = load_tile_network(bundle)(torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2))
    assert load_network(bundle)(tiles).probabilities == pytest.approx(logits.softmax(1).numpy(), abs=0.02)


def test_a_trained_model_labels_unseen_slides(trained, unseen):
    result = evaluate(unseen, trained.bundle.folder)
    assert [line["label"] for line in result.slides] == ["necrosis", "no necrosis"] * 2
    assert result.summaries[0]["headline"]["tile_f1"] > 0.9
    assert result.slides[0]["necrosis_percent"] == pytest.approx(100 * 4 / 18, abs=7)
    assert_runtimes_agree(trained.bundle)


def test_the_bundle_names_no_patient_or_path_and_the_report_has_every_slide(trained, cohort):
    text = "".join(
        path.read_text("utf-8") for path in trained.bundle.folder.iterdir() if path.suffix in (".md", ".json")
    )
    assert "s0.tif" not in text and cohort.name not in text and "--stages 0" in text
    assert trained.label_counts.rows[-1] == ("all", 6, 12, 96, 12)
    assert sorted(row["fold"] for row in read_report(trained)["slides"]) == [1, 1, 2, 2, 3, 3]


def test_a_repeated_run_computes_features_only_for_the_new_slide(
    trained, quick_train, cohort, tmp_path, monkeypatch
):
    from grading.training.datasets.workspace import Workspace

    directory, extracted_tiles, images = (
        shutil.copytree(cohort, tmp_path / "more"),
        [],
        Workspace.prepare_images,
    )
    monkeypatch.setattr(
        Workspace,
        images.__name__,
        lambda self, batch, *rest: extracted_tiles.extend(batch) or images(self, batch, *rest),
    )
    (out := tmp_path / "model").mkdir()
    assert quick_train(directory, out=out)[0].bundle.checksum == trained.bundle.checksum
    assert not extracted_tiles
    (out / "notes.txt").write_text("kept")
    write_slide(directory, "new", POSITIVE, 99)
    retrained, _ = quick_train(directory, LabelRules(slide_is_patient=True), out=out)
    assert len(extracted_tiles) == 20 and len(retrained.bundle.manifest.training.slides) == 7
    assert (out / "notes.txt").read_text() == "kept"


def test_corrections_are_training_labels_and_unreviewed_predictions_are_not(quick_train, cohort, tmp_path):
    from grading.inference.prediction import Model
    from integration.jobs.slide_job import GradingOptions, grade_entry

    layout = "NNTTN NNTTN TTTTT NNTTT"
    (tmp_path / "project").mkdir()
    harness = QuPathHarness(tmp_path / "project")
    harness.create([SampleSlide("reviewed", render_layout(layout, 7), 1.0)])
    harness.set_metadata("reviewed", "patient", "reviewed")
    with harness.connect() as repository:
        entry = next(repository.entries())
        grade_entry(repository, entry, Model(write_bundle(tmp_path / "old")), GradingOptions())
        regions = sorted(repository.read(entry).annotations, key=lambda region: region.geometry.bounds)
    harness.edit_prediction("reviewed", regions[0], Edit(geometry=build_outline("NN. NN. N..", "N")))
    harness.delete_prediction("reviewed", regions[1])

    trained, _ = quick_train([cohort, harness.project])
    counts = dict(zip(trained.label_counts.columns, trained.label_counts.rows[-2], strict=True))
    assert counts == {
        **{
            "patient": "reviewed",
            "slides": 1,
            "necrosis": 5,
            "viable tumour": 0,
            "other": 0,
            "any negative": 2,
        },
        **{"of these accepted": 5, "of these rejected": 2, "unlabelled": 13},
    }


def test_outlines_of_necrosis_alone_give_a_two_class_model(quick_train, tmp_path, unseen):
    directory = write_cohort(tmp_path / "cohort", outlined="N")
    trained, progress = quick_train(directory, LabelRules(complete=True))
    assert trained.bundle.manifest.classes == ("necrosis", "other")
    assert (
        "'necrosis' has only 12 tiles" in progress.warnings[0] and "only 3 patients" in progress.warnings[1]
    )
    result = evaluate(unseen, trained.bundle.folder)
    assert result.summaries[0]["headline"]["tile_f1"] > 0.9 and result.slides[0]["necrosis_score"] is None


def test_a_class_from_one_patient_stops_training_and_writes_nothing(quick_train, tmp_path):
    with pytest.raises(UsageError, match="'necrosis' comes only from patient p0"):
        quick_train(write_cohort(tmp_path / "cohort", 2), out=tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["cohort"]


def test_rai2022_preset_stacks_three_heads_on_one_backbone(quick_train, cohort):
    trained, _ = quick_train(
        cohort, preset="rai2022", backbone="resnet18.a1_in1k", epochs=3, tables=True, folds=2
    )
    assert trained.bundle.manifest.network.options["stacked"] == 3
    assert trained.bundle.file("network.param").read_text().count("\nConvolution ") == 1
    rows = read_report(trained)["tables"][0]["rows"]
    assert {row[0] for row in rows} == {"plain", "augmented", "hard negatives", "stacked"}
    assert_runtimes_agree(trained.bundle)


def test_fine_tuning_changes_the_backbone(trained, quick_train, cohort):
    from grading.runtimes.networks.tile_network import load_tile_network

    tuned, _ = quick_train(cohort, fine_tune=True, epochs=2, folds=2)
    before, after = (
        next(load_tile_network(result.bundle).backbone.parameters()) for result in (trained, tuned)
    )
    assert not torch.equal(before, after)
    assert_runtimes_agree(tuned.bundle)


def test_a_network_that_ncnn_cannot_run_is_graded_with_torch(quick_train, cohort, unseen, monkeypatch):
    monkeypatch.setattr("grading.training.export.network_files._MAX_FEATURE_ERROR", -1)
    bundle = quick_train(cohort, folds=2)[0].bundle
    assert bundle.manifest.network.runtime == "torch" and "network.bin" not in bundle.manifest.checksums
    assert evaluate(unseen, bundle.folder).summaries[0]["headline"]["tile_f1"] > 0.9


def test_the_necrosis_recipe_can_add_wide_and_deep(quick_train, cohort, unseen):
    trained, _ = quick_train(cohort, wide_and_deep=True, folds=2)
    assert trained.bundle.manifest.decision.wide_and_deep and trained.bundle.manifest.neighbour_weight == 0
    positive, negative, *_ = (line["probability"] for line in evaluate(unseen, trained.bundle.folder).slides)
    assert positive > negative


@pytest.fixture
def workspace(trained, cache_directory):
    from grading.training.datasets.cache import TrainingCache
    from grading.training.datasets.workspace import Workspace
    from grading.training.progress import Progress

    return Workspace(trained.bundle.manifest, TrainingOptions(), TrainingCache(cache_directory), Progress())


@pytest.fixture
def slides(workspace, cohort, cache_directory):
    from grading.training.datasets.cache import TrainingCache
    from grading.training.datasets.tiles import load_tiles
    from integration.access import Access
    from integration.datasets.cohort import open_cohort
    from integration.targets import Selection

    with open_cohort(cohort, Access(), Selection(), LabelRules(), workspace.progress) as opened_cohort:
        dataset = opened_cohort.load_dataset(workspace.manifest, for_training=True)
        return [
            load_tiles(slide, workspace.manifest, TrainingCache(cache_directory)) for slide in dataset.slides
        ]


def test_the_sample_has_every_positive_and_rejected_tile(workspace, slides):
    from grading.training.recipes.necrosis_variants import sample_tiles

    tiles = slides[0]
    tiles.labels[-3:], tiles.origins[-3:] = NOT_POSITIVE, LabelSource.REJECTED
    labels = sample_tiles([tiles], 2, workspace).labels
    assert [(labels == 0).sum(), (labels == NOT_POSITIVE).sum(), (labels > 0).sum()] == [4, 3, 2]


def test_mining_adds_the_false_positives_that_were_not_sampled(workspace, slides, monkeypatch):
    from dataclasses import replace

    from grading.runtimes.networks.backbone import Backbone, BackboneSpec
    from grading.training.recipes import necrosis_settings, necrosis_variants

    slides[0].labels[slides[0].labels == 0] = 2  # mislabel necrosis as negative, to cause false positives
    sizes, solve = [], necrosis_variants.fit_logistic
    monkeypatch.setattr(
        necrosis_variants,
        "fit_logistic",
        lambda rows, **rest: sizes.append(len(rows.labels)) or solve(rows, **rest),
    )
    settings = replace(necrosis_settings.NecrosisSettings(), negatives_per_slide=3)
    backbone = Backbone(BackboneSpec(name=settings.backbone, input_px=48, stages=0, deviation=True))
    necrosis_variants.HeadFitter(backbone, settings, workspace).fit_heads(slides, slides)
    assert sizes[0] == 8 + 6 * 3 and sizes[0] < sizes[1] <= sizes[0] + 4


def test_a_fold_is_graded_without_its_own_labels(workspace, slides, monkeypatch):
    from grading.training.calibration.cross_validation import CrossValidation
    from grading.training.recipes.necrosis import NecrosisRecipe

    def evaluate_first_slide():
        recipe = NecrosisRecipe(TrainingOptions(stages=0, tile_px=128, input_px=48))
        return CrossValidation(slides, recipe, workspace).build_evaluation().slides[0]

    before = evaluate_first_slide()
    slides[0].labels[:] = slides[0].labels[::-1].copy()
    after = evaluate_first_slide()
    assert np.array_equal(before.tiles.probabilities, after.tiles.probabilities)
    assert before.tiles.threshold == after.tiles.threshold


def test_training_set_without_negative_tiles_is_a_usage_error(workspace, slides):
    from grading.training.calibration.cross_validation import CrossValidation
    from grading.training.recipes.necrosis import NecrosisRecipe

    for tiles in slides:
        tiles.labels[:] = 0
    with pytest.raises(UsageError, match="negative tiles fell into one fold"):
        CrossValidation(slides, NecrosisRecipe(workspace.options), workspace)


def test_not_positive_label_accepts_any_negative_class(workspace):
    from grading.training.heads.fine_tuning import BalancedLoss

    loss = BalancedLoss(np.array([0, 1, 2, NOT_POSITIVE]), workspace.manifest, torch.device("cpu"))
    values = [float(loss(logits[None], torch.tensor([NOT_POSITIVE]))) for logits in 20 * torch.eye(3)]
    assert values[0] > 10 and values[1:] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backbone", "no_such_net"], "no_such_net cannot be built"),
        (["--backbone", "shallow", "--no-fine-tune"], "cannot be frozen"),
        (["--preset", "other"], "only rai2022"),
        (["--epochs", "3"], "--epochs needs --fine-tune"),
        (["--class", "a=b"], "must be one of necrosis"),
        (["--pattern", "(x"], "not a regular expression"),
        (["--device", "abacus"], "'abacus' cannot be used"),
        (["--model-name", "a.b"], "cannot name a model"),
        (["--name", "nothing"], "No slide matches"),
    ],
)
def test_invalid_argument_is_named_in_the_error(cohort, tmp_path, cache_directory, arguments, message):
    command = ("train", cohort, "--recipe", "necrosis", "--out", tmp_path / "m", "--cache", cache_directory)
    assert message in run_cli(*command, "--tile-px", 128, *arguments, status=2).stderr


def test_slide_directory_is_refused_as_output(quick_train, cohort):
    before = read_tree(cohort)
    with pytest.raises(UsageError, match="something other than a model"):
        quick_train(cohort, out=cohort)
    assert read_tree(cohort) == before


def test_texture_is_the_root_of_the_covariance_and_survives_export(workspace, tmp_path):
    from grading.runtimes.networks.backbone import Backbone, BackboneSpec
    from grading.runtimes.networks.tile_network import LinearHead, TileNetwork
    from grading.training.export.network_files import export_ncnn

    backbone = Backbone(
        BackboneSpec(name="resnet18", input_px=48, stages=1, maximum=True, texture=True), False
    )
    maps = torch.randn(1, 4, 20, 20, generator=torch.Generator().manual_seed(0)).cumsum(1)
    values, vectors = torch.linalg.eigh(maps.flatten(2)[0].cov(correction=0))
    root = vectors @ values.sqrt().diag() @ vectors.T
    assert backbone._pool_covariance(maps)[0].numpy() == pytest.approx(
        root[*torch.triu_indices(4, 4)].numpy(), abs=0.01
    )
    tiles = resize(render_layout("T", 0), (48, 48))[None]
    export_ncnn(
        TileNetwork(backbone, LinearHead(backbone.feature_count, 3)), workspace.manifest, tiles, tmp_path
    )
    assert "MatMul" in (tmp_path / "network.param").read_text()
