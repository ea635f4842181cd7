"""Creates a directory, a QuPath project or an OMERO dataset with the same slides."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from integration.access import Access
from integration.qupath.create import NewSlide, create_project
from integration.repository import Snapshot
from integration.targets import connect
from tests.integration.server.support import Facility

KINDS = {"folder": "Folder", "qupath": "QuPath", "omero": "OMERO"}


@dataclass(frozen=True)
class Site:
    facility: Facility
    target: str
    login: dict[str, str] = field(default_factory=dict)  # the OMERO_ variables of the images' owner
    account: dict[str, str] | None = None  # an administrator's, for [omero]

    def configure(self, **sweep: object) -> None:
        """Write the server configuration. `pause_above=1` keeps the sweep running if all copies need review."""
        self.facility.configure({}, self.account, target=self.target, pause_above=1, sudo=True, **sweep)


@contextmanager
def start_standin(slides: Sequence[Path], copy_count: int = 1, delay_ms: float = 0) -> Iterator[dict]:
    """Run the OMERO stand-in in a subprocess. Yield its `target`, `environment` and `root_password`."""
    options = ["--decoded", f"--delay-ms={delay_ms}", f"--copies={copy_count}"]
    command = [sys.executable, "-m", "tests.omero_standin", *slides, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())
        finally:
            server.terminate()


def read_snapshots(target: Path) -> dict[str, Snapshot]:
    with connect(str(target), Access()) as repository:
        return {entry.name: repository.read(entry) for entry in repository.entries()}


def populate_directory(directory: Path, slides: Sequence[Path], copy_count: int) -> None:
    rows = ["slide,patient,label"]
    for slide in slides:
        metadata = read_snapshots(slide)[slide.name].metadata
        for index in range(copy_count):
            copy_path = Path(shutil.copyfile(slide, directory / f"{slide.stem}-{index:04}{slide.suffix}"))
            shutil.copyfile(slide.with_suffix(".geojson"), copy_path.with_suffix(".geojson"))
            rows.append(f"{copy_path.name},{metadata['patient']},{metadata['label']}")
    (directory / "slides.csv").write_text("\n".join(rows))


@contextmanager
def create_site(kind: str, slides: Sequence[Path], copy_count: int, model: str) -> Iterator[Site]:
    with ExitStack() as stack:
        facility = Facility(Path(stack.enter_context(tempfile.TemporaryDirectory())), model)
        if kind == "omero":
            server_info = stack.enter_context(start_standin(slides, copy_count))
            login = server_info["environment"]
            account = {"host": login["OMERO_HOST"], "user": "root", "password": server_info["root_password"]}
            yield Site(facility, server_info["target"], login, account)
            return
        populate_directory(facility.slides, slides, copy_count)
        if kind == "folder":
            yield Site(facility, str(facility.slides))
            return
        new_slides = [
            NewSlide(
                facility.slides / name,
                [(annotation.class_name, annotation.geometry) for annotation in snapshot.annotations],
                snapshot.metadata,
            )
            for name, snapshot in read_snapshots(facility.slides).items()
        ]
        yield Site(
            facility, str(create_project(facility.directory / "qupath" / "project.qpproj", new_slides))
        )
