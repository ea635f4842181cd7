"""The pages after an image or a group membership was removed in OMERO."""

from contextlib import closing

import pytest

from tests.integration.server.inline_workers import inline_workers  # noqa: F401

pytest.importorskip("omero")
pytest.importorskip("fastapi")

from tests.integration.omero.lab import OmeroTestSite
from tests.integration.server.omero_site import OmeroSite


@pytest.mark.usefixtures("inline_workers")
def test_lists_omit_a_deleted_image_and_work_for_a_user_who_left_its_group(omero_server, facility):
    site = OmeroSite(omero_server, facility)
    site.add_image("kept")
    deleted_image = site.add_image("deleted")
    site.configure()
    facility.run_sweep()
    site.delete_image(deleted_image)
    facility.run_sweep()
    with closing(OmeroTestSite(omero_server)) as administration, facility.run_server() as client:
        assert [row["result"]["slide"] for row in client.get("/api/results").json()] == ["kept"]
        account = administration.create_account("leaver", site.group, administration.create_group())
        form = {"user": account.name, "password": account.password}
        assert "kept" in client.post("/login", data=form, follow_redirects=True).text

        administration.remove_from_group(account, site.group)
        assert client.get("/review").headers["location"] == "/login?then=/review"
        response = client.post("/login", data=form, follow_redirects=True)
        assert (response.status_code, "kept" in response.text) == (200, False)
