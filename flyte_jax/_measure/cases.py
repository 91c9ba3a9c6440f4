"""The products that are measured: their names, their operands, and the check of their results."""

import dataclasses
import functools
import re
from typing import Any, Self, get_args

import jax
import numpy as np
from jax.typing import ArrayLike

import flyte_jax as fj
from pallas_kernels import bits
from pallas_kernels.gemm.hopper import backend
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import Matrix, Precision, Problem
from pallas_kernels.gemm.request import Call, Request
from pallas_kernels.hardware import H100, Device

Operand = fj.FlyteArray | jax.Array

_BITS = {"bfloat16": 16, "float32": 32, "complex64": 32, "float64": 64} | {
    f"flyte{n}": n for n in (16, 24, 40, 48, 56)
}
_TYPE, _SIZE = "|".join(_BITS), "[1-9][0-9]{0,8}"
_PRECISION = "|".join(get_args(Precision))
_NAME = re.compile(
    rf"(?:({_SIZE})x)?({_SIZE})x({_SIZE})x({_SIZE})(?::({_TYPE})@({_TYPE})(\.T)?)?(?::({_PRECISION}))?"
)
_SAMPLED = 256  # Rows, and columns, of a result that are checked.


@dataclasses.dataclass(frozen=True)
class Case:
    """A product, named "[BATCHx]MxKxN[:A@B[.T]][:PRECISION]". `.T` stores B as N × K."""

    m: int
    k: int
    n: int
    a: str = "flyte24"
    b: str = "flyte24"
    transposed: bool = False
    batch: int = 1
    precision: Precision = "high"

    @classmethod
    def parse(cls, name: str) -> Self:
        if not (match := _NAME.fullmatch(name.strip())):
            raise ValueError(
                f"{name!r} is not a product. Write [BATCHx]MxKxN[:A@B[.T]][:PRECISION], as in "
                f"16x4096x4096:float32@flyte24.T, with types from {', '.join(_BITS)}."
            )
        batch, m, k, n, a, b, transposed, precision = match.groups()
        case = cls(
            int(m), int(k), int(n), a or cls.a, b or cls.b, bool(transposed), int(batch or 1)
        )
        return case.at(precision or cls.precision)

    def __str__(self) -> str:
        batch = f"{self.batch}x" if self.batch > 1 else ""
        types = f"{self.a}@{self.b}{'.T' * self.transposed}"
        precision = "" if self.precision == Case.precision else f":{self.precision}"
        return f"{batch}{self.m}x{self.k}x{self.n}:{types}{precision}"

    def at(self, precision: Any) -> Self:
        """Returns the same product at another precision."""
        return dataclasses.replace(self, precision=precision)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n

    @property
    def is_wide(self) -> bool:
        return max(_BITS[self.a], _BITS[self.b]) > 32

    @property
    def is_complex(self) -> bool:
        return "complex64" in (self.a, self.b)

    @property
    def tolerance(self) -> float:
        """The accuracy contract. For two 16-bit operands, that of one hardware accumulator."""
        widths = _BITS[self.a], _BITS[self.b]
        if self.precision == "fast" and (wide := [bits for bits in widths if 32 < bits < 64]):
            return 2.0 ** (11 - max(wide))  # The rounding of the wider flyte.
        if self.is_wide:
            return 1e-13
        usual = {16: 1e-4, 24: 5e-6, 32: 1e-5}[max(widths)]
        real = {"tensorfloat32": 5e-4, "highest": 1e-6}.get(self.precision, usual)
        return real * (1 + self.is_complex)

    @property
    def result_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape(self.m, self.n), self.problem.sum_dtype)

    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return (self.batch, rows, columns) if self.batch > 1 else (rows, columns)

    @functools.cached_property
    def problem(self) -> Problem:
        with jax.enable_x64(self.is_wide):
            a, b = (tuple(jax.tree.leaves(x)) for x in jax.eval_shape(self.random_operands))
        return Problem.of(Matrix(a), Matrix(b, self.transposed))

    def schedule(self, config: fj.Config | None = None, gpu: Device = H100) -> Schedule:
        """Returns what Hopper's kernel runs with this config, or by default."""
        request = Request(self.precision, config=config)
        return backend.plan(Call(self.problem, request), gpu).schedule

    def explain(self, **options: Any) -> Any:
        options["precision"] = self.precision
        found = []  # Under tracing, as in `multiply`, where a transposition costs nothing.
        jax.eval_shape(
            lambda: found.append(fj.explain(*self.oriented(*self.random_operands()), **options))
        )
        return found[0]

    def random_operands(self, positive: bool = False) -> tuple[Operand, Operand]:
        """Returns normal operands, or uniform ones in [0, 1), as they are stored."""

        def draw(seed: int, shape: tuple[int, int], type_name: str) -> Operand:
            key, full = jax.random.key(seed), self.shape(*shape)
            if positive:
                return store(jax.random.uniform(key, full), type_name)
            dtype = np.complex64 if type_name == "complex64" else float
            return store(jax.random.normal(key, full, dtype), type_name)

        b_shape = (self.n, self.k) if self.transposed else (self.k, self.n)
        return draw(0, (self.m, self.k), self.a), draw(1, b_shape, self.b)

    def oriented(self, a: Any, b: Any) -> tuple[Any, Any]:
        return a, b.mT if self.transposed else b

    def multiply(self, a: Operand, b: Operand, **options: Any) -> jax.Array:
        return fj.matmul(*self.oriented(a, b), precision=self.precision, **options)

    def sample_operands(self, a: Operand, b: Operand) -> tuple[jax.Array, jax.Array]:
        """Returns the values whose product is `sample_result`."""
        a, b = self.oriented(a, b)
        return values(a[..., _spread(self.m), :]), values(b[..., _spread(self.n)])

    def sample_result(self, result: jax.Array) -> jax.Array:
        return result[..., _spread(self.m), :][..., _spread(self.n)]


def store(x: jax.Array, type_name: str) -> Operand:
    return fj.encode(x, type_name) if type_name.startswith("flyte") else x.astype(type_name)


def values(x: Operand) -> jax.Array:
    """Returns the exact values, as float32 or float64."""
    return bits.join(jax.tree.leaves(x))  # Not `astype`: XLA would undo the rounding before it.


def exact_product(a: jax.Array, b: jax.Array) -> np.ndarray:
    return _widen(a) @ _widen(b)


def checked_error(result: ArrayLike, exact: np.ndarray, tolerance: float, name: str) -> float:
    """Returns the relative error of `result`, or raises if it is too large."""
    distance = np.linalg.norm(_widen(result) - exact)
    error = float(distance / np.linalg.norm(exact)) if distance else 0.0
    if not error <= tolerance:
        raise ArithmeticError(f"{name} has an error of {error:.1e}, above {tolerance:.0e}.")
    return error


def _widen(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64)


def _spread(size: int) -> np.ndarray:
    """Returns indices that reach both edges and, up to a size of 8,192, every tile between."""
    return np.linspace(0, size - 1, min(size, _SAMPLED)).astype(np.int32)
