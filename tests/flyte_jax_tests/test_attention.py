"""`fj.dot_product_attention` on each back end, against NumPy in float64."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from tests.flyte_jax_tests.attending import inputs, oracle, ran_kernels, with_gradients
from tests.products import GPU, INTERPRETER, error, implementation_of, operand


def check(backend, *, bias=None, mask=None, spread=1, tolerance=2e-5, options=(), **sizes):
    """`bias` and `mask` are shapes. The scores' standard deviation is `spread`."""
    arrays, values = inputs(**sizes)
    options = {"scale": spread * values["query"].shape[-1] ** -0.5, **dict(options)}
    if bias:
        arrays["bias"], values["bias"] = operand(bias, "float32", 3)
    if mask:
        options["mask"] = np.random.default_rng(0).random(mask) < 0.7
        options["mask"][0, 0, -1] = False
    g = operand(values["query"].shape, "float32", 4)[0]
    run = functools.partial(with_gradients, implementation=implementation_of(backend), **options)
    with context(backend, values):
        traced = jax.jit(run).trace(g, arrays)
        assert ("flyte_attention" in str(traced.jaxpr)) == (backend != "xla")
        compiled = traced.lower().compile()
        out, gradients = jax.device_get(compiled(g, arrays))
    exact, exact_gradients = oracle(g, **values, **options)
    assert error(out, exact) < tolerance
    for name, gradient in gradients.items():
        assert error(gradient, exact_gradients[name]) < (
            4e-3 if gradient.itemsize == 2 else tolerance
        ), name
    if mask:
        assert not out[0, -1, 0].any()
    if backend == "gpu":
        jax.tree.map(np.testing.assert_array_equal, compiled(g, arrays), (out, gradients))


def context(backend, values):
    if backend != "interpreter":
        return contextlib.nullcontext()
    from tests import interpreter

    # Tiles that overlap store the same values in the same places.
    overlap = any(values[name].shape[1] % 128 for name in ("query", "key"))
    return interpreter.as_gpu(detect_races=not overlap)


CAUSAL = {"is_causal": True}
SMALL = {"batch": 1, "heads": 1, "key_heads": 1}
CASES = {
    "token": SMALL
    | {
        "queries": 1,
        "keys": 150,
        "heads": 2,
        "mask": (1, 2, 1, 150),
        "kinds": ("flyte24", "float32"),
    },
    "whole tiles": SMALL | {"queries": 128, "keys": 128, "size": 64},
    "ragged, causal": SMALL | {"queries": 135, "keys": 131, "options": CAUSAL},
    "grouped flytes": SMALL
    | {"heads": 2, "size": 128, "kinds": ("flyte24", "flyte16"), "keys": 71},
    "bias and mask": {
        "heads": 1,
        "key_heads": 1,
        "bias": (1, 1, 70, 91),
        "mask": (2, 1, 70, 91),
        "keys": 91,
    },
    "short": SMALL | {"queries": 5, "keys": 9, "bias": (1, 1, 1, 9), "options": CAUSAL},
}
LARGER = {
    "token, split keys": {"queries": 1, "keys": 1100, "size": 128, "bias": (2, 1, 1, 1100)},
    "token, large group": {"queries": 1, "keys": 99, "heads": 16},
    "more keys, causal": {"queries": 200, "keys": 517, "size": 64, "options": CAUSAL},
    "more queries, causal": {
        "queries": 601,
        "keys": 150,
        "size": 128,
        "heads": 4,
        "options": CAUSAL,
    },
    "padding mask": {"queries": 300, "keys": 333, "size": 64, "mask": (2, 1, 1, 333), "heads": 6},
    "whole bias, causal": {
        "queries": 257,
        "keys": 300,
        "bias": (2, 2, 257, 300),
        "options": CAUSAL,
    },
    "one query": {
        "queries": 1,
        "keys": 700,
        "size": 64,
        "heads": 4,
        "kinds": ("flyte24", "bfloat16"),
    },
    "flytes, narrow heads": {"queries": 130, "keys": 260, "kinds": ("flyte24",) * 2},
}


@pytest.mark.parametrize("backend", ["xla", GPU, INTERPRETER])
@pytest.mark.parametrize("case", CASES)
def test_small_cases(backend, case):
    check(backend, **CASES[case])


@pytest.mark.parametrize("backend", ["xla", GPU])
@pytest.mark.parametrize("case", LARGER)
def test_larger_cases(backend, case):
    check(backend, **LARGER[case])


@pytest.mark.parametrize("backend", ["xla", GPU])
@pytest.mark.parametrize("spread", [10, 100])
def test_the_error_grows_at_most_in_proportion_to_the_scores(backend, spread):
    check(backend, queries=256, keys=256, size=64, spread=spread, tolerance=1e-5 * spread)


@pytest.mark.parametrize("backend", ["xla", GPU])
@pytest.mark.parametrize("lowest", [np.finfo(np.float32).min, -np.inf])
def test_a_bias_may_serve_as_a_mask(backend, lowest):
    arrays, values = inputs()
    bias = np.where(np.tri(70, 90, -1), 0, lowest).astype(np.float32)[None, None]
    g = operand(values["query"].shape, "float32", 4)[0]
    run = functools.partial(with_gradients, bias=bias, implementation=implementation_of(backend))
    out, gradients = jax.jit(run)(g, arrays)
    exact, exact_gradients = oracle(g, **values, bias=bias)
    assert error(out, exact) < 2e-5
    assert all(error(gradients[name], exact_gradients[name]) < 2e-5 for name in arrays)


@pytest.mark.parametrize("backend", ["xla", GPU, INTERPRETER])
def test_a_few_queries_may_share_a_large_bias(backend):
    arrays, values = inputs(queries=5, keys=64, **SMALL)
    bias = np.arange(100, 164, dtype=np.float32)[None, None, None]
    g = operand(values["query"].shape, "float32", 4)[0]
    run = functools.partial(with_gradients, bias=bias, implementation=implementation_of(backend))
    with context(backend, values):
        _, gradients = jax.device_get(jax.jit(run)(g, arrays))
    _, exact = oracle(g, **values, bias=bias)
    assert all(error(gradients[name], exact[name]) < 1e-4 for name in arrays)


def test_a_mask_may_have_a_batch_axis_that_the_query_lacks():
    arrays, values = inputs(batch=1)
    mask = np.tri(70, 90, dtype=bool)[None, None]
    out = fj.dot_product_attention(**{name: x[0] for name, x in arrays.items()}, mask=mask)
    assert error(out, oracle(values["query"], **values, mask=mask)[0][0]) < 2e-5


def test_the_twins_memory_grows_with_the_length():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 32), jnp.float32)
        run = functools.partial(with_gradients, implementation="xla")
        program = jax.jit(run).lower(x, {"query": x, "key": x, "value": x}).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporaries(16_384) < 5 * temporaries(4096)


def test_wide_flytes_take_float64_arithmetic(x64):
    arrays, values = inputs(kinds=("flyte48", "float64"))
    out = fj.dot_product_attention(**arrays | {"query": values["query"]})
    assert error(out, oracle(values["query"], **values)[0]) < 1e-14


@pytest.mark.parametrize("shape", [(0, 3, 2, 32), (2, 0, 2, 32)])
def test_nothing_to_attend_to(shape):
    query = jnp.ones((shape[0], 3, 2, 32))
    out = fj.dot_product_attention(query, jnp.ones(shape), jnp.ones(shape))
    np.testing.assert_array_equal(out, 0 * query)


@pytest.mark.gpu
def test_the_kernels_are_the_default_and_highest_is_the_twin():
    arrays, _ = inputs()
    assert ran_kernels(lambda x: fj.dot_product_attention(**x), arrays)
    assert not ran_kernels(lambda x: fj.dot_product_attention(**x, precision="highest"), arrays)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Its CPU compiler copies bfloat16.")
def test_updating_one_position_of_a_cache_copies_nothing():
    cache, new = operand((2, 512, 2, 32))[0], operand((2, 2, 32), "float32")[0]
    update = jax.jit(lambda cache, i: cache.at[:, i].set(new), donate_argnums=0)
    plan = update.lower(cache, 7).compile().memory_analysis()
    assert plan.alias_size_in_bytes == cache.nbytes
    assert plan.temp_size_in_bytes < cache.nbytes / 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": jnp.ones((2, 90, 2, 16))}, "Got a query of shape"),
        (dict.fromkeys(["key", "value"], jnp.ones((2, 90, 3, 32))), "divides the query's heads"),
        ({"mask": jnp.ones((70, 89), bool)}, "must broadcast to"),
        ({"value": jnp.ones((2, 90, 2, 32), int)}, "Pass real floats"),
        ({"mask": jnp.full((70, 90), -jnp.inf)}, "is a bias"),
        ({"bias": jnp.ones((70, 90), jnp.complex64)}, "complex bias"),
        ({"scale": jnp.ones(32)}, "Pass one number"),
        ({"dtype": int}, "Name a float type"),
        ({"dropout_rate": 0.1}, "Got dropout_rate=0.1"),
        ({"precision": "low"}, "Got precision='low'"),
        ({"implementation": "cudnn"}, "Unknown implementation"),
        ({"implementation": "mosaic_gpu", "precision": "highest"}, "asks for float32"),
        ({"implementation": "mosaic_tpu"}, "no such kernel"),
    ],
)
def test_mistakes(changes, message):
    arrays, _ = inputs()
    with pytest.raises((TypeError, ValueError), match=message):
        fj.dot_product_attention(**arrays | changes)
