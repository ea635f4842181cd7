import json
from pathlib import Path

import pytest

from grading.bundles.bundle import MANIFEST_FILE, load_bundle
from grading.errors import BundleError
from tests.bundles import write_bundle


def edit_manifest(directory, **fields):
    path = directory / MANIFEST_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_corrupt_weights_fail_their_checksum(tmp_path):
    weights = write_bundle(tmp_path).file("network.bin")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    with pytest.raises(BundleError, match=r"network\.bin.*checksum"):
        load_bundle(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"checksums": {"../outside.bin": "0"}}, "outside the bundle"),
        ({"format_version": 3, "new_field": 1}, "Upgrade slidegrade"),
        ({"name": "../escape"}, "name"),
        ({"treshold": 0.5}, "treshold"),
        ({"positive_classes": ["Fat"]}, "must be among"),
    ],
)
def test_invalid_manifest_error_names_the_cause(tmp_path, fields, message):
    write_bundle(tmp_path)
    edit_manifest(tmp_path, **fields)
    with pytest.raises(BundleError, match=message):
        load_bundle(tmp_path)


def test_settings_include_threshold_and_exclude_description(tmp_path):
    before = write_bundle(tmp_path)
    edit_manifest(tmp_path, description="Reworded")
    assert load_bundle(tmp_path).settings == before.settings
    edit_manifest(tmp_path, threshold=0.55)
    assert load_bundle(tmp_path).settings != before.settings


@pytest.mark.parametrize("path_type", [str, Path])
def test_home_directory_is_expanded(tmp_path, monkeypatch, path_type):
    expected = write_bundle(tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_bundle(path_type("~/model")) == expected
    with pytest.raises(BundleError, match="neither a directory"):
        load_bundle(path_type("~no-such-user/model"))


def test_unknown_model_error_lists_installed_models():
    with pytest.raises(BundleError, match="necrosis-starter"):
        load_bundle("necrosis")
