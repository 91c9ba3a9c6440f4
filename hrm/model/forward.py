"""The forward pass of one segment: the embeddings, the config's architecture, and the heads."""

from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from hrm.config import Config, Level
from hrm.model import layers, position_tables, weights
from hrm.model.architecture import Latents, Outputs, Params, architecture_of
from hrm.tiers.memory import MemoryTierManager, Plan
from hrm.tiers.workload import Workload


def workload(config: Config, batch_size: int) -> Workload:
    """Describes a segment on one device's batch, for `MemoryTierManager.plan`."""
    return Workload(
        rows=batch_size * config.positions,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        dtype=max(config.dtype("L"), config.dtype("H"), key=lambda dtype: dtype.itemsize),
        **architecture_of(config).counts(config)._asdict(),
        positions=config.positions if config.cudnn_attention or config.mlp_t else None,
        heads=config.num_heads,
        narrow_levels=tuple(name for name in get_args(Level) if config.dtype(name) == jnp.bfloat16),
        normed_mlp=config.normed_mlp,
        mixer_intermediate=config.mixer_size,
        local_mixing=config.local_mixing,
    )


def default_plan(config: Config, batch_size: int) -> Plan:
    """Returns the plan that puts both levels in the on-chip tier."""
    return MemoryTierManager().plan(workload(config, batch_size))


def apply(
    params: Params,
    config: Config,
    inputs: jax.Array,
    puzzle_identifiers: jax.Array,
    latents: Latents | None = None,
    plan: Plan | None = None,
) -> tuple[Latents, Outputs]:
    """Runs one segment, and returns the new latents and the heads' outputs.

    In the HRM, only the last update of each level has a derivative, and in the TRM the last cycle.

    Args:
      params: From `init`, `from_state_dict` or a checkpoint.
      config: The model. It is static under `jit`.
      inputs: Tokens, (batch, seq_len).
      puzzle_identifiers: The puzzles' identifiers, which choose their embeddings, (batch,).
      latents: What the previous segment returned, or None to start afresh.
      plan: The memory tier of each level. It is static. By default both are on chip.
    """
    check_shapes(config, inputs, puzzle_identifiers)
    check_params(params, config, puzzle_identifiers)
    x = embed(params, config, inputs, puzzle_identifiers)
    latents = latents or initial_latents(params, config, len(inputs))
    return segment(params, config, plan or default_plan(config, len(inputs)), latents, x)


def check_shapes(config: Config, inputs: jax.Array, puzzle_identifiers: jax.Array) -> None:
    """Raises unless these are integers, (batch, seq_len) and (batch,), on no Explicit axis."""
    if inputs.shape[1:] != (config.seq_len,) or puzzle_identifiers.shape != inputs.shape[:1]:
        raise ValueError(
            f"Got inputs of shape {inputs.shape} and puzzle_identifiers of shape "
            f"{puzzle_identifiers.shape}. Pass (batch, {config.seq_len}) and (batch,)."
        )
    for name, array in ("inputs", inputs), ("puzzle_identifiers", puzzle_identifiers):
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"Got {name} of type {array.dtype}. Pass integers.")
    if axis := jax.typeof(inputs).sharding.spec[0]:
        raise ValueError(
            f"Got inputs sharded over the Explicit mesh axis {axis!r}. Call the model inside "
            "jax.shard_map with check_vma=False, so that each device works on its own puzzles."
        )


def check_params(params: Params, config: Config, puzzle_identifiers: ArrayLike) -> None:
    """Raises ValueError if the weights are another model's, or an identifier may have no row.

    Such an identifier would give NaN. The values of traced identifiers are unknown, so they may be
    any that the config allows.
    """
    weights.check_names(params, config)
    if not config.puzzle_emb_ndim:
        return
    rows, allowed = len(params["puzzle_emb"]["weights"]), config.num_puzzle_identifiers
    is_traced = isinstance(puzzle_identifiers, jax.core.Tracer)
    ids = np.asarray([allowed - 1] if is_traced else puzzle_identifiers)
    known = rows * config.puzzle_emb_variants
    if len(strays := ids[(ids < -known) | (ids >= known)]):
        raise ValueError(
            f"The puzzle embedding has {rows} row{'s' * (rows != 1)}, and none for the identifier "
            f"{strays[0]}. The config has num_puzzle_identifiers={allowed}. Use the config and the "
            "identifiers that the weights were trained with."
        )


def initial_latents(params: Params, config: Config, batch_size: int) -> Latents:
    """Returns the states from which each of `batch_size` puzzles starts."""
    shape = batch_size, config.positions, config.hidden_size
    z_H, z_L = (
        params["H_init"].astype(config.dtype("H")),
        params["L_init"].astype(config.dtype("L")),
    )
    return Latents(jnp.broadcast_to(z_H, shape), jnp.broadcast_to(z_L, shape))


def puzzle_rows(params: Params, config: Config, puzzle_identifiers: jax.Array) -> jax.Array:
    """Returns the puzzles' embeddings, (batch, puzzle_emb_ndim).

    Training differentiates by these rows, so that no gradient has the size of the table.
    """
    if not config.puzzle_emb_ndim:
        return jnp.zeros((len(puzzle_identifiers), 0), jnp.float32)
    return jnp.take(params["puzzle_emb"]["weights"], row_of(config, puzzle_identifiers), axis=0)


def row_of(config: Config, puzzle_identifiers: jax.Array) -> jax.Array:
    """Returns the index of each identifier's row in the puzzle embedding."""
    return puzzle_identifiers // config.puzzle_emb_variants


def embed(
    params: Params,
    config: Config,
    inputs: jax.Array,
    puzzle_identifiers: jax.Array,
    rows: jax.Array | None = None,
) -> jax.Array:
    """Returns (batch, positions, hidden_size): the embeddings of the puzzles and of their tokens.

    `rows` stand in for those of `puzzle_rows`.
    """
    dtype, width = config.dtype("L"), config.hidden_size
    x = _look_up(params["embed_tokens"], config, inputs)
    if config.puzzle_emb_ndim:
        rows = puzzle_rows(params, config, puzzle_identifiers) if rows is None else rows
        if (variants := config.puzzle_emb_variants) > 1:
            one_hot = jax.nn.one_hot(puzzle_identifiers % variants, variants, dtype=dtype)
            table = params["embed_variant"]["embedding_weight"]
            rows += layers.multiply(one_hot, table).astype(rows.dtype)
        x += _spread(config, rows.astype(dtype))
    if config.position_tables:
        x += position_tables.embed(params, config)[None]
    if config.pos_encodings == "learned":
        x = 0.707106781 * (x + params["embed_pos"]["embedding_weight"].astype(dtype)[None])
    return width**0.5 * x


def segment(
    params: Params,
    config: Config,
    plan: Plan,
    latents: Latents,
    x: jax.Array,
    noise: jax.Array | None = None,
) -> tuple[Latents, Outputs]:
    """Returns what `apply` does, for the embedded puzzles `x`.

    `noise`, (batch, seq_len), replaces the answer that is fed back wherever it is not negative.
    """
    if config.answer_feedback:
        answer = _last_answer(params, config, latents.z_H, noise)
        x += config.hidden_size**0.5 * _look_up(params["embed_answer"], config, answer)
    latents = architecture_of(config).segment(params, config, plan, latents, x)
    return lax.stop_gradient(latents), _heads(params, config, latents.z_H)


def where_rows(mask: jax.Array, chosen: Any, others: Any) -> Any:
    """Returns the rows of `chosen` where `mask`, (batch,), is set, and else those of `others`.

    Both are trees of arrays whose first axis is the batch.
    """

    def where(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(mask, range(1, y.ndim)), x.astype(y.dtype), y)

    return jax.tree.map(where, chosen, others)


def _spread(config: Config, rows: jax.Array) -> jax.Array:
    """Cuts `rows` to the states' width. The pieces fill the prefix, or their sum every position."""
    pieces = jnp.pad(rows, [(0, 0), (0, -config.puzzle_emb_ndim % config.hidden_size)])
    pieces = pieces.reshape(len(rows), pieces.shape[1] // config.hidden_size, config.hidden_size)
    if config.puzzle_emb_broadcast:
        return pieces.sum(1, keepdims=True)
    # The tokens have zeros in the prefix. XLA fuses a sum with them, but not a concatenation.
    return jnp.pad(pieces, [(0, 0), (0, config.positions - pieces.shape[1]), (0, 0)])


def _look_up(table: Params, config: Config, tokens: jax.Array) -> jax.Array:
    """Returns (batch, positions, hidden_size), with zeros for the prefix and negative tokens."""
    # The gradient of a gather would be thousands of atomic sums into each of a few rows.
    one_hot = jax.nn.one_hot(tokens, config.vocab_size, dtype=config.dtype("L"))
    one_hot = jnp.pad(one_hot, [(0, 0), (config.prefix_len, 0), (0, 0)])
    return layers.multiply(one_hot, table["embedding_weight"])


def _last_answer(
    params: Params, config: Config, z_H: jax.Array, noise: jax.Array | None
) -> jax.Array:
    """Returns the tokens of the segment that made `z_H`, or -1 in a row that has had none.

    Reading them from the state again leaves the latents as all that a puzzle carries.
    """
    params, z_H = lax.stop_gradient((params, z_H))
    tokens = _heads(params, config, z_H).logits.argmax(-1).astype(jnp.int32)
    if noise is not None:
        tokens = jnp.where(noise < 0, tokens, noise)
    is_fresh = _rounded(z_H[:, 0]) == _rounded(params["H_init"])[None]
    return jnp.where(is_fresh.all(axis=1, keepdims=True), -1, tokens)


def _rounded(x: jax.Array) -> jax.Array:
    """Rounds to bfloat16's precision. XLA may drop the rounding of a cast, but not this one."""
    return lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)


def _heads(params: Params, config: Config, z_H: jax.Array) -> Outputs:
    logits = layers.linear(params["lm_head"], z_H)[:, config.prefix_len :]
    q = layers.linear(params["q_head"], z_H[:, 0]).astype(jnp.float32)
    q += params["q_head"]["bias"][None]
    return Outputs(logits.astype(jnp.float32), q[:, 0], q[:, 1])
