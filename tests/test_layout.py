"""The layers of the project, and what importing it costs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["tests", "benchmarks", "hrm", "flyte_jax", "pallas_kernels"]  # From the top down.
PACKAGES = [name for name in LAYERS[1:] if (ROOT / name).is_dir()]


def names_used(source):
    """Yields the dotted name of each absolute import and attribute, wherever it stands."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=0):
                yield from (f"{module}.{alias.name}" for alias in aliases)
            case ast.Attribute():
                yield ast.unparse(node)


def uses(source, modules):
    return [
        name
        for name in names_used(source)
        if any(f"{name}.".startswith(f"{module}.") for module in modules)
    ]


def offenders(package, modules):
    paths = list((ROOT / package).rglob("*.py"))
    return {path: names for path in paths if (names := uses(path.read_bytes(), modules))}


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_only_go_down(package):
    assert not offenders(package, LAYERS[: LAYERS.index(package)])


@pytest.mark.parametrize("package", PACKAGES)
def test_jax_internals_are_not_used(package):
    assert not offenders(package, ["jax._src"])


@pytest.mark.parametrize(
    "source",
    [
        "import jax._src.core as core",
        "from jax import _src",
        "def f():\n    from jax._src.pallas import core",
        "import jax\njax._src.core.Tracer",
    ],
)
def test_the_scan_sees_every_spelling(source):
    assert uses(source, ["jax._src"])


def test_importing_flyte_jax_loads_no_heavy_extras():
    script = "import sys, flyte_jax; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).decode().split())
    assert "jax" in loaded
    assert not loaded & {"orbax", "matplotlib", "absl.flags"}
