"""The speed of a lifted training step, and the loss of a run on compressed weights and moments."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import flyte_jax as fj
from benchmarks import report, timing
from benchmarks.gpt2 import contenders, programs, weights
from benchmarks.gpt2.contenders import HIGHEST, at_precision, checked_error
from benchmarks.gpt2.model import GPT2Config

TF32, COMPRESSED = "float32, TF32", "flyte24, flyte16 moments, lifted"
LIFTED, LIFTED_FAST = "float32, lifted", "float32, lifted fast"
LIFTED_TF32, LIFTED_HIGHEST = "float32, lifted tensorfloat32", "float32, lifted under highest"
FUSED = "float32, lifted, fused attention"

# Errors of the gradient that show a contender to be broken.
_TOLERANCES = {
    HIGHEST: 1e-4,
    LIFTED_HIGHEST: 1e-4,
    LIFTED: 1e-3,
    LIFTED_FAST: 1e-3,
    FUSED: 1e-3,
    TF32: 1e-2,
    LIFTED_TF32: 1e-2,
}
_RATE, _B1, _DECAY = 5e-4, 0.9, 0.1
_HELD_OUT_BATCHES = 8


def step_contenders(config: GPT2Config, sequences: int, length: int) -> dict[str, programs.Program]:
    program = programs.training_step(config, _adamw(_RATE), sequences, length)
    fused_config = dataclasses.replace(config, attention_fn=fj.dot_product_attention)
    fused = programs.training_step(fused_config, _adamw(_RATE), sequences, length)

    def lifted(precision: Any, program: programs.Program = program) -> programs.Program:
        return program._replace(function=fj.lift(program.function, precision))

    return {
        HIGHEST: at_precision(program, "highest"),
        TF32: program,
        LIFTED_HIGHEST: at_precision(lifted("high"), "highest"),
        LIFTED: lifted("high"),
        FUSED: lifted("high", fused),
        LIFTED_FAST: lifted("fast"),
        LIFTED_TF32: lifted("tensorfloat32"),
    }


def one_step(config: GPT2Config, sequences: int, length: int) -> Iterator[report.Row]:
    """Times a whole AdamW step on plain float32 weights."""
    plain = weights.random_weights(config)
    rng = np.random.default_rng(0)
    tokens = jnp.asarray(rng.integers(config.vocabulary, size=(sequences, length + 1)), jnp.int32)
    steps = contenders.compile_all(step_contenders(config, sequences, length))
    exact = _exact_gradient(config, plain, tokens)
    state = plain, jax.jit(_adamw(_RATE).init)(plain)
    calls = {name: functools.partial(step, state, tokens) for name, step in steps.items()}

    def error(name: str) -> float:
        """After one step, Adam's first moment is the gradient times a constant."""
        (_, moments), _ = calls[name]()
        return checked_error(optax.tree.get(moments, "mu"), exact, _TOLERANCES[name], name)

    errors = {name: error(name) for name in calls}
    times, work = timing.measure(calls, rounds=3), f"a step on {sequences * length:,} tokens"
    for name, step in steps.items():
        yield {
            "work": work,
            "contender": name,
            "parameters": contenders.count(plain),
            "microseconds": times[name],
            "speedup": times[HIGHEST] / times[name],
            "speedup_on_tf32": times[TF32] / times[name],
            "gradient_error": errors[name],
            "peak_bytes": timing.peak_bytes(step),
        }
    for name in TF32, LIFTED_HIGHEST, LIFTED_TF32:
        yield from contenders.profile(work, name, calls[name])


def _exact_gradient(config: GPT2Config, plain: Any, tokens: jax.Array) -> Any:
    """Returns Adam's first moment after one step in float64, rounded to float32.

    It takes one sequence at a time, so that it fits where the float32 step does.
    """
    loss = programs.loss(dataclasses.replace(config, embedding_dtype="float64"))

    @functools.partial(jax.jit, donate_argnums=0)
    def add(total: Any, plain: Any, sequence: jax.Array) -> Any:
        wide = jax.tree.map(lambda x: x.astype(jnp.float64), plain)
        return jax.tree.map(jnp.add, total, jax.grad(loss)(wide, sequence[None]))

    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        total = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float64), plain)
        total = functools.reduce(lambda total, row: add(total, plain, row), tokens, total)
        return jax.tree.map(lambda x: (x * (1 - _B1) / len(tokens)).astype(jnp.float32), total)


def run_contenders(
    config: GPT2Config, optimizer: optax.GradientTransformation, sequences: int, length: int
) -> dict[str, programs.Program]:
    """Training steps that also take the step's number, from which rounding draws its bits."""
    step, (state, tokens), _ = programs.training_step(config, optimizer, sequences, length)
    number = jax.ShapeDtypeStruct((), jnp.int32)

    def compressed_step(state: Any, tokens: jax.Array, number: jax.Array) -> Any:
        new, loss = fj.lift(step)(state, tokens)
        return fj.encode_like(new, state, key=jax.random.fold_in(jax.random.key(0), number)), loss

    plain = programs.Program(lambda state, tokens, _: step(state, tokens), (state, tokens, number))
    shapes = jax.eval_shape(_compress, state), tokens, number
    return {
        HIGHEST: at_precision(plain, "highest"),
        COMPRESSED: programs.Program(compressed_step, shapes),
    }


def run(
    path: str, config: GPT2Config, sequences: int, length: int, steps: int
) -> Iterator[report.Row]:
    """Trains on the bytes of a file, twice, from the same weights and on the same batches.

    The losses are those of batches from the file's last tenth, on which it does not train.
    """
    text = np.frombuffer(Path(path).read_bytes(), np.uint8)
    if (held_out := len(text) // 10) <= length:
        raise ValueError(
            f"{path} has {len(text):,} bytes. Name a text of {10 * (length + 1):,} or more."
        )
    batches = _batches(text[:-held_out], steps, sequences, length)
    tests = _batches(text[-held_out:], _HELD_OUT_BATCHES, sequences, length)
    optimizer = _adamw(optax.warmup_cosine_decay_schedule(0, _RATE, steps // 10, steps))
    plain = weights.random_weights(config)
    start = plain, jax.jit(optimizer.init)(plain)
    compiled = contenders.compile_all(run_contenders(config, optimizer, sequences, length))

    def test_loss(step: jax.stages.Compiled, state: Any) -> float:
        return float(np.mean([step(state, tokens, np.int32(0))[1] for tokens in tests]))

    last = {}
    for name, state in (HIGHEST, start), (COMPRESSED, _compress(start)):
        first = test_loss(compiled[name], state)
        for number, tokens in enumerate(batches):
            state, _ = compiled[name](state, tokens, np.int32(number))
        last[name] = test_loss(compiled[name], state)
        if not last[name] < first:
            raise ArithmeticError(f"The loss of {name} went from {first} to {last[name]}.")
        yield {
            "work": f"{steps} AdamW steps",
            "contender": name,
            "parameters": contenders.count(plain),
            "bytes_per_parameter": contenders.nbytes(state) / contenders.count(plain),
            "first_loss": first,
            "last_loss": last[name],
            "fall": 1 - last[name] / first,
            "difference": last[name] / last[HIGHEST] - 1,
        }


def _adamw(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    return optax.adamw(rate, _B1, weight_decay=_DECAY)


@jax.jit
def _compress(state: tuple[Any, Any]) -> tuple[Any, Any]:
    return fj.encode_tree(state[0], fj.flyte24), fj.encode_tree(state[1], fj.flyte16)


def _batches(text: np.ndarray, count: int, sequences: int, length: int) -> np.ndarray:
    """Returns windows of `text` at random places: (count, sequences, length + 1)."""
    starts = np.random.default_rng(0).integers(len(text) - length, size=(count, sequences, 1))
    return text[starts + np.arange(length + 1)].astype(np.int32)
