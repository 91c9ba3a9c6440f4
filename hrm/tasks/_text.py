"""From a file's bytes to its lines."""

import io
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import BinaryIO

import charset_normalizer

MAX_BYTES = 256 * 2**20
MAX_LINES = 5_000_000
MAX_LINE_LENGTH = 10_000

# Latin-1 has every byte, so that a title in any other old encoding cannot keep a file from opening.
_NARROW = ["utf_8", "cp1252", "latin_1"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]  # The only text with zero bytes.
# Latin-1's controls, marks that joined files keep in their middle, zero-width spaces, and the end
# of a DOS file.
_INVISIBLE = re.compile("[\x80-\x9f\ufeff\u200b-\u200f\u2060\x1a]")


def describe_start(data: bytes) -> str:
    """Returns sentences for an error message about a file that is not what it was meant to be."""
    return (
        f"It starts with {data[:40]!r}. Save a workbook as CSV, unpack an archive, and fetch the "
        "file behind a web page or a Git LFS pointer."
    )


def read_lines(data: bytes, name: str) -> list[str]:
    """Returns what `each_line` yields, for a file's bytes."""
    return list(each_line(io.BytesIO(data), name, MAX_BYTES))


def each_line(stream: BinaryIO, name: str, max_bytes: int) -> Iterator[str]:
    """Decodes a seekable text file, and folds such look-alikes as full-width digits into ASCII."""
    too_large = ValueError(
        f"{name} is over the limit of {max_bytes >> 20:,} MiB or {MAX_LINES:,} lines. "
        "Use a part of it."
    )
    if stream.seek(0, io.SEEK_END) > max_bytes:
        raise too_large
    stream.seek(0)
    # The rest of the last line is read too, so that no character is cut in half.
    start = stream.read(MAX_BYTES)
    start += b"" if b"\0" in start else stream.readline(MAX_LINE_LENGTH)
    if max(start.count(b"\n"), start.count(b"\r")) > MAX_LINES:
        raise too_large
    encoding = _encoding(start, name)
    del start
    stream.seek(0)
    with io.TextIOWrapper(stream, encoding, errors="replace") as text:
        for number, raw in enumerate(text, 1):
            if number > MAX_LINES:
                raise too_large
            if len(line := _INVISIBLE.sub("", raw).removesuffix("\n")) > MAX_LINE_LENGTH:
                raise ValueError(
                    f"{name}, line {number}: it has {len(line):,} characters, and the limit is "
                    f"{MAX_LINE_LENGTH:,}. Put each puzzle on a line of its own."
                )
            yield unicodedata.normalize("NFKC", line)


def _encoding(start: bytes, name: str) -> str:
    # A grid is no natural language, so no threshold of disorder may rule an encoding out.
    encodings = _WIDE if b"\0" in start else _NARROW
    match = charset_normalizer.from_bytes(start, cp_isolation=encodings, threshold=math.inf).best()
    if match is None or "\0" in str(match):
        raise ValueError(f"{name} is not a text file. {describe_start(start)}")
    return match.encoding
