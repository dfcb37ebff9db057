"""The cache of compiled code: damaged entries, other users, and the wait for another process's build."""

import contextlib
import grp
import os
import pwd
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

from allsum import AllsumError
from allsum.runtime import cache, permissions
from allsum.runtime.cache import cached_entry
from tests.launch.helpers import DEADLINE_SECONDS, wait_until

OTHER_USER = 54321
# It builds until its input ends.
RANK = """
import sys
from allsum.runtime.cache import cached_entry
def build(path):
    path.write_text("half")
    print("building", flush=True)
    sys.stdin.read()
    path.write_text("whole")
print(cached_entry(("key",), ".txt", build).content.decode())
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ALLSUM_CACHE_DIR", str(tmp_path / "parent" / "cache"))
    permissions._is_private_group.cache_clear()
    yield tmp_path / "parent" / "cache"
    permissions._is_private_group.cache_clear()


@pytest.fixture
def start_rank():
    def start(**environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        rank = subprocess.Popen([sys.executable, "-c", RANK], env=os.environ | environment, text=True, **pipes)
        stack.enter_context(rank)
        stack.callback(rank.kill)
        return rank

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def give_away(monkeypatch):
    """Make a path another user's. Only root may do that, so the answer of `lstat` is changed instead."""
    owners, lstat = {}, Path.lstat

    def with_owner(path):
        status = lstat(path)
        return os.stat_result((*status[:4], owners.get(path, status.st_uid), *status[5:]))

    monkeypatch.setattr(Path, "lstat", with_owner)
    return lambda path, user=OTHER_USER: owners.update({path: user})


def fetch(text="first", key="key"):
    """The entry, which holds `text` if it had to be built."""
    return cached_entry((key,), ".txt", lambda path: path.write_text(text))


def has_the_lock_open(rank):
    with contextlib.suppress(FileNotFoundError):
        return any(link.readlink().suffix == ".lock" for link in Path(f"/proc/{rank.pid}/fd").iterdir())


@pytest.mark.parametrize("damaged", [False, True])
def test_eight_ranks_build_once_and_never_see_half_a_file(folder, start_rank, damaged):
    if damaged:
        os.truncate(fetch().path, 3)
    ranks = [start_rank() for _ in range(8)]
    wait_until(lambda: all(map(has_the_lock_open, ranks)))
    for rank in ranks:
        rank.stdin.close()
    assert sorted(rank.stdout.read() for rank in ranks) == ["building\nwhole\n"] + ["whole\n"] * 7
    assert len(list(folder.iterdir())) == 1


def test_an_entry_that_is_cut_or_changed_anywhere_is_rebuilt():
    path = fetch().path
    sound = path.read_bytes()
    assert fetch("second").content == b"first"
    cut = [sound[:length] for length in range(len(sound))]
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    for stored in (*cut, *flipped, sound + b"\0", fetch(key="another").path.read_bytes()):
        path.write_bytes(stored)
        assert fetch("second").content == b"second", stored


def test_an_entry_that_another_user_could_have_changed_is_rebuilt(give_away):
    path = fetch().path
    path.chmod(0o666)
    assert fetch("second").content == b"second"
    give_away(path)
    assert fetch("third").content == b"third"


def test_an_entry_that_links_into_an_open_folder_is_rebuilt(tmp_path):
    path = fetch().path
    (elsewhere := tmp_path / "elsewhere").mkdir(mode=0o700)
    path.symlink_to(path.rename(elsewhere / path.name))
    assert fetch("second").content == b"first"
    elsewhere.chmod(0o777)
    assert fetch("second") == (path, b"second")


@pytest.mark.parametrize("umask", [0o000, 0o002, 0o077])
def test_what_the_cache_makes_is_trusted_under_any_umask(umask):
    before = os.umask(umask)
    try:
        assert (fetch().content, fetch("second").content) == (b"first", b"first")
    finally:
        os.umask(before)


@pytest.mark.parametrize(("levels_up", "mode"), [(0, 0o777), (0, 0o1777), (1, 0o777), (2, 0o703)])
def test_a_folder_that_all_may_write_is_refused(folder, levels_up, mode):
    (culprit := fetch().path.parents[levels_up]).chmod(mode)
    with pytest.raises(AllsumError, match=f"every user may write to {culprit}. .*ALLSUM_CACHE_DIR"):
        fetch()


@pytest.mark.parametrize("levels_up", [0, 1])
def test_a_folder_may_be_roots_but_no_other_users(give_away, levels_up):
    culprit = fetch().path.parents[levels_up]
    give_away(culprit, 0)
    assert fetch("second").content == b"first"
    give_away(culprit)
    with pytest.raises(AllsumError, match=f"{culprit} belongs to user {OTHER_USER}"):
        fetch()


def test_a_sticky_parent_protects_our_link_but_not_another_users(folder, tmp_path, give_away):
    folder.parent.mkdir()
    folder.parent.chmod(0o1777)
    (tmp_path / "real").mkdir(mode=0o700)
    folder.symlink_to("../real")
    assert fetch().path.parent == tmp_path / "real"
    give_away(folder)
    with pytest.raises(AllsumError, match=f"{folder} belongs to user"):
        fetch()


def test_the_folders_on_both_sides_of_a_link_count(folder, tmp_path):
    (target := tmp_path / "disk" / "real").parent.mkdir(mode=0o700)
    target.mkdir(mode=0o700)
    folder.parent.mkdir(mode=0o700)
    folder.symlink_to(target)
    for culprit in (folder.parent, target.parent):
        culprit.chmod(0o777)
        with pytest.raises(AllsumError, match=f"every user may write to {culprit}\\."):
            fetch()
        culprit.chmod(0o755)


@pytest.mark.parametrize(
    ("name", "members", "bobs_group_too", "private"),
    [
        ("ada", [], False, True),
        ("ada", ["ada"], False, True),
        ("ada", ["bob"], False, False),
        ("ada", [], True, False),
        ("staff", [], False, False),
    ],
)
def test_a_group_may_write_only_if_it_is_the_users_own(folder, monkeypatch, name, members, bobs_group_too, private):
    fetch()
    folder.chmod(0o775)
    group = folder.stat().st_gid
    numbers = {"ada": (os.geteuid(), group), "bob": (OTHER_USER, group if bobs_group_too else group + 1)}
    users = {user: pwd.struct_passwd((user, "x", *numbers[user], "", "/", "")) for user in numbers}
    monkeypatch.setattr(grp, "getgrgid", lambda number: grp.struct_group((name, "x", number, members)))
    monkeypatch.setattr(pwd, "getpwnam", users.__getitem__)
    monkeypatch.setattr(pwd, "getpwall", users.values)
    with contextlib.nullcontext() if private else pytest.raises(AllsumError, match=f"group {group} may write"):
        assert fetch("second").content == b"first"


@pytest.mark.parametrize("allowed", [0o5, 0o7])
def test_an_access_control_list_may_let_another_user_read_but_not_write(folder, monkeypatch, allowed):
    fetch()
    folder.chmod(0o770)
    # As the kernel stores `setfacl -m user:54321:...`: the owner, that user, the group, the mask, and others.
    entries = [(1, 0o7, -1), (2, allowed, OTHER_USER), (4, 0, -1), (16, 0o7, -1), (32, 0, -1)]
    stored = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    monkeypatch.setattr(os, "getxattr", lambda path, name: stored)
    refusal = pytest.raises(AllsumError, match=f"user {OTHER_USER} may write")
    with refusal if allowed & 0o2 else contextlib.nullcontext():
        assert fetch("second").content == b"first"


def test_the_wait_for_a_build_names_the_builder_and_ends(start_rank, monkeypatch, caplog):
    builder = start_rank()
    assert builder.stdout.readline() == "building\n"
    monkeypatch.setenv("ALLSUM_TIMEOUT", "0.6")
    monkeypatch.setattr(cache, "NOTICE_SECONDS", 0.05)
    with pytest.raises(AllsumError, match=f"waited 0.6 s for process {builder.pid} on {os.uname().nodename}"):
        fetch()
    assert [(each.name, f"for process {builder.pid} on" in each.message) for each in caplog.records] == [
        ("allsum", True)
    ]

    builder.kill()
    builder.wait(DEADLINE_SECONDS)
    assert fetch().content == b"first"


def test_time_in_which_the_waiter_was_suspended_does_not_count(start_rank):
    builder = start_rank()
    assert builder.stdout.readline() == "building\n"
    waiter = start_rank(ALLSUM_TIMEOUT="2")
    wait_until(lambda: has_the_lock_open(waiter))
    time.sleep(0.1)
    waiter.send_signal(signal.SIGSTOP)
    time.sleep(2.1)
    waiter.send_signal(signal.SIGCONT)
    time.sleep(0.1)
    builder.stdin.close()
    assert waiter.stdout.read() == "whole\n"
