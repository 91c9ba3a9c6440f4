"""A model's training step and inference segment in bfloat16, on each routing and in plain XLA.

The baseline is the same code with float32 master weights, XLA's products, norms and SwiGLU, and no
transfers. All contenders use cuDNN's attention where it applies.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

import flyte_jax as fj
import hrm
from benchmarks import report, timing
from flyte_jax.internal import checked_error
from hrm.model.architecture import Params
from hrm.tiers.memory import Plan
from hrm.training.act import Batch

_BASELINE = "plain XLA"
_TOLERANCE = 0.1  # Rounding to bfloat16 in other places costs about 1e-2 in the published model.

_apply = jax.jit(hrm.apply, static_argnames=("config", "plan"))


class PlanRunner:
    """One plan's compiled step and segment, and the state that each step hands on to the next."""

    def __init__(
        self, params: Params, config: hrm.Config, recipe: hrm.Recipe, plan: Plan, batch: Batch
    ) -> None:
        self.batch = batch
        self.state = jax.block_until_ready(hrm.init_training(config, recipe, params))
        start = time.perf_counter()
        self.program = hrm.train_step.lower(self.state, batch, config, recipe, plan).compile()
        jax.block_until_ready(self.step())
        self.first_step_seconds = time.perf_counter() - start

        puzzles = batch["inputs"], batch["puzzle_identifiers"]
        segment = _apply.lower(params, config, *puzzles, plan=plan).compile()
        self.segment = functools.partial(segment, params, *puzzles)
        # After one step, Adam's first moment and Muon's momentum are multiples of the gradient.
        moments = [optax.tree.get(self.state.optimizer, name) for name in ("m", "trace")]
        self.results = {
            "logits": _flat(self.segment()[1].logits),
            "gradient": _flat(moments),
        }

    def step(self) -> Any:
        self.state, sums = self.program(self.state, self.batch)
        return self.state, sums


def benchmark(
    config: hrm.Config, recipe: hrm.Recipe, routings: Sequence[Any], kernels: int
) -> tuple[list[report.Row], list[report.Row]]:
    """Returns a row for each contender, and rows for the longest `kernels` of each one's step."""
    config = dataclasses.replace(config, forward_dtype="bfloat16")
    contenders = _contenders(config, recipe, routings)
    errors = {name: _check(name, c, contenders[_BASELINE]) for name, c in contenders.items()}
    calls: dict[str, dict[str, Callable[[], Any]]] = {
        "step": {name: contender.step for name, contender in contenders.items()},
        "segment": {name: contender.segment for name, contender in contenders.items()},
    }
    times = {kind: timing.measure_queued(each) for kind, each in calls.items()}
    profiles = {
        kind: {name: timing.by_kernel(call) for name, call in each.items()}
        for kind, each in calls.items()
    }
    for kind, each in profiles.items():
        times[f"rested_{kind}"] = {name: sum(dict(parts).values()) for name, parts in each.items()}
    totals: list[report.Row] = [
        {
            "contender": name,
            "shape": f"{recipe.batch_size}x{config.positions}x{config.hidden_size}",
            **{f"{kind}_ms": each[name] / 1e3 for kind, each in times.items()},
            **{f"{kind}_speedup": times[kind][_BASELINE] / times[kind][name] for kind in calls},
            "peak_mib": timing.peak_bytes(contender.program) / 2**20,
            **({"first_step_s": contender.first_step_seconds} if name == routings[0] else {}),
            **errors[name],
        }
        for name, contender in contenders.items()
    ]
    return totals, [
        {"contender": name, "kernel": kernel, "kernel_ms": microseconds / 1e3}
        for name, profile in profiles["step"].items()
        for kernel, microseconds in profile[:kernels]
    ]


def _contenders(
    config: hrm.Config, recipe: hrm.Recipe, routings: Sequence[Any]
) -> dict[str, PlanRunner]:
    batch_size = recipe.batch_size
    planner = functools.partial(hrm.MemoryTierManager().plan, hrm.workload(config, batch_size))
    # XLA keeps its tuning for the life of a process, so only the first routing starts cold.
    plans = {routing: planner(routing) for routing in routings} | {_BASELINE: planner("L", "xla")}
    shape = 2, batch_size, config.seq_len
    inputs, labels = np.random.default_rng(0).integers(config.vocab_size, size=shape, dtype="int32")
    ids = np.zeros(batch_size, np.int32)
    batch = jax.device_put({"inputs": inputs, "labels": labels, "puzzle_identifiers": ids})

    flytes, contenders = _weights(config), {}
    for name, plan in tqdm(plans.items(), "Compiling", leave=False):
        jax.clear_caches()  # Or a later first step would reuse what an earlier one traced.
        is_plain = name == _BASELINE
        own = dataclasses.replace(recipe, weight_format="float32" if is_plain else "flyte24")
        params = fj.decode_tree(flytes) if is_plain else flytes
        contenders[name] = PlanRunner(params, config, own, plan, batch)
    return {name: contenders[name] for name in (_BASELINE, *routings)}


@functools.partial(jax.jit, static_argnums=0)
def _weights(config: hrm.Config) -> Params:
    """Returns fresh flytes. With one stack of blocks, output projections get a quarter of the size.

    At full size such a model's many passes are chaotic, and no two implementations would agree.
    """
    params = hrm.init(jax.random.key(0), config, "flyte24")

    def shrink(path: jax.tree_util.KeyPath, weight: jax.Array) -> jax.Array:
        is_output = any(name in jax.tree_util.keystr(path) for name in ("o_proj", "down_proj"))
        return weight / 4 if is_output and not config.H_layers else weight

    return fj.encode_like(jax.tree.map_with_path(shrink, fj.decode_tree(params)), params, None)


def _check(name: str, contender: PlanRunner, baseline: PlanRunner) -> dict[str, float]:
    return {
        f"{kind}_error": checked_error(x, baseline.results[kind], _TOLERANCE, f"The {name} {kind}")
        for kind, x in contender.results.items()
        if contender is not baseline
    }


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in jax.device_get(jax.tree.leaves(tree))], dtype=float)
