"""`FlyteArray`: the planes of a flyte, as one pytree that behaves like an array.

Pickles name the class by this module, so it cannot move. The modules beside this one work on
planes, and do not know the class.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flyte_jax._array.indexing import Indexer, set_elements
from flyte_jax._array.operators import Elementwise
from flyte_jax._array.optax_check import refuse_arithmetic
from flyte_jax._array.printing import describe
from flyte_jax._codec.encoded import Encoded
from flyte_jax._codec.tangents import mark_read, refuse_tangents
from flyte_jax._formats import FORMATS, Format, as_format, check_x64
from flyte_jax._product.operands import multiply, plain_matrix
from pallas_kernels.gemm.problem import Matrix

_USE_FJ_GRAD = (
    "A FlyteArray cannot be differentiated by jax.grad, jax.vjp or jax.jvp. Use fj.grad or "
    "fj.value_and_grad, or freeze it with jax.lax.stop_gradient."
)


@jax.tree_util.register_pytree_with_keys_class
class FlyteArray(Elementwise):
    """An immutable array of flytes. Make one with `fj.encode`, and read it with `fj.decode`.

    It is a pytree with a static format. Every leaf has the logical shape, so `jit`, `vmap`, `scan`
    and sharding treat it as they treat an array. The leaves are:

    - the planes, which hold bit fields. Moving their elements is safe; arithmetic on them is not.
    - `tap`, which is None except inside `fj.grad`. There it is an array in the decoded type that is
      never read, and collects the derivatives that the planes cannot carry.

    JAX also builds instances whose leaves are not arrays, so the constructor checks nothing.
    """

    __slots__ = ("_format", "_planes", "_tap", "_transpose_source")
    __array_ufunc__ = None  # Makes NumPy leave `ndarray @ w` and `ndarray + w` to the flyte.

    def __init__(self, format: Format, planes: Iterable[Any], tap: Any = None) -> None:
        self._format = format
        self._planes = tuple(planes)
        self._tap = tap
        self._transpose_source: FlyteArray | None = None

    @property
    def format(self) -> Format:
        return self._format

    @property
    def dtype(self) -> np.dtype:
        """The type of the decoded values: float32 or float64. `format` says how they are stored."""
        return self._format.dtype

    @property
    def sharding(self) -> jax.sharding.Sharding:
        """The sharding of the planes. As with an array, a traced or NumPy flyte has none."""
        plane = self._planes[0]
        # Given None, NNX would replace an abstract flyte with an abstract array of its `dtype`.
        return jax.typeof(plane).sharding if plane.sharding is None else plane.sharding

    @property
    def shape(self) -> tuple[int, ...]:
        return self._planes[0].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that all planes take together."""
        return self.size * self.format.itemsize

    @property
    def T(self) -> FlyteArray:
        """The array with its axes reversed."""
        return self.mT if self.ndim == 2 else self._moved(jnp.transpose)

    @property
    def mT(self) -> FlyteArray:
        """The array with its last two axes swapped."""
        transposed = self._moved(jnp.matrix_transpose)
        if isinstance(transposed._planes[0], jax.core.Tracer):
            transposed._transpose_source = self
        return transposed

    @property
    def at(self) -> Indexer[FlyteArray]:
        """`w.at[index].set(values)` is a copy of `w` with those elements set, to nearest."""
        return Indexer(self._set)

    def transpose(self, *axes: int | Sequence[int] | None) -> FlyteArray:
        """Returns the same flytes with their axes in the order given, or else reversed."""
        # NumPy reads the arguments: each axis of this empty array has its own position as length.
        order = np.empty(range(self.ndim), bool).transpose(*axes).shape
        if order == (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2):
            return self.mT
        return self._moved(lambda leaf: leaf.transpose(order))

    def reshape(self, *shape: int | Sequence[int]) -> FlyteArray:
        """Returns the same flytes, in C order, with a new shape. One length may be -1."""
        return self._moved(lambda leaf: leaf.reshape(*shape))

    @overload
    def astype(self, dtype: Format) -> FlyteArray: ...  # type: ignore[overload-overlap]
    @overload
    def astype(self, dtype: DTypeLike) -> jax.Array: ...
    def astype(self, dtype: Format | DTypeLike) -> FlyteArray | jax.Array:
        """Returns the values as an ordinary array of a dtype, or as a flyte of another format.

        A format, or its name, rounds to nearest. For flyte16 and flyte24, bfloat16 costs nothing:
        it is the first plane, in which a tie has been rounded away from zero.
        """
        check_x64(self.format)
        encoded = unpack(self)
        if isinstance(dtype, Format) or (isinstance(dtype, str) and dtype in FORMATS):
            check_x64(format := as_format(dtype))
            return FlyteArray(format, *encoded.converted(format))
        if jnp.dtype(dtype) == encoded.planes[0].dtype == jnp.bfloat16:
            return encoded.differentiable(jnp.asarray(encoded.planes[0]))
        return encoded.values().astype(dtype)

    def _moved(self, function: Callable[[jax.Array], jax.Array]) -> FlyteArray:
        return jax.tree.map(lambda leaf: function(jnp.asarray(leaf)), self)

    def _set(self, index: Any, values: Any, options: dict[str, Any]) -> FlyteArray:
        for w in filter(is_flyte, (self, values)):
            check_x64(w.format)
        values = unpack(values) if is_flyte(values) else values
        new = set_elements(unpack(self), self.format, index, values, options)
        return FlyteArray(self.format, *new)

    def __getitem__(self, index: Any) -> FlyteArray:
        return self._moved(lambda leaf: leaf[index])

    def __len__(self) -> int:
        return len(self._planes[0])

    def __iter__(self) -> Iterator[FlyteArray]:
        # Python's default waits for an IndexError, but JAX clamps indices.
        return (self[i] for i in range(len(self)))

    def __matmul__(self, other: FlyteArray | ArrayLike) -> jax.Array:
        return multiply(as_matrix(self, "a"), as_matrix(other, "b"))

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return multiply(as_matrix(other, "a"), as_matrix(self, "b"))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"A FlyteArray ({self.format}, shape {self.shape}) does not convert to an array "
            "implicitly. Call fj.decode on it, or wrap the function that uses it in fj.lift."
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.array_equal, np.array_equiv):  # They take an error above for "unequal".
            args, kwargs = jax.tree.map(_on_host, (args, kwargs), is_leaf=is_flyte)
        return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)

    def __repr__(self) -> str:
        return describe(self.format, self._planes)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Format]:
        # Every call of a jitted function runs this for each flyte, so it makes no keys.
        refuse_arithmetic()
        return (*self._planes, self._tap), self._format

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Format]:
        leaves, format = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, (*format.plane_names, "tap"))
        return list(zip(keys, leaves, strict=True)), format

    @classmethod
    def tree_unflatten(cls, format: Format, leaves: Iterable[Any]) -> FlyteArray:
        *planes, tap = leaves
        # Specs made by mapping over a flyte at rest say None for the tap, which leaves it whole.
        if isinstance(tap, jax.core.Tracer) and tap.shape != getattr(planes[0], "shape", tap.shape):
            raise ValueError(
                f"A flyte's planes were divided to shape {planes[0].shape}, but its gradient has "
                f"shape {tap.shape}. Give shard_map or vmap one spec or axis for the whole "
                "FlyteArray, not one for each plane."
            )
        return cls(format, planes, tap)


# So that `Exported.serialize` can write a program that takes or returns flytes.
jax.export.register_pytree_node_serialization(
    FlyteArray,
    serialized_name="flyte_jax.FlyteArray",  # Exported programs hold it: never change it.
    serialize_auxdata=lambda format: format.name.encode(),
    deserialize_auxdata=lambda name: as_format(bytes(name).decode()),
)


def unpack(w: FlyteArray) -> Encoded:
    """Returns the planes of `w`, which carry no derivative, and the tap that takes it for them."""
    if any(plane is None for plane in w._planes):
        raise TypeError(
            f"A {w.format} array has None for a plane: a filter has split it. Partition with "
            "eqx.is_array, not eqx.is_inexact_array, which drops the integer planes. To freeze a "
            "flyte, keep it whole with is_leaf=lambda x: isinstance(x, fj.FlyteArray)."
        )
    dtypes = tuple(getattr(plane, "dtype", type(plane).__name__) for plane in w._planes)
    if jax.dtypes.float0 in dtypes:  # What `jax.grad(..., allow_int=True)` returns.
        raise TypeError(_USE_FJ_GRAD)
    if dtypes != w.format.plane_dtypes:
        raise TypeError(
            f"The planes of a {w.format} array have types {list(map(str, w.format.plane_dtypes))}, "
            f"but got {list(map(str, dtypes))}. Leaf-wise casts and arithmetic corrupt a "
            "FlyteArray: apply them to fj.decode_tree(tree)."
        )
    if w._tap is None:
        return Encoded(refuse_tangents(w._planes, _USE_FJ_GRAD))
    return Encoded(lax.stop_gradient(w._planes), mark_read(w._tap))


def leaves_of(w: FlyteArray) -> Encoded:
    """Returns the leaves of `w` for moving them. Unlike `unpack`, that is not reading the flyte."""
    return Encoded(w._planes, w._tap)


def as_matrix(x: Any, name: str) -> Matrix:
    """Returns a flyte or an array of floats as the operand of a product. Errors call it `name`."""
    if not is_flyte(x):
        return plain_matrix(x, name)
    check_x64(x.format)
    if (source := transpose_source(x)) is not None:
        return as_matrix(source, name).mT
    planes, tap = unpack(x)
    return Matrix(planes, is_flyte=True, tap=tap)


def transpose_source(w: FlyteArray) -> FlyteArray | None:
    """Returns the array whose last two axes were swapped, under tracing, to make `w`.

    A product that reads that array leaves the transposition as dead code. The hint is not part of
    the pytree, so it ends at the boundary of any transformation.
    """
    return w._transpose_source


def is_flyte(x: Any) -> bool:
    return isinstance(x, FlyteArray)


def _on_host(x: Any) -> Any:
    return np.asarray(x.astype(x.dtype)) if is_flyte(x) else x
