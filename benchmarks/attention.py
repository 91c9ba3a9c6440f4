"""Times `fj.dot_product_attention` beside JAX's, on normal data.

python -m benchmarks.attention --cases=8x4096x16x64,8x4096x16x64:causal,16x8192x16x64:token

A case is batch x positions x heads x size, forward and backward. With `:token` it is one query
against a cache of that shape, forward.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import lax

import flyte_jax as fj
from benchmarks import report, timing
from flyte_jax.internal import checked_error

_USUAL = "8x4096x16x64,8x4096x16x64:causal,1024x128x8x64,1x65536x8x128,16x8192x16x64:token"
_CASES = flags.DEFINE_list("cases", _USUAL, "Run these, each as BxTxHxD[:causal|:token].")
_OUT = flags.DEFINE_string("out", None, "Write the results to this JSON file.")

_MOST_SCORES = 2**32  # JAX's attention stores them several times over.


class Contender(NamedTuple):
    attend: Callable[..., jax.Array]
    tolerance: float
    cache_format: fj.Format | None = None


class Case(NamedTuple):
    shape: tuple[int, ...]
    kind: str

    @classmethod
    def parse(cls, text: str) -> "Case":
        if not (match := re.fullmatch(r"((?:[1-9]\d*x){3}[1-9]\d*)(?::(causal|token))?", text)):
            raise ValueError(f"Got the case {text!r}. Write it like 8x4096x16x64:causal.")
        return cls(tuple(map(int, match[1].split("x"))), match[2] or "")

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + f":{self.kind}" * bool(self.kind)

    def contenders(self) -> dict[str, Contender]:
        """Returns them by name. The first is the baseline."""
        ours, tf32 = Contender(fj.dot_product_attention, 2e-5), _theirs("tensorfloat32", 2e-3)
        if self.kind == "token":
            narrow = ours._replace(cache_format=fj.flyte24)
            return {"jax.nn, TF32": tf32, "ours, float32": ours, "ours, flyte24": narrow}
        if math.prod(self.shape[:3]) * self.shape[1] > _MOST_SCORES:
            return {"ours": ours}
        return {"jax.nn, highest": _theirs("highest", 2e-5), "jax.nn, TF32": tf32, "ours": ours}

    def arguments(self, cache_format: fj.Format | None) -> list[Any]:
        """Returns the query, the key, the value, and the result's cotangent."""
        keys = jax.random.split(jax.random.key(0), 4)
        q, k, v, g = (jax.random.normal(key, self.shape) for key in keys)
        cache = fj.encode_tree([k, v], cache_format) if cache_format else [k, v]
        return [q[:, :1], *cache, g[:, :1]] if self.kind == "token" else [q, *cache, g]

    def run(self, attend: Callable[..., jax.Array], *arguments: Any) -> list[jax.Array]:
        """Returns the result and, unless it is one token's, the three gradients."""
        attend = functools.partial(attend, is_causal=self.kind == "causal")
        if self.kind == "token":
            return [attend(*arguments[:3])]
        out, pull_back = jax.vjp(attend, *arguments[:3])
        return [out, *pull_back(arguments[3])]


def _theirs(precision: str, tolerance: float) -> Contender:
    def attend(*arrays: jax.Array, is_causal: bool) -> jax.Array:
        with jax.default_matmul_precision(precision):
            return jax.nn.dot_product_attention(*arrays, is_causal=is_causal)

    return Contender(attend, tolerance)


def _one_head(q: jax.Array, k: jax.Array, v: jax.Array, is_causal: bool) -> jax.Array:
    """The definition, for (positions, size), and a few queries at a time."""

    def row(place: tuple[jax.Array, jax.Array]) -> jax.Array:
        is_hidden = is_causal & (jnp.arange(len(k)) > place[0])
        return jax.nn.softmax(jnp.where(is_hidden, -jnp.inf, k @ place[1] / q.shape[1] ** 0.5)) @ v

    return lax.map(jax.checkpoint(row), (jnp.arange(len(q)), q), batch_size=1024)


def compare(case: Case) -> Iterator[report.Row]:
    """Checks the last head of the last sequence against float64, and times the whole."""
    calls, facts = {}, {}
    for name, (attend, tolerance, cache_format) in case.contenders().items():
        args = jax.jit(case.arguments, static_argnums=0)(cache_format)
        program = jax.jit(functools.partial(case.run, attend)).lower(*args).compile()
        calls[name], results = functools.partial(program, *args), program(*args)
        head = [np.asarray(x[-1, :, -1], np.float64) for x in fj.decode_tree(args)]
        with jax.enable_x64(True):
            exact = jax.device_get(jax.jit(functools.partial(case.run, _one_head))(*head))
        pairs = zip(results, exact, strict=True)
        error = max(checked_error(x[-1, :, -1], y, tolerance, name) for x, y in pairs)
        plan: Any = program.memory_analysis()
        facts[name] = {"error": error, "temporary_bytes": plan.temp_size_in_bytes}
    times = timing.measure_queued(calls, calls=16 if case.kind == "token" else 2, rounds=3)
    for name, time in times.items():
        speedup = next(iter(times.values())) / time
        yield {
            "case": str(case),
            "contender": name,
            "microseconds": time,
            "speedup": speedup,
            **facts[name],
        }


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv, _OUT.value):
        cases = list(map(Case.parse, _CASES.value))
        report.publish([row for case in cases for row in compare(case)], _OUT.value)


if __name__ == "__main__":
    app.run(main)
