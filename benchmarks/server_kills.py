"""Kill the server or a worker at random times during a sweep, and then check every slide and project.

    python -m benchmarks.server_kills [--kills 50] [--slides 40] [--seed 0]

It uses synthetic slides and the tests' tiny model, so that most kills interrupt a write. Three sweeps cover a
QuPath project, a directory and the OMERO stand-in. Whenever they finish, the weights change and they restart.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import shapely

from integration.jobs.writeback import get_predictions
from integration.qupath.create import NewSlide, create_project
from integration.server.config import load_config
from integration.targets import connect
from tests.bundles import write_bundle
from tests.integration.server.omero_site import OmeroSite
from tests.integration.server.support import Facility, wait_until
from tests.omero_standin.server import StandIn

OUTLINE = shapely.box(10, 400, 60, 450)


def configure_sweeps(site: OmeroSite, project: Path) -> None:
    facility = site.facility
    site.configure({"workers": 2}, regrade=True, sudo=True)
    extra_sweeps = "".join(
        f"[[sweep]]\nname = '{name}'\ntarget = '{target}'\nmodel = '{facility.bundle}'\nregrade = true\n"
        for name, target in (("qupath", project), ("folder", facility.slides))
    )
    facility.path.write_text(facility.path.read_text() + extra_sweeps)


def find_errors(facility: Facility, checksum: str) -> list[str]:
    config, errors = load_config(facility.path), []
    for sweep in config.sweep:
        with connect(sweep.target, config.build_access(sweep)) as repository:
            for entry in repository.entries():
                snapshot = repository.read(entry)
                record, predictions = snapshot.records.get("test"), get_predictions(snapshot, "test")
                user_outlines = [
                    annotation.geometry for annotation in snapshot.annotations if not annotation.is_prediction
                ]
                checks = {
                    "readable, no stale objects": not snapshot.faults and not snapshot.untidy,
                    "newest weights": record and record.origin.checksum == checksum,
                    "one region of one run": record
                    and [annotation.mark.run for annotation in predictions] == [record.run],
                    "one tag": len(snapshot.tags) == 1,
                    "outline kept": sweep.name != "qupath"
                    or (len(user_outlines) == 1 and user_outlines[0].equals(OUTLINE)),
                    "report": (repository.get_result_directory(entry, "test") / "report.html").is_file(),
                }
                errors += [
                    f"{sweep.name} {entry.name}: {name}"
                    for name, is_satisfied in checks.items()
                    if not is_satisfied
                ]
    return errors


def run_with_kills(site: OmeroSite, kill_count: int, rng: random.Random) -> dict[str, object]:
    facility, kill_counts, generation = site.facility, Counter[str](), 0
    bundle = write_bundle(facility.bundle)
    names = [sweep.name for sweep in load_config(facility.path).sweep]

    def count_waiting(client) -> int:
        batches = client.get("/api/batches").json()
        return sum(batch["waiting"] + (batch["state"] == "listing") for batch in batches)

    def count_graded(client) -> int:
        return sum(batch["counts"].get("graded", 0) for batch in client.get("/api/batches?limit=1000").json())

    while True:
        with facility.start_process("serve", stderr=subprocess.DEVNULL) as server:
            client = facility.connect_client()
            for name in names:
                client.post(f"/api/sweeps/{name}/run")
            wait_until(lambda client=client: len(client.get("/api/batches").json()) >= len(names))
            if kill_counts.total() == kill_count:
                wait_until(lambda client=client: not count_waiting(client), 600)
                temporary_files = [str(path) for path in facility.directory.rglob("*.slidegrade-tmp")]
                return {
                    "kills": kill_counts,
                    "sets_of_weights": generation + 1,
                    "temporary_files": len(temporary_files),
                } | {"errors": find_errors(facility, bundle.checksum)}
            while kill_counts.total() < kill_count:
                graded_count = count_graded(client)
                wait_until(
                    lambda client=client, graded_count=graded_count: (
                        count_graded(client) > graded_count or not count_waiting(client)
                    )
                )
                time.sleep(rng.uniform(0, 0.3))
                if not count_waiting(client):
                    generation += 1
                    bundle = write_bundle(facility.bundle, sharpness=600 + generation)
                    break
                if rng.random() < 0.5:
                    server.kill()
                    kill_counts["server"] += 1
                    break
                with suppress(psutil.Error, IndexError):
                    children = psutil.Process(server.pid).children()
                    rng.choice([child for child in children if "spawn_main" in str(child.cmdline())]).kill()
                    kill_counts["worker"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--slides", type=int, default=40, help="slides in each repository")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        facility = Facility(directory, directory / "model")
        write_bundle(facility.bundle)
        site = OmeroSite(stack.enter_context(StandIn()), facility)
        paths = facility.add_slides(*range(arguments.slides))
        for path in paths:
            site.add_image(path.name)
        slides = [NewSlide(path, [("Stroma", OUTLINE)]) for path in paths]
        configure_sweeps(site, create_project(directory / "qupath" / "project.qpproj", slides))
        outcome = run_with_kills(site, arguments.kills, random.Random(arguments.seed))
    print(json.dumps(outcome))
    raise SystemExit(bool(outcome["errors"]))


if __name__ == "__main__":
    main()
