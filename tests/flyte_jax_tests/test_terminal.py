"""What every command shares."""

import jax
import pytest

from flyte_jax._cli.terminal import command_line, print_table

EXHAUSTED = "RESOURCE_EXHAUSTED: 9 GiB.\nBuffers: ..."


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ValueError("Bad \x1b[2J.\nFix it."), "error: Bad \\x1b[2J.\nFix it."),
        (FileNotFoundError("Gone."), "error: Gone."),
        (FloatingPointError("NaN."), "error: NaN."),
        (MemoryError(), "error: Out of memory. Use less."),
        *(
            (kind(EXHAUSTED), "error: Out of memory (RESOURCE_EXHAUSTED: 9 GiB). Use less.")
            for kind in (ValueError, jax.errors.JaxRuntimeError)
        ),
        (KeyboardInterrupt(), 130),
    ],
)
def test_a_mistake_ends_the_command_with_a_message(error, code):
    with pytest.raises(SystemExit) as end, command_line("Use less.", also=(FloatingPointError,)):
        raise error
    assert end.value.code == code


@pytest.mark.parametrize("kind", [TypeError, jax.errors.JaxRuntimeError])
def test_a_bug_keeps_its_traceback(kind):
    with pytest.raises(kind), command_line("Use less."):
        raise kind("INTERNAL")


def test_a_table_is_aligned_after_escaping(capsys):
    print_table([("name", "n", "note"), ("a\nb\x1b", "100", "")], "<><")
    assert capsys.readouterr().out == "name        n  note\na\\nb\\x1b  100\n"


def test_numbers_are_rounded_and_aligned_right_in_columns_of_a_least_width(capsys):
    print_table([("name", "n", "x"), ("a", 1000, 1e-5), ("b", None, 12.34)], widths=[6])
    assert capsys.readouterr().out.splitlines() == [
        "name        n        x",
        "a       1,000  1.0e-05",
        "b                 12.3",
    ]
