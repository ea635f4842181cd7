"""Time `slidegrade sweep` over slides that have not changed.

    python -m benchmarks.server_unchanged [folder|qupath|omero]... [--slides 10000]

One synthetic slide is graded. Its result is then copied to the others, in the ledger and, for a directory and a
QuPath project, in the repository. OMERO is the tests' stand-in on the same cores, and its images carry no results.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from integration.qupath.create import NewSlide, create_project
from integration.server.config import Config
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import AttemptResult
from integration.targets import connect
from tests.bundles import draw_mosaic, write_bundle
from tests.integration.server.support import NECROTIC, SLIDEGRADE, Facility


def copy_result(config: Config, source: Path | None) -> None:
    sweep = config.sweep[0]
    with (
        Ledger(config.server.state_dir) as ledger,
        connect(sweep.target, config.build_access()) as repository,
    ):
        index_entry, job = ledger.slides.get_entry(1), ledger.queue.get_job(1)
        for entry in list(repository.entries()) if source else ():
            if not (result_directory := repository.get_result_directory(entry, "test")).exists():
                result_directory.mkdir()
                shutil.copy(source / "regions.geojson", result_directory)
        with ledger.database.transaction():
            for entry in repository.entries():
                outcome = AttemptResult(replace(index_entry.result, uri=entry.uri), entry.revision)
                ledger.slides.store_result(
                    replace(job, uri=entry.uri, entry_id=entry.id), index_entry.settings, outcome
                )


def prepare_repository(kind: str, facility: Facility, slide_count: int, stack: ExitStack) -> None:
    (first_slide,) = facility.add_slides(0)
    paths = [first_slide, *(facility.slides / f"{index}.tif" for index in range(1, slide_count))]
    if kind == "omero":
        from tests.integration.server.omero_site import OmeroSite
        from tests.omero_standin.server import StandIn
        from tests.omero_standin.stores import ArrayPixels

        site, pixels = OmeroSite(stack.enter_context(StandIn()), facility), ArrayPixels(draw_mosaic(NECROTIC))
        site.add_image("0")
        config = site.configure()
        facility.run_sweep()
        for path in paths[1:]:
            site.standin.add_image("owner", path.name, pixels, dataset_id=site.dataset)
        return copy_result(config, None)
    config = facility.configure(target=facility.slides)
    result = Path(facility.run_sweep()["0"]["files"])
    for path in paths[1:]:
        os.link(first_slide, path)
    if kind == "folder":
        return copy_result(config, result)
    with connect(str(first_slide), config.build_access()) as repository:
        graded = next(repository.entries())
    slides = [NewSlide(path, (), graded.metadata, graded.tags) for path in paths]
    project = create_project(facility.directory / "qupath" / "project.qpproj", slides)
    return copy_result(facility.configure(target=project), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["folder", "qupath", "omero"])
    parser.add_argument("--slides", type=int, default=10_000)
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            facility = Facility(Path(directory), write_bundle(Path(directory, "model")).folder)
            prepare_repository(kind, facility, arguments.slides, stack)
            command, start_s = (
                [*SLIDEGRADE, "sweep", "--config", facility.path, "--json"],
                time.perf_counter(),
            )
            lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
            seconds = round(time.perf_counter() - start_s, 2)
            with Ledger(facility.state) as ledger:
                assert ledger.queue.list_batches(1)[0].counts == {"unchanged": len(lines)}  # so no job ran
        print(
            json.dumps({kind: len(lines), "seconds": seconds, "load": round(os.getloadavg()[0], 1)}),
            flush=True,
        )


if __name__ == "__main__":
    main()
