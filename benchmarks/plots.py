"""Redraws the figures of the kernels from the stored results.

python -m benchmarks.plots
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from benchmarks import report
from flyte_jax.internal import Case, atomic
from pallas_kernels.tiers import L2_BYTES, SMEM_BYTES

Results = Mapping[str, Any]

_NAMES = {
    "pack_a_pack_b": "Pack A, Pack B",
    "pack_a_kern_b": "Pack A, Kern B",
    "kern_a_pack_b": "Kern A, Pack B",
    "kern_a_kern_b": "Kern A, Kern B",
}

# The operands' type and the contender, with a label and its offset.
_POINTS = {
    ("float32", "XLA bfloat16"): ("bfloat16", (-8, -3)),
    ("float32", "XLA TF32"): ("TF32", (-8, -3)),
    ("float32", "XLA bf16x3"): ("bf16x3", (-8, -3)),
    ("float32", "XLA bf16x6"): ("bf16x6", (-8, -3)),
    ("float32", "XLA float32"): ("float32", (8, -3)),
    ("flyte56", "XLA float64"): ("float64", (8, -3)),
    ("float32", "fj.matmul, tensorfloat32"): ('"tensorfloat32"', (0, -14)),
    ("float32", "fj.matmul, fast"): ('"fast"', (8, 0)),
    ("float32", "fj.matmul"): ('"high"', (-8, -3)),
    ("flyte24", "fj.matmul"): ('"high", flyte24', (8, -3)),
    ("float32", "fj.matmul, highest"): ('"highest"', (8, -3)),
    **{(f"flyte{n}", "fj.matmul, fast"): (f'"fast", flyte{n}', (8, -3)) for n in (40, 48, 56)},
}


def sizes(results: Results) -> Figure:
    figure = _figure(results, "flyte24 @ flyte24, packing included", (8, 4.6))
    axes = figure.subplots()
    greys = iter([":", "-.", "--", (0, (6, 3))])
    for name in dict.fromkeys(row["contender"] for row in results["rows"]):
        rows = [(Case.parse(r["case"]), r) for r in results["rows"] if r["contender"] == name]
        points = [(case.m, case.flops / row["microseconds"] / 1e6) for case, row in rows]
        style: Any = {"marker": "o"} if name in _NAMES else {"color": "0.4", "ls": next(greys)}
        axes.plot(*zip(*points, strict=True), label=_NAMES.get(name, name), markersize=4, **style)
    axes.set(xscale="log", yscale="log", xlabel="M = K = N", ylabel="TFLOP/s, counting 2 M K N")
    _plain_ticks(axes.xaxis, [size for size, _ in points])
    _plain_ticks(axes.yaxis, [25, 50, 100, 200, 400, 800])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def blocks(results: Results) -> Figure:
    figure = _figure(results, "Throughput at 4096³, as % of the best of all", (13, 6.4))
    rows = [row for row in results["rows"] if "microseconds" in row]
    best = min(row["microseconds"] for row in rows)
    programs = sorted(
        {(row["strategy"], row["swap"]) for row in rows},
        key=lambda p: (list(_NAMES).index(p[0]), not p[1]),
    )

    def cell(row: report.Row) -> tuple[int, int]:
        if row["varies"] == "cache":
            return row["stages"], row["block_k"]
        return (row["block_n"], row["block_m"]) if row["swap"] else (row["block_m"], row["block_n"])

    labels = {
        "registers": ("tile rows (left operand)", "tile columns (right operand)"),
        "cache": ("stages", "K block"),
    }
    for varies, line in zip(
        labels, figure.subplots(2, len(programs), height_ratios=(2, 3)), strict=True
    ):
        family = [row for row in rows if row["varies"] == varies]
        ys, xs = (sorted(set(values)) for values in zip(*map(cell, family), strict=True))
        for (strategy, swap), axes in zip(programs, line, strict=True):
            own = [row for row in family if (row["strategy"], row["swap"]) == (strategy, swap)]
            _heat_map(axes, {cell(row): 100 * best / row["microseconds"] for row in own}, ys, xs)
            axes.set_xlabel(labels[varies][1])
            if varies == "registers":
                way = (" in registers" if swap else " via SMEM") * (strategy == "pack_a_kern_b")
                axes.set_title(_NAMES[strategy] + way, fontsize=10)
        line[0].set_ylabel(labels[varies][0])
    return figure


def formats(results: Results) -> Figure:
    figure = _figure(results, "4096³, against the exact product of float32 values", (7, 4.2))
    axes = figure.subplots()
    for row in results["rows"]:
        point, is_ours = (row["microseconds"], row["error"]), row["contender"].startswith("flyte")
        axes.plot(
            *point,
            "o" if is_ours else "s",
            color="C0" if is_ours else "0.6",
            markersize=6 if is_ours else 9,
        )
        offset = (8, -12) if is_ours else (8, 4)
        axes.annotate(
            row["contender"],
            point,
            offset,
            textcoords="offset points",
            color="C0" if is_ours else "0.3",
        )
    axes.set(xscale="log", yscale="log", xlabel="µs", ylabel="relative error")
    axes.set(xlim=(140, 5200), ylim=(5e-7, 6e-3))
    _plain_ticks(axes.xaxis, [200, 400, 800, 1600, 3200])
    axes.grid(alpha=0.3)
    return figure


def speed_and_error(results: Results) -> Figure:
    figure = _figure(results, "8192³, against the exact product of the stored values", (7.5, 5))
    axes = figure.subplots()
    for (kind, contender), (label, offset) in _POINTS.items():
        case = Case(8192, 8192, 8192, kind, kind)
        (row,) = (
            r for r in results["rows"] if (r["case"], r["contender"]) == (str(case), contender)
        )
        point = case.flops / row["microseconds"] / 1e6, row["error"]
        colour = "0.4" if contender.startswith("XLA") else "C0"
        axes.plot(*point, "s" if contender.startswith("XLA") else "o", color=colour)
        side = ("right", "center", "left")[np.sign(offset[0]) + 1]
        axes.annotate(label, point, offset, textcoords="offset points", color=colour, ha=side)
    axes.set(xscale="log", yscale="log", xlim=(42, 1000))
    axes.set(xlabel="TFLOP/s, counting 2 M K N", ylabel="relative error")
    _plain_ticks(axes.xaxis, [50, 100, 200, 400, 800])
    axes.grid(alpha=0.3)
    return figure


def tiers(results: Results) -> Figure:
    figure = _figure(results, "The tiers", (10, 4))
    largest = 1.5 * max(row["bytes"] for row in results["rows"])
    zones = ("SMEM", 2e4, SMEM_BYTES), ("L2", SMEM_BYTES, L2_BYTES), ("HBM", L2_BYTES, largest)
    measures = {"latency_ns": "ns for a dependent load", "gb_per_s": "GB/s read by all cores"}
    for axes, (key, label) in zip(figure.subplots(1, 2), measures.items(), strict=True):
        for memory, tier in ("SMEM", "L tier: SMEM"), ("global", "H tier: global memory"):
            points = [(r["bytes"], r[key]) for r in results["rows"] if r["memory"] == memory]
            axes.plot(*zip(*points, strict=True), "o-", label=tier, markersize=4)
        for shade, (name, start, stop) in zip(("0.97", "0.92", "0.86"), zones, strict=True):
            axes.axvspan(start, stop, color=shade, zorder=0)
            axes.text(
                np.sqrt(start * stop), 0.94, name, ha="center", transform=axes.get_xaxis_transform()
            )
        axes.set(xscale="log", xlim=(2e4, largest), xlabel="working set", ylabel=label)
        axes.set_ylim(0, 1.15 * max(row[key] for row in results["rows"]))
        _plain_ticks(
            axes.xaxis, [2**16, 2**20, 2**24, 2**28], ["64 KiB", "1 MiB", "16 MiB", "256 MiB"]
        )
    axes.legend(loc="center right", frameon=False)
    return figure


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = path.suffix.removeprefix(".")
    # Without a random salt and a date, the same results give the same bytes.
    settings = mpl.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"})
    with settings, atomic.open_file(path) as stream:
        figure.savefig(stream, format=kind, metadata={"Date": None} if kind == "svg" else None)


def _figure(results: Results, title: str, size: tuple[float, float]) -> Figure:
    figure = Figure(size, layout="constrained")
    figure.suptitle(f"{title} ({results['device']})", fontsize=11, parse_math=False)
    return figure


def _heat_map(
    axes: Any, cells: Mapping[tuple[int, int], float], ys: Sequence[int], xs: Sequence[int]
) -> None:
    """A blank cell does not fit on the chip."""
    grid = [[cells.get((y, x), np.nan) for x in xs] for y in ys]
    axes.pcolormesh(np.array(grid), vmin=20, vmax=100, cmap="viridis")
    for (y, x), value in cells.items():
        colour = "black" if value > 70 else "white"
        axes.text(
            xs.index(x) + 0.5,
            ys.index(y) + 0.5,
            f"{value:.0f}",
            ha="center",
            va="center",
            color=colour,
        )
    axes.set_xticks(np.arange(len(xs)) + 0.5, xs)
    axes.set_yticks(np.arange(len(ys)) + 0.5, ys)


def _plain_ticks(axis: Any, ticks: Sequence[int], labels: Sequence[str] | None = None) -> None:
    axis.set_ticks(ticks, labels or list(map(str, ticks)))
    axis.set_ticks([], minor=True)


# Each figure's name, with the results that it shows and the function that draws them.
FIGURES = {
    "speed_and_error": ("gemm_h200", speed_and_error),
    "study_sizes": ("study_sizes", sizes),
    "study_blocks": ("study_blocks", blocks),
    "study_formats": ("study_formats", formats),
    "tiers": ("tiers", tiers),
}


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv):
        for name, (source, draw) in FIGURES.items():
            results = json.loads((Path(flags.FLAGS.results) / f"{source}.json").read_bytes())
            save(draw(results), path := Path(flags.FLAGS.figures) / f"{name}.{flags.FLAGS.format}")
            print(path)


if __name__ == "__main__":
    flags.DEFINE_string("results", str(report.RESULTS), "Read the results in this folder.")
    flags.DEFINE_string(
        "figures", str(report.RESULTS.parents[1] / "docs/figures"), "Draw into this folder."
    )
    flags.DEFINE_enum("format", "svg", ["svg", "png"], "Draw pictures of this type.")
    app.run(main)
