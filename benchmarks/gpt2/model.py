"""GPT-2 (Radford et al., 2019) in stock NNX layers. Nothing here knows of flytes."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx


@dataclasses.dataclass(frozen=True)
class GPT2Config:
    """The defaults are those of the public model of 124M parameters."""

    width: int = 768
    layers: int = 12
    heads: int = 12
    vocabulary: int = 50257
    positions: int = 1024
    epsilon: float = 1e-5
    embedding_dtype: str = "float32"  # The other layers compute in the type of their weights.
    attention_fn: Callable[..., jax.Array] = nnx.dot_product_attention


class GPT2Block(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        width = config.width
        self.attention_norm = _norm(config, rngs)
        self.attention = nnx.MultiHeadAttention(
            config.heads, width, attention_fn=config.attention_fn, keep_rngs=False, rngs=rngs
        )
        self.mlp_norm = _norm(config, rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, decode: bool) -> jax.Array:
        mask = None if decode else nnx.make_causal_mask(x[..., 0])
        x += self.attention(self.attention_norm(x), mask=mask, decode=decode)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT2(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        embed = functools.partial(nnx.Embed, dtype=config.embedding_dtype, rngs=rngs)
        self.tokens = embed(config.vocabulary, config.width)
        self.positions = embed(config.positions, config.width)
        self.blocks = nnx.List([GPT2Block(config, rngs) for _ in range(config.layers)])
        self.norm = _norm(config, rngs)

    def init_cache(self, sequences: int, length: int) -> None:
        """Gives every block room for the keys and values of `length` tokens of each sequence."""
        for block in self.blocks:
            block.attention.init_cache((sequences, length, self.tokens.features))

    def __call__(self, tokens: jax.Array, decode: bool = False) -> jax.Array:
        """Returns logits (sequences, length, vocabulary) for `tokens` (sequences, length).

        With `decode`, the length is 1: the tokens follow those in the cache, and join them.
        """
        cached = self.blocks[0].attention.cache_index
        start = cached[...] if decode and cached is not None else 0
        x = self.tokens(tokens) + self.positions(start + jnp.arange(tokens.shape[1])[None])
        for block in self.blocks:
            x = block(x, decode)
        return self.tokens.attend(self.norm(x))


def _norm(config: GPT2Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config.width, epsilon=config.epsilon, rngs=rngs)
