"""Time the API with a large ledger while the server grades, and track its memory use.

    python -m benchmarks.server_load [--jobs 100000] [--slides 1000] [--model NAME]

The ledger's old jobs and results are synthetic; half of its jobs wait in a sweep that is outside its hours.
The slides are copies of one small synthetic slide, and the default model is the tests' tiny one.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import psutil

from integration.repository import Entry
from integration.results.slide_result import SlideResult
from integration.server.config import Config
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import AttemptResult
from integration.server.sweeps.planning import build_batch_spec
from tests.bundles import write_bundle
from tests.integration.server.support import Facility, submit_batch

API_ROUTES = (
    "batches",
    "batches/1",
    "batches/1/jobs",
    "batches/2/jobs?state=queued",
    "jobs/777",
    "results",
    "sweeps",
)
PATHS = (*(f"/api/{path}" for path in API_ROUTES), "/health", "/metrics", "/", "/batches/1")


def populate_ledger(config: Config, job_count: int) -> str:
    """Insert `job_count` synthetic jobs, half of them finished. Return the model's name."""
    sweep = config.sweep[0]
    order = build_batch_spec(sweep, config.load_bundles()[sweep.model])
    entries = [
        Entry(str(index), f"file:///old/{index}.svs", f"{index}.svs", "") for index in range(job_count // 2)
    ]
    with Ledger(config.server.state_dir) as ledger, ledger.database.transaction():
        for is_finished in (True, False):
            batch = ledger.queue.begin_batch(order, ledger.owner)
            ledger.queue.open_batch(batch, [(sweep.target, entry) for entry in entries], {})
            if is_finished:
                for job in ledger.queue.list_jobs(batch):
                    metrics = {"label": "necrosis", "probability": job.id % 997 / 997, "tiles": 9000}
                    result = SlideResult(job.slide, "graded", model=order.model, uri=job.uri, **metrics)
                    ledger.queue.finish_job(job, "graded", result)
                    ledger.slides.store_result(job, "", AttemptResult(result))
                ledger.queue.close_batch(batch)
    return order.model


def measure_memory_mb(server: psutil.Process) -> dict[str, int]:
    worker = max(child.memory_info().rss for child in server.children())
    return {"server": server.memory_info().rss >> 20, "worker": worker >> 20}


def compute_p95_ms(durations_s: list[float]) -> float:
    return round(1000 * statistics.quantiles(durations_s, n=20, method="inclusive")[-1], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--slides", type=int, default=1000)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        facility = Facility(Path(directory), arguments.model or write_bundle(Path(directory, "model")).folder)
        (first_slide,) = facility.add_slides(0)
        for index in range(1, arguments.slides):
            shutil.copy(first_slide, facility.slides / f"{index}.tif")
        hour = datetime.now(UTC).hour
        hours = f"{(hour + 6) % 24}-{(hour + 7) % 24}"
        model = populate_ledger(
            facility.configure(target=facility.slides, hours=hours, time_zone="UTC"), arguments.jobs
        )
        with facility.start_process("serve", stderr=subprocess.DEVNULL) as server:
            client, durations_s, memory = facility.connect_client(), defaultdict(list), {}
            client.post("/login", data={"token": facility.token})
            start_s, batch = time.perf_counter(), submit_batch(client, facility.slides, model=model)
            while batch["waiting"]:
                for path in PATHS:
                    time.sleep(0.04)
                    durations_s[path].append(client.get(path).raise_for_status().elapsed.total_seconds())
                batch = client.get(f"/api/batches/{batch['id']}").json()
                if decile := 10 * (batch["slides"] - batch["waiting"]) // batch["slides"]:
                    memory.setdefault(
                        decile * batch["slides"] // 10, measure_memory_mb(psutil.Process(server.pid))
                    )
            all_durations_s = [value for values in durations_s.values() for value in values]
            metrics = {
                "slides": batch["counts"],
                "seconds": round(time.perf_counter() - start_s),
                "requests": len(all_durations_s),
                "p95_ms": compute_p95_ms(all_durations_s),
                "p95_ms_by_path": {path: compute_p95_ms(values) for path, values in durations_s.items()},
                "megabytes_after_slides": memory,
                "load": round(os.getloadavg()[0], 1),
            }
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
