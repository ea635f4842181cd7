"""slidegrade against WSInfer and TIAToolbox: whole processes, in turn, on the same slides and weights.

    python benchmarks/peers TISSUE --wsinfer ENV/bin/python --tiatoolbox ENV/bin/python --work DIR
    python benchmarks/peers TISSUE --wsinfer ENV/bin/python --work DIR --gpu

TISSUE is a directory of slides at 1 µm/px whose GeoJSON outlines are fields of 1024 px. docs/performance.md says how to
make the two environments. Slides and networks are built once, and kept in DIR.
"""

import argparse
import os
import statistics
import sys
from fnmatch import fnmatch
from pathlib import Path

from measuring import TILE_MM2, RunMetrics, measure_tool
from slides import SLIDES, read_fields, write_slide

CASES = [
    ("resection-40x-jpeg", "resnet18"),
    ("biopsy-40x-jpeg", "densenet161"),
    ("biopsy-40x-jpeg", "resnet18"),
    ("biopsy-40x-jpeg", "resnet50"),
    ("biopsy-40x-jp2k", "resnet18"),
    ("biopsy-20x-jp2k", "resnet18"),
    ("biopsy-20x-jpeg", "resnet18"),
    ("resection-20x-jpeg", "resnet18"),
    ("biopsy-10x-jpeg", "resnet18"),
    ("biopsy-40x-jpeg", "resnet34"),
    ("resection-40x-jpeg", "resnet34"),
]
GPU_CASES = [
    ("resection-40x-jpeg", "resnet18"),
    ("resection-20x-jpeg", "resnet18"),
    ("resection-40x-jpeg", "densenet161"),
]
# The comparison uses the first of each; --tune times them all.
SETTINGS = {
    # Reader, loading workers and batch size; always with --speedup.
    "wsinfer": [("tiffslide", 1, 8), ("openslide", 1, 8), ("openslide", 2, 8), ("openslide", 1, 32)],
    # torch.compile's mode, loading workers and batch size.
    "tiatoolbox": [("disable", 0, 8), ("disable", 1, 8), ("disable", 1, 32), ("default", 1, 8)],
}
GPU_SETTINGS = {"wsinfer": [("openslide", 16, 32), ("openslide", 16, 64), ("openslide", 8, 32)]}


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.tissue_directory, self.work_directory = arguments.tissue, arguments.work.resolve()
        self.settings = GPU_SETTINGS if arguments.gpu else SETTINGS
        self.pythons = {peer: getattr(arguments, peer) for peer in self.settings}
        self.copies = arguments.copies
        self.all_slides = sorted(self.tissue_directory.glob("*.tif"))
        self.held_out_slides = self.all_slides[1::3]  # also the biopsies' tissue

    def prepare_slides(self, name: str) -> Path:
        """Return a directory that contains only copies of the slide `name`, as WSInfer requires."""
        path = self.work_directory / "slides" / name / f"{name}.svs"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_slide(
                path, SLIDES[name], read_fields(self.held_out_slides if "biopsy" in name else self.all_slides)
            )
        if not (directory := self.work_directory / f"copies-{self.copies}" / name).exists():
            directory.mkdir(parents=True)
            for index in range(self.copies):
                (directory / f"{index}.svs").hardlink_to(path)
        return directory

    def prepare_network(self, name: str) -> Path:
        directory = self.work_directory / "networks" / name
        if not (directory / "bundle").exists() and name == "cascade":
            from cascade import write_cascade

            write_cascade(
                directory,
                self.tissue_directory,
                [slide for slide in self.all_slides if slide not in self.held_out_slides],
            )
        elif not (directory / "bundle").exists():
            from networks import write_network

            write_network(directory, name)
        return directory

    def run(self, tool: str, slide: str, network: str, settings_index: int = 0) -> RunMetrics:
        if tool in self.pythons:
            source = self.prepare_network(network) / "source"
            return measure_tool(
                self.pythons[tool],
                tool,
                self.prepare_slides(slide),
                source,
                self.settings[tool][settings_index],
            )
        model = "necrosis-starter" if tool == "starter" else self.prepare_network(network) / "bundle"
        model = self.prepare_network("cascade") / "bundle" if tool == "cascade" else model
        return measure_tool(Path(sys.executable), "slidegrade", self.prepare_slides(slide), model)

    def compare(self, slide: str, network: str, repeats: int) -> None:
        tools = ["slidegrade", *self.pythons, "cascade" if network == "resnet50" else "starter"]
        rounds = [{tool: self.run(tool, slide, network) for tool in tools} for _ in range(repeats)]
        runs = {
            tool: sorted((round_runs[tool] for round_runs in rounds), key=lambda run: run.wall_s)[
                repeats // 2
            ]
            for tool in tools
        }
        best_peer_rate = max(runs[peer].tiles_per_s for peer in self.pythons)
        for tool, run in runs.items():
            print(
                f"| {slide} | {network} | {tool} | {_format_metrics(run)} | {run.tiles_per_s / best_peer_rate:.2f} |",
                flush=True,
            )
        slidegrade_tiles, wsinfer_tiles = runs["slidegrade"].tiles, runs["wsinfer"].tiles
        if errors := [
            abs(slidegrade_tiles[tile_key] - wsinfer_tiles[tile_key])
            for tile_key in slidegrade_tiles.keys() & wsinfer_tiles.keys()
        ]:
            print(
                f"{slide}, {network}: on {len(errors)} common tiles the probabilities differ from WSInfer's by "
                f"{statistics.median(errors):.5f} (median) and {max(errors):.5f} (max); load {os.getloadavg()[0]:.1f}",
                file=sys.stderr,
            )


def _format_metrics(run: RunMetrics) -> str:
    speed = f"{run.tiles_per_s:.1f} | {run.tiles_per_s * TILE_MM2:.2f}"
    return f"{len(run.tiles)} | {run.wall_s:.1f} | {speed} | {run.peak_mb:.0f} | {run.network_s / run.wall_s:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tissue", type=Path)
    for name in ("wsinfer", "tiatoolbox"):
        parser.add_argument(f"--{name}", type=Path, help="the Python of its environment")
    parser.add_argument(
        "--work", type=Path, required=True, help="directory for slides and networks, about 1 GB"
    )
    parser.add_argument(
        "--only", default="*", help="a pattern for SLIDE/NETWORK, such as 'biopsy-*/resnet18'"
    )
    parser.add_argument("--repeats", type=int, default=1, help="rounds of each case; the median run is shown")
    parser.add_argument("--tune", action="store_true", help="time each of the peers' settings instead")
    parser.add_argument("--gpu", action="store_true", help="compare with WSInfer on this machine's GPU")
    parser.add_argument("--copies", type=int, default=1, help="copies of the slide in one call; for --gpu")
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments)
    if None in benchmark.pythons.values():
        parser.error(f"give {' and '.join(f'--{peer}' for peer in benchmark.pythons)}")
    if not arguments.gpu:
        os.environ.update(SLIDEGRADE_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")
    cases = [
        case for case in (GPU_CASES if arguments.gpu else CASES) if fnmatch("/".join(case), arguments.only)
    ]
    for slide, network in cases:
        benchmark.prepare_slides(slide)
        benchmark.prepare_network(network)
    if not (warm_up_marker := benchmark.work_directory / "warmed").exists():
        small = Benchmark(argparse.Namespace(**vars(arguments) | {"copies": 1}))
        for tool in ("slidegrade", *benchmark.pythons):  # the first run of each compiles its bytecode
            small.run(tool, "biopsy-10x-jpeg", "resnet18")
        warm_up_marker.touch()

    print("| Slide | Network | Tool | Tiles | Seconds | Tiles/s | mm²/s | Peak MB | In the network | Ratio |")
    print("|---" * 10 + "|")
    for slide, network in cases:
        if not arguments.tune:
            benchmark.compare(slide, network, arguments.repeats)
            continue
        for tool, choices in benchmark.settings.items():
            for index, settings in enumerate(choices):
                run = benchmark.run(tool, slide, network, index)
                print(f"| {slide} | {network} | {tool} {settings} | {_format_metrics(run)} | |", flush=True)
    if not arguments.tune and any(network == "resnet50" for _, network in cases):
        from cascade import measure_agreement

        print("\n" + measure_agreement(benchmark.prepare_network("cascade"), benchmark.held_out_slides))


if __name__ == "__main__":
    main()
