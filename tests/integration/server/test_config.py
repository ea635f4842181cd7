import re
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grading.errors import UsageError
from integration.server.config import ServerSettings, Sweep, load_config
from integration.server.schedule import DailyWindow, compute_next_due_s

VALID_CONFIG = """[server]
state_dir = "state"     # ledger and result directories

[[sweep]]
name = "sarcoma"
target = "omero://omero.example.org/Project:12"
model = "necrosis-starter"
cron = "0 2 * * *"

[[sweep]]
name = "Zürich"
target = "slides"
model = "necrosis-starter"
tags = ["H&E"]
time_zone = "Europe/Zurich"
"""
BERLIN = "Europe/Berlin"


def write_and_load(directory, content):
    path = directory / "slidegrade.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


def test_the_home_directory_is_expanded(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    expected = write_and_load(tmp_path, VALID_CONFIG)
    assert load_config("~/slidegrade.toml") == load_config(Path("~/slidegrade.toml")) == expected


def test_defaults_are_safe_and_paths_are_relative_to_the_file(tmp_path):
    config = write_and_load(tmp_path, VALID_CONFIG)
    assert (config.server.host, config.server.state_dir) == ("127.0.0.1", tmp_path / "state")
    assert config.sweep[1].target == str(tmp_path / "slides")
    assert not config.sweep[0].regrade
    assert config.omero_settings.host == "omero.example.org"


@pytest.mark.parametrize(
    "content",
    [
        VALID_CONFIG.encode("utf-8-sig"),
        VALID_CONFIG.replace("\n", "\r\n"),
        VALID_CONFIG.replace("\n", "\r"),
        VALID_CONFIG.replace("[server]", "[Server]").replace("state_dir", "State-Dir"),
        VALID_CONFIG.replace('["H&E"]', '"H&E"'),
        VALID_CONFIG.replace("Europe/Zurich", " europe/zurich"),
    ],
)
def test_encoding_and_spelling_variants_load_identically(tmp_path, content):
    assert write_and_load(tmp_path, content) == write_and_load(tmp_path, VALID_CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("state_dir", "statedir", 2, "Did you mean 'state_dir'?"),
        ("tags =", "tag =", 14, "Did you mean 'tags'?"),
        ("[server]", "[servr]", 1, "Did you mean 'server'?"),
        ("[server]\n", "", 1, "It belongs under [server]"),
        ('"state"', r'"C:\slides"', 2, "Unescaped '\\' in a string"),
        ('"state"', r'"C:\temp\new"', 2, "holds a control character"),
        ('"sarcoma"', "“sarcoma”", 5, "invalid TOML (Invalid value)"),
        ('"sarcoma"', "sarcoma", 5, "invalid TOML (Invalid value)"),
        ('tags = ["H&E"]', "regrade = True", 14, "invalid TOML (Invalid value)"),
        ('tags = ["H&E"]', "mpp = 0,25", 14, "invalid TOML (Expected newline"),
        ('tags = ["H&E"]', "workers = 0", 14, "greater than or equal to 1"),
        ('tags = ["H&E"]', 'hours = "night"', 14, "22:00-06:00"),
        ('tags = ["H&E"]', 'name = "again"', 14, "Cannot overwrite a value"),
        ("[[sweep]]", "[sweep]", 10, "Cannot declare"),
        ("0 2 * * *", "0 25 * * *", 8, "bad hour"),
        ("0 2 * * *", "0 2 30 2 *", 8, "is not a schedule"),
        ("Europe/Zurich", "Zurich", 15, "Europe/Zurich"),
        ("necrosis-starter", "necrosis_startr", 7, "Did you mean 'necrosis-starter'?"),
        ('target = "slides"\n', "", 10, "'target' in [[sweep]]: is missing"),
        ("Project:12", "Projekt:12", 6, "omero://HOST/KIND:ID"),
    ],
)
def test_an_error_names_file_line_and_cause(tmp_path, old, new, line, cause):
    with pytest.raises(UsageError) as error_info:
        write_and_load(tmp_path, VALID_CONFIG.replace(old, new))
    assert str(error_info.value).startswith(f"{tmp_path / 'slidegrade.toml'}, line {line}")
    assert cause in str(error_info.value)


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-16-le", 11), ("cp1252", 11)])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding, line):
    with pytest.raises(UsageError, match=f"line {line}: .*Save the file as UTF-8"):
        write_and_load(tmp_path, VALID_CONFIG.encode(encoding))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VALID_CONFIG.replace("Zürich", "Sarcoma"), "have the name 'sarcoma'"),
        (VALID_CONFIG + '[omero]\nhost = "other.example.org"', "one OMERO server"),
        (VALID_CONFIG + '[omero]\nhost = "omero.example.org"\npassword = "hunter2"', "needs a `user`"),
        (
            VALID_CONFIG + '[omero]\nhost = "omero.example.org"\npasword = "hunter2"',
            "Did you mean 'password'",
        ),
        (VALID_CONFIG + '[omero]\nhost = "omero.example.org"\npassword = hunter2', "invalid TOML"),
        (VALID_CONFIG.replace("omero://", "omero://me:hunter2@"), "no user or password"),
    ],
)
def test_contradictions_are_refused_without_repeating_a_password(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause) as error_info:
        write_and_load(tmp_path, content)
    assert "hunter2" not in str(error_info.value)


@given(st.integers(0, len(VALID_CONFIG)), st.integers(0, 12), st.text("[]{}=\"'.,#\n \\0a", max_size=4))
def test_any_typo_either_loads_or_raises_an_error_naming_the_file(
    tmp_path_factory, position, length, inserted_text
):
    try:
        write_and_load(
            tmp_path_factory.getbasetemp(),
            VALID_CONFIG[:position] + inserted_text + VALID_CONFIG[position + length :],
        )
    except UsageError as error:
        assert "slidegrade.toml" in str(error)


def test_the_connection_limit_bounds_workers_times_pixel_stores(tmp_path):
    text = VALID_CONFIG.replace('"state"', '"state"\nworkers = 3').replace(
        '"sarcoma"', '"sarcoma"\nconnections = 7'
    )
    config = write_and_load(tmp_path, text)
    sweep = config.sweep[0]
    assert (config.get_job_limit(sweep), dict(config.build_access(sweep).options)["omero"].stores) == (3, 2)
    assert config.get_job_limit(sweep.model_copy(update={"connections": 2})) == 2


def to_berlin_timestamp(*parts):
    return datetime(*parts, tzinfo=ZoneInfo(BERLIN)).timestamp()


def test_a_nightly_sweep_runs_once_across_daylight_saving_transitions():
    assert compute_next_due_s(
        "30 2 * * *", to_berlin_timestamp(2027, 3, 28, 0), BERLIN
    ) == to_berlin_timestamp(2027, 3, 28, 3)
    first_due_s = compute_next_due_s("30 2 * * *", to_berlin_timestamp(2027, 10, 31, 0), BERLIN)
    assert first_due_s == to_berlin_timestamp(2027, 10, 31, 2, 30)
    assert compute_next_due_s("30 2 * * *", first_due_s + 1, BERLIN) == to_berlin_timestamp(
        2027, 11, 1, 2, 30
    )


@pytest.mark.parametrize(
    ("text", "hours"),
    [("22:00-06:00", {22, 23, *range(6)}), ("9 – 12", {9, 10, 11}), ("0-24", set(range(24)))],
)
def test_hours_use_the_configured_time_zone(text, hours):
    assert {
        hour
        for hour in range(24)
        if DailyWindow.parse(text).contains(to_berlin_timestamp(2027, 7, 1, hour), BERLIN)
    } == hours


def test_documented_defaults_match_the_schema(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "configuration.md").read_text("utf-8")
    fields = ServerSettings.model_fields | Sweep.model_fields
    documented_defaults = {
        name: float(value)
        for names, values in re.findall(r"(?m)^\| (`.*?`) \| (`[\d.`, ]+`) \|", manual)
        for name, value in zip(re.findall(r"\w+", names), re.findall(r"[\d.]+", values), strict=True)
        if name in fields and name != "host"
    }
    assert len(documented_defaults) > 8
    assert documented_defaults == {name: fields[name].default for name in documented_defaults}
