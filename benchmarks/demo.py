"""The main job from end to end: encode a weight, multiply by it under `jit`, and compare."""

from collections.abc import Sequence

import jax
from absl import app

import flyte_jax as fj
from benchmarks import report
from benchmarks.compare import compare, compile_all
from flyte_jax.internal import Case


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv):
        weight = jax.random.normal(jax.random.key(0), (4096, 4096))
        w = fj.encode(weight, fj.flyte24)
        worst = abs(fj.decode(w) - weight) / abs(weight)
        print(f"A 4096 × 4096 flyte24 takes {w.nbytes:,} bytes, and a float32 {weight.nbytes:,}.")
        print(f"No value has changed by more than {worst.max():.1e} of itself.")
        print(fj.explain(weight[:16], w).reason)
        print()

        size = 4096 if jax.default_backend() == "gpu" else 512
        cases = [Case(16, 4096, 4096, "float32"), Case(size, 4096, 4096)]
        compile_all(cases)
        report.publish([row for case in cases for row in compare(case)], None)
        print("\nA ratio is the contender's time over that of fj.matmul.")


if __name__ == "__main__":
    app.run(main)
