"""Draws the results of `hrm_budget`: accuracy against training seconds and against the budget.

python -m benchmarks.hrm_budget_plot
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from benchmarks import plots, report


def read(path: Path) -> plots.Results:
    """Returns what `hrm_budget` wrote to `path`."""
    results = json.loads(path.read_bytes()) if path.exists() else {}
    match results:
        case {"rows": [{"model": _, "exact_percent": _}, *_]}:
            return results
    raise ValueError(f"{path} has no budgets. Write it with benchmarks.hrm_budget --out={path}.")


def draw(results: plots.Results) -> Figure:
    """A model has a colour, and a test set a style of line. A hollow point has several votes."""
    figure = Figure((10, 4.2), layout="constrained")
    figure.suptitle(f"Exact accuracy ({results['device']})", fontsize=11, parse_math=False)
    training, solving = figure.subplots(1, 2, sharey=True)
    curves = [row for row in results["rows"] if "training_seconds" in row]
    budgets = [row for row in results["rows"] if "blocks" in row]

    for number, model in enumerate(_values(results["rows"], "model")):
        style = {"color": f"C{number}", "marker": "o", "markersize": 4}
        if rows := [row for row in curves if row["model"] == model]:
            training.plot(*_points(rows, "training_seconds"), label=model, **style)
        lines = itertools.cycle(["-", "--", ":", "-."])
        for test_set, line in zip(_values(budgets, "test_set"), lines, strict=False):
            if rows := [r for r in budgets if (r["model"], r["test_set"]) == (model, test_set)]:
                solving.plot(
                    *_points(rows, "blocks"), ls=line, label=f"{model}, {test_set}", **style
                )
                voted = [row for row in rows if row["votes"] > 1]
                solving.plot(*_points(voted, "blocks"), ls="", markerfacecolor="white", **style)

    training.set(title="Validation, at the first halt", xlabel="seconds of training")
    training.set(xlim=(0, None), ylim=(-2, 102))
    training.yaxis.set_major_formatter(PercentFormatter())
    solving.set(title="Test, at the most confident segment", xscale="log")
    solving.set_xlabel("block evaluations a puzzle (hollow: with votes)")
    solving.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in training, solving:
        axes.grid(alpha=0.3)
    if curves:
        training.legend(loc="lower right", frameon=False)
    figure.legend(*solving.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _values(rows: Sequence[report.Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def _points(rows: Sequence[report.Row], key: str) -> tuple[list[float], list[float]]:
    rows = sorted(rows, key=lambda row: row[key])
    return [row[key] for row in rows], [row["exact_percent"] for row in rows]


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv):
        plots.save(draw(read(Path(flags.FLAGS.results))), path := Path(flags.FLAGS.figure))
        print(path)


if __name__ == "__main__":
    figure = report.RESULTS.parents[1] / "docs/figures/hrm_budget.svg"
    flags.DEFINE_string("results", str(report.RESULTS / "hrm_budget.json"), "Read this file.")
    flags.DEFINE_string("figure", str(figure), "Draw into this SVG or PNG file.")
    app.run(main)
