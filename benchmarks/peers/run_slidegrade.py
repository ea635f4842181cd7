"""Runs `slidegrade grade`, and times its networks."""

import csv
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from grading.parallel import get_core_count
from integration.cli import main as slidegrade

DURATIONS_S = []


def wrap_with_timer(function: Callable, clock: Callable[[], float]) -> Callable:
    def wrapper(*arguments: object) -> object:
        start = clock()
        output = function(*arguments)
        DURATIONS_S.append(clock() - start)
        return output

    return wrapper


def main(slide_directory: str, model: str, output_directory: str) -> None:
    if os.environ.get("SLIDEGRADE_DEVICE") == "cpu":
        from grading.runtimes.ncnn import NcnnNetwork

        # One call runs on each core.
        NcnnNetwork.__call__ = wrap_with_timer(
            NcnnNetwork.__call__, lambda: time.thread_time() / get_core_count()
        )
    else:
        from grading.runtimes.torch import TorchNetwork

        TorchNetwork._run_with_precision_check = wrap_with_timer(
            TorchNetwork._run_with_precision_check, time.perf_counter
        )
    slidegrade(["grade", slide_directory, "--model", model, "--out", output_directory], standalone_mode=False)
    tiles = {
        f"{table.parent.name.split('_')[0]},{row['x']},{row['y']}": float(row["probability"])
        for table in Path(output_directory).rglob("tiles.csv")
        for row in csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
    }
    Path(output_directory, "measured.json").write_text(
        json.dumps({"tiles": tiles, "network_s": sum(DURATIONS_S)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
