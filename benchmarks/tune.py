"""`flyte-jax tune` for this project's suites, which can also write the GPU's table of configs.

python -m benchmarks.tune --cases=512x4096x11008:bfloat16@flyte24.T --seconds=60
python -m benchmarks.tune --cases=table --write_table
"""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import app, flags

from benchmarks import report, suites
from flyte_jax.internal import (
    WORKERS,
    Result,
    Trial,
    atomic,
    device_for,
    rankings,
    search_order,
    summary,
    sweep,
)
from pallas_kernels.gemm.hopper import tuning


def write_table(path: Path, results: Mapping[Trial, Result]) -> None:
    """Enters the fastest config of each case in each scheme, and keeps the other entries."""
    table = json.loads(path.read_bytes()) if path.exists() else {}
    for case, ranked in rankings(results).items():
        for _, config in reversed(ranked):  # A faster config replaces a slower one.
            key = tuning.table_key(case.problem, case.schedule(config).scheme)
            table[key] = json.loads(config.to_json())
    lines = (f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))
    atomic.write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def main(argv: Sequence[str]) -> None:
    options = flags.FLAGS
    with report.one_line_errors(argv, options.out):
        cases = suites.parse(options.cases or ["table"])
        gpu = device_for(cases)
        results = sweep(
            search_order(cases, gpu), Path(options.log), options.seconds, options.workers
        )
        rows = [summary(case, results, gpu) for case in cases]
        report.publish(rows, options.out)
        if ratios := [row["heuristic_ratio"] for row in rows if row.get("heuristic_ratio")]:
            print(f"The heuristic takes {statistics.geometric_mean(ratios):.3f} times as long.")
        if options.write_table:
            write_table(tuning.table_path(gpu), results)


if __name__ == "__main__":
    flags.DEFINE_list("cases", None, suites.CASES_HELP)
    flags.DEFINE_float("seconds", 600, "Start no trial after this many seconds.", lower_bound=0)
    flags.DEFINE_integer("workers", WORKERS, "Compile in this many processes.", lower_bound=1)
    flags.DEFINE_string("log", "build/sweep.jsonl", "Log every trial here, and go on from it.")
    flags.DEFINE_string("out", None, "Write the winners to this JSON file.")
    flags.DEFINE_bool("write_table", False, "Make the winners the defaults for this GPU.")
    app.run(main)
