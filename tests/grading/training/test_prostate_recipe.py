import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import shapely

pytest.importorskip("timm")
pytest.importorskip("pnnx")

import torch

from grading.errors import UsageError
from grading.evaluation.metrics import compute_auc
from grading.runtimes.networks.backbone import Backbone, BackboneSpec
from grading.training.calibration import slide_classifier
from grading.training.datasets.augmentation import Style
from grading.training.datasets.dataset import TileSample
from grading.training.export.network_files import convert_linear_to_pointwise
from grading.training.heads import fine_tuning
from grading.training.heads.noisy_label_head import Bag, HeadSettings, fit_head
from grading.training.options import TrainingOptions
from grading.training.recipes.prostate import resolve_settings
from tests import slides
from tests.grading.training.importing.support import run_cli
from tests.integration.datasets.cohort import write_outlines


def make_bags(bag_count, seed):
    """Features: cancer, epithelium, a style that malignant slides share, noise. Outlines are 40% stroma."""
    rng, bags = np.random.default_rng(seed), []
    for index in range(bag_count):
        is_malignant, is_gland = index % 2, np.arange(60) >= 24
        features = rng.normal(0, 0.3, (60, 8))
        features[:, 0] += is_malignant * is_gland
        features[:, 1] += 2 * is_gland
        features[:, 2] += 2 * is_malignant + rng.normal(0, 0.7)
        bags.append(Bag(np.float32(features[None]), np.full(60, bool(is_malignant)), 0.6 * is_gland))
    return bags


def test_head_separates_glands_despite_slide_style():
    def score_head(settings):
        scores = np.concatenate(
            [fit_head(make_bags(20, 0), settings)(bag.views[0]) for bag in make_bags(10, 1)[1::2]]
        )
        return compute_auc(np.tile(np.arange(60) >= 24, 5), scores)

    plain = HeadSettings(slide_penalty=0, stroma_below=-9, dropped_fraction=0, hard_negative_exponent=0)
    assert score_head(plain) < 0.8
    assert score_head(HeadSettings()) > 0.9


def test_overlapping_tiles_never_include_another_class():
    positions = np.argwhere(np.ones((3, 3)))
    labels = np.int64(positions[:, 1] == 2)
    pixels = np.broadcast_to(np.uint8(100 * labels + np.arange(9))[:, None, None, None], (9, 8, 8, 3))
    sample = TileSample(
        [SimpleNamespace(positions=positions, labels=labels, pixels=pixels)],
        [np.arange(9)],
        is_overlapping=True,
    )
    ((crops, crop_labels),) = sample.iterate_batches(9, np.random.default_rng(0))
    assert (crops // 100 == crop_labels[:, None, None, None]).all()
    assert max(len(np.unique(tile)) for tile in crops) == 4


def test_style_is_seeded_and_keeps_the_range():
    images = torch.from_numpy(slides.generate_tissue(64, 64)).permute(2, 0, 1).expand(4, -1, -1, -1) / 255
    first, second = (Style()(images, torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first[0], first[1])
    assert 0 <= first.min() <= first.max() <= 1


def test_the_shallow_network_and_its_head_have_nine_layers():
    backbone = Backbone(BackboneSpec(name="shallow", input_px=100))
    assert sum(isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) for layer in backbone.modules()) == 8


def test_custom_backbone_is_not_truncated():
    settings = resolve_settings(TrainingOptions(backbone="resnet50"))
    assert (settings.stages, settings.depths, settings.fine_tune) == (None, None, False)


@pytest.mark.parametrize(
    "options",
    [{"preset": "rai2022"}, {"stacking": True}, {"epochs": 3}, {"backbone": "shallow", "fine_tune": False}],
)
def test_options_without_effect_are_refused(options):
    with pytest.raises(UsageError):
        resolve_settings(TrainingOptions(**options))


def write_biopsies(directory, seeds):
    """Write synthetic biopsies in which a high density of nuclei represents cancer."""
    directory.mkdir()
    rows = ["slide,patient,label"]
    for seed in seeds:
        label = "malignant" if seed % 2 else "normal"
        pixels = slides.generate_tissue(400, 400, seed=seed, nuclei_per_mm2=12_000 if seed % 2 else 1500)
        slides.write_tiff(directory / f"{seed}.tif", slides.add_glass_margin(pixels, 200))
        write_outlines(directory / f"{seed}.geojson", [(label.title(), shapely.box(200, 200, 600, 600))])
        rows.append(f"{seed}.tif,p{seed},{label}")
    (directory / "slides.csv").write_text("\n".join(rows))
    return str(directory)


def test_duran2021_preset_trains_and_labels_slides(tmp_path, monkeypatch):
    monkeypatch.setattr(slide_classifier, "_SIMULATED_PER_CLASS", 20)
    monkeypatch.setattr(fine_tuning, "FROM_SCRATCH", replace(fine_tuning.FROM_SCRATCH, batch_tiles=8))
    model = str(tmp_path / "model")
    options = "--recipe prostate --preset duran2021 --input-px 32 --folds 2 --epochs 10 --no-augment"
    training = write_biopsies(tmp_path / "training", range(12))
    run_cli("train", training, *options.split(), "--out", model, "--cache", tmp_path / "cache")
    graded = run_cli("grade", write_biopsies(tmp_path / "new", (20, 21)), "--model", model, "--json")
    normal, malignant = sorted(map(json.loads, graded.stdout.splitlines()), key=lambda line: line["slide"])
    assert normal["probability"] < 0.5 < malignant["probability"]
    assert malignant["label"] == "malignant"
    assert normal["reason"].startswith("too little tissue")


def test_pointwise_convolutions_give_the_same_features():
    spec = BackboneSpec(name="convnext_tiny", input_px=32, stages=0, depths=(1, 1, 1, 1))
    backbone, images = Backbone(spec, pretrained=False), torch.rand(2, 3, 32, 32)
    for weight in backbone.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    rewritten = convert_linear_to_pointwise(backbone)
    assert not any(isinstance(layer, torch.nn.Linear) for layer in rewritten.modules())
    assert torch.allclose(rewritten(images), backbone(images), atol=1e-3)
