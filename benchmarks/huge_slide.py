"""Grade a 100,000 px square slide that has no pyramid, with some tissue and with ten times as much.

    python benchmarks/huge_slide.py [--model M] [--layout tiles|strips] [--tiles N] [--side-px N]

The tissue is synthetic. Exits with 1 if memory reaches 1 GB, or ten times the tissue takes over 11 times as long.
Needs Linux or macOS, and up to 2 GB in the temporary directory.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

TILE_PX = 256
STRIP_PX = 16
MAX_MEMORY_MB = 1000
MAX_TIME_RATIO = 11


@dataclass(frozen=True)
class RunMetrics:
    tile_count: int
    wall_s: float
    cpu_s: float
    peak_mb: float


def write_slide(path: Path, side_px: int, tissue_tile_count: int, layout: str) -> None:
    """Write a slide at 1 µm/px with a central square of tissue. Each distinct segment is compressed once."""
    import imagecodecs
    import numpy as np
    import tifffile

    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests import slides

    tiles_per_side, tissue_tiles_per_side = math.ceil(side_px / TILE_PX), round(math.sqrt(tissue_tile_count))
    tissue_range = range(
        (tiles_per_side - tissue_tiles_per_side) // 2, (tiles_per_side + tissue_tiles_per_side) // 2
    )
    glass, tissue = slides.generate_blank(TILE_PX, TILE_PX), slides.generate_tissue(TILE_PX, TILE_PX)

    def encode_segments() -> Iterator[bytes]:
        if layout == "tiles":
            empty, full = (bytes(imagecodecs.jpeg8_encode(pixels, level=85)) for pixels in (glass, tissue))
            for row in range(tiles_per_side):
                yield from (
                    full if row in tissue_range and column in tissue_range else empty
                    for column in range(tiles_per_side)
                )
            return
        band = np.hstack([tissue if column in tissue_range else glass for column in range(tiles_per_side)])[
            :, :side_px
        ]
        strips = [
            bytes(imagecodecs.zlib_encode(strip.tobytes())) for strip in np.vsplit(band, TILE_PX // STRIP_PX)
        ]
        empty = bytes(imagecodecs.zlib_encode(slides.generate_blank(side_px, STRIP_PX).tobytes()))
        for top in range(0, side_px, STRIP_PX):
            yield strips[top % TILE_PX // STRIP_PX] if top // TILE_PX in tissue_range else empty

    tifffile.imwrite(
        path,
        encode_segments(),
        shape=(side_px, side_px, 3),
        dtype="uint8",
        bigtiff=True,
        photometric="rgb",
        compression="jpeg" if layout == "tiles" else "zlib",
        tile=(TILE_PX, TILE_PX) if layout == "tiles" else None,
        rowsperstrip=None if layout == "tiles" else STRIP_PX,
        resolution=(1e4, 1e4),
        resolutionunit="centimeter",
    )


def measure_grading(path: Path, model: str) -> RunMetrics:
    command = [
        str(Path(sys.executable).with_name("slidegrade")),
        "grade",
        str(path),
        "--model",
        model,
        "--json",
    ]
    start_s = time.perf_counter()
    with subprocess.Popen([*command, "--out", str(path.with_suffix(""))], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        result = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
    if result["status"] not in ("graded", "review"):
        raise SystemExit(f"The slide was {result['status']}: {result['reason']}")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return RunMetrics(
        result["tiles"], time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, peak_mb
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="necrosis-starter")
    parser.add_argument("--layout", choices=("tiles", "strips"), default="tiles")
    parser.add_argument("--tiles", type=int, default=1000, help="tissue tiles in the smaller run")
    parser.add_argument("--side-px", type=int, default=100_000)
    options = parser.parse_args()
    runs = []
    print("   tiles   wall s    CPU s  peak MB")
    for tile_count in (options.tiles, 10 * options.tiles):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "huge.tif"
            # Write in a separate process, because a child inherits its parent's peak memory.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_slide, path, options.side_px, tile_count, options.layout).result()
            runs.append(run := measure_grading(path, options.model))
        print(f"{run.tile_count:8,} {run.wall_s:8.1f} {run.cpu_s:8.1f} {run.peak_mb:8.0f}", flush=True)
    small, large = runs
    ratio = large.wall_s / small.wall_s
    print(f"{large.tile_count / small.tile_count:.1f} times the tissue took {ratio:.1f} times as long")
    return int(ratio > MAX_TIME_RATIO or max(small.peak_mb, large.peak_mb) >= MAX_MEMORY_MB)


if __name__ == "__main__":
    sys.exit(main())
