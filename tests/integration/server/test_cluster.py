"""Tests with a real Dask scheduler and worker subprocesses."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import pytest

from integration.qupath.create import NewSlide, create_project
from tests.integration.server.faulty_plugin import read_open_log
from tests.integration.server.support import BLANK, SLIDEGRADE, wait_until

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(facility):
    with distributed.LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as scheduler:
        options = "--nthreads 1 --no-nanny --no-dashboard --host 127.0.0.1".split()  # noqa: SIM905
        command = [sys.executable, "-m", "dask", "worker", scheduler.scheduler_address, *options]
        workers = [subprocess.Popen(command, cwd=facility.directory) for _ in range(2)]
        try:
            wait_until(lambda: len(scheduler.scheduler.workers) == 2)
            yield scheduler.scheduler_address, {worker.pid: worker for worker in workers}
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_grading_and_sweeps_survive_the_loss_of_a_cluster_worker(facility, cluster):
    address, workers = cluster
    paths = facility.add_slides("a", "b-blocked", "c", "d")
    facility.add_slides("e", layout=BLANK)

    def run_grade(target, *options):
        command = [
            *SLIDEGRADE,
            "grade",
            target,
            "--model",
            facility.bundle,
            "--out",
            facility.directory / "out",
        ]
        lines = subprocess.run([*command, "--json", *options], stdout=subprocess.PIPE).stdout.splitlines()
        get_fields = itemgetter("slide", "status", "probability", "positive_fraction")
        return [get_fields(json.loads(line)) for line in lines]

    local_results = run_grade(facility.slides, "--dry-run")
    with ThreadPoolExecutor(1) as executor:
        cluster_future = executor.submit(run_grade, facility.faulty_target, "--cluster", address)
        try:
            workers[wait_until(lambda: dict(read_open_log(facility.slides)).get("b-blocked.tif"))].kill()
        finally:
            (facility.slides / "unblock").touch()
        assert cluster_future.result() == local_results
    assert [status for _, status, *_ in local_results] == ["graded"] * 4 + ["refused"]
    assert {pid for name, pid in read_open_log(facility.slides) if "blocked" in name} == workers.keys()
    assert {pid for _, pid in read_open_log(facility.slides)} == workers.keys()

    project = create_project(
        facility.directory / "qupath" / "p.qpproj", [NewSlide(path, (), {}) for path in paths]
    )
    facility.configure({"cluster": address, "workers": 3}, target=project)
    results = facility.run_sweep()
    assert sorted(
        (f"{name}.tif", result["status"], result["probability"]) for name, result in results.items()
    ) == [row[:3] for row in local_results[:4]]
