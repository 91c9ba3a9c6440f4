"""What every command shares: escaped text, tables, and errors without a traceback."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

import jax

_MAX_PADDED_WIDTH = 80  # One very long cell must not push every other row off the screen.


def printable(text: object) -> str:
    """Returns `str(text)`, with escapes for what a terminal would obey or could not show.

    Line breaks are escaped too. Use it for every name, path and value that comes from a user.
    """
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def format_table(
    rows: Sequence[Sequence[object]], alignments: str | None = None, widths: Sequence[int] = ()
) -> list[str]:
    """Returns a line of text for each row, with the cells in columns.

    Args:
      rows: Rows of equal length, with any headings first. Each cell goes through `format_cell`.
      alignments: "<" or ">" for each column. By default, columns with numbers are aligned right.
      widths: The least widths of the first columns, for a table that is printed in several parts.
    """
    columns = []
    for index, values in enumerate(zip(*rows, strict=True)):
        cells = list(map(format_cell, values))
        has_numbers = any(isinstance(value, int | float) for value in values)
        side = alignments[index] if alignments else ">" if has_numbers else "<"
        width = min(max([*map(len, cells), *widths[index : index + 1]]), _MAX_PADDED_WIDTH)
        columns.append([f"{cell:{side}{width}}" for cell in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def print_table(
    rows: Sequence[Sequence[object]], alignments: str | None = None, widths: Sequence[int] = ()
) -> None:
    """Prints the lines of `format_table`."""
    for line in format_table(rows, alignments, widths):
        print(line, flush=True)


def format_cell(value: object) -> str:
    """Returns a value as a table shows it: numbers rounded, None as nothing, and text escaped."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float() if 0 < abs(value) < 0.01:
            return f"{value:.1e}"
        case float():
            return f"{value:,.2f}" if abs(value) < 10 else f"{value:,.1f}"
    return printable(value)


@contextlib.contextmanager
def command_line(memory_remedy: str, also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Wraps a command's work, so that a user's mistake ends it with a message and status 1.

    A mistake is an OSError, a ValueError or a lack of memory. Any other error is a bug, and keeps
    its traceback. Ctrl-C exits with status 130, and a closed pipe ends the block quietly.

    Args:
      memory_remedy: The sentence that says what to do when host or device memory runs out.
      also: More types of error to treat as mistakes.
    """
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if _is_out_of_memory(error):
            detail = str(error).partition("\n")[0].rstrip(".")
            message = f"Out of memory{f' ({detail})' if detail else ''}. {memory_remedy}"
        elif isinstance(error, (OSError, ValueError, *also)):
            message = str(error)
        else:
            raise
        sys.exit("error: " + "\n".join(map(printable, message.split("\n"))))


def _is_out_of_memory(error: Exception) -> bool:
    # JAX reports a failed allocation with more than one type and status.
    if isinstance(error, jax.errors.JaxRuntimeError):
        return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    return isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED")
