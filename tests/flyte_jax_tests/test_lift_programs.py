"""Random programs, lifted, against the same programs on decoded weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flyte_jax as fj
from tests.flyte_jax_tests.lifting import assert_close, floats, on_decoded, weight

pytestmark = pytest.mark.unoptimised

N = 4  # Every matrix is square, so that a lost transposition changes values, and not only shapes.
ROWS = np.array([2, 0, 3, 9])  # The last is out of bounds.

# From a matrix and a stack of three to a matrix.
MOVES = [
    lambda w, stack: w,
    lambda w, stack: w.T,
    lambda w, stack: w.T.reshape(2, 2, N).transpose(1, 0, 2).reshape(N, N),
    lambda w, stack: w.T.reshape(N, 1, 2, 2).squeeze(1).reshape(N, N),
    lambda w, stack: lax.reshape(w.T, (N, N), dimensions=(1, 0)),
    lambda w, stack: w[::-1],
    lambda w, stack: jnp.asarray(w)[ROWS],
    lambda w, stack: jnp.take(w.T, ROWS, axis=1, fill_value=0),
    lambda w, stack: jnp.take(w, ROWS, axis=0, fill_value=0.3),
    lambda w, stack: jnp.nan_to_num(jnp.take(w, ROWS, axis=0)),
    lambda w, stack: jnp.pad(w[1:], ((0, 1), (0, 0)), constant_values=0.3),
    lambda w, stack: jnp.concatenate([w[:1], stack[1, 1:]]),
    lambda w, stack: jnp.concatenate(jnp.split(w.T, 2)[::-1]),
    lambda w, stack: jnp.stack([w, lax.stop_gradient(w.T)])[1],
    lambda w, stack: jnp.broadcast_to(w[1], (N, N)),
    lambda w, stack: lax.dynamic_index_in_dim(stack.mT, 7, keepdims=False),
    lambda w, stack: lax.dynamic_update_slice(w, stack[0, :2], (1, 0)),
    lambda w, stack: jnp.where(np.tri(N, dtype=bool), w, stack[2]),
    lambda w, stack: jax.jit(jnp.transpose)(w),
    lambda w, stack: w * 0.5,
]


@jax.custom_jvp
def product_with_odd_jvp(x, w):
    return x @ w


@product_with_odd_jvp.defjvp
def odd_jvp(primals, tangents):
    (x, w), (dx, dw) = primals, tangents
    return product_with_odd_jvp(x, w), 2 * dx @ w.T + 3 * x @ dw


@jax.custom_vjp
def product_with_odd_vjp(x, w):
    return x @ w


product_with_odd_vjp.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, g: (2 * g @ saved[1], 3 * saved[0].T @ g)
)

# From two matrices to a matrix.
USES = [
    lambda x, w: x @ w,
    lambda x, w: (w @ x.T).T,
    lambda x, w: x.T @ w,
    lambda x, w: jnp.einsum("td,hdk->thk", x, w.reshape(2, N, 2)).reshape(N, N),
    lambda x, w: jnp.dot(x, w, precision="highest"),
    lambda x, w: fj.matmul(x, w),
    lambda x, w: lax.dot_general(2.0, w, (((), ()), ((), ()))) + x,
    lambda x, w: x * w,
    product_with_odd_jvp,
    product_with_odd_vjp,
]


def program(rng, depth, is_differentiated):
    """Returns a random function from (x, w, stack) to a matrix."""
    moves, use = rng.choice(MOVES, 2), rng.choice(USES)

    def moved(w, stack):
        return functools.reduce(lambda w, move: move(w, stack), moves, w)

    if depth == 0:
        return lambda x, w, stack: jnp.sin(use(x, moved(w, stack)) / 2)

    kinds = ["jit", "scan", "cond", "remat", "vmap", "grad"] + ["while"] * (not is_differentiated)
    kind = rng.choice(kinds)
    body = program(rng, depth - 1, is_differentiated or kind == "grad")
    other = program(rng, 0, is_differentiated)
    axes, reverse = rng.permutation([1, 2]).tolist(), bool(rng.integers(2))

    def function(x, w, stack):
        w, layers = moved(w, stack), stack.transpose(0, *axes)
        match kind:
            case "jit":
                return jax.jit(body)(other(x, w, stack), w, stack)
            case "scan":
                x, ys = lax.scan(lambda x, v: (body(x, v, stack), v.T), x, layers, reverse=reverse)
                return x @ ys[1] * w
            case "cond":
                return lax.cond(x[0, 0] > 0, body, other, x, w, stack)
            case "remat":
                return jax.checkpoint(body)(x, w, stack)
            case "vmap":
                return jax.vmap(body, (None, 0, None))(x, layers, stack).mean(0) + w
            case "grad":
                return sum(jax.grad(lambda x, w: body(x, w, stack).sum(), (0, 1))(x, w))
        step = lambda c: (c[0] + 1, body(c[1], w, stack))  # noqa: E731
        return lax.while_loop(lambda c: c[0] < 2 + (w[0, 0] > 0).astype(int), step, (0, x))[1]

    return function


def transformed(function, how, grad):
    if how == "vmap":
        return lambda x, w, stack: jax.vmap(function, (0, 0, None))(
            jnp.stack([x, -x, x.T]), stack, stack
        )
    if how == "grad":
        return grad(lambda *args: jnp.sum(function(*args) ** 2), (0, 1, 2))
    return function


def compare(function, how, kinds, tolerance=1e-4):
    args = floats(N, N), weight(N, N, kind=kinds[0]), weight(3, N, N, kind=kinds[1])
    expected = on_decoded(transformed(function, how, jax.grad), *args)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_close(jax.jit(transformed(fj.lift(function), how, fj.grad))(*args), expected, tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    rng, how = np.random.default_rng(seed), ["jit", "vmap", "grad"][seed % 3]
    kinds = rng.choice(["flyte24", "flyte24", "flyte16", "float32"], 2)
    compare(program(rng, rng.integers(1, 3), how == "grad"), how, kinds)


def test_every_move_and_its_gradient():
    def function(x, w, stack):
        return jnp.stack([x * move(w, stack) for move in MOVES])

    compare(function, "jit", ["flyte24", "flyte24"], tolerance=0)
    compare(function, "grad", ["flyte24", "flyte24"], tolerance=1e-6)


def test_every_use_and_its_gradient():
    compare(lambda x, w, _: jnp.stack([use(x, w.T) for use in USES]), "grad", ["flyte24"] * 2)


@pytest.mark.parametrize("seed", range(24))
def test_random_transpositions_and_reshapes_move_the_right_elements(seed):
    rng = np.random.default_rng(seed)

    def random_shape():
        factors = rng.permutation([1, 2, 2, 3, 2])
        return [int(part.prod()) for part in np.split(factors, sorted(rng.integers(6, size=2)))]

    stored, shape, axes = random_shape(), random_shape(), rng.permutation(3).tolist()
    values = np.arange(24, dtype=np.float32).reshape(stored)
    w = fj.FlyteArray(fj.flyte16, [values.astype(jnp.bfloat16)])
    result = jax.jit(fj.lift(lambda w: w.transpose(axes).reshape(shape)))(w)
    np.testing.assert_array_equal(result, values.transpose(axes).reshape(shape))
