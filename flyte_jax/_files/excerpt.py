"""Shows the start of a file that a library has refused, so that its owner can tell what it is."""

import os

from flyte_jax._files.atomic import PathLike


def excerpt(path: PathLike) -> str:
    """Returns sentences for an error message: how the file starts, and what to do about it."""
    with open(path, "rb") as stream:
        start = stream.read(40)
    return (
        f"It has {os.path.getsize(path):,} bytes, and starts with {start!r}. Copy or download it "
        "again. Unpack it if it is an archive, run `git lfs pull` if it is a Git LFS pointer, and "
        "fetch the raw file if it is a web page."
    )
