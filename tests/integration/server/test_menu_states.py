"""What the server reports to the OMERO scripts, for several users of one group."""

import numpy as np
import pytest

pytest.importorskip("fastapi")
pytest.importorskip("omero")

from omero.rtypes import rstring

from integration.omero.labels import TAG_NAMESPACE
from tests.integration.omero.lab import build_object
from tests.integration.server.inline_workers import inline_workers  # noqa: F401
from tests.integration.server.omero_site import OmeroSite
from tests.integration.server.support import submit_batch, wait_for_batch
from tests.omero_standin import rights

pytestmark = [pytest.mark.omero, pytest.mark.usefixtures("inline_workers")]


class MenuUser:
    """Sends the scripts' requests as the user with `role`."""

    def __init__(self, site, client, role):
        self._client, self._headers = client, site.create_session_headers(role) | {"Authorization": ""}

    def run_batch(self, target, **fields):
        batch = submit_batch(self._client, target, headers=self._headers, **fields)
        return wait_for_batch(self._client, batch["id"])

    def get_status(self, *targets):
        return self._client.post("/api/status", json={"targets": targets}, headers=self._headers).json()

    def list_problems(self):
        rows = self._client.get("/api/results?list=problems", headers=self._headers).json()
        return [row["problem"] for row in rows]


def test_status_follows_the_record_and_the_last_job(omero_server, facility, monkeypatch):
    site = OmeroSite(omero_server, facility)
    image, other_image = site.add_image("one"), site.add_image("two")
    site.configure({"attempts": 1})
    with facility.run_server() as client, site.log_in("owner") as account:
        owner, target = MenuUser(site, client, "owner"), f"Image:{image}"
        assert owner.run_batch(target, within="Tumr")["counts"] == {"refused": 1}
        assert owner.get_status(target)["summary"].startswith("one: test refused (No outline has the class")
        assert ["Tumr" in problem for problem in owner.list_problems()] == [True]
        with monkeypatch.context() as patch:
            patch.setattr("integration.jobs.inference.open_tiles", None)
            assert owner.run_batch(target)["counts"] == {"failed": 1}
        assert owner.get_status(target)["summary"].startswith("one: test failed (")
        assert len(owner.list_problems()) == 1
        assert owner.run_batch(target)["counts"] == {"graded": 1} and not owner.list_problems()

        (tag,) = account.list_annotations(image, TAG_NAMESPACE)
        (link,) = account.find("select l from ImageAnnotationLink l where l.child.id = :id", tag.id.val)
        account.delete("ImageAnnotationLink", link.id.val)
        for image_id in (image, other_image):
            account.add_tag(image_id, "slidegrade pilot")
        status = owner.get_status(target, f"Dataset:{site.dataset}")
        assert status["slides"] == ["one: test predicted: necrosis", "two: not graded"]

        owner.run_batch(target, within="Tumr")
        summary = owner.get_status(f"Dataset:{site.dataset}")["summary"]
        assert summary == "1 × test predicted: necrosis and test refused; 1 × not graded"

        (region,) = site.read_snapshot(image).annotations
        roi = account.get_roi(region)
        roi.name = rstring("checked")
        account.save(roi)
        account.set_values(image, {"review": "accept"})
        assert owner.run_batch(target)["summary"].endswith(
            "Skipped: 1 × Its review was applied to the result."
        )
        assert owner.run_batch(target)["summary"].endswith("Skipped: 1 × It already has a result.")
        summary = owner.run_batch(f"Dataset:{site.dataset}", action="remove")["summary"]
        assert "Skipped: 1 × It has no predictions of this model. Regions: 0 removed, 1 kept" in summary


def test_a_colleagues_result_is_neither_duplicated_nor_damaged(omero_server, facility):
    site = OmeroSite(omero_server, facility)
    image = site.add_image("one")
    site.configure(account="member")
    with facility.run_server() as client, site.log_in("owner") as account:
        owner, colleague, head = (MenuUser(site, client, role) for role in ("owner", "colleague", "head"))
        target = f"Image:{image}"
        owner.run_batch(target)
        summary = colleague.run_batch(target, force=True)["summary"]
        assert f"Not graded again, because only {site.names['owner']} or a group owner" in summary
        assert site.list_owners("Roi") == ["owner"]

        account.create_roi(
            image, build_object("Rectangle", x=0, y=0, width=1e4, height=1e4, textValue="Area")
        )
        summary = colleague.run_batch(target, within="Area")["summary"]
        assert summary.startswith("1 graded") and f"only {site.names['owner']} may remove" in summary
        expected_tags = site.read_snapshot(image).tags
        summary = owner.run_batch(target, action="remove")["summary"]
        assert "were removed: 1" in summary and f"only {site.names['colleague']} may remove" in summary
        assert site.read_snapshot(image).tags == expected_tags != ()
        assert site.list_owners("Roi") == ["owner", "colleague"]  # the outline, and the current region

        account.set_values(image, {"review": "no necrosis"})
        assert owner.run_batch(target, action="remove")["counts"] == {"failed": 1}
        assert site.read_snapshot(image).tags == expected_tags

        batch = head.run_batch(target, action="remove")
        assert batch["outlives_login"] and "Regions: 1 removed, 0 kept" in batch["summary"]
        assert not site.read_snapshot(image).tags
        assert head.run_batch(target)["counts"] == {"graded": 1}


def test_slides_that_the_user_may_not_annotate_get_no_job(omero_server, facility):
    site = OmeroSite(omero_server, facility, rights.READ_ONLY)
    with site.log_in("colleague") as account:
        own_image = account.create_image("own", np.zeros((8, 8, 3), np.uint8))
    targets = f"Image:{site.add_image('foreign')}", f"Image:{own_image}"
    site.configure()
    with facility.run_server() as client:
        headers = site.create_session_headers("colleague") | {"Authorization": ""}
        batch = wait_for_batch(client, submit_batch(client, *targets, headers=headers, action="remove")["id"])
    assert batch["summary"].startswith("1 skipped, 1 left out because you may not annotate them.")
