"""`fj.matmul` beside XLA's products of the same values: compiled, checked, then timed in turns."""

import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import report
from flyte_jax.internal import (
    Case,
    CompiledCall,
    Contender,
    Operand,
    checked_error,
    dot,
    exact_product,
    float32_products,
    measure_kernels,
    ours,
    store,
    values,
)

Field = Callable[[Case], Mapping[str, Contender]]  # The first contender is the one compared with.

_BF16X6 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6


@functools.cache
def contenders(case: Case) -> dict[str, Contender]:
    def decode_then(precision: Any) -> Callable[[Any, Any], jax.Array]:
        return lambda a, b: dot(case, precision)(values(a), values(b))

    def narrow(x: Operand) -> jax.Array:
        return x.astype(jnp.bfloat16)

    def at(*precisions: str) -> dict[str, Contender]:
        return {f"fj.matmul, {precision}": ours(case.at(precision)) for precision in precisions}

    field = {"fj.matmul": ours(case)}
    if case.is_wide or jax.default_backend() == "cpu":  # Its bfloat16 presets are float32 inside.
        name, tolerance = ("float64", 1e-13) if case.is_wide else ("float32", 1e-5)
        return (
            field
            | at("fast")
            | {
                f"XLA {name}": Contender(dot(case, "highest"), tolerance, values),
                "decode, then dot": Contender(decode_then("highest"), tolerance),
            }
        )
    field |= at("tensorfloat32", "highest") | float32_products(case, tensor_cores=True)
    if case.is_complex:
        return field
    field["XLA bfloat16"] = Contender(dot(case, "default"), 2e-2, narrow)
    if case.flops >= 2 * 2048**3:
        field |= at("fast")
    if case.explain().fallback:  # A named strategy rules out the guard.
        field["fj.matmul, bfloat16 passes"] = ours(case, strategy="pack_a_pack_b")
    if case.flops >= 2 * 8192**3:
        field["XLA bf16x6"] = Contender(dot(case, _BF16X6), 2e-4, values)
        # These are what the GPUs without kernels run.
        field["fj.matmul in XLA"] = ours(case, implementation="xla")
        field["fj.matmul in XLA, fast"] = ours(case.at("fast"), implementation="xla")
    return field


def led_by(implementation: str) -> Field:
    """Returns the usual contenders, after `fj.matmul` with that `implementation`."""

    @functools.cache
    def field(case: Case) -> dict[str, Contender]:
        named = ours(case, implementation=implementation)
        return {f"fj.matmul, {implementation}": named} | contenders(case)

    return field


def compile_all(cases: Sequence[Case], field: Field = contenders) -> None:
    """Compiles ahead and in parallel, because XLA tunes each of its products for seconds."""
    jobs: list[Any] = [(_compile_helpers, case, field) for case in dict.fromkeys(cases)]
    jobs += [(_compile, case, entry) for _, case, _ in jobs for entry in field(case).values()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(operator.call, *zip(*jobs, strict=True)))


def compare(
    case: Case, field: Field = contenders, weight: jax.Array | None = None
) -> Iterator[report.Row]:
    """Checks and times each contender, on random operands or with `weight` as B."""
    entries, (random_operands, prepare, sample_result) = field(case), _compile_helpers(case, field)
    with jax.enable_x64(case.is_wide):
        a, b = random_operands()
        sample, kept = prepare(a, b if weight is None else store(weight, case.b))
        exact = exact_product(*sample)
        calls = {
            name: CompiledCall(_compile(case, entry), kept[name]) for name, entry in entries.items()
        }
        errors = {
            name: checked_error(
                sample_result(call()), exact, entries[name].tolerance, f"{name} on {case}"
            )
            for name, call in calls.items()
        }
        times = measure_kernels(calls)
    for name, call in calls.items():
        memory: Any = call.function.memory_analysis()
        yield {
            "case": str(case),
            "contender": name,
            "microseconds": times[name],
            "ratio": times[name] / next(iter(times.values())),
            "error": errors[name],
            "operand_bytes": sum(x.nbytes for x in call.args),
            "temporary_bytes": memory.temp_size_in_bytes,
            "implementation": entries[name].implementation,
        }


@functools.cache
def _compile(case: Case, contender: Contender) -> jax.stages.Compiled:
    with jax.enable_x64(case.is_wide):
        kept = jax.eval_shape(lambda: [contender.keep(x) for x in case.random_operands()])
        return jax.jit(contender.multiply).lower(*kept).compile()


@functools.cache
def _compile_helpers(case: Case, field: Field) -> list[jax.stages.Compiled]:
    def prepare(a: Operand, b: Operand) -> Any:
        kept = {name: (entry.keep(a), entry.keep(b)) for name, entry in entries.items()}
        return case.sample_operands(a, b), kept

    entries = field(case)
    with jax.enable_x64(case.is_wide):
        return [
            jax.jit(case.random_operands).lower().compile(),
            jax.jit(prepare).lower(*jax.eval_shape(case.random_operands)).compile(),
            jax.jit(case.sample_result).lower(case.result_type).compile(),
        ]
