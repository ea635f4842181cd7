"""A file's mode bits and POSIX access ACL as one value. Without Linux ACLs, only the mode bits are used."""

import contextlib
import os
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Self

READ, WRITE, EXECUTE = 4, 2, 1
ACCESS_ACL_ATTRIBUTE = "system.posix_acl_access"

# The attribute's layout, from Linux's posix_acl_xattr.h: a version, then (tag, permission bits, id) entries.
_HEADER, _ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")
_OWNER, _USER, _OWNING_GROUP, _GROUP, _MASK, _OTHER = 1, 2, 4, 8, 16, 32
_NO_ID = 2**32 - 1


@dataclass(frozen=True)
class Acl:
    """Effective permission bits, with the mask applied. `users` includes `uid`, and `groups` includes `gid`."""

    uid: int
    gid: int
    users: dict[int, int]
    groups: dict[int, int]
    other: int

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the owner, group and effective permissions of `path`."""
        file_stat = path.stat()
        group_class = file_stat.st_mode >> 3 & 7
        users, groups = {}, {file_stat.st_gid: group_class}
        for tag, bits, entry_id in _read_entries(path):
            if tag == _USER:
                users[entry_id] = bits & group_class
            elif tag == _OWNING_GROUP:
                groups[file_stat.st_gid] = bits & group_class
            elif tag == _GROUP:
                groups[entry_id] = groups.get(entry_id, 0) | bits & group_class
        users[file_stat.st_uid] = file_stat.st_mode >> 6 & 7
        return cls(file_stat.st_uid, file_stat.st_gid, users, groups, file_stat.st_mode & 7)

    def write(self, path: Path) -> None:
        """Apply the ACL. An owner or group that cannot be assigned to `path` gets a named entry instead."""
        if not hasattr(os, "chown"):
            return
        for uid, gid in ((-1, self.gid), (self.uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(path, uid, gid)
        file_stat = path.stat()
        users, groups = dict(self.users), dict(self.groups)
        owner_bits = self.users[self.uid]
        group_bits = groups.pop(file_stat.st_gid, self.other)
        # Keep the new owner's named entry: it applies once another writer becomes the owner.
        if file_stat.st_uid == self.uid:
            del users[self.uid]
        mask, other_bits = group_bits, self.other
        for bits in (*users.values(), *groups.values()):
            mask |= bits
            # For file systems without ACLs: a mode that grants no more than the named entries would.
            other_bits &= bits
        safe_group_bits = group_bits if all(users.values()) else 0
        entries = [
            (_OWNER, owner_bits, _NO_ID),
            *((_USER, bits, uid) for uid, bits in sorted(users.items())),
            (_OWNING_GROUP, group_bits, _NO_ID),
            *((_GROUP, bits, gid) for gid, bits in sorted(groups.items())),
            # Linux ignores an ACL whose mask is 0, and with it the entries that deny access.
            *([(_MASK, mask or self.other, _NO_ID)] if users or groups else []),
            (_OTHER, self.other, _NO_ID),
        ]
        if not _write_entries(path, entries):
            special_bits = stat.S_IMODE(file_stat.st_mode) & ~0o777
            with contextlib.suppress(OSError):  # SMB and FAT mounts have fixed modes
                path.chmod(special_bits | owner_bits << 6 | safe_group_bits << 3 | other_bits)


def _read_entries(path: Path) -> list[tuple[int, int, int]]:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has os.getxattr
        return list(_ENTRY.iter_unpack(os.getxattr(path, ACCESS_ACL_ATTRIBUTE)[len(_HEADER) :]))
    return []


def _write_entries(path: Path, entries: list[tuple[int, int, int]]) -> bool:
    with contextlib.suppress(AttributeError, OSError):
        os.setxattr(path, ACCESS_ACL_ATTRIBUTE, _HEADER + b"".join(_ENTRY.pack(*entry) for entry in entries))
        return True
    return False
