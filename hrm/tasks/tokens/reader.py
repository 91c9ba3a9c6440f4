"""Reads tokens: the arrays of an .npz file, which are never unpickled, or rows of text."""

import io
import re
import reprlib
import zipfile
from typing import BinaryIO

import numpy as np

from hrm.tasks._task import Question
from hrm.tasks._text import MAX_BYTES, describe_start, read_lines
from hrm.tasks.tokens import arrays

MAX_UNPACKED_BYTES = 2**31
MAX_QUESTION_VOCAB_SIZE = 256  # A `Question` has a byte for each token.

_REMEDY = "Save integer arrays with np.savez(FILE, inputs=..., labels=...)."
_FIELD = re.compile(r'[^\s,;"\[\]]+')
_COMMENT = re.compile(r"#(\s|$).*")  # Not a spreadsheet's #N/A.


def read_npz(stream: BinaryIO, name: str, *keys: str) -> list[np.ndarray]:
    """Returns the named arrays of an .npz file. Errors cite `name`."""
    try:
        archive = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        stream.seek(0)
        cause = f"is not an .npz file, or is cut short. {describe_start(stream.read(40))}"
        raise ValueError(f"{name} {cause} {_REMEDY}") from None
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    if missing := [key for key in keys if key not in members]:
        found = reprlib.repr(list(members))
        raise ValueError(f"{name} has no array {missing[0]!r}, but has {found}. {_REMEDY}")
    if (size := sum(members[key].file_size for key in keys)) > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"{name} unpacks to {size:,} bytes, and the limit is {MAX_UNPACKED_BYTES >> 30} GiB. "
            "Save the arrays as int16, or pass them to hrm.data.from_arrays."
        )
    return [_read_array(archive, members[key], name) for key in keys]


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> np.ndarray:
    try:
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except MemoryError:
        raise
    except Exception as error:  # The zip and .npy parsers have many kinds of error.
        cause = f"is damaged ({error})"
        if "allow_pickle" in str(error):
            cause = "holds pickled objects, such as ragged rows, and loading them could run code"
        raise ValueError(f"In {name}, {member.filename} {cause}. {_REMEDY}") from None


def read_questions(data: bytes, name: str) -> list[Question]:
    """Returns the rows of an .npz file's `inputs`, or of a text with a row to a line."""
    if data.startswith(b"PK") and len(data) <= MAX_BYTES:
        (inputs,) = read_npz(io.BytesIO(data), name, "inputs")
        rows = enumerate(map(np.ndarray.tolist, arrays.check(name, "inputs", inputs)), 1)
        return [_question(name, number, row) for number, row in rows]
    questions: list[Question] = []
    for number, line in enumerate(read_lines(data, name), 1):
        fields = _FIELD.findall(_COMMENT.sub("", line))
        row = [token for token in map(_whole_number, fields) if token is not None]
        if not fields or not (row or questions):  # Nothing, or a header.
            continue
        if len(row) < len(fields):
            word = next(field for field in fields if _whole_number(field) is None)
            raise ValueError(
                f"{name}, line {number}: {reprlib.repr(word)} is no token. Write whole numbers, "
                "with spaces or commas between them, and '# ' before a comment."
            )
        questions.append(_question(name, number, row))
    if not questions:
        raise ValueError(
            f"{name} holds no tokens. Write a row of whole numbers on each line. "
            f"{describe_start(data)}"
        )
    return questions


def _whole_number(field: str) -> int | None:
    """Returns a field's value if it is a whole number. `np.savetxt` writes 1 as 1.0e+00."""
    try:
        value = float(field)
    except ValueError:
        return None
    return int(value) if value.is_integer() else None


def _question(name: str, line: int, row: list[int]) -> Question:
    for token in min(row), max(row):
        if not 0 <= token < MAX_QUESTION_VOCAB_SIZE:
            raise ValueError(
                f"{name}, line {line}: it holds the token {token}. Use tokens from 0 to "
                f"{MAX_QUESTION_VOCAB_SIZE - 1}, or hrm.predict."
            )
    return Question(line, arrays.kind_of(len(row), max(row) + 1), bytes(row))
