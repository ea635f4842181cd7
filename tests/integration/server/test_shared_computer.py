"""Consecutive users of one browser."""

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("omero")

import omero.clients

from tests.integration.server.omero_site import PASSWORD, OmeroSite
from tests.integration.server.support import submit_batch, wait_for_batch
from tests.integration.server.test_pages import browser  # noqa: F401

pytestmark = pytest.mark.omero


@pytest.fixture
def site(omero_server, facility):
    site = OmeroSite(omero_server, facility)
    site.image_id = site.add_image("private slide")
    site.configure()
    return site


def log_in_to_omero_web(site, user):
    """Open a session with OMERO.web's agent name. Its logout view calls `killSession`."""
    client = omero.client(site.omero_server.host, site.omero_server.port)
    client.setAgent("OMERO.web")
    client.createSession(site.names[user], PASSWORD)
    return client


def get_script_link(site, client, user):
    target = f"Image:{site.image_id}"
    headers = site.create_session_headers(user) | {"Authorization": ""}
    return client.post("/api/status", json={"targets": [target]}, headers=headers).json()["url"]


def test_a_page_requires_a_valid_login_of_the_user_in_its_link(standin, site, facility):
    with facility.run_server() as client:
        batch = submit_batch(
            client,
            f"Image:{site.image_id}",
            headers=site.create_session_headers("owner") | {"Authorization": ""},
        )
        wait_for_batch(client, batch["id"])
        assert batch["url"].endswith("/batches/1?user=owner")

        def log_in(**form):
            client.post("/login", data=form or {"user": "owner", "password": PASSWORD})
            return {"Cookie": f"slidegrade={client.cookies['slidegrade']}"}

        for path in ("/", "/batches/1", "/results/1", "/results/1/report.html", "/results/1/tiles.csv"):
            cookie = log_in()
            response = client.get(path, params={"user": "owner"})
            assert (response.status_code, response.headers["Cache-Control"]) == (
                200,
                "no-store",
            )
            response = client.get(path, params={"user": "stranger"})
            assert response.headers["location"] == f"/login?then={path}&user=stranger"
            assert client.get(path, headers=cookie).status_code == 303
        log_in(token=facility.token)
        assert client.get(batch["url"]).status_code == 303

        replaced_cookie = log_in()
        log_in(user="stranger", password=PASSWORD)
        assert client.get("/", headers=replaced_cookie).status_code == 303

        cookie, web_client = log_in(), log_in_to_omero_web(site, "owner")
        log_in_to_omero_web(site, "colleague").killSession()
        assert "private slide" in client.get("/").text
        web_key = web_client.getSessionId()
        web_client.killSession()
        assert client.get("/results/1/report.html").status_code == 303
        for headers in (cookie, {"X-OMERO-Session": web_key}):
            assert client.get("/api/results", headers=headers | {"Authorization": ""}).status_code == 401

        for path in ("/results/99", "/results/x", "/sweeps", "/no-such-page", "/login"):
            cookie = log_in()
            assert "Log out" in client.get(path).text
            assert client.post("/logout", data={"form_token": "stale"}).headers["location"] == "/login"
            assert not client.cookies and client.get("/", headers=cookie).status_code == 303
        assert client.post("/logout").headers["location"] == "/login"

        cookie = log_in()
        standin.faults.schedule_disconnect(0, outage=True)
        assert client.post("/logout").headers["location"] == "/login"
        standin.faults.reset()
        assert client.get("/", headers=cookie).status_code == 303


def test_the_next_user_sees_nothing_in_chromium(browser, site, facility):  # noqa: F811
    facility.run_sweep()
    with facility.run_server() as client:
        for logout_method in ("another user's link", "Log out", "OMERO.web logout"):
            web_client = log_in_to_omero_web(site, "owner")
            browser.open(get_script_link(site, client, "owner"))
            browser.type("password", PASSWORD)
            browser.click("Log in with OMERO")
            browser.click("private slide")
            if logout_method == "Log out":
                browser.click("Log out")
            elif logout_method == "OMERO.web logout":
                browser.open(f"http://127.0.0.1:{facility.port}/health")  # any page without a login check
            else:
                browser.open(get_script_link(site, client, "colleague"))
                assert (
                    browser.evaluate("document.querySelector('[name=user]').value") == site.names["colleague"]
                )
            if logout_method == "OMERO.web logout":
                web_client.killSession()
            browser.go_back()
            assert browser.get_texts("h1") == ["Log in"] and not browser.get_texts("iframe"), logout_method
            web_client.closeSession()
