"""Files and folders are written whole, or not at all."""

import contextlib
import os
import resource
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from flyte_jax._files import atomic


@contextlib.contextmanager
def file_size_limit(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "old").write_text("old")
    return tmp_path / "data"


@pytest.mark.parametrize("excess", [1, 1000, 100_000])  # NumPy hides what fits in its C buffer.
def test_a_short_write_of_numpy_is_noticed(folder, excess):
    before, array = contents(folder.parent), np.zeros(2**22 - 128 + excess, np.uint8)
    with (
        pytest.raises(OSError, match=r"^Could not write \S*/data, which is unchanged .*too large"),
        file_size_limit(2**22),
        atomic.draft_folder(folder) as draft,
        atomic.open_file(draft / "array.npy") as stream,
    ):
        np.save(stream, array)
    assert contents(folder.parent) == before


def test_a_folder_is_replaced_and_keeps_its_mode_and_links(folder):
    folder.chmod(0o750)
    (link := folder.with_name("link")).symlink_to(folder)
    with atomic.draft_folder(link) as draft:
        atomic.write_text(draft / "new", "é")
        assert contents(folder) == {"old": b"old"}
    assert contents(folder) == {"new": "é".encode()}
    assert (link.is_symlink(), stat.S_IMODE(folder.stat().st_mode)) == (True, 0o750)
    assert sorted(folder.parent.iterdir()) == [folder, link]


def test_the_old_folder_outlives_a_failed_rename(folder, monkeypatch):
    def rename(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        os.rename(source, target)

    before = contents(folder.parent)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt), atomic.draft_folder(folder):
        pass
    assert contents(folder.parent) == before


# Writes the folder argv[1], and dies without cleaning up at its argv[2]-th change to the disk.
KILLED_WRITE = """
import itertools, os, runpy, sys
atomic, count = runpy.run_path(sys.argv[3]), itertools.count()
def die(event, _):
    if event in ("os.rename", "os.remove", "os.rmdir") and next(count) == int(sys.argv[2]):
        os._exit(9)
with atomic["draft_folder"](sys.argv[1]) as draft:
    (draft / "a").write_text("new"), (draft / "b").write_text("new")
    sys.addaudithook(die)
"""


def write_and_die(folder, moment):
    command = [sys.executable, "-I", "-c", KILLED_WRITE, folder, str(moment), atomic.__file__]
    return subprocess.run(command).returncode


@pytest.mark.parametrize("moment", range(4))
def test_a_kill_leaves_a_whole_folder_and_the_next_write_cleans_up(folder, moment):
    assert write_and_die(folder, moment) == 9
    whole = {"old": b"old"} if moment < 2 else {"a": b"new", "b": b"new"}
    assert contents(atomic.find_folder(folder)) == whole
    assert not atomic.is_vacant(folder)
    with pytest.raises(FileExistsError), atomic.draft_folder(folder, overwrite=False):
        pass
    assert (contents(folder), os.listdir(folder.parent)) == (whole, ["data"])


def test_a_killed_first_write_can_be_run_again(tmp_path):
    assert write_and_die(tmp_path / "best", 0) == 9
    assert any(contents(tmp_path).values())
    assert atomic.is_vacant(tmp_path)
    with atomic.draft_folder(tmp_path / "best", overwrite=False) as draft:
        atomic.write_text(draft / "a", "again")
    assert contents(tmp_path) == {"best": False, "best/a": b"again"}
    assert not atomic.is_vacant(tmp_path)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_only_the_first_of_two_writers_gets_a_new_file(tmp_path, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    with (
        pytest.raises(FileExistsError, match="out exists already"),
        atomic.open_file(tmp_path / "out", overwrite=False),
    ):
        atomic.write_text(tmp_path / "out", "first", overwrite=False)
    assert contents(tmp_path) == {"out": b"first"}


def test_only_the_first_of_two_writers_gets_a_new_folder(tmp_path):
    (out := tmp_path / "out").mkdir()
    with (
        pytest.raises(FileExistsError, match="out exists already"),
        atomic.draft_folder(out, overwrite=False),
        atomic.draft_folder(out, overwrite=False) as first,
    ):
        atomic.write_text(first / "a", "first")
    assert contents(tmp_path) == {"out": False, "out/a": b"first"}


def test_a_live_draft_outlasts_another_write_to_its_target(tmp_path):
    with atomic.open_file(tmp_path / "out") as stream:
        stream.write(b"last")
        atomic.write_text(tmp_path / "out", "first")
    assert contents(tmp_path) == {"out": b"last"}


@pytest.mark.parametrize(
    ("output", "source", "relation"),
    [
        ("data/old", "./data/../data/old", "is the input"),
        ("hard", "data/old", "is the input"),
        ("link", "data", "is the input"),
        ("data/deep/new", "link", "is inside the input"),
        ("link/old", "data", "is inside the input"),
        ("data/split/new", "data", "is inside the input"),
        ("store/split/new", "data", "is inside the input"),
        ("store/blob", "data", "is part of the input"),
        ("link", "data/old", "contains the input"),
        ("store", "data", "contains the input"),
        ("data/new", "data/old", None),
        ("data2", "data", None),
        ("data/../new", "data", None),
        ("store/new", "data", None),
        ("new", "missing", None),
    ],
)
def test_an_output_may_not_touch_an_input(folder, monkeypatch, output, source, relation):
    monkeypatch.chdir(folder.parent)
    Path("store/split").mkdir(parents=True)
    Path("store/blob").touch()
    os.link("data/old", "hard")
    os.symlink("data", "link")
    for name, target in {"split": "../store/split", "blob": "../store/blob", "loop": "."}.items():
        os.symlink(target, f"data/{name}")
    refusal = pytest.raises(ValueError, match=f"{output} {relation} {source}")
    with refusal if relation else contextlib.nullcontext():
        atomic.check_outside(output, [source])


def test_data_is_synced_before_the_rename_and_the_name_after_it(tmp_path, monkeypatch):
    target, synced = tmp_path / "deep" / "data", {}

    def fsync(descriptor):
        synced[os.fstat(descriptor).st_ino] = target.exists()

    monkeypatch.setattr(os, "fsync", fsync)
    with atomic.draft_folder(target) as draft:
        (draft / "file").write_text("from a library")
    paths = target / "file", target, target.parent
    assert [synced[path.stat().st_ino] for path in paths] == [False, False, True]


def test_a_folder_never_replaces_a_file(folder):
    with pytest.raises(OSError, match="it is a file"), atomic.draft_folder(folder / "old"):
        pass
    assert contents(folder) == {"old": b"old"}
