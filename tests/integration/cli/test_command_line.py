import csv
import json
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from grading.bundles.bundle import load_bundle
from integration.cli import main
from tests.bundles import write_bundle, write_mosaic
from tests.slides import generate_blank, write_tiff

NECROTIC, VIABLE = "NNTTTT NNTTTT TTTTTT", "TTTTTT TTTTTT TTTTTT"


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bundle(tmp_path / "model")
    Path("slides").mkdir()
    return lambda command_line: CliRunner().invoke(main, command_line.split(), catch_exceptions=False)


def parse_results(result):
    return {row["slide"]: row for row in map(json.loads, result.stdout.splitlines())}


def read_table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_a_failed_or_refused_slide_does_not_stop_the_batch(run_cli):
    content = write_mosaic(Path("slides/good.tif"), NECROTIC).read_bytes()
    Path("slides/cut.tif").write_bytes(content[: len(content) // 2])
    write_tiff(Path("slides/blank.tif"), generate_blank())
    result = run_cli("grade slides --model model --json")
    rows = parse_results(result)
    assert result.exit_code == 1
    assert {name: (row["status"], row["label"]) for name, row in rows.items()} == {
        "blank.tif": ("refused", None),
        "cut.tif": ("failed", None),
        "good.tif": ("graded", "necrosis"),
    }
    assert [row["status"] for row in read_table("slides/slidegrade-results/test/batch.csv")] == [
        "refused",
        "failed",
        "graded",
    ]


def test_a_refusal_withdraws_the_previous_result(run_cli):
    write_mosaic(Path("slides/a.tif"), VIABLE)
    result_directory = Path(parse_results(run_cli("grade slides --model model --json"))["a.tif"]["files"])
    write_tiff(Path("slides/a.tif"), generate_blank())
    assert parse_results(run_cli("grade slides --model model --json"))["a.tif"]["status"] == "refused"
    assert [path.name for path in result_directory.iterdir()] == ["withdrawn.json"]


def test_mpp_fills_in_a_missing_pixel_size_only(run_cli):
    write_mosaic(Path("slides/known.tif"), NECROTIC)
    write_mosaic(Path("slides/unknown.tif"), NECROTIC, spacing_um=None)
    initial_rows = parse_results(run_cli("grade slides --model model --json"))
    assert (
        initial_rows["unknown.tif"]["status"] == "refused"
        and "--mpp" in initial_rows["unknown.tif"]["reason"]
    )
    for options, status in (
        ("--mpp 1", "graded"),
        ("--mpp 1", "skipped"),
        ("", "skipped"),
        ("--mpp 0.5", "graded"),
    ):
        rows = parse_results(run_cli(f"grade slides --model model --json {options}"))
        assert rows["known.tif"]["status"] == "skipped"
        assert (rows["unknown.tif"]["status"] == "skipped") == (status == "skipped")
    assert rows["unknown.tif"]["tissue_mm2"] < initial_rows["known.tif"]["tissue_mm2"] / 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--name B*", ["b.tif"]),
        ("--where Patient=P1", ["a.tif", "c.tif"]),
        ("--where patient=p1 --limit 1", ["a.tif"]),
    ],
)
def test_filters_select_slides(run_cli, options, expected):
    for name in "abc":
        write_mosaic(Path(f"slides/{name}.tif"), VIABLE)
    Path("slides/slides.csv").write_text("slide,patient\na.tif,p1\nb.tif,p2\nc.tif,p1\n")
    assert (
        list(parse_results(run_cli(f"grade slides slides/a.tif --model model --json --dry-run {options}")))
        == expected
    )


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("grade slides", "or one of: necrosis-starter"),
        ("grade slides --model nothing", "necrosis-starter"),
        ("grade slides missing --model model", "missing does not exist"),
        ("grade slides --model model --mpp 250", "size of a pixel"),
        ("grade slides --model model --mpp nan", "size of a pixel"),
        ("grade slides --model model --name z", "no slides that match"),
        ("grade slides --model model --where patient", "KEY=VALUE"),
        ("export slides --out slides/a.tif", ".csv"),
        ("export slides --out slides/slides.csv", "true labels"),
        ("demo slides", "not an empty directory"),
    ],
)
def test_a_usage_error_exits_with_2_and_writes_nothing(run_cli, command_line, message):
    write_mosaic(Path("slides/a.tif"), VIABLE)
    Path("slides/slides.csv").write_text("slide,patient\na.tif,p1\n")
    result = run_cli(command_line)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert len(list(Path("slides").iterdir())) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no < in file names")
def test_slide_names_are_escaped_in_every_output(run_cli):
    name = "=1+<img src=x>[bold].tif"
    write_mosaic(Path("slides", name), NECROTIC)
    assert "[bold]" in run_cli("grade slides --model model --out results").stdout.replace("\n", "")
    (row,) = read_table("results/test/batch.csv")
    assert row["slide"] == "'" + name
    report = Path(row["files"], "report.html").read_text("utf-8")
    assert "&lt;img src=x&gt;" in report and "<img src=x>" not in report
    assert [path.name for path in Path("slides").iterdir()] == [name]


def test_clean_restores_the_directory(run_cli):
    write_mosaic(Path("slides/a.tif"), NECROTIC)
    result_directory = Path(parse_results(run_cli("grade slides --model model --json"))["a.tif"]["files"])
    (result_directory / ".report.html.0.slidegrade-tmp").touch()  # left by a killed process
    assert (
        "Would remove the results of 1 of 1 slides, with 1 regions"
        in run_cli("clean slides --dry-run").stdout
    )
    assert "Removed the results of 1 of 1" in run_cli("clean slides").stdout
    assert list(Path("slides").rglob("*")) == [Path("slides/a.tif")]


def test_a_case_is_weighted_by_area_and_is_not_negative_with_a_slide_missing(run_cli):
    layouts = {"a": "NNNN NNNN NNTT", "b": "TTTTTT " * 6, "c": VIABLE}
    for name, layout in layouts.items():
        write_mosaic(Path(f"slides/{name}.tif"), layout)
    write_tiff(Path("slides/d.tif"), generate_blank())
    Path("slides/slides.csv").write_text(
        "slide,patient,scheme,differentiation,mitoses\na,one,fnclcc,2,12\nb,O ne,,,\nc,two,,,\nd,two,,,\n"
    )
    run_cli("grade slides --model model")
    assert run_cli("export slides --out out/study.csv").exit_code == 0
    slide_rows, (positive_case, incomplete_case) = (
        read_table("out/study.csv"),
        read_table("out/study-cases.csv"),
    )
    assert [(row["grade"], row["excluded"]) for row in slide_rows] == [
        ("3", ""),
        ("", ""),
        ("", ""),
        ("", "not graded"),
    ]
    assert float(positive_case["necrosis_percent"]) == pytest.approx(100 * 10 / 48, abs=0.01)
    assert (
        positive_case["label"],
        positive_case["necrosis_score"],
        positive_case["grade"],
        positive_case["reviewed_label"],
    ) == (
        "necrosis",
        "1",
        "2",
        "",
    )
    assert (incomplete_case["label"], incomplete_case["necrosis_score"], incomplete_case["excluded"]) == (
        "",
        "",
        "d.tif: not graded",
    )

    write_mosaic(Path("slides/a.tif"), VIABLE)
    run_cli("export slides --out out/study.csv")
    assert [read_table("out/study.csv")[0][column] for column in ("status", "label")] == ["outdated", ""]


def test_one_positive_slide_decides_a_case_whose_slides_are_all_excluded(run_cli, tmp_path):
    decision = load_bundle("model").manifest.decision.model_dump() | {"min_tissue_mm2": 5}
    write_bundle(tmp_path / "model", decision=decision)
    for name in "ab":
        write_mosaic(Path(f"slides/{name}.tif"), NECROTIC)
    Path("slides/slides.csv").write_text("slide,patient,review\na,one,\nb,one,necrosis\n")
    run_cli("grade slides --model model")
    run_cli("export slides --out study.csv")
    (case,) = read_table("study-cases.csv")
    assert (case["slides_excluded"], case["reviewed_label"]) == ("2", "necrosis")


def test_the_error_for_a_project_directory_names_the_project_file(run_cli):
    Path("slides/study.qpproj").touch()
    assert "study.qpproj" in run_cli("grade slides --model model").stderr


def test_every_option_has_help():
    def walk_commands(group):
        for name in group.list_commands(None):
            yield (command := group.get_command(None, name))
            if isinstance(command, click.Group):
                yield from walk_commands(command)

    for command in walk_commands(main):
        assert command.help, command.name
        assert not [
            option.name for option in command.params if isinstance(option, click.Option) and not option.help
        ]


def test_help_imports_no_slow_library():
    script = "import sys; from integration.cli import main; main(['-h'], standalone_mode=False); print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "click" in module_names and not {"numpy", "pydantic", "shapely", "torch", "rich"} & set(
        module_names
    )


def test_doctor_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from integration.cli import main; main(['doctor'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "extra train: not installed" in result.stdout, result.stdout


def test_the_shell_completes_model_names():
    environment = {
        "_SLIDEGRADE_COMPLETE": "bash_complete",
        "COMP_WORDS": "slidegrade grade --model nec",
        "COMP_CWORD": "3",
    }
    assert (
        CliRunner().invoke(main, prog_name="slidegrade", env=environment).stdout == "plain,necrosis-starter\n"
    )
