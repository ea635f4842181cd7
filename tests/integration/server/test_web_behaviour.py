"""Logins, unknown addresses, live progress and advice on the pages."""

import re
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import pytest

from integration.qupath.create import NewSlide, create_project
from integration.server.advice import adapt_advice
from tests.bundles import write_mosaic
from tests.integration.server.inline_workers import inline_workers  # noqa: F401
from tests.integration.server.support import NECROTIC, VIABLE, submit_batch, wait_for_batch, wait_until
from tests.integration.server.test_pages import browser  # noqa: F401

pytest.importorskip("fastapi")
pytestmark = pytest.mark.usefixtures("inline_workers")


def configure_outside_hours(facility):
    facility.add_slides("a")
    hour = datetime.now(UTC).hour
    facility.configure(hours=f"{(hour + 3) % 24}-{(hour + 4) % 24}", time_zone="UTC")


def log_in(client, facility, then="/"):
    return client.post("/login", data={"token": facility.token, "then": then}).headers["location"]


def get_return_path(response):
    return parse_qs(urlsplit(response.headers["location"]).query)["then"][0]


def test_a_login_leads_back_to_the_request_and_reports_an_action_that_was_not_carried_out(facility):
    configure_outside_hours(facility)
    with facility.run_server() as client:
        for path in ("/review?model=a+%26+b&page=2", "/?model=test", "/results/1/tiles.csv"):
            client.cookies.clear()
            assert log_in(client, facility, get_return_path(client.get(path))) == path
        for then in ("//elsewhere", "/\\elsewhere", "https://elsewhere", "/a\r\nb", "/..//elsewhere"):
            assert log_in(client, facility, then) == "/"

        client.cookies.clear()
        assert get_return_path(client.post("/batches/7/cancel")).startswith("/batches/7?")
        response = client.post("/sweeps", data={"name": "nightly"})
        assert "was not carried out" in client.get(response.headers["location"]).text
        page = client.get(log_in(client, facility, get_return_path(response))).text
        assert "was not carried out" in page and "It has not run yet" in page

        form = {"name": "nightly", "form_token": re.search(r'"form_token" value="(.*?)"', page)[1]}
        assert [client.post("/sweeps", data=form).status_code for _ in range(2)] == [303, 303]
        wait_until(lambda: "1 queued. Waiting for its hours" in client.get("/batches/1").text)
        assert ">waiting<" in client.get("/sweeps").text
        assert len(client.get("/api/batches").json()) == 1

        for path in ("/nowhere", "/results/first", "/batches/1/cancel", "/metrics2", "/api/nowhere"):
            response = client.get(path, headers={"Accept": "text/html"})
            assert (response.status_code, "There is no page" in response.text) == (404, True), path
        assert client.get("/api/nowhere").json() == {"detail": "Not Found"}


def test_progress_updates_without_moving_the_focus(browser, facility):  # noqa: F811
    configure_outside_hours(facility)
    with facility.run_server() as client:
        client.post("/api/sweeps/nightly/run")
        browser.open(f"http://127.0.0.1:{facility.port}/batches")
        browser.type("token", facility.token)
        browser.click("Log in with the token")
        browser.evaluate("document.querySelector('main a').focus()")
        submit_batch(client, facility.faulty_target)
        wait_until(lambda: len(browser.get_texts("main a")) == 2, 30)
        assert browser.evaluate("document.activeElement.pathname") == "/batches/1"
        assert browser.console_errors == []


def test_following_the_advice_for_a_missing_pixel_size_clears_the_problem(facility):
    write_mosaic(facility.slides / "a.tif", NECROTIC, spacing_um=None)
    facility.configure(target=facility.slides)
    with facility.run_server() as client:

        def run_sweep(batch_id):
            wait_until(lambda: client.post("/api/sweeps/nightly/run").status_code == 202)
            return wait_for_batch(client, batch_id)["summary"]

        log_in(client, facility)
        assert "slides.csv" in run_sweep(1)
        assert run_sweep(2) == "1 still refused."
        for path in ("/problems", "/results/1", "/batches/1"):
            page = client.get(path).text
            assert "column mpp" in page and "--mpp" not in page
        (facility.slides / "slides.csv").write_text("slide,mpp\na.tif,1\n")
        assert run_sweep(3).startswith("1 graded")
        # A pixel size from a submission, as OMERO's script sends it, also outlasts the next sweep.
        write_mosaic(facility.slides / "b.tif", VIABLE, spacing_um=None)
        wait_for_batch(client, submit_batch(client, facility.slides / "b.tif", mpp=1)["id"])
        assert "refused" not in run_sweep(5)
        assert client.get("/api/results?list=problems").json() == []

        assert client.get("/results/1/report.html").status_code == 200
        report = next(facility.slides.rglob("report.html"))
        report.unlink()
        report.symlink_to(facility.state / "token")
        assert client.get("/results/1/report.html").status_code == 404


def test_a_missing_qupath_slide_names_the_path_map_setting(facility):
    (slide,) = facility.add_slides("a")
    project = create_project(facility.directory / "qupath" / "project.qpproj", [NewSlide(slide, (), {})])
    (moved_directory := facility.directory / "moved").mkdir()
    slide.rename(moved_directory / slide.name)
    facility.configure({"attempts": 1}, target=project)
    reason = facility.run_sweep(exit_code=1)["a"]["reason"]
    assert f'Add "{facility.slides.as_posix()}" to path_map' in reason
    path_map = f'[server.path_map]\n"{facility.slides.as_posix()}" = "moved"\n'
    facility.path.write_text(facility.path.read_text() + path_map)
    assert facility.get_sweep_statuses() == {"a": "graded"}


@pytest.mark.parametrize(
    ("uri", "expected"), [("omero://host/Image:1", "Grade Slides"), ("file:///project.qpproj#1", "QuPath")]
)
def test_advice_depends_on_the_repository(uri, expected):
    assert expected in adapt_advice("Give it in µm with --mpp.", uri)
