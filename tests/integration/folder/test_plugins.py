import subprocess
import sys

from tests.slides import write_tiff

OPEN_EVERY_SLIDE = """
import sys
sys.path.insert(0, sys.argv[1])
from integration.access import Access
from integration.targets import connect
repository = connect(sys.argv[1], Access())
for entry in repository.entries():
    with repository.open(entry) as slide:
        print(entry.name, slide.spacing.x_um)
"""


def test_a_broken_plugin_is_reported_and_the_rest_work(tmp_path):
    """Runs in a subprocess, because entry points are read once per process."""
    package = tmp_path / "broken-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[slidegrade.repositories]\nraises = raises:plugin\n[slidegrade.readers]\nmissing = missing:reader\n"
    )
    (tmp_path / "raises.py").write_text("raise RuntimeError('no licence server')")
    write_tiff(tmp_path / "a.tif")
    result = subprocess.run(
        [sys.executable, "-c", OPEN_EVERY_SLIDE, tmp_path], capture_output=True, text=True
    )
    assert result.stdout.split() == ["a.tif", "1.0"], result.stderr
    assert "'raises' (repositories) is broken" in result.stderr and "no licence server" in result.stderr
    assert "'missing' (readers) is broken" in result.stderr
