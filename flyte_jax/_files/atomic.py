"""Writes a file or a folder whole, or not at all.

The new content is written as a hidden draft beside its target, synced to disk, and renamed into
place. After any failure the target is as it was. A target keeps its mode, and a symbolic link stays
a link. A killed process leaves its draft behind, and the next write to the same target on the same
host deletes that draft.

    To                                       Use
    create or replace a file                 open_file, write_text or draft_file
    create or replace a folder               draft_folder, and find_folder in every reader
    fail if the target exists, or appears    overwrite=False
    refuse an output before long work        check_outside, check_writable and is_vacant
"""

import contextlib
import errno
import fcntl
import io
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn

PathLike = str | os.PathLike[str]

DRAFT_PREFIX = ".flyte-jax-"  # Every draft lies in a folder whose name starts with this.
_MARKER = "locked"  # A writer creates this file in that folder once it holds the folder's lock.


def write_text(path: PathLike, text: str, *, overwrite: bool = True) -> None:
    """Writes `text` as the file `path`, in UTF-8."""
    with open_file(path, overwrite=overwrite) as stream:
        stream.write(text.encode())


@contextlib.contextmanager
def open_file(path: PathLike, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yields a binary stream, whose content becomes the file `path` if the block succeeds.

    Every write that fails raises, including the writes of `np.save`. `overwrite` is as for
    `draft_file`.
    """
    with (
        draft_file(path, overwrite=overwrite) as draft,
        io.BufferedWriter(_PythonOnlyFile(draft, "w")) as stream,
    ):
        yield stream


@contextlib.contextmanager
def draft_file(path: PathLike, *, overwrite: bool = True) -> Iterator[Path]:
    """Yields the name of a file to write, which becomes `path` if the block succeeds.

    This is for libraries that take a name and report their own failures. Prefer `open_file`.

    Raises:
      FileExistsError: `overwrite` is False, and `path` exists before the block or after it. When
        several processes write the same new file, exactly one succeeds.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    if not overwrite and target.exists():
        raise _taken(path)
    with _workspace(path, target) as workspace:
        yield (draft := workspace / "new")
        _sync(draft)
        # The marker has the mode of any new file. Some libraries write for the owner alone.
        shutil.copymode(target if target.exists() else workspace / _MARKER, draft)
        if overwrite:
            draft.replace(target)
        else:
            _publish_new_file(draft, target, path)
    _sync(target.parent)


@contextlib.contextmanager
def draft_folder(path: PathLike, *, overwrite: bool = True) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` if the block succeeds.

    Missing parents are created. Everything that `path` held is deleted, so the caller checks first
    that nothing of value is there. Write the folder's files with `open_file`, or with a library
    that reports its failures.

    Replacing a folder takes two renames. Readers open `find_folder(path)`, which is the whole old
    folder or the whole new folder, wherever the writer was killed.

    Raises:
      FileExistsError: `overwrite` is False, and `path` holds anything before the block or after it.
        When several processes write the same new folder, exactly one succeeds.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"Cannot write {path}: it is a file. Name a folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    _check_permission(path)
    with _workspace(path, target) as workspace:
        _finish_replacement(target, trash=workspace / "older")
        if not overwrite and any(target.glob("*")):
            raise _taken(path)
        (draft := workspace / "new").mkdir()
        yield draft
        for entry in *draft.rglob("*"), draft:
            _sync(entry)
        try:
            if target.exists():
                shutil.copymode(target, draft)
                if overwrite:
                    target.rename(_set_aside(target))
            draft.rename(target)  # A rename cannot replace a folder that holds anything.
            _sync(target.parent)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise _taken(path) from None
            raise
        finally:
            _finish_replacement(target, trash=workspace / "old")


def find_folder(path: PathLike) -> Path:
    """Returns where to read a folder that `draft_folder` writes. It changes nothing on disk.

    That is `path`, unless a writer was killed after it had set the old folder aside and before it
    had put the new folder in place. Then it is the old folder, until the next write moves it back.
    """
    if os.path.exists(path):
        return Path(path)
    old = _set_aside(Path(os.path.realpath(path)))
    return old if os.path.isdir(old) else Path(path)


def is_vacant(path: PathLike) -> bool:
    """Returns whether `path` is missing, or is a folder with no file in it except in drafts."""
    path = find_folder(path)
    if not path.is_dir():
        return not path.exists()
    entries = (entry for entry in path.iterdir() if not entry.name.startswith(DRAFT_PREFIX))
    return all(not entry.is_symlink() and is_vacant(entry) for entry in entries)


def check_outside(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raises ValueError if `output` is one of `inputs`, lies inside one, or contains one.

    Files are compared by identity, so every spelling and every link is recognised. What the links
    inside an input folder lead to is part of that input. Neither side needs to exist.
    """
    target = Path(os.path.realpath(output))
    itself, above = _identities([target]), _identities(target.parents)
    for source in inputs:
        parts = _with_linked(find_folder(source))
        found = _identities(parts)
        if itself & found:
            is_same = itself & _identities([Path(source)])
            relation = "is the input" if is_same else "is part of the input"
        elif above & found:
            relation = "is inside the input"
        elif itself & _identities({parent for part in parts for parent in part.parents}):
            relation = "contains the input"
        else:
            continue
        raise ValueError(f"The output {output} {relation} {source}. Write it somewhere else.")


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

    Given a descriptor, NumPy writes through a C buffer, and ignores a failure to flush that buffer.
    """

    def fileno(self) -> NoReturn:
        raise io.UnsupportedOperation("fileno")


class _WriteError(OSError):
    """The failure of a draft. Its `__cause__` is the system's error."""


def _taken(path: PathLike) -> FileExistsError:
    return FileExistsError(f"{path} exists already, and was left as it is. Choose another name.")


def _publish_new_file(draft: Path, target: Path, path: PathLike) -> None:
    try:
        os.link(draft, target)  # Unlike a rename, this fails if the name is taken.
    except OSError:
        try:  # FAT and mounted buckets have no hard links. There an empty file claims the name.
            target.touch(exist_ok=False)
        except FileExistsError:
            raise _taken(path) from None
        draft.replace(target)


def _set_aside(target: Path) -> Path:
    """Returns where the folder `target` waits while a new folder takes its place."""
    return target.parent / f".{target.name}.flyte-jax-old"


def _finish_replacement(target: Path, trash: Path) -> None:
    """Moves a folder that was set aside back to `target`, or to `trash` if it has a successor."""
    if os.path.isdir(old := _set_aside(target)):
        old.rename(trash if target.exists() else target)


@contextlib.contextmanager
def _workspace(path: PathLike, target: Path) -> Iterator[Path]:
    """Yields a temporary folder beside `target`. An OSError in the block comes to name `path`."""
    # The host is part of the name because other hosts may not see this host's locks.
    prefix = f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(f'{platform.node()}/{target.name}')):08x}-"
    try:
        for other in target.parent.glob(f"{prefix}*"):
            if os.path.exists(other / _MARKER):
                with contextlib.suppress(OSError), _locked(other, fcntl.LOCK_NB):
                    shutil.rmtree(other)  # Its writer is dead, or the lock would not be free.
        with contextlib.ExitStack() as stack:
            workspace = Path(tempfile.mkdtemp(dir=target.parent, prefix=prefix))
            stack.callback(shutil.rmtree, workspace, ignore_errors=True)
            with contextlib.suppress(OSError):  # A file system without locks keeps dead drafts.
                stack.enter_context(_locked(workspace))
            (workspace / _MARKER).touch()
            yield workspace
    except FileExistsError:
        raise
    except OSError as error:
        # A file in a folder's draft has a name that means nothing to the user.
        cause = error.__cause__ if isinstance(error, _WriteError) else error
        raise _WriteError(f"Could not write {path}, which is unchanged ({cause}).") from cause


@contextlib.contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """Holds a lock on `folder`, which the system releases if the process dies."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _with_linked(source: Path) -> set[Path]:
    """Returns the real path of `source`, and of everything that the links inside it lead to."""
    found, pending = set(), [source]
    while pending:
        if (path := Path(os.path.realpath(pending.pop()))) not in found:
            found.add(path)
            for folder, subfolders, files in os.walk(path):
                entries = (Path(folder, name) for name in (*subfolders, *files))
                pending += filter(os.path.islink, entries)
    return found


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Returns the device and inode of each path that exists."""
    return {(stat.st_dev, stat.st_ino) for stat in map(os.stat, filter(os.path.exists, paths))}


def _check_permission(path: PathLike) -> None:
    # A rename would replace a read-only target, so its mode is checked here.
    for needed in Path(os.path.realpath(path)).parent, path:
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
