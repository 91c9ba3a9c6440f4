"""Stock linen, NNX and Equinox layers, and whole training steps, run unchanged on flytes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import flyte_jax as fj
from tests.flyte_jax_tests.lifting import assert_close, check, floats
from tests.nnx import import_nnx

pytestmark = pytest.mark.unoptimised

WIDTH, TOKENS = 8, np.array([[3, 1, 4], [1, 5, 9]])


@pytest.fixture(autouse=True)
def default_promotion():
    """The libraries broadcast their biases."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def random_flytes(build):
    """Returns what `build` does, with random flyte24 in every float array. Biases are not zero."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        hi = rng.normal(0, 0.3, leaf.shape).astype(jnp.bfloat16)
        return fj.FlyteArray(fj.flyte24, [hi, rng.integers(-127, 128, leaf.shape, np.int8)])

    return jax.tree.map(fill, eqx.filter_eval_shape(build))


def assert_matrices_are_not_decoded(report, but):
    """The weights whose names hold one of the words in `but` are read by something else."""
    decoded = [w.name for w in report.weights if w.decoded]
    assert [name for name in decoded if not any(word in name for word in but)] == [], report
    assert all(w.products for w in report.weights if not w.decoded), report


class Linen(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(10, WIDTH)
        x, cells = embed(tokens), (linen.LSTMCell, linen.OptimizedLSTMCell, linen.GRUCell)
        layers = [
            *(
                linen.Dense(WIDTH),
                linen.DenseGeneral((2, 4)),
                linen.Einsum((2, WIDTH, 4), "btd,hdk->bthk"),
            ),
            *(linen.MultiHeadDotProductAttention(2), linen.Conv(WIDTH, 2)),
            *(linen.LayerNorm(), linen.RMSNorm(), linen.GroupNorm(2)),
            *(linen.RNN(cell(WIDTH)) for cell in cells),
        ]
        return embed.attend(x), [layer(x) for layer in layers]


def test_linen_layers():
    params = random_flytes(lambda: Linen().init(jax.random.key(0), TOKENS))
    report = check(Linen().apply, params, TOKENS)
    assert_matrices_are_not_decoded(report, but=["bias", "scale", "Conv"])
    assert all("OptimizedLSTM" in w.name for w in report.weights if w.copied)


def test_nnx_layers():
    nnx = import_nnx()

    def build():
        given = {"rngs": nnx.Rngs(0)}
        return {
            "embed": nnx.Embed(10, WIDTH, **given),
            "dense": nnx.Linear(WIDTH, WIDTH, **given),
            "general": nnx.LinearGeneral(WIDTH, (2, 4), **given),
            "attention": nnx.MultiHeadAttention(2, WIDTH, decode=False, **given),
            "conv": nnx.Conv(WIDTH, WIDTH, 2, **given),
            "layer_norm": nnx.LayerNorm(WIDTH, **given),
            "rms_norm": nnx.RMSNorm(WIDTH, **given),
            "batch_norm": nnx.BatchNorm(WIDTH, use_running_average=True, **given),
            "lstm": nnx.LSTMCell(WIDTH, WIDTH, **given),
            "gru": nnx.GRUCell(WIDTH, WIDTH, **given),
        }

    def apply(layers, tokens):
        embed, lstm, gru = map(layers.pop, ("embed", "lstm", "gru"))
        x = embed(tokens)
        return embed.attend(x), lstm((x, x), x), gru(x, x), [f(x) for f in layers.values()]

    report = check(apply, random_flytes(build), TOKENS)
    assert_matrices_are_not_decoded(report, but=["bias", "norm", "conv"])
    assert not any(w.copied for w in report.weights)


def test_equinox_layers():
    def build():
        key = jax.random.key(0)
        return {
            "embed": eqx.nn.Embedding(10, WIDTH, key=key),
            "dense": eqx.nn.Linear(WIDTH, WIDTH, key=key),
            "attention": eqx.nn.MultiheadAttention(2, WIDTH, key=key),
            "conv": eqx.nn.Conv1d(WIDTH, WIDTH, 2, key=key),
            "layer_norm": eqx.nn.LayerNorm(WIDTH),
            "rms_norm": eqx.nn.RMSNorm(WIDTH),
            "lstm": eqx.nn.LSTMCell(WIDTH, WIDTH, key=key),
            "gru": eqx.nn.GRUCell(WIDTH, WIDTH, key=key),
        }

    def apply(f, tokens):
        def of_token(x):
            simple = [f[name](x) for name in ("dense", "layer_norm", "rms_norm")]
            return f["embed"].weight @ x, simple, f["lstm"](x, (x, x)), f["gru"](x, x)

        x = jax.vmap(f["embed"])(tokens)
        return jax.vmap(of_token)(x), f["attention"](x, x, x), f["conv"](x.T)

    layers = random_flytes(build)
    lifted = eqx.filter_jit(fj.lift(apply))
    with jax.default_matmul_precision("highest"):
        expected = eqx.filter_jit(apply)(fj.decode_tree(layers), TOKENS[0])
    assert_close(lifted(layers, TOKENS[0]), expected)
    report = fj.explain_lift(apply, layers, TOKENS[0])
    assert_matrices_are_not_decoded(report, but=["bias", "norm", "conv"])
    assert not any(w.copied for w in report.weights)


def test_a_module_is_a_function_that_holds_flytes():
    model = random_flytes(lambda: eqx.nn.MLP(WIDTH, 2, WIDTH, 1, key=jax.random.key(0)))
    x = floats(WIDTH)
    assert_close(fj.lift(model)(x), fj.decode_tree(model)(x))
    assert fj.explain_lift(model, x).products[0].weights == ("function.layers[0].weight",)


def test_a_module_that_is_returned_keeps_its_changes():
    nnx = import_nnx()
    norm, x = random_flytes(lambda: nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0))), floats(3, WIDTH)
    _, new = jax.jit(fj.lift(lambda norm: (nnx.jit(nnx.BatchNorm.__call__)(norm, x), norm)))(norm)
    assert_close(new.mean[...], 0.99 * fj.decode(norm.mean.get_value()) + 0.01 * x.mean(0))


@pytest.mark.slow
@pytest.mark.optimised
def test_a_linen_model_trains_on_flyte_weights_and_moments():
    model = linen.Sequential([linen.Embed(10, WIDTH), linen.gelu, linen.Dense(10)])
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-2))

    def train_step(state):
        def loss(params):
            logits = model.apply(params, TOKENS)
            return optax.softmax_cross_entropy_with_integer_labels(logits, 9 - TOKENS).mean()

        params, moments = state
        value, grads = jax.value_and_grad(loss)(params)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), value

    @jax.jit
    def step(state, key):
        new, loss = fj.lift(train_step)(state)
        return fj.encode_like(new, state, key=key), loss

    params = random_flytes(lambda: model.init(jax.random.key(0), TOKENS))
    state = first = params, fj.encode_tree(optimizer.init(fj.decode_tree(params)), fj.flyte16)
    plain, plain_step, losses = fj.decode_tree(state), jax.jit(train_step), []
    for key in jax.random.split(jax.random.key(1), 20):
        (state, loss), (plain, plain_loss) = step(state, key), plain_step(plain)
        losses.append((loss, plain_loss))

    np.testing.assert_allclose(*np.transpose(losses), rtol=0.02)
    assert losses[-1][0] < losses[0][0] / 2
    assert jax.tree.structure(state) == jax.tree.structure(first)
    assert [x.precision for x in fj.explain_lift(train_step, state).products] == ["high"] * 3


def test_an_nnx_training_step():
    nnx = import_nnx()

    def train_step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(x) ** 2))(model))
        return model, optimizer

    model = random_flytes(lambda: nnx.Linear(WIDTH, 4, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(fj.decode_tree(model), optax.adam(0.1), wrt=nnx.Param)
    state = model, fj.encode_tree(optimizer, fj.flyte16)
    assert len(check(train_step, *state, floats(3, WIDTH)).products) == 2
    new = jax.eval_shape(
        lambda s: fj.encode_like(fj.lift(train_step)(*s, floats(3, 8)), s, None), state
    )
    assert jax.tree.structure(new) == jax.tree.structure(state)
