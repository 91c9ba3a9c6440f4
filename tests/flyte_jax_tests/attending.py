"""What the tests of attention share: random inputs, and the float64 oracle with its gradients."""

import jax
import numpy as np

import flyte_jax as fj
from tests.products import operand


def inputs(batch=2, queries=70, keys=90, heads=2, key_heads=2, size=32, kinds=("float32",) * 2):
    """Returns the query, key and value by name, and their values in float64."""
    made = {
        "query": operand((batch, queries, heads, size), "float32"),
        "key": operand((batch, keys, key_heads, size), kinds[0], 1),
        "value": operand((batch, keys, key_heads, size), kinds[1], 2),
    }
    return ({name: pair[i] for name, pair in made.items()} for i in (0, 1))


def oracle(g, query, key, value, bias=None, mask=True, scale=None, is_causal=False):
    """Returns the result, and the gradients by name, given the result's cotangent `g`."""
    scale, group = scale or query.shape[-1] ** -0.5, query.shape[2] // key.shape[2]
    q, g = query.swapaxes(1, 2), np.float64(g).swapaxes(1, 2)
    k, v = (np.repeat(x, group, 2).swapaxes(1, 2) for x in (key, value))
    scores = scale * q @ k.mT + (0 if bias is None else bias)
    seen = mask & (np.tri(*scores.shape[2:], dtype=bool) | (not is_causal))
    scores = np.where(seen, scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    shares /= np.maximum(shares.sum(-1, keepdims=True), 1e-300)
    by_shares = g @ v.mT
    by_scores = shares * (by_shares - (shares * by_shares).sum(-1, keepdims=True))

    def by_key_head(x):
        return x.swapaxes(1, 2).reshape(*key.shape[:3], group, -1).sum(3)

    gradients = {
        "query": (scale * by_scores @ k).swapaxes(1, 2),
        "key": by_key_head(scale * by_scores.mT @ q),
        "value": by_key_head(shares.mT @ g),
    }
    if bias is not None:
        axes = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
        gradients["bias"] = by_scores.sum(axes, keepdims=True)
    return (shares @ v).swapaxes(1, 2), gradients


def with_gradients(g, arrays, **options):
    """Returns what the oracle does, by `fj.dot_product_attention`."""

    def loss(arrays):
        out = fj.dot_product_attention(**arrays, **options)
        return (out * g).sum(), out

    gradients, out = fj.grad(loss, has_aux=True)(arrays)
    return out, gradients


def ran_kernels(function, *args):
    return "flyte_attention" in str(jax.make_jaxpr(function)(*args))
