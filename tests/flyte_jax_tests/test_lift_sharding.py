"""`lift` on several devices: Auto and Explicit axes, and `shard_map` inside it and around it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType

import flyte_jax as fj
from tests.flyte_jax_tests.lifting import assert_close, assert_read_in_place, check, floats, weight

pytestmark = pytest.mark.unoptimised

P = jax.P
SPECS = {"up": P("model", None), "down": P("model", None)}, P("data", None, None)


def mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)


def arguments():
    return {"up": weight(12, 8), "down": weight(12, 8, seed=1)}, floats(2, 3, 8)


def mlp(params, x, **options):
    return jnp.dot(jnp.tanh(x @ params["up"].T), params["down"], **options)


def gradient(function, grad=jax.grad):
    return grad(lambda *args: jnp.sum(function(*args) ** 2), (0, 1))


@pytest.fixture(scope="module")
def expected():
    with jax.default_matmul_precision("highest"):
        return jax.jit(gradient(mlp))(*fj.decode_tree(arguments()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_tensor_parallel_step_gathers_nothing(axis_type, expected):
    options = {"out_sharding": P("data")} if axis_type == AxisType.Explicit else {}
    step = jax.jit(fj.lift(gradient(lambda params, x: mlp(params, x, **options))))
    with jax.set_mesh(mesh(axis_type)):
        args = jax.device_put(arguments(), SPECS)
        compiled = step.lower(*args).compile()
        result = compiled(*args)
    assert_close(result, expected)
    assert "all-gather" not in compiled.as_text()
    assert result[0]["up"].sharding.spec[0] == "model"


def test_shard_map_inside_and_around(expected):
    def parallel(layer):
        summed = lambda params, x: lax.psum(layer(params, x), "model")  # noqa: E731
        return jax.shard_map(summed, in_specs=SPECS, out_specs=P("data"))

    with jax.set_mesh(mesh()):
        args = jax.device_put(arguments(), SPECS)
        assert_close(jax.jit(fj.lift(gradient(parallel(mlp))))(*args), expected)
        assert_close(jax.jit(gradient(parallel(fj.lift(mlp)), fj.grad))(*args), expected)
        assert_read_in_place(fj.explain_lift(gradient(parallel(mlp)), *args), products=2)


def test_a_transposed_weight_enters_shard_map_and_is_gathered_as_planes():
    def function(x, w):
        def body(x, w):
            return x @ lax.all_gather(w, "model", axis=1, tiled=True)

        specs = {"in_specs": (P("data"), P(None, "model")), "out_specs": P("data")}
        return jax.shard_map(body, mesh=mesh(AxisType.Auto), check_vma=False, **specs)(x, w.T)

    (w,) = check(function, floats(4, 8), weight(12, 8)).weights
    assert (w.products, w.decoded, w.copied) == (1, (), ("all_gather moves its planes",))


def test_shardings_that_the_function_names_hold():
    rows, columns = (
        jax.NamedSharding(mesh(AxisType.Auto), s) for s in (P("data"), P(None, "model"))
    )

    def function(w):
        inner = jax.jit(lambda w: w.T, in_shardings=rows, out_shardings=columns)
        return inner(w.T), lax.with_sharding_constraint(w.T, rows)

    w = weight(4, 8)
    results = fj.lift(function)(w)
    assert_close(results, (fj.decode(w), fj.decode(w).T), tolerance=0)
    assert [x.sharding.spec for x in results] == [columns.spec, rows.spec]


def test_moves_keep_explicit_types():
    def function(w, rows):
        split = jnp.reshape(w.T, (8, 2, 6), out_sharding=P(None, "model", None))
        return split, jax.reshard(w.T, P("data")), w.at[rows].get(out_sharding=P("data"))

    with jax.set_mesh(mesh()):
        args = jax.device_put(weight(12, 8), P("model")), jnp.array([3, 11])
        result, plain = jax.jit(fj.lift(function))(*args), jax.jit(function)(*fj.decode_tree(args))
    assert_close(result, plain, tolerance=0)
    assert list(map(jax.typeof, result)) == list(map(jax.typeof, plain))
