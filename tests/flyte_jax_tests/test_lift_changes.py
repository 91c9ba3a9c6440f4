"""What a lifted function changes in place, what its arguments share, and what it may return."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flyte_jax as fj
from tests.flyte_jax_tests.lifting import assert_close, floats, weight
from tests.nnx import import_nnx

pytestmark = pytest.mark.unoptimised

X = floats(5, 4)


@pytest.fixture
def nnx():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield import_nnx()


def trainer(nnx, model):
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(X) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    return step, model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)


def tied(nnx):
    first, second = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    second.kernel = first.kernel
    return nnx.Sequential(first, jnp.tanh, second)


@pytest.mark.parametrize("is_jitted", [True, False])
def test_float_weights_train_in_place_as_they_do_unlifted(nnx, is_jitted):
    def train(wrap):
        step, model, optimizer = trainer(nnx, tied(nnx))
        step = nnx.jit(wrap(step)) if is_jitted else wrap(step)
        losses = [step(model, optimizer) for _ in range(3)]
        assert model.layers[0].kernel is model.layers[2].kernel
        assert optimizer.step[...] == 3
        return losses, jax.tree.leaves(nnx.state(model))

    result = train(fj.lift)
    assert result[0][2] < 0.9 * result[0][0]
    assert_close(result, train(lambda step: step))


def test_a_changed_flyte_that_is_not_returned_raises_and_nothing_changes(nnx):
    model = fj.encode_tree(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), "flyte24", lambda _, x: x.ndim == 2)
    step, model, optimizer = trainer(nnx, model)
    with pytest.raises(ValueError, match=r"flyte args\[0\]\.kernel\.value.*fj\.encode_like"):
        fj.lift(step)(model, optimizer)
    assert optimizer.step[...] == 0
    assert not model.bias[...].any()


def test_statistics_and_new_variables_reach_a_model_of_flytes(nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.linear, self.norm = (
                nnx.Linear(4, 4, rngs=nnx.Rngs(0)),
                nnx.BatchNorm(4, rngs=nnx.Rngs(0)),
            )

        def __call__(self, x):
            # A transformation stores every weight again, with the value that it had.
            y = nnx.jit(nnx.remat(lambda linear: linear(x)))(self.linear)
            self.hidden = nnx.Intermediate(y)
            return self.norm(y)

    model = fj.encode_tree(Model(), fj.flyte24, lambda _, x: x.ndim == 2)
    plain = fj.decode_tree(model)
    assert_close(fj.lift(model)(X), plain(X))
    assert model.linear.kernel.get_value().format == fj.flyte24
    assert model.norm.mean[...].any()
    assert_close(jax.tree.leaves(fj.decode_tree(model)), jax.tree.leaves(plain))


def test_a_shared_param_is_refused_with_a_remedy_that_works(nnx):
    with pytest.raises(ValueError, match=r"layers\[0\]\.kernel and .*nnx\.split"):
        fj.encode_tree(tied(nnx), fj.flyte24)

    step, model, optimizer = trainer(nnx, tied(nnx))
    graphdef, state = nnx.split((model, optimizer))

    def pure_step(state):
        model, optimizer = nnx.merge(graphdef, state)
        step(model, optimizer)
        return nnx.state((model, optimizer))

    update = jax.jit(lambda state, key: fj.encode_like(fj.lift(pure_step)(state), state, key))
    state = fj.encode_tree(state, fj.flyte24)
    for key in jax.random.split(jax.random.key(0), 3):
        state = update(state, key)
        step(model, optimizer)
    trained, _ = nnx.merge(graphdef, state)
    decoded = fj.decode_tree(trained)
    for tree in trained, decoded, fj.encode_like(decoded, trained, key):
        assert tree.layers[0].kernel is tree.layers[2].kernel
    assert_close(decoded.layers[2].kernel[...], model.layers[0].kernel[...], 1e-4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class Cache:
    keys: jax.Array
    length: int = dataclasses.field(metadata={"static": True})


def test_ordinary_containers_change_in_place():
    def function(state, cache, w):
        state["sums"].append(X @ w)
        state["count"] += 1
        state["a"], state["b"] = state["b"], state.pop("a")
        del state["old"]
        cache.keys, cache.length = cache.keys + 1, cache.length + 1

    w, a, b = weight(4, 3), weight(2), weight(3)
    sums, cache = [], Cache(jnp.zeros(2), 0)
    state = {"sums": sums, "count": 0, "a": a, "b": b, "old": X}
    fj.explain_lift(function, state, cache, w)
    assert (sums, cache.length) == ([], 0)
    assert fj.lift(function)(state, cache, w) is None
    assert state.keys() == {"sums", "count", "a", "b"}
    assert (state["sums"] is sums, state["count"], state["a"] is b, state["b"] is a) == (1, 1, 1, 1)
    assert_close(sums, [X @ fj.decode(w)])
    assert (cache.keys.tolist(), cache.length) == ([1, 1], 1)


def test_a_returned_flyte_keeps_its_old_value_for_the_caller():
    def double(state):
        state["params"] = jax.tree.map(lambda x: 2 * x, state["params"])
        return state

    w = weight(3)
    state = {"params": {"w": w, "x": jnp.ones(2)}}
    new = fj.lift(double)(state)
    assert state["params"]["w"] is w
    chex.assert_trees_all_equal(new["params"], {"w": 2 * fj.decode(w), "x": state["params"]["x"]})
    assert state["params"]["x"].tolist() == [2, 2]


def test_nothing_leaks():
    def step(state, x):
        def loss(w):
            y, _ = jax.lax.scan(lambda y, _: (jax.nn.relu(y @ w), None), x, length=2)
            return y.sum()

        state["calls"] = state["calls"] + 1
        return jax.grad(loss)(state["w"])

    state = {"w": weight(4, 4), "calls": jnp.zeros(())}
    expected = fj.lift(step)(state, X)
    with jax.checking_leaks():
        assert_close([fj.lift(step)(state, X), jax.jit(fj.lift(step))(state, X)], [expected] * 2)
        assert fj.explain_lift(step, state, X).products
    assert state["calls"] == 2


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize("wrap", [Box, lambda y: Box({"y": [y]}), lambda y: lambda: y])
def test_a_result_that_hides_a_tracer_raises(wrap):
    with pytest.raises(TypeError, match="not a pytree"):
        fj.lift(lambda w: wrap(X @ w))(weight(4, 3))


def test_other_results_pass_as_they_are():
    others = [Box(np.ones(2)), Box(jnp.ones(2)), "name", jax.nn.relu, jnp.tanh, jnp.float32]
    assert all(x is y for x, y in zip(fj.lift(lambda: others)(), others, strict=True))
