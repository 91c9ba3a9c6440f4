"""What the tests of `lift` share: its oracle, which is the same function on decoded weights."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

import flyte_jax as fj
from flyte_jax._array import is_flyte
from flyte_jax._codec.host import decode_on_host
from tests.products import operand


def weight(*shape, kind="flyte24", seed=0):
    return operand(shape, kind, seed)[0]


def floats(*shape, seed=1):
    return operand(shape, "float32", seed)[0]


def assert_close(result, expected, tolerance=1e-5):
    """The types are the same, and each array's error is small beside the largest finite value."""
    chex.assert_trees_all_equal_shapes_and_dtypes(result, expected)
    result, expected = jax.device_get(jax.tree.leaves(result)), jax.tree.leaves(expected)
    expected = [np.asarray(x, np.float64) for x in expected]
    scale = max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in expected)
    for x, y in zip(result, expected, strict=True):
        np.testing.assert_allclose(np.asarray(x, np.float64), y, rtol=0, atol=tolerance * scale)


def on_decoded(function, *args):
    """Returns the plain function's result, in float32 arithmetic, on weights decoded by NumPy."""

    def decode(x):
        return decode_on_host(x.format, jax.device_get(jax.tree.leaves(x))) if is_flyte(x) else x

    with jax.default_matmul_precision("highest"):
        return jax.jit(function)(*jax.tree.map(decode, args, is_leaf=is_flyte))


def check(function, *args, tolerance=1e-5):
    """Compares the lifted function with the plain one, and returns what lifting did."""
    assert_close(jax.jit(fj.lift(function))(*args), on_decoded(function, *args), tolerance)
    return fj.explain_lift(function, *args)


def assert_read_in_place(report, products):
    """Every weight goes to this many products, and is neither decoded nor copied."""
    fates = [(w.products, w.decoded, w.copied) for w in report.weights]
    assert fates == [(products, (), ())] * max(1, len(fates)), report


def equations(function, *args):
    """Returns the equations of a function at every depth, but none inside `fj.matmul`."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            if equation.primitive.name != "flyte_matmul":
                for body in jaxprs_in_params(equation.params):
                    yield from walk(body)

    return list(walk(jax.make_jaxpr(function)(*args).jaxpr))


def primitives(function, *args):
    return [equation.primitive.name for equation in equations(function, *args)]


def copies(function, *args):
    """Returns the sizes of the arrays that a function decodes, or whose elements it reorders."""

    def reorders(equation):
        shape = equation.invars[0].aval.shape
        long = [axis for axis in equation.params["permutation"] if shape[axis] != 1]
        return long != sorted(long)

    def converts(equation):  # Reading the first plane as integers is not yet a conversion.
        return equation.invars[0].aval.dtype != jnp.bfloat16

    return {
        equation.invars[0].aval.size
        for equation in equations(function, *args)
        if (equation.primitive.name == "bitcast_convert_type" and converts(equation))
        or (equation.primitive.name == "transpose" and reorders(equation))
    }
