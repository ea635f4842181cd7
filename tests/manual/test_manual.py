"""Runs the manual's examples. Those that need a daemon or external files are only parsed."""

import re
import shlex
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import slidegrade
from integration.cli import main
from tests.integration.omero.conftest import isolate_omero_credentials, owner, running_standin, site, standin  # noqa: F401
from tests.slides import generate_tissue

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# tests/integration/server runs the commands with these arguments.
DAEMON_ARGUMENTS = {"serve", "scripts", "--cluster"}


def extract_commands(page):
    """Return the arguments of each command on `page`, and whether this test can run it."""
    text = page.read_text("utf-8").replace("\\\n", " ")
    blocks = [
        *FENCE.findall(text),
        ("", "\n".join(re.findall(r"^    (.*)", FENCE.sub("", text), re.MULTILINE))),
    ]
    commands = []
    for language, block in blocks:
        for line in re.findall(r"^(?:\.venv/bin/)?slidegrade [a-z-].*", block, re.MULTILINE):
            arguments = shlex.split(line, comments=True)[1:]
            commands.append(
                (text.index(line), arguments, language != "text" and DAEMON_ARGUMENTS.isdisjoint(arguments))
            )
    return [(arguments, is_runnable) for _, arguments, is_runnable in sorted(commands)]


def extract_scripts(page):
    blocks = FENCE.findall(page.read_text("utf-8"))
    return [
        block for language, block in blocks if language == "python" and block.startswith("import slidegrade")
    ]


def redirect_to_standin(arguments, request, monkeypatch):
    account = request.getfixturevalue("owner")
    dataset_id = account.create_container()
    account.create_image("slide", generate_tissue(768, 768), dataset_id=dataset_id)
    monkeypatch.setenv("OMERO_HOST", f"{account.server.host}:{account.server.port}")
    monkeypatch.setenv("OMERO_USER", account.name)
    monkeypatch.setenv("OMERO_PASSWORD", account.password)
    return [
        account.format_target(f"Dataset:{dataset_id}") if argument.startswith("omero://") else argument
        for argument in arguments
    ]


def parse_command(command, arguments):
    while isinstance(command, click.Group) and not arguments[0].startswith("-"):
        command, arguments = command.get_command(None, arguments[0]), arguments[1:]
        assert command is not None
    command.make_parser(click.Context(command)).parse_args(list(arguments))


def build_page_param(page):
    needs_omero = any(
        is_runnable and argument.startswith("omero://")
        for arguments, is_runnable in extract_commands(page)
        for argument in arguments
    )
    return pytest.param(page, id=page.name, marks=[pytest.mark.omero] if needs_omero else [])


@pytest.mark.parametrize(
    "page", [build_page_param(page) for page in PAGES if extract_commands(page) or extract_scripts(page)]
)
def test_examples_run(page, example_files, request, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "manual-cache"))
    for arguments, is_runnable in extract_commands(page):
        parse_command(main, arguments)
        if "train" in arguments:
            pytest.importorskip("torch")
        if is_runnable and "--help" not in arguments:
            if any(argument.startswith("omero://") for argument in arguments):
                arguments = redirect_to_standin(arguments, request, monkeypatch)
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"{arguments}: {result.output}"
    for script in extract_scripts(page):
        exec(script, {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_demo_scores_match_the_synthetic_necrosis(tmp_path):
    project, results = slidegrade.demo(tmp_path / "demo")
    assert [result.necrosis_score for result in results] == [1, 0, 2, 1, 0, 1]
    second_run = CliRunner().invoke(main, ["demo", str(tmp_path / "demo")])
    assert (
        "6 skipped" in second_run.stdout
        and "synthetic" in second_run.stdout
        and str(project) in second_run.stdout
    )


def test_doctor_names_each_problem_and_its_fix(example_files):
    Path("scans/cut.tif").write_bytes(Path("scans/synthetic-01.tif").read_bytes()[:5000])
    Path("wrong.toml").write_text('[server]\nstatedir = "state"\n')
    valid_result = CliRunner().invoke(main, ["doctor", "other-slides", "cohort/project.qpproj"])
    assert valid_result.exit_code == 0, valid_result.output
    result = CliRunner().invoke(
        main, ["doctor", "scans", "nowhere", "--model", "lab", "--config", "wrong.toml"]
    )
    problems = [line for line in result.stdout.splitlines() if line.startswith("problem")]
    assert result.exit_code == 1 and len(problems) == 4
    for problem, expected in zip(
        problems, ["manifest.json", "cut.tif", "does not exist", "'state_dir'"], strict=True
    ):
        assert expected in problem


def test_a_second_sweep_from_python_skips_the_slide(example_files):
    assert [result.status for result in slidegrade.sweep("slidegrade.toml")] == ["graded"]
    assert [result.status for result in slidegrade.sweep("slidegrade.toml")] == ["skipped"]
