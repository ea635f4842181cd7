"""The Python API accepts `~` in paths, and a loaded bundle or model as `model`."""

from pathlib import Path

import pytest

import slidegrade
from grading.files.user_paths import expand_targets
from tests.bundles import write_bundle, write_mosaic


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home directory with a slide and a bundle. The working directory is empty."""
    home_directory, working_directory = tmp_path / "home", tmp_path / "work"
    (home_directory / "slides").mkdir(parents=True)
    working_directory.mkdir()
    write_mosaic(home_directory / "slides" / "a.tif", "NNTTTT NNTTTT TTTTTT")
    write_bundle(home_directory / "model")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home_directory))
    monkeypatch.chdir(working_directory)
    return home_directory


@pytest.mark.parametrize("build_model", [str, Path, slidegrade.load_bundle, slidegrade.load_model])
def test_calls_expand_the_home_directory_and_accept_every_model_type(home, build_model):
    model = build_model("~/model")
    (result,) = slidegrade.grade("~/slides", model, out="~/results")
    assert result.label == "necrosis" and Path(result.files).is_relative_to(home / "results")

    access = slidegrade.Access(out="~/results")
    tables = slidegrade.export([Path("~/slides")], "~/study.csv", model=model, access=access)
    assert [row["label"] for row in tables.slides] == ["necrosis"] and (home / "study.csv").is_file()

    (report,) = slidegrade.clean("~/slides/a.tif", model, out=Path("~/results"))
    assert report.models == ("test",)
    assert not any(Path.cwd().iterdir())


def test_doctor_expands_the_home_directory_and_accepts_a_bundle(home, monkeypatch):
    monkeypatch.setattr("integration.doctor.has_extra", lambda extra: False)  # skip the slow self-tests
    (home / "slidegrade.toml").write_text('[server]\nstate_dir = "state"\n')
    findings = slidegrade.doctor("~/slides", slidegrade.load_bundle("~/model"), "~/slidegrade.toml")
    levels = {finding.subject: finding.level for finding in findings}
    assert [levels[subject] for subject in (f"model {home / 'model'}", "a.tif", "configuration")] == [
        "ok"
    ] * 3


def test_addresses_and_other_tildes_are_unchanged():
    targets = ["omero://omero.example.org/Dataset:51", "~scan.tif", "slides/~"]
    assert expand_targets(targets) == targets
