"""From a file's bytes to its lines."""

import math
import re
import unicodedata

import charset_normalizer

MAX_BYTES = 256 * 2**20
MAX_LINES = 4_000_000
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
    """Decodes a text file, and folds such look-alikes as full-width digits into ASCII."""
    if len(data) > MAX_BYTES or max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise ValueError(
            f"{name} is over the limit of {MAX_BYTES >> 20} MiB or {MAX_LINES:,} lines. "
            "Use a part of it."
        )
    # A grid is no natural language, so no threshold of disorder may rule an encoding out.
    encodings = _WIDE if b"\0" in data else _NARROW
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=math.inf).best()
    if match is None or "\0" in (text := str(match)):
        raise ValueError(f"{name} is not a text file. {describe_start(data)}")
    lines = re.split(r"\r\n|\r|\n", _INVISIBLE.sub("", text))
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(
                f"{name}, line {number}: it has {len(line):,} characters, and the limit is "
                f"{MAX_LINE_LENGTH:,}. Put each puzzle on a line of its own."
            )
    return [unicodedata.normalize("NFKC", line) for line in lines]
