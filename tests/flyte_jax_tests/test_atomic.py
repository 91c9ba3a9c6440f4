"""Files and folders are written whole, or not at all."""

import contextlib
import os
import resource
import stat
from pathlib import Path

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


@pytest.mark.parametrize("failing", [{"new"}, {"new", "old"}], ids=["swap", "rollback too"])
def test_the_old_folder_outlives_a_failed_rename(folder, monkeypatch, failing):
    def rename(source, target):
        if source.name in failing:
            raise KeyboardInterrupt
        os.rename(source, target)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt), atomic.draft_folder(folder):
        pass
    (kept,) = (path for path in folder.parent.rglob("old") if path.is_file())
    assert kept.read_text() == "old"
    assert (kept.parent == folder) == ("old" not in failing)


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
