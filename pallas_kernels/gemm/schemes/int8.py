"""Wide operands in int8 passes: scheme II of Ozaki, Uchino and Imamura.

Rows of A and columns of B are scaled and rounded to integers, whose norms are so small that every
output lies within ±P/2, where P is the product of some coprime moduli. One int8 pass gives the
outputs modulo each, and the Chinese remainder theorem joins them. Only that first rounding is
inexact. Its relative error is √(K/6) / √(P/2), and the scheme takes the fewest moduli that keep
this within the contract. The scales have five bits, because powers of two could cost another pass.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm import blocks, scaling
from pallas_kernels.gemm.problem import Matrix, Precision, Problem
from pallas_kernels.gemm.schemes.base import Work, XlaScheme
from pallas_kernels.hardware import H100, Device
from pallas_kernels.tiers import cdiv

INT32 = np.dtype(np.int32)

_FIRST_CAPABILITY = 7, 5  # Of the GPUs whose tensor cores take int8.
_MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199
_BLOCK_K = 65_536  # So many products of two residues fit in an int32.
_K_UNIT = 32  # With a K of 3 or 5, XLA's int8 product gives wrong sums on a GPU.
_FLOAT64_ERROR = 1e-13
_MARGIN = 1.4  # For the short mantissa of a scale, and for chance over 1,024 outputs.
_SCALE_BITS = 5  # So few that a flyte times its scale is exact, and an integer stays one.
_DIGIT_BITS = 20
_TAIL_BITS = 27
_FAR = 600  # Squares that over- or underflow come into range when the values move by 2^∓600.


class Integers(NamedTuple):
    """An operand whose rows are about `integers · units · roots²`.

    Attributes:
      residues: The integers modulo each modulus, as int8 of shape (..., rows, K).
      units: A number for each row. It is NaN if the row is not finite.
      roots: A power of two for each row.
    """

    residues: Sequence[jax.Array]
    units: jax.Array
    roots: jax.Array


@dataclasses.dataclass(frozen=True)
class Int8Residues(XlaScheme):
    """`moduli` are coprime, and each takes one pass."""

    moduli: tuple[int, ...]

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        is_real_and_wide = problem.is_wide and not problem.is_complex
        if precision != "fast" or not is_real_and_wide or device.capability < _FIRST_CAPABILITY:
            return None
        # Rounding K values to integers moves a norm by √(K/12), and both operands are rounded.
        k = min(problem.k, _BLOCK_K)
        needed = _MARGIN * math.sqrt(k / 6) / _allowed_error(problem)
        schemes = (cls(_MODULI[: count + 1]) for count in range(len(_MODULI)))
        return next(scheme for scheme in schemes if scheme._largest_norm(k) >= needed)

    @property
    def name(self) -> str:
        return f"{len(self.moduli)} int8 passes"

    def multiply(self, a: Matrix, b: Matrix, out_dtype: np.dtype) -> jax.Array:
        return blocks.sum_over_k(self._multiply_block, a, b, _BLOCK_K)

    def work(self, problem: Problem) -> Work:
        passes, rounds = len(self.moduli), cdiv(problem.k, _BLOCK_K)
        traffic = 2 * problem.operand_bytes + passes * problem.values
        traffic += (4 * passes + 8) * problem.outputs * rounds
        return Work("int8", passes, traffic, launches=(8 + passes) * rounds)

    def _multiply_block(self, a: Matrix, b: Matrix) -> jax.Array:
        left, right = self._to_integers(a), self._to_integers(b.mT)
        # The barriers leave every pass the same GEMM, which XLA then tunes and compiles once.
        pairs = zip(*map(_row_major, (left.residues, right.residues)), strict=True)
        sums = [blocks.dot(x, y, Matrix((x,)), Matrix((y,), True), INT32) for x, y in pairs]
        units = left.units[..., :, None] * right.units[..., None, :]
        product = self._join(lax.optimization_barrier(sums)) * units
        return scaling.undo(product, left.roots[..., :, None], right.roots[..., None, :])

    def _to_integers(self, x: Matrix) -> Integers:
        # int8 tensor cores need K to be contiguous. The planes are the fewest bytes to transpose.
        planes = _row_major(x.stored(transposed=False).planes) if x.transposed else x.planes
        values = bits.join(planes).astype(jnp.float64)
        norms, exponents = _norms(values)
        scales = self._largest_norm(x.shape[-1]) / jnp.where(norms == 0, 1, norms)
        scales = bits.bitcast(
            bits.bitcast(scales, jnp.int64) & -(1 << 53 - _SCALE_BITS), jnp.float64
        )
        inverse_roots = scaling.power_of_two(-exponents)[..., None]
        integers = jnp.rint(values * inverse_roots * inverse_roots * scales[..., None])
        padding = [(0, 0)] * (values.ndim - 1) + [(0, -x.shape[-1] % _K_UNIT)]
        residues = _residues(jnp.pad(integers.astype(jnp.int64), padding), self.moduli)
        units = jnp.where(norms < jnp.inf, 1 / scales, jnp.nan)
        return Integers(residues, units, scaling.power_of_two(exponents))

    def _largest_norm(self, k: int) -> float:
        """Returns the norm to scale to. Rounded, two such vectors have a product within ±P/2."""
        return 0.999 * math.sqrt(math.prod(self.moduli) / 2) - math.sqrt(k) / 2

    def _join(self, sums: Sequence[jax.Array]) -> jax.Array:
        """Returns, as float64, the integers within ±P/2 that equal each of `sums` by its modulus.

        Such an integer is P times the fractional part of Σ sum · inverse / modulus. In fixed point
        with 64 bits, overflow drops the whole part. A tail carries each weight's further bits.
        """
        whole, heads, tails = math.prod(self.moduli), [], []
        for modulus, total in zip(self.moduli, sums, strict=True):
            inverse = pow(whole // modulus, -1, modulus)
            head, tail = divmod((inverse << 64 + _TAIL_BITS) // modulus, 1 << _TAIL_BITS)
            heads.append(total.astype(jnp.int64) * np.uint64(head).view(np.int64))
            tails.append(total.astype(jnp.int64) * tail)
        fraction = sum(heads, sum(tails[1:], tails[0]) >> _TAIL_BITS)
        return fraction.astype(jnp.float64) * (whole / 2**64)


def _row_major(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Has XLA store `arrays` in C order. Were they not flat, it would choose their layout."""
    flat = lax.optimization_barrier([x.ravel() for x in arrays])
    return [y.reshape(x.shape) for x, y in zip(arrays, flat, strict=True)]


def _allowed_error(problem: Problem) -> float:
    """Returns the contract's ε: the rounding of the widest flyte, if there is one."""
    sizes = [x.itemsize for x in (problem.a, problem.b) if x.is_wide and len(x.dtypes) > 1]
    return 2.0 ** (11 - 8 * max(sizes)) if sizes else _FLOAT64_ERROR


def _norms(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each row's 2-norm as n · 4^e, with n in [1, 4) unless the row is zero or not finite.

    It reads the row once, and sums its squares at three scales (Blue, 1978).
    """
    # Without the barrier, XLA would multiply each factor by itself first.
    down, up = lax.optimization_barrier((jnp.float64(2.0**-_FAR), jnp.float64(2.0**_FAR)))
    large, usual, small = (jnp.sum(x * x, axis=-1) for x in (values * down, values, values * up))
    cases = [usual == jnp.inf, usual < 2.0**-900]
    norms = jnp.sqrt(jnp.select(cases, [large, small], usual))
    exponents = jnp.where((norms > 0) & (norms < jnp.inf), scaling.half_exponent(norms, 0), 0)
    moved = jnp.select(cases, [_FAR // 2, -_FAR // 2], 0)
    return norms * scaling.power_of_two(-2 * exponents), exponents + moved


def _residues(integers: jax.Array, moduli: Sequence[int]) -> list[jax.Array]:
    """Returns int64 `integers` below 2^58 modulo each of `moduli`, centred on zero, as int8."""
    mask = (1 << _DIGIT_BITS) - 1
    digits = integers & mask, (integers >> _DIGIT_BITS) & mask, integers >> 2 * _DIGIT_BITS
    low, middle, high = (digit.astype(jnp.int32) for digit in digits)

    def residue(modulus: int) -> jax.Array:
        # In 32 bits and unsigned, a remainder by a constant is a few multiplications.
        weights, half = [pow(2, i * _DIGIT_BITS, modulus) for i in (1, 2)], modulus // 2
        congruent = low + middle * weights[0] + high * weights[1] + ((modulus << 18) + half)
        return (lax.rem(congruent.astype(jnp.uint32), jnp.uint32(modulus)) - half).astype(jnp.int8)

    return list(map(residue, moduli))
