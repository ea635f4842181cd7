"""After a change of the labelling rules, a sweep checks each stored result once."""

import pytest
from click.testing import CliRunner

from integration.access import Access
from integration.cli import main
from integration.qupath.create import NewSlide, create_project
from integration.server.queue.ledger import Ledger
from integration.targets import connect
from tests.integration.server.inline_workers import inline_workers  # noqa: F401


def get_last_run_counts(facility):
    with Ledger(facility.state) as ledger:
        return ledger.queue.list_batches(1)[0].counts


@pytest.mark.usefixtures("inline_workers")
@pytest.mark.parametrize("repository_kind", ["directory", "qupath"])
def test_results_are_checked_once_and_removed_predictions_stay_removed(
    facility, monkeypatch, repository_kind
):
    paths = facility.add_slides("kept", "removed_early", "removed_late", "reviewed_early", "reviewed_late")
    verdicts = {path.name: {"review": "necrosis"} for path in paths if "reviewed" in path.name}
    if repository_kind == "qupath":
        slides = [NewSlide(path, (), verdicts.get(path.name, {})) for path in paths]
        target = create_project(facility.directory / "qupath" / "project.qpproj", slides)
    else:
        rows = "".join(f"{name},necrosis\n" for name in verdicts)
        (facility.slides / "slides.csv").write_text(f"slide,review\n{rows}")
        target = facility.slides
    facility.configure(target=target)
    results_directory = facility.state / "results"

    def remove_predictions(pattern):
        arguments = ["clean", str(target), "--name", pattern, "--out", str(results_directory)]
        assert CliRunner().invoke(main, arguments).exit_code == 0

    with monkeypatch.context() as patch:
        patch.setattr("integration.server.queue.records.RULE_REVISION", 1)
        first_results = facility.run_sweep()
        assert first_results["reviewed_early"]["reviewed_label"] == "necrosis"
        remove_predictions("*_early.tif")
        facility.run_sweep()
        assert get_last_run_counts(facility) == {"unchanged": 3, "skipped": 2}
    remove_predictions("*_late.tif")  # the ledger has not recorded these removals at the upgrade

    for expected_counts in ({"skipped": 3, "left_out": 2}, {"unchanged": 1, "left_out": 4}):
        results = facility.run_sweep()
        assert get_last_run_counts(facility) == expected_counts
        assert results.pop("kept") == first_results["kept"] | {"status": "skipped"}
        assert all("a person removed" in result["reason"] for result in results.values())
    with connect(str(target), Access(out=results_directory)) as repository:
        snapshots = {entry.name: repository.read(entry) for entry in repository.entries()}
    assert {name for name, snapshot in snapshots.items() if snapshot.records} == {"kept.tif"}
    assert {name for name, snapshot in snapshots.items() if snapshot.tombstones} == verdicts.keys()
