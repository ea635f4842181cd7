import json
import zipfile

import numpy as np
import pytest

from grading.bundles.bundle import load_bundle, seal_bundle
from grading.errors import BundleError
from grading.runtimes import load_network
from tests.grading.training.importing.support import (
    assert_same_probabilities,
    grade_tiles,
    make_varied_tissue,
    run_cli,
)

pytestmark = pytest.mark.tensorflow

OPTIONS = ("--spacing-um", 1, "--classes", "stroma,tumour")


@pytest.fixture(scope="module")
def keras():
    pytest.importorskip("tensorflow")
    return pytest.importorskip("keras")


def build_classifier(keras, outputs, activation, scale):
    """The convolutions are a nested model, as with keras.applications."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    base = keras.Sequential(
        [
            keras.Input((64, 64, 3)),
            layers.Rescaling(scale),
            layers.Conv2D(8, 3, 2),
            layers.BatchNormalization(),
        ]
    )
    images = keras.Input((64, 64, 3))
    features = layers.GlobalAveragePooling2D()(layers.ReLU()(base(layers.RandomFlip()(images))))
    dense = layers.Dense(outputs, activation, kernel_initializer=keras.initializers.RandomNormal(stddev=2))
    model = keras.Model(images, dense(layers.Dropout(0.5)(features)))
    model.compile("adam", "binary_crossentropy")
    return model


@pytest.mark.parametrize(
    ("name", "outputs", "activation"),
    [("m.keras", 2, "softmax"), ("m.h5", 1, "sigmoid"), ("logit.keras", 1, None)],
)
def test_keras_import_matches_keras_probabilities(keras, tmp_path, name, outputs, activation):
    model = build_classifier(keras, outputs, activation, 1 / 255)
    model.save(tmp_path / name)
    run_cli("models", "import", tmp_path / name, "--out", tmp_path / "model", *OPTIONS)

    tiles, actual = grade_tiles(tmp_path, tmp_path / "model", make_varied_tissue(256), 1.0)
    expected = model.predict(np.array(tiles), verbose=0)[:, -1]
    assert_same_probabilities(actual, expected if activation else 1 / (1 + np.exp(-expected)))
    assert load_network(load_bundle(tmp_path / "model"))(np.array(tiles)).features.shape == (len(tiles), 8)


def test_pixel_scaling_is_never_guessed(keras, tmp_path):
    model = build_classifier(keras, 2, "softmax", 0.02)
    model.save(tmp_path / "m.keras")
    command = ("models", "import", tmp_path / "m.keras", "--out", tmp_path / "model", *OPTIONS)
    assert "--normalisation" in run_cli(*command, status=2).stderr

    run_cli(*command, "--normalisation", "caffe")
    tiles, actual = grade_tiles(tmp_path, tmp_path / "model", make_varied_tissue(256), 1.0)
    assert_same_probabilities(
        actual,
        model.predict(keras.applications.resnet50.preprocess_input(np.array(tiles, np.float32)), verbose=0)[
            :, 1
        ],
    )


@pytest.mark.parametrize("family", ["mobilenet_v2", "densenet", "resnet50"])
def test_pixels_are_not_scaled_again_after_preprocess_input(keras, tmp_path, family):
    images = keras.Input((64, 64, 3))
    scaled = getattr(keras.applications, family).preprocess_input(images)
    model = keras.Model(
        images, build_classifier(keras, 2, "softmax", 1)(scaled)
    )  # the inner one has an optimiser
    model.save(tmp_path / "m.keras")
    command = ("models", "import", tmp_path / "m.keras", "--out", tmp_path / "model", *OPTIONS)
    assert "scales its pixels itself" in run_cli(*command, "--normalisation", "signed", status=2).stderr
    run_cli(*command)
    tiles = make_varied_tissue(64)[None]
    actual = load_network(load_bundle(tmp_path / "model"))(tiles).probabilities
    assert np.log(actual + 1e-30) == pytest.approx(np.log(model.predict(tiles, verbose=0) + 1e-30), abs=0.01)


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_lambda_is_never_run(keras, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    side_effect_layer = keras.layers.Lambda(lambda x: (open("touched", "w").close(), x)[1])  # noqa: PTH123
    keras.Sequential([keras.Input((64, 64, 3)), side_effect_layer, build_classifier(keras, 2, None, 1)]).save(
        name
    )
    (tmp_path / "touched").unlink()
    assert "uses Lambda" in run_cli("models", "import", name, "--out", "model", *OPTIONS, status=2).stderr
    assert not (tmp_path / "touched").exists()


def test_arbitrary_function_is_refused_in_a_file_and_in_a_bundle(keras, tmp_path):
    def inject_function(text):
        function = json.dumps({"module": "os", "class_name": "function", "config": "getcwd"})
        return text.replace('"activation": "linear"', f'"activation": {function}', 1)

    build_classifier(keras, 2, "softmax", 1 / 255).save(tmp_path / "m.keras")
    with (
        zipfile.ZipFile(tmp_path / "m.keras") as original,
        zipfile.ZipFile(tmp_path / "bad.keras", "w") as modified,
    ):
        for name in original.namelist():
            modified.writestr(
                name,
                inject_function(original.read(name).decode())
                if name == "config.json"
                else original.read(name),
            )
    result = run_cli(
        "models", "import", tmp_path / "bad.keras", "--out", tmp_path / "model", *OPTIONS, status=2
    )
    assert "uses getcwd" in result.stderr

    run_cli("models", "import", tmp_path / "m.keras", "--out", tmp_path / "model", *OPTIONS)
    bundle = load_bundle(tmp_path / "model")
    bundle.file("keras.layers").write_text(inject_function(bundle.file("keras.layers").read_text()))
    with pytest.raises(BundleError, match="uses getcwd"):
        load_network(seal_bundle(bundle.folder, bundle.manifest))


def test_weights_only_and_truncated_files_are_refused(keras, tmp_path):
    model = build_classifier(keras, 2, "softmax", 1 / 255)
    model.save_weights(tmp_path / "m.weights.h5")
    model.save(tmp_path / "cut.keras")
    (tmp_path / "cut.keras").write_bytes((tmp_path / "cut.keras").read_bytes()[:2000])
    for name, cause in (("m.weights.h5", "weights alone"), ("cut.keras", "damaged")):
        assert (
            cause
            in run_cli("models", "import", tmp_path / name, "--out", tmp_path / "model", status=2).stderr
        )
