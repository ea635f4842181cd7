"""Permissions of output files, which are readable by at most the users who can read the source slides."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from grading.files.acl import ACCESS_ACL_ATTRIBUTE, EXECUTE, READ, WRITE, Acl


@dataclass(frozen=True)
class _Restriction:
    """The principals who may read one file or traverse one directory."""

    users: frozenset[int] = frozenset()
    groups: frozenset[int] = frozenset()
    denied_users: frozenset[int] = frozenset()
    allows_other: bool = False
    directory: Path | None = None  # the kernel already enforces the restriction below this directory

    @classmethod
    def from_acl(cls, acl: Acl, bit: int, directory: Path | None = None) -> Self:
        users = frozenset(uid for uid, bits in acl.users.items() if bits & bit)
        groups = frozenset(gid for gid, bits in acl.groups.items() if bits & bit)
        allows_other = bool(acl.other & bit) and len(groups) == len(acl.groups)
        return cls(users, groups, frozenset(acl.users) - users, allows_other, directory)

    def is_user_allowed(self, uid: int) -> bool:
        if uid in self.denied_users:
            return False
        return self.allows_other or uid in self.users or not self.groups.isdisjoint(_get_group_ids(uid))

    def is_group_allowed(self, gid: int) -> bool:
        return self.allows_other or gid in self.groups


@dataclass(frozen=True)
class Readers:
    """The users who satisfy all of `restrictions`. The user who writes a file can always read it."""

    restrictions: frozenset[_Restriction] = frozenset()

    @classmethod
    def from_files(cls, paths: Iterable[Path]) -> Self:
        """Return the users who can read all `paths`, given their modes, ACLs and parent directories."""
        files = {Path(os.path.realpath(path)) for path in paths}
        directories = {parent for path in files for parent in path.parents}
        restrictions = set()
        for path in files | directories:
            with contextlib.suppress(OSError):  # missing, or below a directory that is itself a restriction
                bit, directory = (EXECUTE, path) if path in directories else (READ, None)
                restriction = _Restriction.from_acl(Acl.read(path), bit, directory)
                if restriction.denied_users or not restriction.allows_other:
                    restrictions.add(restriction)
        return cls(frozenset(restrictions))

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Return the users who may traverse `directory`, ignoring its parents."""
        return cls(frozenset({_Restriction.from_acl(Acl.read(directory), EXECUTE)}))

    @classmethod
    def intersect(cls, readers: Iterable["Readers"]) -> Self:
        """Return the users who are in all of `readers`."""
        return cls(frozenset(restriction for item in readers for restriction in item.restrictions))

    def restrict(self, acl: Acl, path: Path) -> Acl:
        """Return `acl`, intended for `path`, without any access for users outside this set."""
        parents = path.resolve().parents
        active = [restriction for restriction in self.restrictions if restriction.directory not in parents]
        allows_other = all(restriction.allows_other for restriction in active)

        def is_user_allowed(uid: int) -> bool:
            return all(restriction.is_user_allowed(uid) for restriction in active)

        def is_group_allowed(gid: int) -> bool:
            return all(restriction.is_group_allowed(gid) for restriction in active)

        users = {
            uid: bits for uid, bits in acl.users.items() if uid == acl.uid or not bits or is_user_allowed(uid)
        }
        groups = {gid: bits for gid, bits in acl.groups.items() if is_group_allowed(gid)}
        if acl.other or any(groups.values()):
            users |= {uid: 0 for restriction in active for uid in restriction.denied_users if uid != acl.uid}
        restricted = Acl(acl.uid, acl.gid, users, {acl.gid: 0} | groups, acl.other * allows_other)
        if restricted == acl or allows_other:
            return restricted

        # Add a named entry for each reader whose access came from a removed entry.
        inherited_bits = acl.other | acl.groups[acl.gid]
        for gid in {gid for restriction in active for gid in restriction.groups} if acl.other else ():
            if is_group_allowed(gid):
                groups.setdefault(gid, acl.other)
        added_uids = {uid for restriction in active for uid in restriction.users if is_user_allowed(uid)}
        added_uids -= {*users, 0}
        owner = acl.uid
        if owner == 0 and len(added_uids) == 1 and inherited_bits:  # root needs no entry, so no ACL is needed
            owner = added_uids.pop()
            users[owner] = users.pop(0)
        users |= dict.fromkeys(added_uids if inherited_bits else (), inherited_bits)
        gid = acl.gid if acl.gid in groups else min(groups, default=acl.gid)
        return Acl(owner, gid, users, {gid: 0} | groups, 0)


EVERYONE = Readers()
WRITER_ONLY = Readers(frozenset({_Restriction()}))


def restrict_permissions(path: Path, readers: Readers) -> bool:
    """Remove all access to `path` except that of `readers`. Return False if only its owner could do that."""
    acl = Acl.read(path)
    if (restricted := readers.restrict(acl, path)) == acl:
        return True
    if hasattr(os, "geteuid") and os.geteuid() not in (0, acl.uid):
        return False
    restricted.write(path)
    return True


def get_shared_acl(directory: Path) -> Acl | None:
    """Return the ACL of `directory` if several users may write to it. New entries inherit it, despite the umask."""
    acl = Acl.read(directory)
    shared_bits = (*(bits for uid, bits in acl.users.items() if uid != acl.uid), *acl.groups.values())
    is_shared = any(bits & WRITE for bits in shared_bits) and not directory.stat().st_mode & stat.S_ISVTX
    return acl if is_shared else None


def get_new_file_acl(default: Acl, directory: Path) -> Acl:
    """Return the ACL for a new file in `directory`. `default` is the ACL that the kernel assigned."""
    if (shared := get_shared_acl(directory)) is None:
        return default
    users = {uid: bits & ~EXECUTE for uid, bits in shared.users.items() if uid}
    groups = {gid: bits & ~EXECUTE for gid, bits in shared.groups.items()}
    return Acl(default.uid, shared.gid, users | {default.uid: READ | WRITE}, groups, shared.other & READ)


def create_directory(path: Path, *, inherit_always: bool = False) -> None:
    """Create `path` and its parents. Below a shared directory, or with `inherit_always`, they copy its ACL."""
    if path.is_dir():
        return
    create_directory(path.parent, inherit_always=inherit_always)
    try:
        path.mkdir()
    except FileExistsError:
        if not path.is_dir():
            raise
        return
    if acl := Acl.read(path.parent) if inherit_always else get_shared_acl(path.parent):
        if acl.uid == 0 and (uid := path.stat().st_uid):  # root needs no entry
            acl = replace(
                acl, uid=uid, users={user: bits for user, bits in acl.users.items() if user} | {uid: 7}
            )
        acl.write(path)


def copy_extended_attributes(source: Path, target: Path) -> None:
    """Copy the extended attributes other than the access ACL, skipping those that cannot be set."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux has os.listxattr
        for name in set(os.listxattr(source)) - {ACCESS_ACL_ATTRIBUTE}:
            with contextlib.suppress(OSError):
                os.setxattr(target, name, os.getxattr(source, name))


def is_read_only(path: Path) -> bool:
    """Return whether the owner's write bit is cleared. Unlike `os.access`, this also applies to root."""
    return path.exists() and not path.stat().st_mode & stat.S_IWUSR


def _get_group_ids(uid: int) -> list[int]:
    try:
        import pwd

        account = pwd.getpwuid(uid)
    except (ImportError, KeyError):
        return []
    return os.getgrouplist(account.pw_name, account.pw_gid)
