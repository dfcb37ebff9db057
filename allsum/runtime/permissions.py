"""Whether anyone but this user and root could change what a path leads to."""

import errno
import functools
import grp
import os
import pwd
import stat
import struct
from pathlib import Path

_MOST_LINKS = 40  # as the kernel follows
_UNMAPPED_USER = 65534  # how a user namespace shows every owner that it has no number for
_ACL = "system.posix_acl_access"
_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP, _ACL_WRITE = 2, 4, 8, 2


class NotPrivateError(Exception):
    """Its text names the file or folder, and who else could change it."""


def resolve_private(path: Path) -> Path:
    """`path` without symbolic links. It, and every folder and link on the way, must be out of other users' reach."""
    here, steps, links = Path("/"), list(path.absolute().parts), 0
    while steps:
        step = Path(os.path.normpath(here / steps.pop(0)))  # `here` has no links, so ".." is its parent
        status = step.lstat()
        _require_private(step, status, on_the_way=True)
        if not stat.S_ISLNK(status.st_mode):
            here = step
        elif (links := links + 1) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        else:
            steps[:0] = step.readlink().parts
    _require_private(here, here.lstat(), on_the_way=False)
    return here


def _require_private(path: Path, status: os.stat_result, on_the_way: bool) -> None:
    # In a rootless container, root's own folders, such as /home, have the unmapped owner.
    if not _is_trusted(status.st_uid) and not (on_the_way and _is_unmapped(status.st_uid)):
        raise NotPrivateError(f"{path} belongs to user {status.st_uid}")
    # A link's mode means nothing. In a sticky folder, such as /tmp, others can add names but not replace ours.
    if stat.S_ISLNK(status.st_mode) or (on_the_way and status.st_mode & stat.S_ISVTX):
        return
    if status.st_mode & stat.S_IWOTH:
        raise NotPrivateError(f"every user may write to {path}")
    if status.st_mode & stat.S_IWGRP:
        for kind, number in _group_class_writers(path, status.st_gid):
            if not (_is_trusted(number) if kind == "user" else _is_private_group(number)):
                raise NotPrivateError(f"{kind} {number} may write to {path}")


def _is_trusted(user: int) -> bool:
    return user in (0, os.geteuid())


def _is_unmapped(user: int) -> bool:
    if user != _UNMAPPED_USER:
        return False
    ranges = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    return not any(first <= user < first + count for first, _, count in ranges)


def _group_class_writers(path: Path, group: int) -> list[tuple[str, int]]:
    """Whom the group's write bit admits. With an access control list, it is the mask of that list's entries."""
    try:
        entries = struct.iter_unpack("<HHI", os.getxattr(path, _ACL)[4:])
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return [("group", group)]
    return [
        ("user" if tag == _ACL_USER else "group", group if tag == _ACL_OWNING_GROUP else number)
        for tag, permissions, number in entries
        if tag in (_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP) and permissions & _ACL_WRITE
    ]


@functools.cache
def _is_private_group(number: int) -> bool:
    """Whether this is a trusted user's own group, as systems with a umask of 002 give each user."""
    try:
        group = grp.getgrgid(number)
        # A directory service may not list all of its users, so the group must also bear its user's name.
        if not all(_is_trusted(pwd.getpwnam(name).pw_uid) for name in (group.gr_name, *group.gr_mem)):
            return False
    except KeyError:
        return False
    return all(_is_trusted(user.pw_uid) for user in pwd.getpwall() if user.pw_gid == number)
