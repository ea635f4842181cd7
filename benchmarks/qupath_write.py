"""Time and peak memory of writing a result into a QuPath entry that holds many synthetic cells.

    python -m benchmarks.qupath_write [CELLS ...] [--data FILE.qpdata] [--tiles N] [--entries N]

Each step runs in a fresh process, whose start is included. Peak memory needs Linux or macOS.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from integration.repository import TileMeasurement
from tests.integration.qupath import support

ENTRY_ID = "4"
STEPS = ("write", "replace", "clean")


def run_step(step: str, project: Path, tile_count: int) -> None:
    def generate_tiles() -> Iterator[TileMeasurement]:
        for index in range(tile_count):
            yield TileMeasurement((index % 300 * 8, index // 300 * 8, 8, 8), {"Probability": 0.5})

    with support.open_project(project) as repository:
        support.read_snapshot(repository, ENTRY_ID)
        if step == "clean":
            support.clean_result(repository, ENTRY_ID)
        else:
            support.write_result(repository, ENTRY_ID, run=step, tiles=generate_tiles)
    print(get_peak_bytes(), time.process_time())


def get_peak_bytes() -> int:
    if sys.platform == "linux":  # on Linux, ru_maxrss is inherited from the parent
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_entry(title: str, data: bytes, tile_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        project = support.copy_project(Path(directory))
        support.get_data_path(project, ENTRY_ID).write_bytes(data)
        for step in STEPS:
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                "--step",
                step,
                str(project),
                "--tiles",
                str(tile_count),
            ]
            start_s = time.perf_counter()
            peak, cpu_seconds = map(float, subprocess.check_output(command).split())
            seconds = time.perf_counter() - start_s
            summary = f"{seconds:.1f} s, {cpu_seconds:.1f} CPU-s, {peak / 1e6:.0f} MB"
            print(f"{title} ({len(data) / 1e6:.0f} MB), {step}: {summary}", flush=True)
        if support.get_data_path(project, ENTRY_ID).read_bytes() != data:
            raise SystemExit("clean did not restore the file")


def measure_project(entry_count: int, write_count: int = 20) -> None:
    with tempfile.TemporaryDirectory() as directory:
        project = support.copy_project(Path(directory))
        document = json.loads(project.read_bytes())
        document["images"] = [document["images"][0] | {"entryID": 100 + i} for i in range(entry_count)]
        project.write_text(json.dumps(document, indent=2))
        start_s = time.perf_counter()
        with support.open_project(project) as repository:
            entries = list(repository.entries())
            listed_s = time.perf_counter()
            for entry in entries[:write_count]:
                support.write_result(repository, entry.id)
        ms_per_write = 1000 * (time.perf_counter() - listed_s) / min(write_count, entry_count)
        print(f"{entry_count:,} entries: listed in {listed_s - start_s:.2f} s, {ms_per_write:.0f} ms a write")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", type=int, default=[100_000])
    parser.add_argument("--data", type=Path, help="a data file to use instead of synthetic cells")
    parser.add_argument("--tiles", type=int, default=0, help="tiles to write with the regions")
    parser.add_argument("--entries", type=int, help="time a project of this many entries instead")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        run_step(options.step[0], Path(options.step[1]), options.tiles)
    elif options.entries:
        measure_project(options.entries)
    elif options.data:
        measure_entry(options.data.name, options.data.read_bytes(), options.tiles)
    else:
        from tests.integration.qupath.cells import build_data_with_cells

        for cell_count in options.cells:
            measure_entry(f"{cell_count:,} cells", build_data_with_cells(cell_count), options.tiles)


if __name__ == "__main__":
    main()
