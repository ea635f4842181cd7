"""The server with OMERO. A test that takes `standin` is skipped on a real server."""

import os
import stat
from pathlib import Path

import pytest

from integration.server.menu import diagnose_menu
from tests.integration.server.support import VIABLE, submit_batch, wait_for_batch, wait_until

pytest.importorskip("fastapi")
pytest.importorskip("omero")

from tests.integration.server.omero_site import PASSWORD, OmeroSite
from tests.omero_standin import rights

pytestmark = pytest.mark.omero


@pytest.fixture
def site(omero_server, facility):
    return OmeroSite(omero_server, facility)


def test_omero_permissions_limit_what_users_read_and_annotate(omero_server, facility):
    site = OmeroSite(omero_server, facility, rights.READ_ONLY)
    image, other_image = site.add_image("one"), site.add_image("two", VIABLE)
    facility.add_slides("on-disk")
    site.configure({"targets": [facility.slides], "max_queued_per_user": 1, "attempts": 1})
    owner, colleague, stranger = map(site.create_session_headers, ("owner", "colleague", "stranger"))
    with facility.run_server() as admin_client:
        user_client = facility.connect_client()
        del user_client.headers["Authorization"]
        wait_for_batch(admin_client, submit_batch(admin_client, facility.slides)["id"])
        batch = submit_batch(user_client, f"Image:{image}", headers=owner)["id"]
        assert wait_for_batch(admin_client, batch)["counts"] == {"graded": 1}
        assert set(site.list_owners("Roi") + site.list_owners("ImageAnnotationLink")) == {"owner"}

        def get_submission_status(headers, target):
            body = {"targets": [str(target)], "model": "test"}
            return user_client.post("/api/batches", json=body, headers=headers).status_code

        assert get_submission_status(stranger, f"Image:{image}") == 400
        assert get_submission_status(owner, facility.slides) == 403
        assert get_submission_status(owner, f"omero://127.0.0.1:{facility.port}/Image:{image}") == 403
        assert get_submission_status(owner, f"Dataset:{site.dataset}") == 429
        assert admin_client.post("/api/status", json={"targets": [f"Image:{image}"]}).status_code == 403
        for action, target in (("grade", other_image), ("remove", image)):
            body = {"targets": [f"Image:{target}"], "model": "test", "action": action}
            response = user_client.post("/api/batches", json=body, headers=colleague)
            assert response.status_code == 403 and "may not annotate" in response.json()["detail"]
        assert site.read_snapshot(image).records and not site.read_snapshot(other_image).records

        (row,) = user_client.get("/api/results", headers=colleague).json()
        assert (row["result"]["slide"], row["result"]["files"], row["problem"]) == ("one", None, None)
        assert row["link"] == f"https://omero.example.org/webclient/?show=image-{image}"
        assert user_client.get("/api/results", headers=stranger).json() == []
        assert user_client.get("/api/batches", headers=stranger).json() == []
        job = user_client.get(f"/api/batches/{batch}/jobs", headers=owner).json()[0]["id"]
        for path in (f"results/{row['id']}/report.html", f"batches/{batch}", f"jobs/{job}"):
            assert user_client.get(f"/api/{path}", headers=owner).status_code == 200
            assert user_client.get(f"/api/{path}", headers=stranger).status_code == 404
        assert user_client.delete(f"/api/batches/{batch}", headers=colleague).status_code == 404
        for path in ("/api/sweeps", "/metrics"):
            assert user_client.get(path, headers=owner).status_code == 403

        assert (
            user_client.post(
                "/login", data={"user": site.names["stranger"], "password": PASSWORD}
            ).status_code
            == 303
        )
        assert "No slide has a result" in user_client.get("/").text
        assert user_client.get(f"/results/{row['id']}").status_code == 404
        login_statuses = [
            user_client.post("/login", data={"user": site.names["member"], "password": "x"}).status_code
            for _ in range(11)
        ]
        assert login_statuses == [401] * 10 + [429]


def test_a_job_survives_logout_and_restart_and_then_its_key_is_deleted(standin, site, facility):
    image, headers = site.add_image("one"), site.create_session_headers("owner")
    site.configure({"min_free_mb": 10**12})
    with facility.run_server() as client:
        client.headers.pop("Authorization")
        batch = submit_batch(client, f"Image:{image}", headers=headers)
        assert client.get("/health").status_code == 503
    assert batch["outlives_login"]
    del standin.sessions.open[headers["X-OMERO-Session"]]
    (key_file,) = (facility.state / "keys").iterdir()
    key = key_file.read_text()
    assert os.name != "posix" or stat.S_IMODE(key_file.stat().st_mode) == 0o600

    site.configure()
    with facility.run_server() as client:
        assert wait_for_batch(client, batch["id"])["counts"] == {"graded": 1}
        wait_until(lambda: key not in standin.sessions.open)
    assert site.list_owners("Roi") == ["owner"]
    assert not any(key.encode() in path.read_bytes() for path in facility.state.rglob("*") if path.is_file())


def test_many_images_take_one_login_for_each_request_and_one_for_the_worker(standin, site, facility):
    images, headers = (
        [site.add_image(name) for name in "abcd"],
        site.create_session_headers("owner") | {"Authorization": ""},
    )
    site.configure(account="member")
    with facility.run_server() as client:
        standin.logins.clear()
        batch = submit_batch(client, *(f"Image:{image}" for image in images), headers=headers)
        assert wait_for_batch(client, batch["id"])["counts"] == {"graded": 4}
        assert len(client.get("/api/results", headers=headers).json()) == 4
    assert len([name for name in standin.logins if name != "member"]) == 3


def test_without_sudo_a_job_uses_the_callers_session_and_leaves_it_open(standin, site, facility):
    image, headers = site.add_image("one"), site.create_session_headers("owner")
    site.configure(account="member")
    with facility.run_server() as client:
        batch = submit_batch(client, f"Image:{image}", headers=headers | {"Authorization": ""})
        assert not batch["outlives_login"]
        assert wait_for_batch(client, batch["id"])["counts"] == {"graded": 1}
    assert site.list_owners("Roi") == ["owner"]
    assert headers["X-OMERO-Session"] in standin.sessions.open
    assert not list((facility.state / "keys").iterdir())


def test_a_sweep_acts_as_each_owner_in_a_private_group_and_then_reads_no_pixels(standin, facility):
    site = OmeroSite(standin, facility, rights.PRIVATE)
    site.add_image("one")
    deleted_image = site.add_image("two")
    site.configure(sudo=True)
    results = facility.run_sweep()
    assert [result["status"] for result in results.values()] == ["graded", "graded"]
    assert site.list_owners("Roi") == ["owner", "owner"]
    standin.calls.clear()
    assert facility.get_sweep_statuses() == {"one": "skipped", "two": "skipped"}
    assert standin.calls and not any("Tile" in str(call) or "save" in str(call) for call in standin.calls)

    site.delete_image(deleted_image)
    assert "Removed 1" in facility.run_command("purge").stdout
    assert [str(path) for path in (facility.state / "results" / "test").iterdir()] == [
        results["one"]["files"]
    ]


def test_the_script_menu_in_omero_web(site, facility, tmp_path):
    pytest.importorskip("omeroweb")
    from tests.integration.server.omero_web import launch_omero_web

    swept_image, new_image = site.add_image("swept"), site.add_image("<b>fresh</b> ü")
    site.configure(names="swept", sudo=True)
    assert facility.get_sweep_statuses() == {"swept": "graded"}
    run = site.read_snapshot(swept_image).records["test"].run
    for _ in range(2):
        assert facility.run_command("scripts").exit_code == 0
    with launch_omero_web(site.omero_server, tmp_path / "omero") as web:
        web.log_in(site.names["colleague"], PASSWORD)
        assert set(web.get_menu()) >= {"Grade Slides", "Grading Status", "Remove Predictions"}
        with facility.run_server():
            form = web.get_form("Grade Slides", f"Image={new_image}")
            assert f'value="{new_image}"' in form and '<option value="test"' in form

            grade_activity = web.run_script(
                "Grade Slides", "Dataset", site.dataset, Model="test", Pixel_Size=""
            )
            assert (grade_activity["status"], grade_activity["Message"]) == (
                "finished",
                "1 graded, 1 skipped. Skipped: 1 × It already has a result.",
            )
            assert (
                grade_activity["results"]["Link"]["href"]
                == f"http://127.0.0.1:{facility.port}/batches/2?user={site.names['colleague']}"
            )
            assert site.list_owners("Roi") == ["owner", "colleague"]
            assert site.read_snapshot(swept_image).records["test"].run == run
            assert (
                site.read_snapshot(new_image).authorship["slidegrade test predicted: necrosis"].author
                == site.names["colleague"]
            )

            remove_activity = web.run_script("Remove Predictions", "Image", new_image, Model="test")
            assert (
                remove_activity["Message"]
                == "1 cleared of predictions. Regions: 1 removed, 0 kept as edited or accepted."
            )
            status_activity = web.run_script("Grading Status", "Dataset", site.dataset)
            assert status_activity["Message"] == "1 × test predicted: necrosis; 1 × test predictions removed"
            assert "<b>fresh</b> ü: test" in web.request(
                f"/webclient/get_original_file/{status_activity['stdout']}/"
            )
        offline_activity = web.run_script("Grade Slides", "Image", new_image, Model="")
        assert (offline_activity["returncode"], "does not answer" in offline_activity["Message"]) == (1, True)
    site.configure(sudo=True)
    assert facility.get_sweep_statuses() == {"swept": "skipped", "<b>fresh</b> ü": "skipped"}
    assert site.list_owners("Roi") == ["owner"]


@pytest.mark.parametrize(
    ("login", "level", "expected_detail"),
    [
        ({"user": "service", "password": PASSWORD}, "ok", "is an administrator"),
        ({"user": "member", "password": PASSWORD}, "note", "groups that it owns"),
        ({"user": "service", "password": "mistyped"}, "problem", "password is wrong"),
        ({}, "note", "There is none"),
    ],
)
def test_the_account_is_checked_without_a_target(site, facility, login, level, expected_detail):
    login = login and login | {"user": site.names[login["user"]]}
    config = facility.configure({"public_url": "http://127.0.0.1"}, site.server | login)
    (finding,) = diagnose_menu(config)
    assert finding.level == level and expected_detail in finding.detail


def test_a_sweep_without_an_account_names_the_missing_setting(site, facility):
    facility.configure({}, site.server, target=site.get_address(f"Dataset:{site.dataset}"))
    assert "`password_file` under [omero]" in facility.run_command("sweep").stderr


def test_a_removal_that_omero_refuses_leaves_the_report(site, facility):
    image = site.add_image("one", VIABLE)
    site.configure(sudo=True)
    directory = Path(facility.run_sweep()["one"]["files"])
    expected_files = {path.name: path.read_bytes() for path in directory.iterdir()}
    with facility.run_server() as client:
        headers = site.create_session_headers("colleague") | {"Authorization": ""}
        batch = submit_batch(client, f"Image:{image}", headers=headers, action="remove")
        assert "may not remove" in wait_for_batch(client, batch["id"])["summary"]
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == expected_files


def test_a_renamed_image_keeps_its_report(site, facility):
    image = site.add_image("one")
    site.configure()
    facility.run_sweep()
    site.rename_image(image, "renamed")
    directory = Path(facility.run_sweep()["renamed"]["files"])
    assert list(directory.parent.iterdir()) == [directory]
    assert "renamed" in (directory / "report.html").read_text()
