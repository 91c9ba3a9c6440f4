"""The API reference has exactly the public names and commands, with their true parameters."""

import inspect
import re
from pathlib import Path

import pytest

import flyte_jax
import hrm.data
import hrm.tasks
import pallas_kernels
from flyte_jax.__main__ import main as flyte_jax_main
from hrm.__main__ import main as hrm_main

(PATH,) = (Path(__file__).parents[1] / "docs").rglob("api.md")
PAGE = PATH.read_text(encoding="utf-8")
PACKAGES = {
    "fj": flyte_jax,
    "pk": pallas_kernels,
    "hrm": hrm,
    "hrm.data": hrm.data,
    "hrm.tasks": hrm.tasks,
}
PUBLIC = {
    f"{prefix}.{name}": getattr(package, name)
    for prefix, package in PACKAGES.items()
    for name in package.__all__
} | {"fj.__version__": flyte_jax.__version__}

FIRST_CELLS = " ".join(re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE))
ENTRIES = dict(re.findall(r"`((?:fj|pk|hrm)\.[\w.]+)(\(.*?\))?`", FIRST_CELLS))


def test_the_reference_has_exactly_the_public_names():
    assert set(ENTRIES) == set(PUBLIC)


@pytest.mark.parametrize("name", [name for name, signature in ENTRIES.items() if signature])
def test_a_signature_is_the_true_one(name):
    """One that ends in "..." gives only the first parameters."""
    written, is_cut = re.subn(r", \.\.\.\)$", ")", ENTRIES[name])
    stub = eval(f"lambda {written[1:-1]}: None")
    documented, true = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (stub, PUBLIC[name])
    )
    assert documented == (true[: len(documented)] if is_cut else true)


@pytest.mark.parametrize(("program", "main"), [("flyte-jax", flyte_jax_main), ("hrm", hrm_main)])
def test_the_reference_has_exactly_the_commands(program, main, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--help"])
    commands = re.search(r"\{(.*?)\}", capsys.readouterr().out)[1].split(",")
    assert set(re.findall(rf"`{program} (\w+)", FIRST_CELLS)) == set(commands)
