"""Writes a file or a folder whole, or not at all.

The new content is written as a draft beside its target, synced to disk, and renamed into place.
After any failure the target is as it was. A target keeps its mode, and a symbolic link stays one.
"""

import contextlib
import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn

PathLike = str | os.PathLike[str]

# Drafts lie in hidden folders with this prefix. Only a process that is killed leaves one behind.
DRAFT_PREFIX = ".flyte-jax-"


def write_text(path: PathLike, text: str) -> None:
    """Creates or replaces the file `path`, with `text` in UTF-8."""
    with open_file(path) as stream:
        stream.write(text.encode())


@contextlib.contextmanager
def open_file(path: PathLike) -> Iterator[BinaryIO]:
    """Yields a binary stream, whose content becomes the file `path` if the block succeeds.

    Every write that fails raises, also those of `np.save`.
    """
    with draft_file(path) as draft, io.BufferedWriter(_PythonOnlyFile(draft, "w")) as stream:
        yield stream


@contextlib.contextmanager
def draft_file(path: PathLike) -> Iterator[Path]:
    """Yields the name of a file to write, which becomes `path` if the block succeeds.

    This is for libraries that take a name and report their own failures. Prefer `open_file`.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    with _workspace(path, target) as workspace:
        draft, ordinary = workspace / "new", workspace / "ordinary"
        yield draft
        _sync(draft)
        ordinary.touch()  # Shows the umask's mode. Some libraries write for the owner alone.
        shutil.copymode(target if target.exists() else ordinary, draft)
        draft.replace(target)
    _sync(target.parent)


@contextlib.contextmanager
def draft_folder(path: PathLike) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` if the block succeeds.

    Missing parents are created. All that `path` held is deleted, so the caller checks that it may
    be. Write the folder's files with `open_file`, or with a library that reports its failures.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"Cannot write {path}: it is a file. Name a folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    _check_permission(path)
    with _workspace(path, target) as workspace:
        draft, old = workspace / "new", workspace / "old"
        draft.mkdir()
        yield draft
        for entry in *draft.rglob("*"), draft:
            _sync(entry)
        try:
            if target.exists():  # A rename cannot replace a folder that holds anything.
                shutil.copymode(target, draft)
                target.rename(old)
            draft.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
        _sync(target.parent)  # Before the old folder is deleted with the workspace.


def check_writable(path: PathLike) -> None:
    """Raises, with the cause, if the file `path` cannot be written. Call it before long work."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path} is a folder, a pipe or a device. Name a file.")
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {folder}. Create it.")
    _check_permission(path)


class _PythonOnlyFile(io.FileIO):
    """A file that hides its descriptor.

    Given one, NumPy writes through a C buffer of its own, and ignores a failure to flush it.
    """

    def fileno(self) -> NoReturn:
        raise io.UnsupportedOperation("fileno")


class _WriteError(OSError):
    """The failure of a draft. Its `__cause__` is the system's error."""


@contextlib.contextmanager
def _workspace(path: PathLike, target: Path) -> Iterator[Path]:
    """Yields a temporary folder beside `target`. An OSError in the block comes to name `path`."""
    workspace = None
    try:
        workspace = Path(tempfile.mkdtemp(dir=target.parent, prefix=DRAFT_PREFIX))
        yield workspace
    except OSError as error:
        # A file in a folder's draft has a name that means nothing to the user.
        cause = error.__cause__ if isinstance(error, _WriteError) else error
        raise _WriteError(f"Could not write {path}, which is unchanged ({cause}).") from cause
    finally:
        # An old folder that could not be put back is the only copy.
        if workspace and (target.exists() or not (workspace / "old").exists()):
            shutil.rmtree(workspace, ignore_errors=True)


def _check_permission(path: PathLike) -> None:
    for needed in Path(os.path.realpath(path)).parent, path:  # A rename ignores the second's mode.
        if os.path.exists(needed) and not os.access(needed, os.W_OK):
            raise PermissionError(f"Cannot write {path}: {needed} is read-only. Write elsewhere.")


def _sync(path: Path) -> None:
    """Puts a file's data, or a folder's names, on disk, so that they outlast a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder, and a folder may be writable but not readable.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EACCES)):
            raise
