import json
import warnings

import pytest

from grading.bundles.bundle import load_bundle
from tests.grading.training.importing.support import (
    MEAN,
    STD,
    assert_same_probabilities,
    build_small_cnn,
    build_small_resnet,
    copy_torchscript,
    grade_tiles,
    load_fixture_network,
    make_varied_tissue,
    predict_like_wsinfer,
    run_cli,
    write_wsinfer,
)

torch = pytest.importorskip("torch")
pytest.importorskip("timm")
pytest.importorskip("pnnx")
from safetensors.torch import save_file  # noqa: E402

INPUT_OPTIONS = ("--spacing-um", 1, "--tile-px", 96, "--mean", *MEAN, "--std", *STD)


def get_import_error(source, *options):
    out = source.parent / "out"
    message = run_cli("models", "import", source, "--out", out, *options, status=2).stderr
    assert not out.exists() and not list(source.parent.glob(".slidegrade-*"))
    return " ".join(message.split())


@pytest.mark.parametrize(
    ("outputs", "patch_px", "scan_um"), [(2, 96, 1.0), (1, 40, 1.0), (2, 40, 0.5), (2, 96, 0.75)]
)
def test_wsinfer_import_matches_wsinfer_probabilities(tmp_path, outputs, patch_px, scan_um):
    network = load_fixture_network(outputs)
    source = write_wsinfer(tmp_path / "source", ("other", "tumour")[-outputs:], patch_px=patch_px)
    copy_torchscript(f"scripted_{outputs}", source / "torchscript_model.pt")
    (source / "README.md").write_text("---\nlicense: cc-by-4.0\n---\n")
    run_cli("models", "import", source, "--out", tmp_path / "model")

    pixels = make_varied_tissue(round(4 * patch_px / scan_um), scan_um)
    tiles, actual = grade_tiles(tmp_path, tmp_path / "model", pixels, scan_um)
    assert_same_probabilities(actual, predict_like_wsinfer(network, tiles)[:, -1])
    manifest = load_bundle(tmp_path / "model").manifest
    assert (manifest.positive_classes, manifest.licence) == (("tumour",), "cc-by-4.0")
    assert manifest.decision.review_low < 0.5 < manifest.decision.review_high
    assert set(manifest.checksums) == {"network.param", "network.bin"}


def test_safetensors_are_preferred_and_positive_classes_are_summed(tmp_path):
    network = build_small_resnet(3)
    source = write_wsinfer(tmp_path / "source", ("grade3", "grade4or5", "benign"), "test_resnet")
    save_file(network.state_dict(), source / "model.safetensors")
    (source / "torchscript_model.pt").write_bytes(b"never opened")
    assert "--positive. The model has grade3, grade4or5, benign" in get_import_error(source)
    assert "no class 'grade5'" in get_import_error(source, "--positive", "grade5")

    run_cli("models", "import", source, "--out", tmp_path / "model", "--positive", "Grade3, grade4or5")
    tiles, actual = grade_tiles(tmp_path, tmp_path / "model", make_varied_tissue(384), 1.0)
    assert_same_probabilities(actual, predict_like_wsinfer(network, tiles)[:, :2].sum(axis=1))


def test_a_timm_classifier_needs_its_spacing_and_keeps_its_filter(tmp_path):
    network, source = build_small_resnet(), tmp_path / "source"
    source.mkdir()
    pretrained_config = {"input_size": [3, 48, 48], "interpolation": "bicubic", "mean": MEAN, "std": STD}
    config = {
        "architecture": "test_resnet",
        "label_names": ["stroma", "tumour"],
        "pretrained_cfg": pretrained_config,
    }
    (source / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert "--spacing-um" in get_import_error(source)
    assert "Pickles" in get_import_error(source, "--spacing-um", 1)
    save_file(network.state_dict(), source / "model.safetensors")

    run_cli("models", "import", source, "--out", tmp_path / "model", "--spacing-um", 1, "--tile-px", 96)
    tiles, actual = grade_tiles(tmp_path, tmp_path / "model", make_varied_tissue(384), 1.0)
    assert_same_probabilities(actual, predict_like_wsinfer(network, tiles, interpolation=3)[:, 1])

    (source / "config.json").write_text(json.dumps(config | {"model_args": {"checkpoint_path": "other.pth"}}))
    assert "other weights" in get_import_error(source, "--spacing-um", 1)


class ChannelsLast(torch.nn.Module):
    def forward(self, images):
        return images.permute(0, 3, 1, 2)


def save_onnx(network, shape, path):
    pytest.importorskip("onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            torch.zeros(shape),
            path,
            dynamo=False,
            input_names=["x"],
            dynamic_axes={"x": {0: "n"}},
        )
    return path


@pytest.mark.parametrize(
    ("outputs", "last", "is_channels_last"),
    [(2, torch.nn.Identity(), False), (2, torch.nn.Softmax(1), True), (1, torch.nn.Sigmoid(), False)],
)
def test_onnx_import_matches_source_probabilities(tmp_path, outputs, last, is_channels_last):
    network = build_small_cnn(outputs)
    model = torch.nn.Sequential(ChannelsLast() if is_channels_last else torch.nn.Identity(), network, last)
    source = save_onnx(model, (1, 48, 48, 3) if is_channels_last else (1, 3, 48, 48), tmp_path / "model.onnx")
    assert "--normalisation" in get_import_error(source, "--spacing-um", 1)

    run_cli("models", "import", source, "--out", tmp_path / "model", *INPUT_OPTIONS)
    tiles, actual = grade_tiles(tmp_path, tmp_path / "model", make_varied_tissue(384), 1.0)
    assert_same_probabilities(actual, predict_like_wsinfer(network, tiles)[:, -1])


def test_torchscript_sigmoid_is_not_applied_twice(tmp_path):
    network = load_fixture_network(1)
    source = copy_torchscript("traced_sigmoid", tmp_path / "model.pt")
    run_cli("models", "import", source, "--out", tmp_path / "model", *INPUT_OPTIONS, "--input-px", 48)
    tiles, actual = grade_tiles(tmp_path, tmp_path / "model", make_varied_tissue(384), 1.0)
    assert_same_probabilities(actual, predict_like_wsinfer(network, tiles)[:, 0])


def test_multi_label_network_is_refused(tmp_path):
    source = save_onnx(
        torch.nn.Sequential(build_small_cnn(), torch.nn.Sigmoid()), (1, 3, 48, 48), tmp_path / "m.onnx"
    )
    assert "sigmoid for each class" in get_import_error(source, *INPUT_OPTIONS)


def test_inaccurate_conversion_is_refused(tmp_path, monkeypatch):
    from grading.training.importing import torchscript

    def convert_incorrectly(source, input_px, directory, convert=torchscript.convert_to_ncnn):
        convert(source, input_px, directory)
        graph = directory / "network.param"
        graph.write_text(graph.read_text().replace(" 9=1", "", 1))  # drops a ReLU

    monkeypatch.setattr(torchscript, torchscript.convert_to_ncnn.__name__, convert_incorrectly)
    assert "probabilities differ" in get_import_error(
        copy_torchscript("scripted_2", tmp_path / "model.pt"), *INPUT_OPTIONS
    )


@pytest.mark.parametrize(
    ("name", "cause"), [("writes_in_forward", "aten::save"), ("writes_on_load", "__setstate__")]
)
def test_torchscript_with_side_effects_is_refused(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in get_import_error(copy_torchscript(name, tmp_path / "model.pt"), *INPUT_OPTIONS)
    assert not (tmp_path / "written").exists()


def test_pickles_are_not_opened(tmp_path):
    torch.save(build_small_cnn(), tmp_path / "model.pth")
    assert "is a pickle" in get_import_error(tmp_path / "model.pth", *INPUT_OPTIONS)


@pytest.mark.parametrize(
    ("fields", "weights", "cause"),
    [
        ({}, None, "neither model.safetensors nor torchscript_model.pt"),
        ({}, b"version https://git-lfs", "is damaged or is not TorchScript"),
        ({"transform": [{"name": "CenterCrop"}]}, None, "transform.0.name"),
        ({"class_names": ["cancer", "Normal"]}, "script", "'Normal', would be the positive one"),
        ({"spacing_um_px": "half"}, None, "spacing_um_px"),
        ({"class_names": ["a", "b", "c"]}, "script", "has 2 classes, but 3 are named"),
    ],
)
def test_invalid_wsinfer_directory_error_names_the_cause(tmp_path, fields, weights, cause):
    source = write_wsinfer(tmp_path / "source", **fields)
    if weights == "script":
        copy_torchscript("scripted_2", source / "torchscript_model.pt")
    elif weights:
        (source / "torchscript_model.pt").write_bytes(weights)
    assert cause in get_import_error(source)


@pytest.mark.parametrize(
    ("name", "cause"), [("config.json", "transformers library"), ("saved_model.pb", "SavedModel")]
)
def test_unsupported_library_is_named_in_the_error(tmp_path, name, cause):
    (source := tmp_path / "source").mkdir()
    (source / name).write_text('{"architectures": ["ViTForImageClassification"], "model_type": "vit"}')
    assert cause in get_import_error(source)


def test_a_mistyped_path_is_not_looked_up_on_hugging_face(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", pytest.fail)
    (tmp_path / "models").mkdir()
    assert "There is no" in run_cli("models", "import", "models/mine", "--out", "out", status=2).stderr


def test_directory_without_a_bundle_is_not_overwritten(tmp_path):
    source = write_wsinfer(tmp_path / "source")
    assert "other than a model" in run_cli("models", "import", source, "--out", source, status=2).stderr


def test_vision_transformer_import_matches_timm_probabilities(tmp_path):
    """The probabilities match timm's in either runtime."""
    import timm

    torch.manual_seed(0)
    network, source = (
        timm.create_model("test_vit", img_size=48, num_classes=2, global_pool="avg").eval(),
        tmp_path / "source",
    )
    torch.nn.init.normal_(network.head.weight, std=0.3)
    source.mkdir()
    pretrained_config = {"input_size": [3, 48, 48], "fixed_input_size": True, "mean": MEAN, "std": STD}
    config = {"architecture": "test_vit", "global_pool": "avg", "pretrained_cfg": pretrained_config}
    (source / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), source / "model.safetensors")
    run_cli("models", "import", source, "--out", tmp_path / "model", "--spacing-um", 1, "--tile-px", 96)
    tiles, actual = grade_tiles(tmp_path, tmp_path / "model", make_varied_tissue(384), 1.0)
    assert_same_probabilities(actual, predict_like_wsinfer(network, tiles)[:, 1])
