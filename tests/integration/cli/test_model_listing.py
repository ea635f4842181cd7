import json

from grading import plugins
from grading.bundles.bundle import load_bundle
from tests.bundles import write_bundle
from tests.grading.training.importing.support import run_cli


def test_list_prints_every_licence_and_continues_after_a_broken_model(tmp_path, monkeypatch):
    models = {"a-damaged": write_bundle(tmp_path / "a").folder, "b-invalid": 7}
    models["c-valid"] = write_bundle(tmp_path / "c", licence="CC BY-NC 4.0\x1b[2J").folder
    (tmp_path / "a" / "network.bin").write_bytes(b"")
    monkeypatch.setattr(plugins, "list_names", lambda group: list(models))
    monkeypatch.setattr(plugins, "load", lambda group, name: models[name])
    damaged, invalid, valid, licence = run_cli("models", "list").stdout.splitlines()
    assert "Broken" in damaged and "checksum" in damaged and "Broken" in invalid
    assert valid.startswith("c-valid") and licence.strip() == "Licence: CC BY-NC 4.0?[2J"


def test_show_prints_the_summary_or_the_manifest(tmp_path):
    assert (
        load_bundle("necrosis-starter").manifest.licence
        in run_cli("models", "show", "necrosis-starter").stdout
    )
    bundle = write_bundle(tmp_path)
    assert json.loads(run_cli("models", "show", tmp_path, "--json").stdout) == bundle.manifest.model_dump(
        mode="json"
    )
    assert "is neither a" in run_cli("models", "show", "nothing", status=2).stderr
