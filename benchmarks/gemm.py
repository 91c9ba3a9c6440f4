"""Times `fj.matmul` beside XLA's products of the same values.

python -m benchmarks.gemm --cases=4096x4096x4096,16x8192x8192:float32@flyte24.T
python -m benchmarks.gemm --cases=few_rows --implementation=mosaic_gpu_mma
python -m benchmarks.gemm --weights=model.safetensors --tensors='h.0.*' --rows=16,1024
"""

import sys
from collections.abc import Sequence

import jax
from absl import app, flags

from benchmarks import report, suites, weights
from benchmarks.compare import compare, compile_all, contenders, led_by
from flyte_jax.internal import Case

_CASES = flags.DEFINE_list("cases", None, suites.CASES_HELP)
_WEIGHTS = flags.DEFINE_string("weights", None, "Multiply by this safetensors file's matrices.")
_TENSORS = flags.DEFINE_string("tensors", "*", "Take the --weights that match this shell pattern.")
_ROWS = flags.DEFINE_list("rows", "16,1024", "Multiply the --weights by this many rows.")
_IMPLEMENTATION = flags.DEFINE_string("implementation", None, "Time this one too, and first.")
_OUT = flags.DEFINE_string("out", None, "Write the results to this JSON file.")


def _jobs() -> list[tuple[Case, str | None]]:
    if _WEIGHTS.value is None:
        default = "gpu" if jax.default_backend() == "gpu" else "cpu"
        return [(case, None) for case in suites.parse(_CASES.value or [default])]
    if _CASES.value:
        raise ValueError("Got both --cases and --weights. Give one.")
    return [
        (Case.parse(f"{m.strip()}x{k}x{n}:float32@flyte24{order}"), name)
        for name, (rows, columns) in weights.matrix_shapes(_WEIGHTS.value, _TENSORS.value).items()
        for k, n, order in ((rows, columns, ""), (columns, rows, ".T"))
        for m in _ROWS.value
    ]


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv, _OUT.value):
        jobs = _jobs()
        print(f"Compiling {len(jobs)} products for {report.machine()['device']}.", file=sys.stderr)
        field = contenders if _IMPLEMENTATION.value is None else led_by(_IMPLEMENTATION.value)
        compile_all([case for case, _ in jobs], field)
        rows: list[report.Row] = []
        for case, tensor in jobs:
            if tensor is None:
                rows += compare(case, field)
            else:
                weight = weights.read(str(_WEIGHTS.value), tensor)
                rows += ({"tensor": tensor, **row} for row in compare(case, field, weight))
        report.publish(rows, _OUT.value)


if __name__ == "__main__":
    app.run(main)
