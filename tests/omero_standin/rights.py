"""Access control, modelled on omero-server's BasicACLVoter and OmeroInterceptor."""

PRIVATE, READ_ONLY, READ_ANNOTATE, READ_WRITE = "rw----", "rwr---", "rwra--", "rwrw--"
SYSTEM_GROUP_ID, USER_GROUP_ID = 0, 1
WRITE_PRIVILEGES = frozenset({"WriteOwned", "WriteFile", "DeleteOwned", "DeleteFile"})


def get_memberships(user):
    """Return whether `user` owns the group, by the id of each group that `user` is a member of."""
    links = user.list_referrers("GroupExperimenterMap", "child")
    return {link.fields["parent"].id: link.value("owner") for link in links}


def get_privileges(user):
    """Return the administrator privileges of `user`. A restricted administrator's `config` lists the denied ones."""
    if SYSTEM_GROUP_ID not in get_memberships(user):
        return frozenset()
    denied = {pair.name.removeprefix("AdminPrivilege:") for pair in user.fields.get("config", ())}
    return (WRITE_PRIVILEGES | {"Sudo"}) - denied


class AccessContext:
    """A user's permissions in `group`, or in all groups if `group` is None. They never exceed `sudoer`'s."""

    def __init__(self, user, group, sudoer=None):
        self.user, self.group = user, group
        self.groups = get_memberships(user)
        self.privileges = get_privileges(user) & get_privileges(sudoer or user)
        if sudoer and "Sudo" not in get_privileges(sudoer):
            sudoer_groups = get_memberships(sudoer)
            self.groups = {
                group_id: is_owner and sudoer_groups[group_id]
                for group_id, is_owner in self.groups.items()
                if group_id in sudoer_groups
            }
        self.is_admin = SYSTEM_GROUP_ID in self.groups
        self._is_writing_admin = self.privileges >= WRITE_PRIVILEGES

    def can_create(self, group):
        return self._is_writing_admin or group.id in self.groups

    def can_enter(self):
        return self.group is not None and (self.is_admin or self.group.id in self.groups)

    def can_see(self, row):
        group = row.group
        if group is None or group.id == USER_GROUP_ID:
            return True
        if self.group not in (None, group):
            return False
        if self.is_admin:
            return True
        return group.id in self.groups and (
            row.owner is self.user or group.level != PRIVATE or self.groups[group.id]
        )

    def can_edit(self, row):
        if row.group is None:
            return self.is_admin
        return self._has_owner_rights(row) or (row.group.id in self.groups and row.group.level == READ_WRITE)

    def can_annotate(self, row):
        return self._can_attach(row, (READ_ANNOTATE, READ_WRITE))

    def can_link(self, row):
        return self._can_attach(row, (READ_WRITE,))

    def _has_owner_rights(self, row):
        return row.owner is self.user or self._is_writing_admin or bool(self.groups.get(row.group.id))

    def _can_attach(self, row, levels):
        if row.group is None or row.group.id == USER_GROUP_ID or row.owner is self.user:
            return True
        # Denied even to root, because the owner could not read the attached object.
        if row.group.level == PRIVATE:
            return False
        return self._has_owner_rights(row) or (row.group.id in self.groups and row.group.level in levels)
