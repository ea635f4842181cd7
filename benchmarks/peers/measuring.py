"""Runs one tool on a directory of slides in a subprocess, and measures its time and memory."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

TILE_MM2 = 0.256**2


@dataclass(frozen=True)
class RunMetrics:
    wall_s: float
    network_s: float
    peak_mb: float
    tiles: dict[str, float]  # the positive probability by slide and corner

    @property
    def tiles_per_s(self) -> float:
        return len(self.tiles) / self.wall_s


def measure_tool(
    python: Path, tool: str, slide_directory: Path, model: Path | str, settings: tuple[object, ...] = ()
) -> RunMetrics:
    """Run run_`tool`.py with the interpreter `python` on `slide_directory`, and return its metrics."""
    script = Path(__file__).with_name(f"run_{tool}.py")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "HF_HUB_OFFLINE": "1"}
    with TemporaryDirectory() as output_directory, Path(output_directory, "log").open("w+") as log:
        command = list(
            map(str, (python, script, slide_directory, model, Path(output_directory, "run"), *settings))
        )
        start_s, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        while process.returncode is None:
            peak_bytes = max(peak_bytes, _measure_memory_bytes(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        wall_s = time.perf_counter() - start_s
        if process.returncode:
            log.seek(0)
            sys.exit(f"{tool} failed on {slide_directory.name}:\n{log.read()[-3000:]}")
        measured = json.loads(Path(output_directory, "run", "measured.json").read_bytes())
    return RunMetrics(wall_s, measured["network_s"], peak_bytes / 1e6, measured["tiles"])


def _measure_memory_bytes(process: psutil.Process) -> int:
    """Return the memory of `process` and its children: PSS where available, otherwise RSS."""
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            info = member.memory_full_info()
            total_bytes += getattr(info, "pss", info.rss)
    return total_bytes
