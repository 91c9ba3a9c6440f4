"""`lift`, `explain_lift` and `encode_like`: arguments, results and each kind of equation."""

import functools
import gc
import re
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flyte_jax as fj
from tests import oracle
from tests.flyte_jax_tests.lifting import (
    assert_close,
    assert_read_in_place,
    check,
    copies,
    equations,
    floats,
    on_decoded,
    primitives,
    weight,
)
from tests.products import as_if_on, error, kernels, operand

pytestmark = pytest.mark.unoptimised


@pytest.fixture(scope="module")
def x():
    return floats(3, 8)


@pytest.fixture(scope="module")
def w():
    return weight(8, 8)


# Arguments and results.


def test_other_leaves_pass_as_they_are(x, w):
    def function(x, count, *, params, mode):
        assert (mode, count, params["f"]) == ("eval", 2, jnp.tanh)
        return {"y": params["f"](x @ params["w"])[:count], "mode": mode, "none": None, "n": count}

    result = fj.lift(function)(np.asarray(x), 2, params={"w": w, "f": jnp.tanh}, mode="eval")
    assert_close(result.pop("y"), jnp.tanh(x @ w)[:2])
    assert result == {"mode": "eval", "none": None, "n": 2}
    assert fj.lift(function).__name__ == "function"
    shape = jax.ShapeDtypeStruct((2,), jnp.float32)
    assert fj.lift(lambda w, shape: shape)(w, shape) is shape


def test_a_flyte_comes_back_decoded_and_one_made_inside_stays_a_flyte(w):
    same, made, constant = fj.lift(lambda w: (w.T, fj.encode(w, "flyte16"), jnp.float32(2)))(w)
    chex.assert_trees_all_equal((same, made), (fj.decode(w).T, w.astype(fj.flyte16)))
    assert isinstance(constant, jax.Array)


def test_nothing_is_remembered_between_calls(x, w):
    scale = [1.0]
    lifted = fj.lift(lambda x, w: x @ w * scale[0])
    first, scale[0] = lifted(x, w), 2.0
    chex.assert_trees_all_equal(lifted(x, w), 2 * first)


def test_a_jitted_function_is_not_kept_alive(x, w):
    function = jax.jit(lambda x, w: x @ w)
    fj.lift(function)(x, w)
    jaxpr = weakref.ref(function.trace(x, fj.decode(w)).jaxpr)
    del function
    jax.clear_caches()
    gc.collect()
    assert jaxpr() is None


def test_closed_over_flytes_act_as_they_do_outside(x, w):
    assert_close(fj.lift(lambda v: x @ w @ v)(w), x @ w @ w)
    with pytest.raises(TypeError, match="closes over is not lifted"):
        fj.lift(lambda x: jnp.dot(x, w))(x)
    with pytest.raises(TypeError, match=r"need no fj\.decode"):
        fj.lift(fj.decode)(w)


def test_bad_arguments_are_refused(w):
    with pytest.raises(ValueError, match="Unknown precision='best'"):
        fj.lift(jnp.sum, "best")
    with pytest.raises(TypeError, match="Expected a function, but got FlyteArray"):
        fj.explain_lift(w, jnp.sum)
    with pytest.raises(TypeError, match="Leaf-wise casts"):
        fj.lift(jnp.sum)(jax.tree.map(lambda plane: plane.astype(jnp.float32), w))
    with pytest.raises(ValueError, match="64-bit mode is off"):
        fj.lift(jnp.sum)(fj.FlyteArray(fj.flyte40, [np.ones(2, "u4"), np.ones(2, "u1")]))


def test_weak_types_are_kept(w):
    def function(w, scalar):
        ones = jnp.full((8, 8), scalar)
        return scalar * 2, lax.dot(ones, ones), w * scalar

    args = w, jnp.asarray(2.0)
    lifted, plain = jax.eval_shape(fj.lift(function), *args), function(*fj.decode_tree(args))
    assert [x.weak_type for x in lifted] == [x.weak_type for x in plain]
    assert plain[0].weak_type


def test_effects_happen_once_and_in_order(x, w):
    seen = []

    def function(x, w):
        total = jax.new_ref(jnp.zeros(8))

        def step(x, row):
            jax.debug.callback(seen.append, row, ordered=True)
            total[...] += row
            return x @ w, None

        lax.scan(step, x, w)
        return total[...]

    assert_close(jax.jit(fj.lift(function))(x, w), fj.decode(w).sum(0))
    jax.effects_barrier()
    chex.assert_trees_all_equal(np.stack(seen), fj.decode(w))


def test_only_the_outer_jit_donates():
    w, inner = weight(8, 8), jax.jit(lambda w: w * 2, donate_argnums=0)
    expected = fj.lift(inner)(w)
    assert not any(plane.is_deleted() for plane in jax.tree.leaves(w))
    doubled = jax.jit(lambda w: fj.encode_like(fj.lift(inner)(w), w, None), donate_argnums=0)(w)
    assert all(plane.is_deleted() for plane in jax.tree.leaves(w))
    chex.assert_trees_all_equal(fj.decode(doubled), expected)


# Moves.


@pytest.mark.parametrize("kind", ["flyte24", "flyte56"])
def test_gathers_out_of_bounds(kind, x64):
    def function(w, rows):
        options = [{}, {"mode": "clip"}, *({"fill_value": x} for x in (0, 0.1, -np.inf))]
        return [jnp.take(w, rows, axis=0, **option) for option in options]

    w, rows = weight(5, 4, kind=kind), jnp.array([4, 5, -1, -6])
    result, expected = jax.jit(fj.lift(function))(w, rows), on_decoded(function, w, rows)
    assert np.isnan(expected[0][1]).all()
    assert [x.tobytes() for x in result] == [x.tobytes() for x in expected]


@pytest.mark.optimised
@pytest.mark.parametrize("kind", ["flyte24", "flyte16"])
@pytest.mark.parametrize("fill", [np.nan, 0])
def test_a_lookup_keeps_subnormals(kind, fill):
    def function(w, rows):  # The barrier has the planes written, as a loop or a branch would.
        return lax.optimization_barrier(jnp.take(w, rows, axis=0, fill_value=fill))

    values = oracle.round_to(np.arange(-7, 8).reshape(3, 5) * 8.75 * 2.0**-133, kind)
    result = jax.jit(fj.lift(function))(fj.encode(values, kind), jnp.array([2, 3, 0]))
    oracle.assert_identical(result, np.stack([values[2], np.full(5, fill), values[0]]))


def test_a_lookup_decodes_only_its_rows():
    table, rows = weight(50, 8), jnp.arange(3)
    assert copies(fj.lift(lambda table: jnp.take(table, rows, axis=0)), table) == {3 * 8}


@pytest.mark.optimised
def test_special_values_survive_moves():
    values = np.array([[np.nan, np.inf, -0.0, 1e-40], [3.4e38, -3.4e38, -1e-40, 1]], np.float32)

    def function(w):
        return jnp.stack([jnp.concatenate([w.T[::-1], w.T]), jnp.tile(w.T, (2, 1))])

    w = fj.encode(values, fj.flyte24)
    assert jax.jit(fj.lift(function))(w).tobytes() == function(fj.decode(w)).tobytes()


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.T,
        lambda x, w: x @ w.T.T.T.astype(jnp.float32),
        lambda x, w: x[None] @ w.T[None],
        lambda x, w: jnp.einsum("td,dhk", x, w.T.reshape(8, 5, 2)),
        lambda x, w: jax.vmap(lambda row: w @ row)(x),
        lambda x, w: jax.jit(jnp.matmul)(x, jax.jit(jnp.transpose)(w)),
        lambda x, w: x @ lax.stop_gradient(jnp.array(w.T)),
        lambda x, w: x @ lax.optimization_barrier(jax.device_put(w).T),
        lambda x, w: fj.matmul(x, w.T),
        lambda x, w: fj.lift(jnp.matmul)(x, w.T),
    ],
)
def test_a_transposed_weight_is_read_in_place(product, x):
    w = weight(10, 8)
    assert_read_in_place(check(product, x, w), products=1)
    assert w.size not in copies(fj.lift(product), x, w)


def test_a_broadcast_may_transpose(w):
    check(lambda w: lax.broadcast_in_dim(w.T, (8, 8, 1), (1, 0)), w, tolerance=0)


@pytest.mark.optimised
def test_a_cast_to_bfloat16_is_the_first_plane(w):
    def cast(w):
        return w.T.astype(jnp.bfloat16)

    chex.assert_trees_all_equal(fj.lift(cast)(w), w.astype(jnp.bfloat16).T)
    assert "bitcast_convert_type" not in primitives(fj.lift(cast), w)


@pytest.mark.optimised
def test_wide_flytes_keep_their_accuracy_and_casts_round(x64):
    (x, exact_x), (w, exact_w) = operand((3, 8), "float64"), operand((8, 8), "flyte48")
    assert error(fj.lift(jnp.matmul)(x, w), exact_x @ exact_w) < 1e-14
    check(lambda w: (w.astype(jnp.float32), w.astype(jnp.bfloat16)), w, tolerance=0)
    check(lambda w: w.astype(jnp.float64) @ w.astype(jnp.float64), weight(8, 8), tolerance=1e-14)


# Products.


def product_of(**options):
    return functools.partial(lax.dot, **options)


@pytest.mark.parametrize(
    ("function", "kinds", "precision", "reason"),
    [
        (product_of(), ("float32", "flyte24"), "high", ""),
        (product_of(), ("float32", "float32"), "high", ""),
        (product_of(precision="default"), ("bfloat16", "flyte16"), "high", ""),
        (product_of(precision="highest"), ("float32", "flyte24"), "highest", ""),
        (product_of(precision="highest"), ("float32", "float32"), "highest", ""),
        (product_of(precision="F32_F32_F32"), ("float32", "flyte24"), None, "dot algorithm"),
        (product_of(), ("bfloat16", "bfloat16"), None, "16 bits"),
        (product_of(), ("int32", "int32"), None, "not of floats"),
        (product_of(), ("complex64", "complex64"), "high", ""),
    ],
)
def test_which_products_go_to_matmul(function, kinds, precision, reason):
    args = [weight(4, 4, kind=k) if "fl" in k else jnp.ones((4, 4), k) for k in kinds]
    (product,) = fj.explain_lift(function, *args).products
    assert product.precision == precision
    assert reason in product.reason
    found = equations(fj.lift(function), *args)
    requests = [x.params["request"].precision for x in found if "request" in x.params]
    assert requests == [precision] * bool(precision)
    kept = [x.params for x in found if x.primitive.name == "dot_general"]
    assert kept == [x.params for x in equations(function, *fj.decode_tree(args)) if not precision]


def test_a_matmul_in_the_function_keeps_its_options(x, w):
    function = functools.partial(fj.matmul, implementation="xla", out_dtype=jnp.bfloat16)
    (product,) = fj.explain_lift(function, x, w, precision="highest").products
    assert (product.precision, product.reason) == ("high", "The caller named XLA.")
    chex.assert_trees_all_equal(fj.lift(function, "highest")(x, w), function(x, w))


@pytest.mark.parametrize("kind", ["flyte24", "float32"])
def test_a_backward_pass_transposes_nothing(kind):
    def loss(w, table, x):
        return jnp.tanh(jnp.einsum("btd,dhk->bthk", x, w)).sum() + jnp.tanh(x @ table.T).sum()

    gradients = jax.grad(loss, (0, 1, 2))
    args = weight(8, 2, 5, kind=kind), weight(7, 8, kind=kind), floats(2, 3, 8)
    assert [x.precision for x in check(gradients, *args).products] == ["high"] * 6
    assert not copies(fj.lift(gradients), *args)


def test_one_tokens_attention_leaves_its_transpositions_to_xla():
    def mix(scores, values):
        return jnp.einsum("bhqk,bkhd->bqhd", scores, values)

    def implementation(queries):
        shapes = (2, 4, queries, 128), (2, 128, 4, 64)
        args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        found = [x.params["request"] for x in equations(fj.lift(mix), *args) if "plan" in x.params]
        return [request.implementation for request in found]

    assert (implementation(queries=1), implementation(queries=128)) == (["xla"], [None])


@pytest.mark.slow
@pytest.mark.lowering
def test_the_report_names_the_kernels_that_are_lowered():
    def gradients(w, x):
        return jax.grad(lambda w, x: jnp.tanh(x @ w).sum(), (0, 1))(w, x)

    args = jax.eval_shape(lambda: (weight(128, 256), floats(64, 128)))
    with as_if_on():
        report, names = fj.explain_lift(gradients, *args), kernels(fj.lift(gradients), *args)
    assert [product.implementation for product in report.products] == ["mosaic_gpu"] * 3
    assert sum("flyte_gemm" in name for name in names) == 3


@pytest.mark.parametrize("wrap", [lambda layer: layer, jax.jit], ids=["inline", "jitted"])
def test_repeated_layers_are_lowered_once(wrap, x, w):
    def count_products(depth):
        layer = wrap(lambda x, w: jnp.tanh(x @ w))
        model = fj.lift(lambda x, weights: functools.reduce(layer, weights, x))
        return jax.jit(model).lower(x, [w] * depth).as_text().count("dot_general")

    assert count_products(6) == count_products(1) > 0


@pytest.mark.optimised
def test_one_token_needs_under_a_tenth_of_the_weights_in_temporaries():
    def logits(table, w, token):
        return jnp.einsum("d,dhk->hk", jnp.take(table, token, axis=0), w).ravel() @ table.T

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((9001, 1024), (1024, 8, 128))]
    table, w = jax.eval_shape(lambda tree: fj.encode_tree(tree, fj.flyte24), shapes)
    memory = jax.jit(fj.lift(logits)).lower(table, w, 0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < (table.nbytes + w.nbytes) / 10


# Control flow.


def scanned(x, stack):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w.T), None), x, stack)[0]


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (scanned, 1),
        (lambda x, stack: scanned(x, stack.mT), 1),
        (jax.grad(lambda x, stack: scanned(x, stack).sum()), 2),
        (jax.grad(lambda x, stack: jax.checkpoint(scanned)(x, stack).sum()), 3),
        (lambda x, s: lax.while_loop(lambda x: x.max() < 99, lambda x: x @ s[0], x), 1),
        (lambda x, s: lax.cond(x[0, 0] > 0, scanned, lambda x, _: x, x, s), 1),
        (jax.grad(lambda x, s: lax.cond(x[0, 0] < 9, scanned, lambda x, _: x, x, s.mT).sum()), 2),
    ],
)
def test_stacked_layers_stay_flytes(function, products, x):
    stack = weight(2, 8, 8)
    assert_read_in_place(check(function, x, stack), products)
    assert not copies(fj.lift(function), x, stack) & {8 * 8, stack.size}


def test_a_scan_across_the_stored_order_and_a_carried_flyte(x, w):
    def function(x, stack, w):
        return scanned(x, stack.T), lax.fori_loop(0, 2, lambda _, w: w.T + 1, w)

    stack, carried = check(function, x, weight(8, 8, 2), w).weights
    assert stack.copied == ("scan runs over an axis that is not its first",)
    assert carried.decoded == ("a loop carries it",)


def test_each_example_of_a_batched_loop_stops_by_itself(x, w):
    def loop(row, steps, w):
        return lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] @ w), (0, row))

    batched = jax.vmap(jax.vmap(loop, (0, 0, None)), (None, 0, None))
    assert_read_in_place(check(batched, x, jnp.array([[0, 1, 2], [2, 2, 1]]), w), products=1)


def test_cond_returns_a_flyte_only_if_its_branches_agree(x, w):
    def function(x, u, v, narrow):
        branches = lambda: (u.T, u, u), lambda: (v.T, v.T, narrow)
        return [[x @ w for w in lax.cond(p, *branches)] for p in (x[0, 0] < 9, x[0, 0] > 9)]

    report = check(function, x, w, weight(8, 8, seed=1), weight(8, 8, kind="flyte16"))
    assert [x.weights for x in report.products[:3]] == [("args[2]", "args[1]"), (), ()]


def test_branches_for_other_platforms_are_not_lowered(x, w):
    def function(x, w):
        kernel = functools.partial(fj.matmul, implementation="mosaic_tpu")
        return lax.platform_dependent(x, w, tpu=kernel, default=lambda x, w: -x @ w)

    assert_close(jax.jit(fj.lift(function))(x, w), -x @ w)


def test_recomputation_keeps_its_barrier(x, w):
    def count_barriers(**options):
        gradient = jax.grad(jax.checkpoint(lambda x, w: jnp.sin(x @ w).sum(), **options))
        return jax.jit(fj.lift(gradient)).lower(x, w).as_text().count("optimization_barrier")

    assert count_barriers() > count_barriers(prevent_cse=False)


def test_checkpoint_policies_see_lifted_products(x, w):
    def count_products(policy):
        layer = jax.checkpoint(lambda x, w: jnp.sin(x @ w).sum(), policy=policy)
        return primitives(jax.grad(fj.lift(layer)), x, w).count("flyte_matmul")

    saving = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    assert (count_products(None), count_products(saving)) == (3, 2)


# Derivatives of the lifted function.


def test_jax_grad_of_a_flyte_is_refused(x):
    with pytest.raises(TypeError, match=r"Use fj\.grad"):
        jax.grad(fj.lift(lambda w: (x @ w.T).sum()))(weight(8, 8, kind="flyte16"))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_custom_rules_hold_and_read_the_flytes(kind, x):
    def product(x, w, n):
        return x @ w, n + 1

    if kind == "jvp":
        function = jax.custom_jvp(product)
        zero = np.zeros((), jax.dtypes.float0)
        function.defjvp(lambda p, t: (function(*p), (2 * t[0] @ p[1] + 3 * p[0] @ t[1], zero)))
    else:
        function = jax.custom_vjp(product)
        function.defvjp(
            lambda *p: (product(*p), p), lambda p, g: (2 * g[0] @ p[1].T, 3 * p[0].T @ g[0], None)
        )

    def loss(x, w):
        y, n = function(x, w.transpose(2, 0, 1).reshape(8, 10), jnp.int32(1))
        return jnp.sum(y**2) * n.astype(y.dtype)

    w = weight(2, 5, 8)
    expected = on_decoded(jax.grad(loss, (0, 1)), x, w)
    assert_close(jax.jit(fj.grad(fj.lift(loss), (0, 1)))(x, w), expected)
    assert_close(jax.jit(jax.grad(fj.lift(loss)))(x, w), expected[0])
    assert w.size not in copies(jax.grad(fj.lift(loss)), x, w)


def test_second_derivatives(x, w):
    def loss(w):
        return jnp.sum(jax.nn.softplus(x @ w.T) * jax.nn.relu(w[:3]))

    def second(grad, loss):
        return grad(lambda w: jnp.sum(grad(loss)(w) ** 2))

    assert_close(jax.jit(second(fj.grad, fj.lift(loss)))(w), on_decoded(second(jax.grad, loss), w))


# The report.


def test_the_report_says_what_became_of_each_weight(x, w):
    def function(params, x, *, bias):
        return (
            jnp.take(params["table"], jnp.arange(3), axis=0) @ params["w"] + x @ params["w"] + bias
        )

    params = {"table": weight(50, 8), "unused": w, "w": w}
    report = fj.explain_lift(function, params, x, bias=weight(3, 8, kind="flyte16"))
    assert re.search(r"test_lift\.py:\d+.*function", report.products[0].source)
    assert report.products[1].weights == ("args[0]['w']",)
    assert "float32[3,8] by flyte24[8,8]: xla, high, " in str(report.products[1])
    assert list(map(str, report.weights)) == [
        "args[0]['table'], flyte24[50,8]: read by 1 product",
        "args[0]['unused'], flyte24[8,8]: never decoded whole",
        "args[0]['w'], flyte24[8,8]: read by 2 products",
        "kwargs['bias'], flyte16[3,8]: decoded whole because add reads it",
    ]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w: w, "the function returns it"),
        (lambda w: w.astype(jnp.float16), "it is cast to float16"),
        (
            lambda w: jnp.concatenate([w, jnp.ones((1, 8))]),
            "concatenate joins it with another type",
        ),
        (lambda w: jnp.take(w, 0, 0, fill_value=2.0), "gather fills with 2.0, not NaN or 0"),
        (lambda w: lax.map(jnp.sin, w), "sin reads it"),
    ],
)
def test_the_report_says_why_a_weight_is_decoded(function, reason, w):
    assert fj.explain_lift(function, w).weights[0].decoded == (reason,)


# encode_like.


def test_encode_like_follows_the_formats_of_another_tree(x):
    like = {"a": weight(3, 8), "b": weight(3, 8, kind="flyte16"), "c": x, "step": 0}
    tree = {"a": x, "b": fj.encode(x, fj.flyte24), "c": fj.encode(x, fj.flyte16), "step": 5}
    result = fj.encode_like(tree, jax.eval_shape(lambda: like), None)
    assert jax.tree.structure(result) == jax.tree.structure(like)
    assert result["step"] == 5
    np.testing.assert_array_equal(fj.decode(result["a"]), oracle.round_to(x, "flyte24"))
    np.testing.assert_array_equal(result["c"], oracle.round_to(x, "flyte16"))


@pytest.mark.optimised
def test_encode_like_with_a_key_is_unbiased_and_differs_between_leaves():
    values = [jnp.full(4096, 1 + 2.0**-9)] * 2  # A quarter of the way to the next flyte16.
    like = fj.encode_tree(values, fj.flyte16)
    a, b = fj.decode_tree(fj.encode_like(values, like, key=jax.random.key(0)))
    assert abs(np.mean(a > 1) - 0.25) < 0.03
    assert (a != b).any()
    assert (fj.decode(fj.encode_like(values, like, None)[0]) == 1).all()


def test_encode_like_refuses_another_structure_and_integers(x, w):
    with pytest.raises(ValueError, match="the structure of"):
        fj.encode_like(({"w": x}, 0.5), {"w": w}, None)
    with pytest.raises(TypeError, match=r"like\['w'\] is a flyte, but the tree has int32"):
        fj.encode_like({"w": jnp.arange(3)}, {"w": w}, None)
