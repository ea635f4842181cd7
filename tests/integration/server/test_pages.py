"""The pages in headless Chromium. Screenshots are saved in the test's temporary directory."""

import os
import shutil

import pytest

from tests.integration.server.browser import launch_chromium
from tests.integration.server.support import BLANK, MOSTLY_NECROTIC, VIABLE, wait_for_batch

pytest.importorskip("fastapi")

MARKUP = "<img src=x onerror=alert(1)> & co"


@pytest.fixture
def browser(tmp_path):
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None or os.name != "posix":
        (pytest.fail if os.environ.get("SLIDEGRADE_REQUIRE_ALL") else pytest.skip)("chromium is not on PATH")
    with launch_chromium(executable, tmp_path / "profile") as browser:
        yield browser


@pytest.mark.omero
def test_every_page_renders_for_the_administrator_and_a_user(browser, omero_server, facility, tmp_path):
    from tests.integration.server.omero_site import PASSWORD, OmeroSite

    site = OmeroSite(omero_server, facility)
    site.add_image("viable", VIABLE)
    site.add_image(MARKUP)
    necrotic_image = site.add_image("most", MOSTLY_NECROTIC)
    site.add_image("stroma", "SSSS SSSS SSSS SSSN")
    site.add_image("glass", BLANK)
    site.configure(cron="0 2 * * *", time_zone="Europe/Berlin")
    url = f"http://127.0.0.1:{facility.port}"

    def inspect_page(name, link=None):
        if link:
            browser.click(link)
        (tmp_path / f"{name}.png").write_bytes(browser.capture_screenshot())
        assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return browser.get_texts("td:first-child")

    with facility.run_server() as client:
        browser.open(f"{url}/sweeps")
        inspect_page("login")
        browser.type("token", facility.token)
        browser.click("Log in with the token")
        browser.click("Run now")
        wait_for_batch(client, 1)
        assert len(inspect_page("sweeps", "Sweeps")) == 1
        assert browser.get_texts("td:last-child") == ["3 graded, 1 to review, 1 refused."]
        (title,) = inspect_page("progress", "Progress")
        assert len(inspect_page("batch", title)) == 5
        browser.click("Log out")

        browser.type("user", site.names["colleague"])
        browser.type("password", PASSWORD)
        assert inspect_page("worklist", "Log in with OMERO") == ["most", MARKUP, "viable"]
        assert "Sweeps" not in browser.get_texts("header a")
        inspect_page("report", "most")
        assert "Predicted: necrosis" in browser.evaluate("frames[0].document.body.innerText")
        assert browser.evaluate("document.querySelector('main a').href").endswith(
            f"?show=image-{necrotic_image}"
        )
        assert inspect_page("review", "Review") == ["stroma"]
        inspect_page("review-report", "stroma")
        assert inspect_page("problems", "Problems") == ["glass"]
        assert inspect_page("refused", "glass") == []
        assert inspect_page("own-progress", "Progress") == []
    assert any(request.endswith("/report.html") for request in browser.requests)
    assert all(request.startswith((url, "data:")) for request in browser.requests)
    assert browser.console_errors == []
