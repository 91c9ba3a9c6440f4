"""Times scientific programs, as they are and under `fj.lift`.

python -m benchmarks.science --cases=cholesky:16384,tinygp:16384 --profile
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from absl import app, flags

import flyte_jax as fj
from benchmarks import report, timing
from benchmarks.science import libraries, linear_algebra
from benchmarks.science.work import Work
from flyte_jax.internal import CompiledCall

PROGRAMS: dict[str, Callable[[int], Work]] = {
    "cholesky": linear_algebra.cholesky,
    "triangular_solve": linear_algebra.triangular_solve,
    "lu": linear_algebra.lu,
    "gram": linear_algebra.gram,
    "gram_float64": linear_algebra.gram_float64,
    "cg_float64": linear_algebra.cg_float64,
    "tinygp": libraries.tinygp,
    "dynamiqs": libraries.dynamiqs,
}
_USUAL = (
    "cholesky:16384,triangular_solve:16384,lu:32768,gram:8192,gram_float64:8192,cg_float64:16384"
)

_CASES = flags.DEFINE_list("cases", _USUAL, f"Run these, each as NAME:SIZE. Names: {[*PROGRAMS]}.")
_PROFILE = flags.DEFINE_bool("profile", False, "List the longest kernels of each lifted program.")
_OUT = flags.DEFINE_string("out", None, "Write the results to this JSON file.")


def parse(case: str) -> tuple[str, int]:
    name, _, size = case.strip().partition(":")
    if name not in PROGRAMS or not size.isdecimal() or int(size) < 2:
        raise ValueError(
            f"Got the case {case!r}. Write NAME:SIZE, with a name among {[*PROGRAMS]}."
        )
    return name, int(size)


def compiled(function: Callable[..., Any], args: Sequence[Any]) -> tuple[CompiledCall, float]:
    """Returns a call, and the seconds that tracing and compiling it took."""
    start = time.perf_counter()
    call = CompiledCall(jax.jit(function).lower(*args).compile(), args)
    return call, time.perf_counter() - start


def compare(name: str, size: int, profile: bool) -> Iterator[report.Row]:
    work, case = PROGRAMS[name](size), f"{name}:{size}"
    contenders = {
        "as it is": compiled(work.function, fj.decode_tree(work.args)),
        "lifted": compiled(fj.lift(work.function), work.args),
    }
    calls: dict[str, Any] = {contender: call for contender, (call, _) in contenders.items()}
    errors = {contender: work.error(call()) for contender, call in calls.items()}
    if not all(error <= work.tolerance for error in errors.values()):
        raise ArithmeticError(f"{case} has the errors {errors}, past {work.tolerance:.0e}.")
    slowest = max(timing.measure(calls, rounds=1).values())
    times = timing.measure(calls, rounds=3 if slowest > 1e5 else 7 if slowest > 5e3 else 51)
    for contender, (call, seconds) in contenders.items():
        plan: Any = call.function.memory_analysis()
        yield {
            "case": case,
            "contender": contender,
            "microseconds": times[contender],
            "speedup": times["as it is"] / times[contender],
            "error": errors[contender],
            "compile_seconds": seconds,
            "temporary_bytes": plan.temp_size_in_bytes,
        }
    for kernel, microseconds in timing.by_kernel(calls["lifted"])[:12] if profile else ():
        yield {"case": case, "contender": "lifted", "microseconds": microseconds, "kernel": kernel}


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv, _OUT.value):
        rows: list[report.Row] = []
        for name, size in list(map(parse, _CASES.value)):
            with jax.enable_x64(name.endswith("float64")):
                rows += compare(name, size, _PROFILE.value)
        report.publish(rows, _OUT.value)


if __name__ == "__main__":
    app.run(main)
