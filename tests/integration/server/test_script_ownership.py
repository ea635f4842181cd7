"""`scripts` does not replace a script that was edited in OMERO."""

import pytest

from integration.server.script_files import append_checksum

pytest.importorskip("fastapi")
pytest.importorskip("omero")

from tests.integration.server.omero_site import OmeroSite

pytestmark = pytest.mark.omero


@pytest.fixture
def stored_scripts(standin, facility):
    """The mutable content of the installed scripts, in upload order."""
    OmeroSite(standin, facility).configure()
    assert facility.run_command("scripts").exit_code == 0
    return lambda: [standin.db.files[row.id] for row in standin.db.rows("OriginalFile")]


@pytest.mark.parametrize("index", [0, 10**6], ids=["start", "end"])
def test_an_edited_script_stops_the_upload(facility, stored_scripts, index):
    stored_scripts()[-1][index:index] = b"# Ask the core facility first.\n"
    expected = list(map(bytes, stored_scripts()))
    result = facility.run_command("scripts", "--url", "https://other.example.org")
    assert result.exit_code == 2
    assert "Remove_Predictions.py was edited in OMERO" in result.output
    assert stored_scripts() == expected


def test_unedited_scripts_of_another_version_and_url_are_replaced(facility, stored_scripts):
    stored_scripts()[0][:] = append_checksum("SERVER_URL = 'http://old'\nprint('earlier version')\n").encode()
    assert facility.run_command("scripts", "--url", "https://other.example.org").exit_code == 0
    assert [b"'https://other.example.org'" in text for text in stored_scripts()] == [True] * 3
