import os
import re
import signal
import stat
import subprocess

import pytest

from integration.jobs.slide_job import GradingOptions
from integration.repository import Entry
from integration.results.slide_result import SlideResult
from integration.server.queue.ledger import Ledger
from integration.server.queue.records import AttemptResult, BatchSpec
from tests.integration.server.faulty_plugin import read_open_log
from tests.integration.server.support import (
    BLANK,
    MOSTLY_NECROTIC,
    VIABLE,
    submit_batch,
    wait_for_batch,
    wait_until,
)

pytest.importorskip("fastapi")
posix_only = pytest.mark.skipif(os.name != "posix", reason="Needs signals")


def read_metrics(client):
    """Return the samples of /metrics, keyed by name and label values."""
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_every_result_field_reaches_the_api_and_the_slide_page(facility):
    facility.configure()
    result = SlideResult(
        "a.tif",
        "review",
        model="test",
        uri="a",
        tiles=16,
        likely_label="<b>viable</b>",
        excluded_mm2=0.262144,
    )
    with Ledger(facility.state) as ledger:
        batch_id = ledger.queue.begin_batch(
            BatchSpec("grade", "test", GradingOptions(), "title"), ledger.owner
        )
        ledger.queue.open_batch(batch_id, [("target", Entry("a", "a", "a.tif", ""))], {})
        job = ledger.queue.claim_job(batch_id)
        ledger.queue.finish_job(job, "review", result)
        ledger.slides.store_result(job, "", AttemptResult(result))
    with facility.run_server() as client:
        for path in ("/api/results/1", "/api/jobs/1"):
            assert client.get(path).json()["result"] == result.as_dict() | {"notes": []}
        client.post("/login", data={"token": facility.token})
        page = client.get("/results/1").text
    assert "Likely label, to be reviewed: &lt;b&gt;viable&lt;/b&gt;" in page
    assert "Excluded tissue: 0.262 mm²" in page
    assert "<dt>tiles</dt><dd>16</dd>" in page


def test_slides_are_submitted_polled_and_ranked(facility):
    facility.add_slides("some")
    facility.add_slides("most", layout=MOSTLY_NECROTIC)
    facility.add_slides("none", layout=VIABLE)
    facility.add_slides("blank", layout=BLANK)
    facility.configure(target=facility.slides)
    with facility.run_server() as client:
        assert [model["name"] for model in client.get("/api/models").json()] == ["test"]
        batch = wait_for_batch(client, submit_batch(client, facility.slides)["id"])
        assert batch["counts"] == {"graded": 3, "refused": 1}
        assert batch["summary"].startswith("3 graded, 1 refused. blank.tif: refused: ")
        worklist = client.get("/api/results").json()
        assert [row["result"]["slide"] for row in worklist] == ["most.tif", "some.tif", "none.tif"]
        assert client.get("/api/results?list=problems").json()[0]["result"]["slide"] == "blank.tif"
        assert client.get(f"/api/results/{worklist[0]['id']}/result.json").json()["slide"] == "most.tif"
        assert (
            read_metrics(client).items()
            >= {
                ("slidegrade_finished_jobs_total", "graded"): 3,
                ("slidegrade_jobs", "queued"): 0,
                ("slidegrade_slides", "problems"): 1,
                ("slidegrade_workers",): 1,
                ("slidegrade_sweep_paused", "nightly"): 0,
            }.items()
        )

        removal = submit_batch(
            client, facility.slides / "most.tif", facility.slides / "blank.tif", action="remove"
        )
        assert wait_for_batch(client, removal["id"])["counts"] == {"removed": 1, "skipped": 1}
        assert client.post("/api/sweeps/nightly/run").status_code == 202
        wait_for_batch(client, removal["id"] + 1)
        assert "graded" not in client.get("/api/sweeps").json()[0]["runs"][0]["counts"]
        assert len(client.get("/api/results").json()) == 2
        regraded_batch = wait_for_batch(client, submit_batch(client, facility.slides / "most.tif")["id"])
        assert regraded_batch["summary"] == "1 graded. most.tif: predicted necrosis, 75% of the tissue."


def test_every_route_except_health_requires_authentication(facility):
    facility.configure()
    with facility.run_server() as client:
        paths = client.get("/openapi.json").json()["paths"]
        endpoints = [
            (method, path) for path, methods in paths.items() for method in methods if path != "/health"
        ]
        assert len(endpoints) > 12
        del client.headers["Authorization"]
        for method, path in [*endpoints, ("get", "/openapi.json")]:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"X-OMERO-Session": facility.token}):
                response = client.request(method, re.sub(r"\{\w+\}", "1", path), headers=headers)
                assert response.status_code == 401, path
        for path in (
            "/",
            "/review",
            "/problems",
            "/batches",
            "/batches/1",
            "/sweeps",
            "/results/1/report.html",
        ):
            assert client.get(path).headers["location"].startswith("/login")
        assert client.get("/health").json() == {"status": "ok"}

        assert client.post("/login", data={"token": "wrong"}).status_code == 401
        login = client.post("/login", data={"token": facility.token, "then": "//elsewhere"})
        assert (login.headers["location"], client.get("/").status_code) == ("/", 200)
        assert client.get("/api/models").status_code == 401
        assert client.post("/sweeps", data={"name": "nightly"}).status_code == 403
    if os.name == "posix":
        for path in (facility.state, facility.state / "token", facility.state / "ledger.sqlite"):
            assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


@posix_only
def test_requests_are_restricted_to_configured_targets_models_and_limits(facility):
    facility.add_slides("a", "b", "c")
    outside_directory = facility.directory / "slides-private"
    outside_directory.mkdir()
    (facility.slides / "link").symlink_to(outside_directory)
    facility.configure({"max_queued": 2}, target=facility.slides)
    with facility.run_server() as client:

        def get_submission_status(target, **fields):
            body = {"targets": [str(target)], "model": "test", **fields}
            return client.post("/api/batches", json=body).status_code

        for target in (
            outside_directory,
            facility.slides / ".." / outside_directory.name,
            facility.slides / "link",
            "Image:1",
            "\0",
        ):
            assert get_submission_status(target) == 403
        assert get_submission_status(facility.slides, model="synthetic-demo") == 403
        assert (
            get_submission_status(facility.slides / "missing.tif")
            == get_submission_status(facility.slides / "a.tif", mpp=900)
            == 400
        )
        assert get_submission_status(facility.slides, modle="test") == 422
        assert get_submission_status(facility.slides) == 429
        assert get_submission_status(facility.slides, within="x" * 70_000) == 413
        assert client.post("/api/batches", content=iter([b"{}"])).status_code == 411
        assert client.get("/api/jobs/7").status_code == 404
        assert client.get("/api/results/1/tiles.npz").status_code == 422
        assert client.get("/api/batches").json() == []


def test_queued_and_running_jobs_can_be_cancelled(facility, monkeypatch):
    monkeypatch.setattr("integration.server.workers.pool._STOP_TIMEOUT_S", 0.1)
    facility.add_slides("a-blocked", "b", "c")
    facility.configure()
    with facility.run_server() as client:
        batch = submit_batch(client, facility.faulty_target)["id"]
        wait_until(lambda: read_open_log(facility.slides))
        blocked_job, queued_job, _ = client.get(f"/api/batches/{batch}/jobs").json()
        assert client.delete(f"/api/jobs/{queued_job['id']}").json()["state"] == "cancelled"
        assert client.delete(f"/api/jobs/{blocked_job['id']}").status_code == 200
        assert wait_for_batch(client, batch)["counts"] == {"cancelled": 2, "graded": 1}

        batch = submit_batch(client, facility.faulty_target)["id"]
        wait_until(lambda: len(read_open_log(facility.slides)) == 3)
        client.delete(f"/api/batches/{batch}")
        assert wait_for_batch(client, batch)["counts"] == {"cancelled": 3}
    assert [path.parent.name[:5] for path in facility.slides.rglob("result.json")] == ["c_tif"]


@posix_only
def test_a_sweep_survives_kills_of_worker_and_server_and_sigterm_is_clean(facility):
    psutil = pytest.importorskip("psutil")
    facility.add_slides("a", "b-blocked", "c", "d")
    facility.configure()

    def wait_for_blocked_worker(attempt):
        list_pids = lambda: [pid for name, pid in read_open_log(facility.slides) if "blocked" in name]  # noqa: E731
        return psutil.Process(wait_until(lambda: list_pids()[attempt:])[0])

    def is_terminated(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with facility.start_process("serve") as server:
        facility.connect_client().post("/api/sweeps/nightly/run")
        first_worker = wait_for_blocked_worker(0)
        (facility.slides / "slides.csv").write_text("slide,tags\nd.tif,do-not-grade\n")
        first_worker.kill()
        orphaned_worker = wait_for_blocked_worker(1)
        assert "another process is still running it" in facility.run_command("sweep").stderr
        server.kill()
        wait_until(lambda: is_terminated(orphaned_worker))
    with facility.start_process("serve", stderr=subprocess.PIPE, text=True) as server:
        worker = wait_for_blocked_worker(2)
        server.send_signal(signal.SIGTERM)
        wait_until(lambda: "Stopping" in server.stderr.readline())
        (facility.slides / "unblock").touch()
        assert server.wait() == 0
        assert is_terminated(worker)
    with facility.run_server() as client:
        assert wait_for_batch(client, 1)["counts"] == {"graded": 3, "skipped": 1}
    assert len(list(facility.slides.rglob("result.json"))) == 3
