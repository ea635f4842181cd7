"""Crash safety. A snapshot of the directory before each rename or removal simulates a kill at that point."""

import contextlib
import os
import shutil

import pytest

import slidegrade
from grading.bundles.bundle import load_bundle
from grading.errors import UsageError
from grading.training.export import destination
from tests.bundles import write_bundle
from tests.grading.files.support import Target


@contextlib.contextmanager
def record_snapshots(monkeypatch, directory):
    snapshots = []

    def add_snapshot(function):
        def call_after_snapshot(*arguments, **options):
            snapshots.append(directory.with_name(f"snapshot-{len(snapshots)}"))
            shutil.copytree(directory, snapshots[-1])
            return function(*arguments, **options)

        return call_after_snapshot

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, add_snapshot(getattr(os, name)))
        yield snapshots


def list_names(directory):
    """Return the relative paths below `directory`, except QuPath's entry directories, which may remain empty."""
    names = (str(path.relative_to(directory)) for path in directory.rglob("*"))
    return sorted(set(names) - {"qupath/data", "qupath/data/1"})


@pytest.mark.parametrize("kind", ["directory", "qupath"])
@pytest.mark.parametrize("command", ["grade", "clean"])
def test_clean_after_a_kill_removes_all_outputs(tmp_path, monkeypatch, kind, command):
    target = Target(tmp_path, kind)
    expected = list_names(target.directory)
    if command == "clean":
        target.grade()
        target.grade(force=True)
    with record_snapshots(monkeypatch, target.directory) as snapshots:
        getattr(target, command)()
    assert len(snapshots) > 10
    for snapshot in snapshots:
        (result,) = slidegrade.clean(snapshot / target.path.relative_to(target.directory))
        assert (result.error, result.notes, list_names(snapshot)) == (None, (), expected), snapshot


def test_replacing_a_bundle_is_atomic_and_keeps_a_backup(tmp_path, monkeypatch):
    old_bundle = write_bundle(tmp_path / "models" / "model")
    new_bundle = write_bundle(tmp_path / "draft", sharpness=500.0)
    (old_bundle.folder / "MODEL_CARD.md").write_text("Validated in March")
    (old_bundle.folder / "notes.txt").write_text("mine")
    with record_snapshots(monkeypatch, old_bundle.folder.parent) as snapshots:
        assert destination.move_bundle(new_bundle.folder, old_bundle.folder).checksum == new_bundle.checksum
    assert {load_bundle(snapshot / "model").checksum for snapshot in snapshots} == {
        old_bundle.checksum,
        new_bundle.checksum,
    }
    previous = old_bundle.folder.with_name("model.previous")
    assert load_bundle(previous).checksum == old_bundle.checksum
    assert (previous / "MODEL_CARD.md").read_text() == "Validated in March"
    assert (old_bundle.folder / "notes.txt").read_text() == "mine"


def test_an_unrelated_manifest_and_a_read_only_bundle_are_not_replaced(tmp_path):
    manifest_path = write_bundle(tmp_path / "model").folder / "manifest.json"
    manifest_path.chmod(0o444)
    with pytest.raises(UsageError, match="read-only"):
        destination.resolve_destination(manifest_path.parent, None)
    manifest_path.chmod(0o644)
    manifest_path.write_text('{"name": "web-app"}')
    with pytest.raises(UsageError, match="other than a model"):
        destination.resolve_destination(manifest_path.parent, None)
