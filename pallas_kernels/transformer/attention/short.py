"""Attention and its gradient for short heads, each of which is read once and lies in SMEM whole.

The consumers of a team each prepare a tile in place, meet, and then take all keys in one product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import launch
from pallas_kernels.gpu.ring import Ref, store_unoptimized
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.hopper.exchange import WarpgroupExchange
from pallas_kernels.hopper.tiles import COLUMNS, ROWS, load_vector, spread, zeros
from pallas_kernels.transformer.attention import copies, tiles
from pallas_kernels.transformer.attention.copies import Head, Heads
from pallas_kernels.transformer.attention.schedule import ShortSchedule, ShortScratch
from pallas_kernels.transformer.attention.tiles import QUERY_SCALE, Preparation


class _Tile(NamedTuple):
    """One consumer's 64 rows of a head, with all that it needs to load and store them."""

    schedule: ShortSchedule
    scratch: ShortScratch
    consumer: jax.Array
    wave: jax.Array
    head: Head

    @property
    def position(self) -> jax.Array:
        return launch.divide(self.consumer, self.schedule.tiles)[1] * WGMMA_ROWS

    def prepare(self, which: int, preparation: Preparation) -> tuple[list[Ref], jax.Array | None]:
        """Prepares these rows of one block in place. Returns the stage, and what `apply` adds."""
        angles = preparation.load_angles(self.position)
        blocks = [block.at[0] for block in self.scratch.ring.wait(self.wave)]
        rows, inverse = preparation.apply(self.load(blocks[which]), angles)
        if preparation.changes_rows:
            self.of(blocks[which])[...] = rows
        self.scratch.prepared_ring.commit(self.wave)
        return blocks, inverse

    def meet(self) -> None:
        """Waits until the whole team has prepared its rows."""
        self.scratch.prepared_ring.wait(self.wave)

    def of(self, block: Ref) -> Ref:
        return block.at[pl.ds(self.position, WGMMA_ROWS)]

    def load(self, block: Ref) -> jax.Array:
        return tiles.load_tile(block, self.position)

    def store(self, out: Heads, tile: jax.Array) -> None:
        self.head.store(out, self.position, tile, self.scratch.staging, self.consumer)

    def release(self) -> None:
        self.scratch.ring.release(self.wave)


def forward(
    schedule: ShortSchedule,
    eps: float | None,
    inputs: Sequence[Ref],
    outs: Sequence[Ref],
    scratch: ShortScratch,
) -> None:
    """From the packed QKV and the RoPE table, makes the output and each row's offset."""
    qkv, table = inputs
    mix = functools.partial(_mix, Preparation(eps, table), Heads(outs[0]), outs[1])
    _run(schedule, copies.split(qkv), [mix], scratch)


def backward(
    schedule: ShortSchedule,
    eps: float | None,
    inputs: Sequence[Ref],
    outs: Sequence[Ref],
    scratch: ShortScratch,
) -> None:
    """Makes the packed gradient. Rows come as queries and as keys, so no sum is shared."""
    qkv, table, g, offsets = inputs
    dq, dk, dv = copies.split(outs[0])
    roles = [
        functools.partial(_by_queries, Preparation(eps, table, QUERY_SCALE), offsets, dq),
        functools.partial(_by_keys, Preparation(eps, table), offsets, dk, dv),
    ]
    _run(schedule, [*copies.split(qkv), Heads(g)], roles, scratch)


def _run(
    schedule: ShortSchedule,
    sources: Sequence[Heads],
    roles: Sequence[Callable[[_Tile], None]],
    scratch: ShortScratch,
) -> None:
    """Loads each head of `sources`, and has a consumer play each of `roles` on each tile of it."""
    heads = copies.count_heads(sources[0].array)
    items = sources[0].array.shape[0] * heads
    waves = launch.count_waves(items)

    def head_in(wave: jax.Array) -> Head:
        return Head(*launch.divide(launch.tile_index(items, wave, backwards=True), heads))

    def produce() -> None:
        @pl.loop(0, waves)
        def _(wave: jax.Array) -> None:
            # jax 0.12 refuses a static slice that reaches beyond the edge.
            first = 0 * wave if jax.__version_info__ >= (0, 12) else 0
            head_in(wave).fetch(scratch.ring, wave, sources, schedule.blocks, first)

        scratch.ring.drain(waves)

    def consume(consumer: jax.Array) -> None:
        team, member = launch.divide(consumer, schedule.team_size)

        def play(role: Callable[[_Tile], None]) -> None:
            @pl.loop(team, waves, step=schedule.teams)
            def _(wave: jax.Array) -> None:
                role(_Tile(schedule, scratch, consumer, wave, head_in(wave)))

        role = launch.divide(member, schedule.tiles)[0]
        lax.switch(role, [functools.partial(play, each) for each in roles])
        plgpu.wait_smem_to_gmem(0)

    launch.specialise(schedule.consumers, consume, [produce], schedule.registers)


def _mix(keys: Preparation, out: Heads, offsets: Ref, tile: _Tile) -> None:
    positions, angles = tile.schedule.positions, keys.load_angles(tile.position)
    (q, k, v), _ = tile.prepare(1, keys)
    queries, _ = keys._replace(scale=QUERY_SCALE).apply(tile.load(q), angles)
    tile.meet()
    columns, shift = tiles.count_columns(positions), None
    scores = tiles.mask(tiles.scores(queries, k, zeros(columns)), positions)
    if keys.eps is None:  # Normed rows have scores within ±12, which need no shift.
        shift = scores.max(axis=1)
        scores -= spread(shift, columns)
    shares = jnp.exp2(scores)
    total, mixed = shares.sum(axis=1), tiles.mix(shares, v)
    tile.store(out, mixed * spread(1 / total))
    tile.release()  # The store's fence orders the queries' loads before TMA refills the stage.
    offset = -jnp.log2(total) if shift is None else -jnp.log2(total) - shift
    store_unoptimized(tile.head.per_row(offsets, tile.position), offset)


def _by_queries(queries: Preparation, offsets: Ref, dq: Heads, tile: _Tile) -> None:
    exchange = WarpgroupExchange(*tile.scratch.exchange)
    positions = tile.schedule.positions
    by_row = functools.partial(spread, columns=tiles.count_columns(positions))
    offset = load_vector(tile.head.per_row(offsets, tile.position), ROWS)
    (q, k, v, g), inverse = tile.prepare(0, queries)
    tile.meet()
    scores = tiles.mask(tiles.scores(tile.of(q), k, by_row(offset)), positions)
    shares = jnp.exp2(scores).astype(jnp.bfloat16)
    centre = -(tiles.mix(shares, v) * tile.load(g).astype(jnp.float32)).sum(axis=1)
    exchange.post(tile.wave, tile.position, centre)
    by_scores = shares * tiles.scores(tile.of(g), v, by_row(centre)).astype(jnp.bfloat16)
    tile.store(dq, queries.pull_back(tiles.mix(by_scores, k), tile.load(q), inverse, tile.position))
    tile.release()


def _by_keys(keys: Preparation, offsets: Ref, dk: Heads, dv: Heads, tile: _Tile) -> None:
    """Everything is transposed here: the scores have a row for each key."""
    exchange = WarpgroupExchange(*tile.scratch.exchange)
    columns = tiles.count_columns(tile.schedule.positions)
    by_column = functools.partial(spread, columns=columns, axis=COLUMNS)
    offset = load_vector(tile.head.per_row(offsets, 0, columns), COLUMNS)
    (q, k, v, g), inverse = tile.prepare(1, keys)
    tile.meet()
    scores = tiles.scores(tile.of(k), q, by_column(offset))
    shares = jnp.exp2(scores).astype(jnp.bfloat16)
    tile.store(dv, tiles.mix(shares, g))
    centre = load_vector(exchange.wait(tile.wave).at[pl.ds(0, columns)], COLUMNS)
    by_scores = shares * tiles.scores(tile.of(v), g, by_column(centre)).astype(jnp.bfloat16)
    tile.store(dk, keys.pull_back(tiles.mix(by_scores, q), tile.load(k), inverse, tile.position))
    tile.release()
