import json
from pathlib import Path

import pytest

from tests.bundles import write_mosaic
from tests.integration.server.inline_workers import inline_workers  # noqa: F401


@pytest.mark.usefixtures("inline_workers")
@pytest.mark.parametrize("state", ["empty", "missing", "other files"])
def test_a_deleted_region_stays_deleted_after_its_subdirectory_was_unmounted(facility, state):
    facility.add_slides("local")
    share, unmounted_share = facility.slides / "share", facility.directory / "unmounted"
    share.mkdir()
    write_mosaic(share / "remote.tif", "NNTT NNTT TTTT TTNN")
    facility.configure(target=facility.slides)
    share.chmod(0o555)  # the result is then stored in the state directory
    regions_path = Path(facility.run_sweep()["share/remote"]["files"], "regions.geojson")
    share.chmod(0o755)
    document = json.loads(regions_path.read_text())
    regions_path.write_text(json.dumps(document | {"features": document["features"][:1]}))

    share.rename(unmounted_share)
    if state != "missing":
        share.mkdir()
    if state == "other files":
        (share / "notes.txt").touch()
    assert f"Removed {int(state != 'empty')}" in facility.run_command("purge").stdout
    share.mkdir(exist_ok=True)
    (unmounted_share / "remote.tif").rename(share / "remote.tif")
    assert facility.run_sweep()["share/remote"]["reviewed_fraction"] == 0.25
