"""The layers of the project, and what importing it costs."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import pallas_kernels
from pallas_kernels import transformer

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


@pytest.mark.parametrize("package", ["hrm", "benchmarks"])
def test_only_the_declared_internals_of_flyte_jax_are_used(package):
    private = [f"flyte_jax.{path.stem}" for path in (ROOT / "flyte_jax").glob("_[a-z]*")]
    assert "flyte_jax._files" in private
    assert not offenders(package, private + [name.replace("flyte_jax", "fj") for name in private])


def kernel_internals(source):
    """Returns the names used from `pallas_kernels` that neither of its two `__all__` declares."""
    modules = pallas_kernels, transformer
    declared = tuple(f"{module.__name__}.{name}." for module in modules for name in module.__all__)
    names = uses(source, ["pallas_kernels"])
    names += [f"pallas_kernels.{name}" for name in uses(source, ["transformer"])]
    names = {name.partition("(")[0] for name in names} - {module.__name__ for module in modules}
    return {name for name in names if not f"{name}.".startswith(declared)}


def test_hrm_uses_only_the_kernels_declared_interface():
    paths = (ROOT / "hrm").rglob("*.py")
    assert not {path: names for path in paths if (names := kernel_internals(path.read_bytes()))}


@pytest.mark.parametrize(
    "source",
    [
        "from pallas_kernels import dispatch",
        "from pallas_kernels.transformer.plan import Fusion",
        "import pallas_kernels\npallas_kernels.hardware.target()",
        "from pallas_kernels import transformer\ntransformer.mlp.needs",
    ],
)
def test_the_scan_sees_kernel_internals(source):
    assert kernel_internals(source)


def test_no_modules_import_each_other():
    """Imports inside functions, and those for type checking, count too."""
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in modules else node.module for name in names)

    graph = {name: set(imported(path)) & modules.keys() for name, path in modules.items()}
    assert "flyte_jax._array" in graph["flyte_jax._ops.matmul"]
    graphlib.TopologicalSorter(graph).prepare()


def test_importing_flyte_jax_loads_no_heavy_extras():
    script = "import sys, flyte_jax; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).decode().split())
    assert "jax" in loaded
    assert not loaded & {"orbax", "matplotlib", "absl.flags"}
