"""Entries whose pixels are on an OMERO server."""

import numpy as np
import pytest

from grading.errors import FailedError, RefusedError
from integration import targets
from integration.qupath.locations import parse_omero_link
from tests.integration.omero.conftest import isolate_omero_credentials, owner, running_standin, site, standin  # noqa: F401
from tests.integration.qupath.support import copy_project, edit_entry, open_project

WEB_HOST = "web.example.invalid"


def link_omero_image(project, entry_id, image_id):
    builder = {
        "builderType": "uri",
        "providerClassName": "qupath.ext.omero.core.imageserver.OmeroImageServerBuilder",
        "uri": f"https://user:secret@{WEB_HOST}/webclient/?show=image-{image_id}",
        "args": ["--serverAddress", "other.example.invalid", "--password", "secret"],
    }
    edit_entry(project, entry_id, lambda entry: entry.update(serverBuilder=builder))


@pytest.mark.parametrize(
    "path",
    [
        "webclient/?show=image-7",
        "webclient/img_detail/7/?dataset=2",
        "webgateway/img_detail/7",
        "iviewer/?images=7",
    ],
)
def test_links_to_omero_images(path):
    assert parse_omero_link(f"https://Omero.example.invalid/lab/{path}") == ("omero.example.invalid", 7)


def test_unconfigured_server_is_never_contacted(tmp_path, monkeypatch):
    link_omero_image(project := copy_project(tmp_path), 1, 7)
    repository = open_project(project)
    monkeypatch.setattr(targets, "connect", lambda *_: pytest.fail("connected"))
    with pytest.raises(RefusedError, match=f"--omero-server {WEB_HOST}=HOST") as refusal:
        repository.open(repository.entry("1"))
    assert "secret" not in f"{refusal.value} {repository.entry('1')}"


@pytest.mark.omero
def test_pixels_come_from_the_configured_server(tmp_path, owner):  # noqa: F811
    project = copy_project(tmp_path)
    images = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), np.uint8)
    for entry_id, pixels in enumerate(images, 1):
        link_omero_image(project, entry_id, owner.create_image("slide", pixels, (0.5, "MICROMETER")))
    link_omero_image(project, 3, 987654321)
    servers = ((WEB_HOST.upper(), f"{owner.server.host}:{owner.server.port}"),)
    with open_project(
        project, omero_servers=servers, options=(("omero", owner.build_settings()),)
    ) as repository:
        with pytest.raises(FailedError, match="987654321"):
            repository.open(repository.entry("3"))
        for entry_id, pixels in enumerate(images, 1):
            with repository.open(repository.entry(str(entry_id))) as slide:
                assert np.array_equal(slide.read(0, 0, 0, 96, 64), pixels) and slide.spacing.x_um == 0.5
        assert len({repository.fingerprint(repository.entry(entry_id)) for entry_id in "12"}) == 2
