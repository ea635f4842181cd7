"""Speed of the OMERO repository against the stand-in, which runs in a separate process.

    python -m benchmarks.omero_speed grade  [--slide FILE] [--side-px N] [--slides N] [--model M]
    python -m benchmarks.omero_speed calls  [--slide FILE] [--side-px N] [--slides N] [--model M]
    python -m benchmarks.omero_speed pixels [--slide FILE] [--side-px N]
    python -m benchmarks.omero_speed check  [--images N]

Each call to the stand-in is delayed by --delay-ms. It serves decoded pixels over TLS on loopback, so the figures
show slidegrade's share and that of latency, not Bio-Formats', the database's or a slow network's. Without
--slide the tissue is synthetic; with it, the file is repeated to fill --side-px, and --side-px 0 takes it as
it is. `calls` counts instead of timing; on a busy machine, give it a delay of 150 ms so that overlaps show.
"""

import argparse
import gc
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import omero
from omero.gateway import BlitzGateway

from benchmarks.sites import start_standin
from grading.readers import open_slide
from grading.readers.sampling import MAX_READ_PX
from integration.access import Access
from integration.contract import build_sample_change
from integration.omero.settings import OmeroSettings
from integration.repository import Repository, key_prefix
from integration.targets import connect
from tests.omero_standin.server import StandIn
from tests.omero_standin.stores import ArrayPixels, SlidePixels
from tests.slides import generate_tissue, write_tiff

REPEAT_COUNT = 3


def write_slide(options: argparse.Namespace, directory: Path) -> Path:
    if options.slide and not options.side_px:
        return options.slide
    if options.slide:
        with open_slide(options.slide) as slide:
            pixels = slide.read(0, 0, 0, slide.width_px, slide.height_px)
    else:
        pixels = generate_tissue(2048, 2048)
    padding = [(0, max(0, options.side_px - size)) for size in pixels.shape[:2]]
    pixels = np.pad(pixels, [*padding, (0, 0)], mode="wrap")[: options.side_px, : options.side_px]
    write_tiff(directory / "slide.tif", pixels, downsamples=(1, 4, 16))
    return directory / "slide.tif"


def measure_seconds(operation: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    operation()
    return time.perf_counter() - start_s


def get_children_cpu_s() -> float:
    """Return the CPU time of all terminated child processes."""
    return os.times().children_user + os.times().children_system


def run_grade(target: str, model: str, output_directory: Path, login: dict[str, str]) -> bytes:
    command = [Path(sys.executable).with_name("slidegrade"), "grade", target, "--model", model]
    return subprocess.check_output([*command, "--json", "--out", output_directory], env=os.environ | login)


def count_calls(options: argparse.Namespace, directory: Path) -> None:
    with StandIn() as server, open_slide(write_slide(options, directory)) as slide:
        server.add_user("owner", server.root_password, server.add_group("lab"))
        dataset, spacing_um = server.add_dataset("owner"), (slide.spacing.x_um, slide.spacing.y_um)
        for index in range(options.slides):
            image = server.add_image("owner", f"slide {index}", SlidePixels(slide), spacing_um, dataset)
        server.faults.delay_s = options.delay_ms / 1000
        host = f"{server.host}:{server.port}"
        login = {"OMERO_HOST": host, "OMERO_USER": "owner", "OMERO_PASSWORD": server.root_password}
        object_name = f"Image:{image}" if options.slides == 1 else f"Dataset:{dataset}"
        run_grade(f"omero://{host}/{object_name}", options.model, directory / "out", login)
        tile_call_count = server.calls.count("getTile")
        print(
            f"{len(server.calls)} calls ({tile_call_count} for tiles), {server.count_round_trips()} sequential"
        )


def time_grading(options: argparse.Namespace, directory: Path) -> None:
    path, slide_directory = write_slide(options, directory), directory / "slides"
    slide_directory.mkdir()
    for index in range(options.slides):
        shutil.copy(path, slide_directory / f"{index}{path.suffix}")

    def grade(target: str, output_name: str, login: dict[str, str]) -> float:
        start_s, cpu_s = time.perf_counter(), get_children_cpu_s()
        output = run_grade(target, options.model, directory / output_name, login)
        elapsed_s = time.perf_counter() - start_s
        rows = [(row["status"], row["tiles"]) for row in map(json.loads, output.splitlines())]
        print(
            f"  {output_name}: {elapsed_s:.2f} s, {get_children_cpu_s() - cpu_s:.2f} CPU-s; status and tiles: {rows}"
        )
        return elapsed_s

    local, remote = [], []
    for run in range(REPEAT_COUNT):
        with start_standin([path], options.slides, options.delay_ms) as server_info:
            local.append(grade(str(slide_directory), f"file-{run}", {}))
            remote.append(grade(server_info["target"], f"omero-{run}", server_info["environment"]))
            cpu_s = get_children_cpu_s()
        print(f"  the stand-in: {get_children_cpu_s() - cpu_s:.2f} CPU-s, its start included")
    file_s, omero_s = statistics.median(local), statistics.median(remote)
    print(
        f"file {file_s:.2f} s, OMERO {omero_s:.2f} s, ratio {omero_s / file_s:.2f} (medians of {REPEAT_COUNT})"
    )


def time_pixels(options: argparse.Namespace, directory: Path) -> None:
    side_px = options.side_px

    def list_boxes(size: int) -> list[tuple[int, int, int, int]]:
        starts = range(0, side_px, size)
        return [(x, y, min(size, side_px - x), min(size, side_px - y)) for y in starts for x in starts]

    with start_standin([write_slide(options, directory)], delay_ms=options.delay_ms) as server_info:
        login = server_info["environment"]
        settings = OmeroSettings(
            host=login["OMERO_HOST"], user=login["OMERO_USER"], password=login["OMERO_PASSWORD"]
        )
        with open_repository(settings, "Image:1") as repository:
            entry = next(repository.entries())

            def read_all() -> None:
                with repository.open(entry) as slide, ThreadPoolExecutor(slide.read_concurrency) as pool:
                    for _ in pool.map(lambda box: slide.read(0, *box), list_boxes(MAX_READ_PX)):
                        pass

            slidegrade_s = statistics.median(measure_seconds(read_all) for _ in range(REPEAT_COUNT))
        megabytes = side_px * side_px * 3 / 1e6
        print(f"slidegrade: {megabytes / slidegrade_s:.0f} MB/s")
        client = omero.client(settings.host, settings.port)
        client.createSession(login["OMERO_USER"], login["OMERO_PASSWORD"])
        with BlitzGateway(client_obj=client) as gateway:
            pixels = gateway.getObject("Image", 1).getPrimaryPixels()
            for size in (1024, MAX_READ_PX):
                tiles = [(0, channel, 0, box) for box in list_boxes(size) for channel in range(3)]
                gateway_s = measure_seconds(lambda tiles=tiles: sum(1 for _ in pixels.getTiles(tiles)))
                print(
                    f"getTiles, {size} px: {megabytes / gateway_s:.0f} MB/s; "
                    f"slidegrade: {gateway_s / slidegrade_s:.1f} times that"
                )


def open_repository(settings: OmeroSettings, object_name: str) -> Repository:
    return connect(f"omero://{settings.server}/{object_name}", Access(options=(("omero", settings),)))


def serve_graded_images(pipe: Connection, image_count: int, delay_ms: float) -> None:
    """Serve `image_count` images, each with three regions, a record, ten key-values and a tag."""
    with StandIn() as server:
        server.add_user("owner", server.root_password, server.add_group("lab"))
        dataset, source = server.add_dataset("owner"), ArrayPixels(np.zeros((8, 8, 3), np.uint8))
        ids = [
            server.add_image("owner", f"slide {index}", source, dataset_id=dataset)
            for index in range(image_count)
        ]
        settings = OmeroSettings(
            host=server.host, port=server.port, user="owner", password=server.root_password
        )
        change = replace(
            build_sample_change(), metadata={f"{key_prefix('model')}{index}": "value" for index in range(10)}
        )
        with open_repository(settings, f"Image:{ids[0]}") as repository:
            repository.update(next(repository.entries()), lambda _: change)
        db = server.db

        def copy_row(row, **fields):
            copied_fields = {name: value for name, value in row.fields.items() if name != "id"}
            return db.insert(row.kind, row.owner, row.group, **copied_fields | fields)

        first, *others = (db.get("Image", image_id) for image_id in ids)
        for image in others:
            for link in first.list_referrers("ImageAnnotationLink", "parent"):
                child = link.fields["child"]
                copy_row(
                    link, parent=image, child=child if child.kind == "TagAnnotation" else copy_row(child)
                )
            for roi in first.list_referrers("Roi", "image"):
                new_roi = copy_row(roi, image=image)
                for shape in roi.list_referrers("Shape", "roi"):
                    copy_row(shape, roi=new_roi)
        gc.freeze()  # avoids repeated garbage collector scans of the stand-in's rows
        server.faults.delay_s = delay_ms / 1000
        server.calls.clear()
        pipe.send(settings)
        while pipe.recv():
            pipe.send(len(server.calls))
            server.calls.clear()


def time_checking(options: argparse.Namespace, _: Path) -> None:
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    process = context.Process(
        target=serve_graded_images, args=(child_pipe, options.images, options.delay_ms), daemon=True
    )
    process.start()

    def measure_and_print(description: str, operation: Callable[[], object]) -> None:
        cpu_s = time.process_time()
        wall_s = measure_seconds(operation)
        pipe.send(True)
        print(
            f"{description}: {wall_s:.2f} s ({time.process_time() - cpu_s:.2f} client CPU-s), {pipe.recv()} calls"
        )

    with open_repository(pipe.recv(), "Dataset:1") as repository:
        entries = []
        measure_and_print(
            f"log in and list {options.images} graded images",
            lambda: entries.extend(repository.entries()),
        )
        sampled_entries = entries[:1000]
        measure_and_print(
            f"read the results of {len(sampled_entries)}",
            lambda: [repository.read(entry).records["model"] for entry in sampled_entries],
        )
    pipe.send(False)
    process.join()


def main() -> None:
    benchmarks = {"grade": time_grading, "calls": count_calls, "pixels": time_pixels, "check": time_checking}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--delay-ms", type=float, default=20)
    parser.add_argument("--slide", type=Path)
    parser.add_argument("--side-px", type=int, default=12288, help="at 1 µm a pixel")
    parser.add_argument("--slides", type=int, default=1, help="copies to grade in one command")
    parser.add_argument("--model", default="necrosis-starter")
    parser.add_argument("--images", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[options.benchmark](options, Path(directory))


if __name__ == "__main__":
    main()
