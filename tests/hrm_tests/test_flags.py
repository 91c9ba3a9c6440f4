"""How the commands read their arguments."""

import dataclasses
import re

import pytest

import hrm
from hrm.__main__ import main
from hrm.commands import data, solve
from tests.hrm_tests.models import refusal


@pytest.fixture
def parsed(monkeypatch):
    """Returns the arguments that `data` or `solve` would run with."""

    def parse(*argv):
        found = []
        for command in data, solve:
            monkeypatch.setattr(command, "run", found.append)
        main(argv)
        return found[0]

    return parse


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("", False),
        ("--trace", True),
        ("--notrace", False),
        ("--trace=True", True),
        ("--trace=false", False),
        ("--trace=0", False),
        ("--trace --trace=1", True),
    ],
)
def test_every_spelling_of_a_switch(parsed, flags, value):
    args = parsed("solve", "a", "--checkpoint", "run", *flags.split(), "b", "--votes=2", "-")
    assert (args.trace, args.files, args.checkpoint) == (value, ["a", "b", "-"], "run")
    assert args.given.keys() == {"checkpoint", "votes", *["trace"] * bool(flags)}


def test_inputs_accumulate(parsed):
    assert parsed("data", "--input=A", "--out=o", "--input", "B").input == ["A", "B"]


def test_the_last_value_of_a_setting_counts(parsed):
    args = parsed("data", "--out=o", "--seed=1", "--seed=2", "--overwrite", "--nooverwrite")
    assert args.given == {"out": "o", "seed": 2, "overwrite": False}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train --data=a --data=b", "--data is given twice, as a and as b"),
        ("import --input=a --input=b", "--input is given twice"),
        ("data --out=a --over", "unrecognized arguments: --over. See `hrm data --help`."),
        ("data --out=a --overwrite=maybe", "Use --overwrite or --nooverwrite"),
        ("data --out=a \x1b", r"\x1b"),
        ("data", "--out is missing"),
        ("fit", "invalid choice: 'fit'"),
    ],
)
def test_mistakes_are_refused(argv, message):
    assert message in refusal(*argv.split())


@pytest.mark.parametrize("name", ["data", "train", "eval", "solve", "import", "export", "plan"])
def test_the_help_of_each_flag_is_a_sentence(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit, match=r"^0$"):
        main([name, "--help"])
    helps = dict(re.findall(r"^  --(\w+).*?\s{2,}(.+)", capsys.readouterr().out, re.MULTILINE))
    assert len(helps) >= 2
    assert [text for text in helps.values() if not re.fullmatch(r"[A-Z]\S* .+\.", text)] == []
    if name == "train":
        for field in dataclasses.fields(hrm.Recipe):
            assert f"{field.name}: {helps[field.name]}" in hrm.Recipe.__doc__
