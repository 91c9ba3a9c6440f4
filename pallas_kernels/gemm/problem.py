"""What is multiplied: the matrices themselves, and the static facts that decide how."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.bits import Planes
from pallas_kernels.tiers import CHUNK_BYTES

T = TypeVar("T")
Precision = Literal["tensorfloat32", "fast", "high", "highest"]

BFLOAT16, FLOAT16, FLOAT32 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
COMPLEX64 = np.dtype(jnp.complex64)

_SHORT_K = 16  # Up to here, float32 arithmetic takes less time than writing the result.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """A batch of matrices, held as planes. Transposing it moves nothing.

    Attributes:
      planes: The planes of a flyte, or one array of real or complex floats.
      transposed: Whether the last two axes of the planes are the columns and the rows.
      is_flyte: Whether it is one. The planes do not tell a flyte16 from a bfloat16.
      tap: The array that takes a differentiated flyte's derivative. Its values are never read. So
        the last leaf of a matrix always carries its derivative.
    """

    planes: Planes
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    is_flyte: bool = dataclasses.field(default=False, metadata={"static": True})
    tap: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.planes[0].shape
        return (*batch, columns, rows) if self.transposed else (*batch, rows, columns)

    @property
    def k_axis(self) -> int:
        """The axis of the planes that a product contracts, if this is its left operand."""
        return -2 if self.transposed else -1

    @property
    def mT(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def untapped(self) -> Self:
        return dataclasses.replace(self, tap=None)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        """Applies `function` to each array as it is stored."""
        return jax.tree.map(function, self)

    def stored(self, transposed: bool) -> Self:
        """Returns the same matrices, copied if they are not yet stored in that order."""
        return self if self.transposed == transposed else self.map(jnp.matrix_transpose).mT


@dataclasses.dataclass(frozen=True)
class MatrixType:
    """How a `Matrix` is stored, without its arrays or its size.

    Attributes:
      dtypes: The types of its planes.
      k_major: Whether the contracted axis is the contiguous one.
    """

    dtypes: tuple[np.dtype, ...]
    k_major: bool

    @classmethod
    def of(cls, x: Matrix) -> Self:
        """Returns the type of `x`, whose columns are contracted. For B, pass its transpose."""
        return cls(tuple(plane.dtype for plane in x.planes), k_major=not x.transposed)

    @property
    def itemsize(self) -> int:
        return sum(dtype.itemsize for dtype in self.dtypes)

    @property
    def is_wide(self) -> bool:
        """Whether it has more bits than a float32, in each part if it is complex."""
        return self.itemsize > FLOAT32.itemsize * (1 + self.is_complex)

    @property
    def is_complex(self) -> bool:
        return self.dtypes[0].kind == "c"

    def as_stored(self, outer: T, k: T) -> tuple[T, T]:
        """Puts two things, for the axis that is kept and for K, in the order of the stored axes."""
        return (outer, k) if self.k_major else (k, outer)

    def is_aligned(self, size: int, k: int) -> bool:
        """Whether, with axes of these lengths, every stored row starts on a whole chunk."""
        _, columns = self.as_stored(size, k)
        return all(columns * dtype.itemsize % CHUNK_BYTES == 0 for dtype in self.dtypes)


@dataclasses.dataclass(frozen=True)
class Problem:
    """A product of `batch` matrices of m × k with as many of k × n.

    If it `is_gram`, B is A's transpose, and only the result's lower triangle is wanted.
    """

    batch: int
    m: int
    k: int
    n: int
    a: MatrixType
    b: MatrixType
    out_dtype: np.dtype = FLOAT32
    is_gram: bool = False

    @classmethod
    def of(cls, a: Matrix, b: Matrix, out_dtype: np.dtype = FLOAT32) -> Self:
        batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
        (m, k), n = a.shape[-2:], b.shape[-1]
        return cls(batch, m, k, n, MatrixType.of(a), MatrixType.of(b.mT), out_dtype)

    @property
    def values(self) -> int:
        """The elements of both operands, with a broadcast one counted for each product."""
        return self.batch * (self.m + self.n) * self.k

    @property
    def operand_bytes(self) -> int:
        return self.batch * (self.m * self.a.itemsize + self.n * self.b.itemsize) * self.k

    @property
    def outputs(self) -> int:
        return self.batch * self.m * self.n

    @property
    def is_wide(self) -> bool:
        return self.a.is_wide or self.b.is_wide

    @property
    def is_complex(self) -> bool:
        return self.a.is_complex or self.b.is_complex

    @property
    def is_narrow(self) -> bool:
        """Whether both operands are real, and no wider than float32."""
        return not (self.is_wide or self.is_complex)

    @property
    def is_bfloat16(self) -> bool:
        """Whether both operands are bfloat16, so that one pass multiplies them exactly."""
        return self.a.dtypes == self.b.dtypes == (BFLOAT16,)

    @property
    def is_plain(self) -> bool:
        """Whether both operands have the type of the sums, so that nothing needs decoding."""
        return self.a.dtypes == self.b.dtypes == (self.sum_dtype,)

    @property
    def sum_dtype(self) -> np.dtype:
        size = FLOAT32.itemsize * (1 + self.is_wide)
        return np.dtype(f"c{2 * size}" if self.is_complex else f"f{size}")

    @property
    def is_thin(self) -> bool:
        """Whether a result has so few entries that a tensor core would multiply mostly padding."""
        return self.m * self.n <= 16

    @property
    def is_k_major_matvec(self) -> bool:
        """Whether it is a matrix-vector product whose sums run along the matrix's stored rows."""
        return (self.m == 1 and self.b.k_major) or (self.n == 1 and self.a.k_major)

    @property
    def is_short_matvec(self) -> bool:
        """Whether it is a matrix-vector product that HBM feeds in about the time of a launch."""
        return 1 in (self.m, self.n) and self.values < 2**22

    @property
    def passes_gain_nothing(self) -> bool:
        """Whether float arithmetic is as fast as passes, because memory bounds both.

        XLA multiplies such a product in float32 whatever its precision, and programs rely on that,
        as for the angles of rotary positions. Two bfloat16 operands lose nothing in their one pass.
        """
        plain = (FLOAT32,), (COMPLEX64,)
        has_plain_matrix = (self.m == 1 and self.b.dtypes in plain) or (
            self.n == 1 and self.a.dtypes in plain
        )
        return has_plain_matrix or (self.k <= _SHORT_K and not self.is_bfloat16)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.m, self.k, self.n)


def product_shape(a: Matrix, b: Matrix) -> tuple[int, ...]:
    """Returns the shape of `a @ b`."""
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def broadcast_index(index: jax.Array, batch: Sequence[int], own: Sequence[int]) -> jax.Array:
    """Returns which matrix of an operand, with batch shape `own`, makes a matrix of the result."""
    matrix = jnp.int32(0)
    for axis, size in enumerate(own):
        if size > 1:
            position = lax.div(index, jnp.int32(math.prod(batch[axis + 1 :])))
            matrix = matrix * size + lax.rem(position, jnp.int32(size))
    return matrix
