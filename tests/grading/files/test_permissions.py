"""Permissions of output files, as the kernel enforces them for other uids."""

import itertools
import os
import random
from pathlib import Path

import pytest

import slidegrade
from grading.files.atomic import write_atomically
from grading.files.permissions import Readers
from grading.training.datasets.cache import TrainingCache
from integration.datasets.evaluation import evaluate
from tests.grading.files.support import (
    ACCESS_ACL,
    ALICE,
    BOB,
    CAROL,
    DEFAULT_ACL,
    LAB_GROUP,
    Target,
    encode_acl,
    list_files,
    list_readable,
    switch_user,
)


@pytest.fixture(params=["directory", "qupath"])
def target(request, public_directory):
    return Target(public_directory, request.param)


def list_results(directory):
    """Return the output files, except the checksum files, which contain no slide data."""
    return [path for path in list_files(directory) if path.suffix != ".slidegrade"]


@pytest.mark.parametrize("restriction", ["owner", "group", "named user", "denied user", "parent"])
def test_outputs_have_the_readers_of_their_slide(target, public_directory, restriction):
    if restriction == "named user":
        os.setxattr(target.slide, ACCESS_ACL, encode_acl(6, 0, 0, users=[(ALICE, 4)]))
    elif restriction == "denied user":
        os.setxattr(target.slide, ACCESS_ACL, encode_acl(6, 4, 4, users=[(BOB, 0)]))
    elif restriction == "parent":
        os.chown(target.slide.parent, 0, LAB_GROUP)
        target.slide.parent.chmod(0o750)
    else:
        os.chown(target.slide, *((ALICE, 0) if restriction == "owner" else (0, LAB_GROUP)))
        target.slide.chmod(0o600 if restriction == "owner" else 0o640)
    output_directory = public_directory / "out"
    default_directory = Path(target.grade().files).parent
    target.grade(out=output_directory, force=True)
    slidegrade.export(target.path, output_directory / "study.csv")
    evaluate(target.path, target.model, out=output_directory / "evaluation")
    outputs = list_results(default_directory) + list_results(output_directory)
    assert {"report.html", "batch.csv", "study.csv", "evaluation.html"} <= {path.name for path in outputs}
    assert list_readable(outputs, BOB) == []
    assert list_readable(outputs, ALICE, [LAB_GROUP]) == outputs


def test_results_of_a_public_slide_are_public_until_it_is_restricted(target):
    outputs = list_results(Path(target.grade().files).parent)
    assert list_readable(outputs, BOB) == outputs
    target.slide.chmod(0o600)
    assert target.grade().status == "skipped"
    assert {path.stat().st_mode & 0o777 for path in outputs} == {0o600}


@pytest.mark.omero
def test_results_of_omero_images_are_private(any_slide):
    directory = Path(any_slide.grade().files)
    is_omero = "Omero" in type(any_slide.harness).__name__
    assert {path.stat().st_mode & 0o077 == 0 for path in list_files(directory)} == {is_omero}


@pytest.mark.parametrize("umask", [0o022, 0o077])
@pytest.mark.parametrize("sharing", ["setgid", "acl", "default acl"])
def test_a_second_user_can_grade_and_clean(target, sharing, umask):
    target.grade()  # imports modules that other uids may be unable to read
    target.clean()
    for path in (target.directory, *target.directory.rglob("*")):
        bits = 7 if path.is_dir() else 6
        os.chown(path, ALICE, LAB_GROUP if sharing == "setgid" else ALICE)
        if sharing == "setgid":
            path.chmod(0o2770 if path.is_dir() else 0o660)
            continue
        for name in (ACCESS_ACL, DEFAULT_ACL)[: 1 + (sharing == "default acl" and path.is_dir())]:
            os.setxattr(path, name, encode_acl(bits, 0, 0, users=[(BOB, bits)]))
    original_files = list_files(target.directory)
    for uid in (BOB, ALICE, BOB):
        with switch_user(uid, [LAB_GROUP], umask):
            assert target.grade(force=True).notes == ()
    paths = list_files(target.directory)
    assert [path.name for path in paths if path.name.startswith("batch")] == ["batch.csv"]
    assert list_readable(paths, ALICE, [LAB_GROUP]) == paths
    assert list_readable(paths, CAROL) == []
    with switch_user(ALICE, [LAB_GROUP], umask):
        target.clean()
    assert list_files(target.directory) == list_readable(original_files, BOB, [LAB_GROUP]) == original_files


def test_replacement_keeps_owner_acl_and_extended_attributes(public_directory):
    (path := public_directory / "project").write_bytes(b"old")
    os.chown(path, ALICE, LAB_GROUP)
    os.setxattr(path, ACCESS_ACL, encode_acl(6, 4, 0, users=[(BOB, 6)], groups=[(CAROL, 4)]))
    os.setxattr(path, "user.note", b"checked")

    def read_metadata():
        file_stat = path.stat()
        return (
            file_stat.st_mode,
            file_stat.st_uid,
            file_stat.st_gid,
            {name: os.getxattr(path, name) for name in os.listxattr(path)},
        )

    expected = read_metadata()
    write_atomically(path, b"new")
    assert (path.read_bytes(), read_metadata()) == (b"new", expected)


def test_no_permissions_make_an_output_more_readable_than_its_source(public_directory):
    rng, group_ids = random.Random(0), [LAB_GROUP, LAB_GROUP + 1]

    def randomise_permissions(path, choices):
        def sample_entries(ids):
            return [(entry_id, rng.choice(choices)) for entry_id in ids if rng.random() < 0.3]

        os.chown(path, rng.choice([0, ALICE]), rng.choice(group_ids))
        acl = encode_acl(
            choices[-1], *rng.choices(choices, k=2), sample_entries([BOB, CAROL]), sample_entries(group_ids)
        )
        os.setxattr(path, ACCESS_ACL, acl)

    pairs = []
    for index in range(300):
        (source := public_directory / f"in{index}" / "slide").parent.mkdir()
        (output := public_directory / f"out{index}" / "report").parent.mkdir()
        source.touch()
        randomise_permissions(source, [0, 4, 6])
        for directory in (source.parent, output.parent):
            randomise_permissions(directory, [0, 5, 7])
        write_atomically(output, b"", Readers.from_files([source]))
        pairs.append((source, output))
    for uid in (ALICE, BOB, CAROL):
        for groups in ([], group_ids[:1], group_ids[1:], group_ids):
            readable = set(list_readable(itertools.chain(*pairs), uid, groups))
            leaked = [output for source, output in pairs if output in readable and source not in readable]
            assert readable and leaked == [], (uid, groups)


def test_an_existing_training_cache_becomes_private(tmp_path):
    (directory := tmp_path / "training-v1").mkdir(mode=0o755)
    TrainingCache(tmp_path)
    assert directory.stat().st_mode & 0o777 == 0o700
