"""Synthetic grading targets, and helpers that switch the effective uid of the process."""

import contextlib
import os
import struct

import slidegrade
from integration.qupath.create import NewSlide, create_project
from tests.bundles import write_bundle, write_mosaic
from tests.integration.jobs.slide_fixture import LAYOUT

ALICE, BOB, CAROL, LAB_GROUP = 61001, 61002, 61003, 62000
ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


@contextlib.contextmanager
def switch_user(uid, groups=(), umask=0o022):
    saved_groups, saved_umask = os.getgroups(), os.umask(umask)
    os.setgroups(groups)
    os.setresgid(uid, uid, 0)
    os.setresuid(uid, uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups(saved_groups)
        os.umask(saved_umask)


def encode_acl(owner, group, other, users=(), groups=()):
    """Return a POSIX ACL attribute. `users` and `groups` are sorted (id, permission bits) pairs."""
    entries = [(1, owner, 0), *((2, bits, uid) for uid, bits in users), (4, group, 0)]
    entries += [*((8, bits, gid) for gid, bits in groups), (16, owner, 0), (32, other, 0)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def list_readable(paths, uid, groups=()):
    with switch_user(uid, groups):
        return [path for path in paths if os.access(path, os.R_OK)]


class Target:
    """One slide in `root/lab/slides`, as a directory or as a QuPath project."""

    def __init__(self, root, kind):
        self.directory, self.model = root / "lab", write_bundle(root / "model").folder
        for path in self.model.iterdir():
            path.chmod(0o644)
        (self.directory / "slides").mkdir(parents=True)
        self.path = self.directory / "slides"
        self.slide = write_mosaic(self.path / "a.tif", LAYOUT)
        if kind == "qupath":
            self.path = create_project(self.directory / "qupath" / "project.qpproj", [NewSlide(self.slide)])

    def grade(self, **options):
        (result,) = slidegrade.grade(self.path, self.model, **options)
        assert not result.is_error, result.reason
        return result

    def clean(self, **options):
        (result,) = slidegrade.clean(self.path, **options)
        assert result.error is None
        return result
