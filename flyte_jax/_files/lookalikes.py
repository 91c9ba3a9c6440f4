"""Recognises what users get in place of the file that they meant to download or save."""

_SIGNATURES = {
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the file itself with `git lfs pull`.",
    (b"<!doctype html", b"<html"): "a web page. Download the raw file that the page links to.",
    (b"\x1f\x8b", b"bzh9", b"\xfd7zxz"): "compressed. Unpack it first.",
}
_ARCHIVES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # Zip, and the container of old Office files.

SNIFF_BYTES = 64


def identify(start: bytes, *, archive: str | None = None) -> str | None:
    """Returns what a file is and what to do about it, or None if it is nothing known here.

    Args:
      start: The file's first `SNIFF_BYTES` bytes, or more.
      archive: What to return for a zip archive or a workbook, whose remedy depends on the reader.

    Returns:
      The words that follow "FILE is ", such as "compressed. Unpack it first."
    """
    if start.startswith(_ARCHIVES):
        return archive
    start = start[:SNIFF_BYTES].lstrip().lower()
    return next((words for marks, words in _SIGNATURES.items() if start.startswith(marks)), None)
