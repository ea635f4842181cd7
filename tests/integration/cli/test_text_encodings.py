"""File names that are not UTF-8, and output encodings that lack a character."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from grading.errors import UsageError
from grading.training.export.model_card import About
from integration.cli import main
from integration.formats.toml_file import read_settings
from tests.bundles import write_bundle
from tests.integration.datasets.cohort import write_cohort

LATIN_1_NAME = os.fsdecode(b"n\xe9crose")
SLIDE_NAMES = {f"{LATIN_1_NAME}.tif", "切片.tif"}


@pytest.fixture
def arguments(tmp_path):
    """A target and a model, both in a directory with a Latin-1 name."""
    slides = tmp_path / LATIN_1_NAME / "slides"
    slides.mkdir(parents=True)
    write_cohort(slides, count=2)
    (slides / "slides.csv").unlink()
    for stem, name in (("s0", LATIN_1_NAME), ("s1", "切片")):
        for path in list(slides.glob(f"{stem}.*")):
            path.rename(path.with_stem(name))
    bundle = write_bundle(tmp_path / "model", description="切片 in mm²")
    return [str(slides), "--model", str(shutil.move(bundle.folder, slides.with_name("model")))]


@pytest.mark.parametrize("command", ["grade", "evaluate"])
def test_json_has_the_exact_names(arguments, command):
    result = CliRunner(charset="cp1252").invoke(main, [command, *arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0
    assert {json.loads(line)["slide"] for line in result.stdout_bytes.splitlines()} == SLIDE_NAMES


def test_a_manifest_is_valid_json_in_any_output_encoding(arguments):
    result = CliRunner(charset="cp1252").invoke(main, ["models", "show", arguments[-1], "--json"])
    assert json.loads(result.stdout_bytes)["description"] == "切片 in mm²"


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_table_escapes_what_the_output_encoding_lacks(arguments, encoding):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    output = subprocess.check_output(
        [sys.executable, "-m", "slidegrade", "grade", *arguments], env=environment
    )
    assert rb"\u5207\u7247.tif" in output and b"2 graded" in output


def test_an_about_file_allows_multiline_strings_and_reports_an_unknown_key(tmp_path):
    path = tmp_path / "about.toml"
    path.write_bytes('limits = """\r\n- 1 mm²\r\n- b"""\r\n'.encode("utf-8-sig"))
    assert read_settings(path, About, allow_multiline=True).limits == "- 1 mm²\n- b"
    path.write_text('\nlicense = "MIT"')
    with pytest.raises(UsageError, match=r"line 2, 'license'.*Did you mean 'licence'"):
        read_settings(path, About, allow_multiline=True)
