"""Compiles each product, timing that, and runs it once: the thing to start under a profiler.

python -m benchmarks.once --cases=4096x4096x4096 --strategies=pack_a_pack_b,kern_a_kern_b
"""

import functools
import itertools
import time
from collections.abc import Sequence

import jax
from absl import app, flags

from benchmarks import report, suites
from flyte_jax.internal import Case, checked_error, exact_product

_CASES = flags.DEFINE_list(
    "cases", "4096x4096x4096", "Run these products, named as for benchmarks.gemm."
)
_STRATEGIES = flags.DEFINE_list("strategies", "default", "Run each with these strategies.")
_OUT = flags.DEFINE_string("out", None, "Write the results to this JSON file.")


def compile_and_run(case: Case, strategy: str) -> report.Row:
    with jax.enable_x64(case.is_wide):
        operands = jax.block_until_ready(jax.jit(case.random_operands)())
        multiply = functools.partial(
            case.multiply, strategy=None if strategy == "default" else strategy
        )
        start = time.perf_counter()
        compiled = jax.jit(multiply).lower(*operands).compile()
        seconds = time.perf_counter() - start
        result = jax.jit(case.sample_result)(compiled(*operands))
        exact = exact_product(*jax.jit(case.sample_operands)(*operands))
    error = checked_error(result, exact, case.tolerance, str(case))
    return {"case": str(case), "strategy": strategy, "compile_seconds": seconds, "error": error}


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv, _OUT.value):
        jobs = itertools.product(suites.parse(_CASES.value), _STRATEGIES.value)
        report.publish(list(itertools.starmap(compile_and_run, jobs)), _OUT.value)


if __name__ == "__main__":
    app.run(main)
