"""Products on four devices: their values, their collectives and their kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flyte_jax as fj
from tests.products import error, kernels, on_a_machine_with, operand

pytestmark = pytest.mark.unoptimised

# The specs of x and w, that of the result, and the collectives that the product needs.
LAYOUTS = {
    "data": (P(("d", "t")), P(), P(("d", "t"), None), set()),
    "column": (P(), P(None, ("d", "t")), P(None, ("d", "t")), set()),
    "row": (P(None, ("d", "t")), P(("d", "t")), P(None, None), {"all-reduce"}),
    "data and column": (P("d"), P(None, "t"), P("d", "t"), set()),
    "data and row": (P("d", "t"), P("t"), P("d", None), {"all-reduce"}),
}
on_every_layout = pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_spec", "needed"), LAYOUTS.values(), ids=LAYOUTS
)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
on_every_mesh = pytest.mark.parametrize(
    "types",
    [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)],
    ids=["auto", "explicit", "mixed"],
)


def make_mesh(types):
    return jax.make_mesh((2, 2), ("d", "t"), types, devices=jax.devices("cpu"))


def placed(mesh, shape, kind, spec):
    x, values = operand(shape, kind)
    return jax.device_put(x, NamedSharding(mesh, spec)), values


def collectives(function, *args):
    """Returns the kind and the element type of each collective in the compiled program."""
    text = jax.jit(function).lower(*args).compile().as_text()
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return {(kind, dtype) for dtype, kind in re.findall(rf"= \(?(\w+)\[.* ({kinds})\(", text)}


@on_every_mesh
@on_every_layout
def test_layouts_under_jit(types, x_spec, w_spec, out_spec, needed):
    if types == (EXPLICIT, AUTO) and ("d", "t") in (*x_spec, *w_spec):
        pytest.skip("An array axis lies on mesh axes of one type.")
    mesh = make_mesh(types)
    a, x = placed(mesh, (32, 2048), "float32", x_spec)
    b, y = placed(mesh, (2048, 64), "flyte24", w_spec)
    result = jax.jit(fj.matmul)(a, b)
    assert error(result, x @ y) <= 1e-5
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, out_spec), 2)
    assert collectives(fj.matmul, a, b) == {(kind, "f32") for kind in needed}


@on_every_mesh
@pytest.mark.parametrize("w_spec", [P("d"), P(None, "d"), P("d", "t")], ids=str)
def test_the_weight_stays_when_the_layouts_conflict(types, w_spec):
    mesh = make_mesh(types)
    a, x = placed(mesh, (4, 6, 512), "float32", P("d"))
    b, y = placed(mesh, (64, 512), "flyte24", w_spec)

    def loss(a, b):
        return jnp.sum((a @ b.T) ** 2) / 2

    with jax.set_mesh(mesh):
        da, db = jax.jit(fj.grad(loss, (0, 1)))(a, b)
        assert {dtype for _, dtype in collectives(fj.grad(loss, (0, 1)), a, b)} == {"f32"}
    assert error(da, x @ y.T @ y) <= 2e-5
    assert error(db, ((x @ y.T).mT @ x).sum(0)) <= 2e-5


@on_every_layout
def test_layouts_inside_shard_map(x_spec, w_spec, out_spec, needed):
    mesh = make_mesh((EXPLICIT, EXPLICIT))
    a, x = placed(mesh, (32, 2048), "float32", x_spec)
    b, y = placed(mesh, (2048, 64), "flyte24", w_spec)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(x_spec, w_spec), out_specs=out_spec)
    def layer(a, b):
        return jax.lax.psum(a @ b, w_spec[0]) if needed else a @ b

    with jax.set_mesh(mesh):
        assert error(jax.jit(layer)(a, b), x @ y) <= 1e-5
        assert collectives(layer, a, b) == {(kind, "f32") for kind in needed}
        db = jax.jit(fj.grad(lambda b, a: jnp.sum(layer(a, b) ** 2) / 2))(b, a)
    assert error(db, x.T @ x @ y) <= 2e-5


@on_every_mesh
def test_vmap_over_sharded_experts(types):
    mesh = make_mesh(types)
    a, x = placed(mesh, (4, 8, 64), "float32", P("d"))
    b, y = placed(mesh, (4, 64, 32), "flyte24", P("d", None, "t"))
    assert error(jax.jit(jax.vmap(fj.matmul))(a, b), x @ y) <= 1e-5
    assert not collectives(jax.vmap(fj.matmul), a, b)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_a_data_parallel_gradient_through_vmap(axis_type):
    mesh = jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))
    (a, x), (b, y) = (
        placed(mesh, (32, 64), "float32", P("d")),
        placed(mesh, (64, 48), "flyte24", P()),
    )
    gradient = fj.grad(lambda b, a: jnp.sum(jax.vmap(lambda row: row @ b)(a) ** 2) / 2)
    with jax.set_mesh(mesh):
        assert error(jax.jit(gradient)(b, a), x.T @ x @ y) <= 2e-5
        assert collectives(gradient, b, a) == {("all-reduce", "f32")}


@pytest.mark.parametrize(("x_spec", "w_spec", "_", "__"), LAYOUTS.values(), ids=LAYOUTS)
def test_sizes_that_auto_axes_do_not_divide(x_spec, w_spec, _, __):
    mesh = make_mesh((AUTO, AUTO))
    (a, x), (b, y) = (
        placed(mesh, (16, 64), "float32", x_spec),
        placed(mesh, (64, 8), "flyte24", w_spec),
    )
    x, y = x[:15, :61], y[:61, :7]
    loss = fj.value_and_grad(lambda a, b: jnp.sum((a[:15, :61] @ b[:61, :7]) ** 2) / 2, (0, 1))
    value, (da, db) = jax.jit(loss)(a, b)
    assert value == pytest.approx(((x @ y) ** 2).sum() / 2, rel=1e-5)
    assert error(da[:15, :61], x @ y @ y.T) <= 2e-5
    assert error(db[:61, :7], x.T @ x @ y) <= 2e-5


@on_every_mesh
def test_a_flyte16_on_the_left_is_the_weight(types):
    mesh = make_mesh(types)
    (a, x), (b, y) = (
        placed(mesh, (256, 64), "flyte16", P("d")),
        placed(mesh, (64, 8), "bfloat16", P(None, "d")),
    )
    result = jax.jit(fj.matmul)(a, b)
    assert error(result, x @ y) <= 5e-6
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("d")), 2)


def test_gradients_for_each_example_on_explicit_axes():
    mesh = make_mesh((EXPLICIT, EXPLICIT))
    (a, x), (b, y) = placed(mesh, (4, 16), "float32", P("d")), placed(mesh, (16, 8), "flyte24", P())
    db = jax.jit(jax.vmap(fj.grad(lambda b, a: jnp.sum((a @ b) ** 2) / 2), (None, 0)))(b, a)
    assert error(db, x[:, :, None] * (x @ y)[:, None, :]) <= 1e-5


def test_shardings_given_to_jit_alone():
    mesh, (a, x), (b, y) = (
        make_mesh((AUTO, AUTO)),
        operand((8, 1024), "float32"),
        operand((1024, 64)),
    )
    on = functools.partial(NamedSharding, mesh)
    product = jax.jit(fj.matmul, in_shardings=(on(P()), on(P("t"))))
    a, b = jax.device_get((a, b))
    assert error(product(a, b), x @ y) <= 1e-5
    assert "all-gather" not in product.lower(a, b).compile().as_text()


@pytest.mark.lowering
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("name", ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"])
def test_each_device_runs_the_kernel_on_its_shards(name, manual):
    with on_a_machine_with(name, t=4):
        mesh = jax.sharding.get_abstract_mesh()
        a, b = jax.eval_shape(
            lambda: (
                jnp.ones((16, 1024)),
                fj.encode(jnp.ones((1024, 2048), out_sharding=P(None, "t")), "flyte24"),
            )
        )
        explanation = fj.explain(a, b)
        product = (
            jax.shard_map(fj.matmul, mesh=mesh, out_specs=P(None, "t")) if manual else fj.matmul
        )
        kernel = "mma" if "A100" in name else explanation.strategy
        assert kernels(product, a, b)[-1] == f"flyte_gemm_{kernel}"
    assert "(16, 1024) by (1024, 512)" in explanation.reason


def test_explain_says_that_auto_axes_are_the_compilers():
    b, _ = placed(make_mesh((AUTO, AUTO)), (64, 64), "flyte24", P("t"))
    assert "Auto axes" in fj.explain(b, b).reason
