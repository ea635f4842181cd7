import shutil
from pathlib import Path

import pytest

from integration.demo.cohort import write_cohort


@pytest.fixture(scope="session")
def cohort_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    write_cohort(directory, 4, seed=7)
    return directory


@pytest.fixture
def example_files(cohort_directory, tmp_path, monkeypatch):
    """Change to a directory with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("cohort", "lab", "."):
        shutil.copytree(cohort_directory / "qupath", name, dirs_exist_ok=True)
    for name in ("scans", "other-slides"):
        Path(name).mkdir()
        shutil.copy(cohort_directory / "slides" / "synthetic-01.tif", name)
    Path("other-slides/slides.csv").write_text("slide,patient,label\nsynthetic-01.tif,p1,necrosis\n")
    Path("slidegrade.toml").write_text(
        '[server]\nstate_dir = "state"\n[[sweep]]\nname = "a"\ntarget = "scans"\nmodel = "synthetic-demo"\n'
    )
