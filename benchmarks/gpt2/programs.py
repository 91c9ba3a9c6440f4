"""The model as pure functions, each with the shapes of its arguments. The weights come first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.gpt2.model import GPT2, GPT2Config


class Program(NamedTuple):
    function: Callable[..., Any]
    shapes: tuple[Any, ...]
    donated: tuple[int, ...] = ()


def weight_shapes(config: GPT2Config) -> Any:
    return nnx.state(nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0))))


def forward(config: GPT2Config, sequences: int, length: int) -> Program:
    """`(weights, tokens)` to the logits of every position."""
    graph, weights = nnx.split(nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0))))

    def logits(weights: Any, tokens: jax.Array) -> jax.Array:
        return nnx.merge(graph, weights)(tokens)

    return Program(logits, (weights, _tokens(sequences, length)))


def one_token(config: GPT2Config, sequences: int, length: int) -> Program:
    """`(weights, counts, cache, tokens)` to `(logits, counts, cache)`.

    `cache` has room for `length` tokens and is updated in place. `counts` says how many it holds.
    """

    def build() -> GPT2:
        model = GPT2(config, nnx.Rngs(0))
        model.init_cache(sequences, length)
        return model

    parts = nnx.Param, nnx.PathContains("cache_index"), nnx.Cache
    graph, *shapes = nnx.split(nnx.eval_shape(build), *parts)

    def step(weights: Any, counts: Any, cache: Any, tokens: jax.Array) -> tuple[Any, ...]:
        model = nnx.merge(graph, weights, counts, cache)
        logits = model(tokens, decode=True)
        return logits[:, 0], *nnx.state(model, *parts)[1:]

    return Program(step, (*shapes, _tokens(sequences, 1)), donated=(2,))


def loss(config: GPT2Config) -> Callable[[Any, jax.Array], jax.Array]:
    """`(weights, tokens)` to the mean cross-entropy of each token's prediction of the next."""
    logits = forward(config, 1, 1).function

    def cross_entropy(weights: Any, tokens: jax.Array) -> jax.Array:
        predictions = logits(weights, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(predictions, tokens[:, 1:]).mean()

    return cross_entropy


def training_step(
    config: GPT2Config, optimizer: optax.GradientTransformation, sequences: int, length: int
) -> Program:
    """`((weights, optimizer's state), tokens)` to the next such pair and the loss.

    Each sequence has `length + 1` tokens: the model reads `length`, and predicts each one's next.
    """
    shapes, objective = weight_shapes(config), loss(config)

    def step(state: tuple[Any, Any], tokens: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
        weights, moments = state
        value, grads = jax.value_and_grad(objective)(weights, tokens)
        updates, moments = optimizer.update(grads, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    state = shapes, jax.eval_shape(optimizer.init, shapes)
    return Program(step, (state, _tokens(sequences, length + 1)))


def _tokens(sequences: int, length: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((sequences, length), jnp.int32)
