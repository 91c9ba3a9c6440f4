"""The learning curve of a metrics log."""

from collections.abc import Sequence
from pathlib import Path

from flyte_jax.internal import atomic
from hrm.checkpoints.run_folder import Record

_ACCURACIES = {
    "exact_accuracy": ("training, at the halt", "-"),
    "valid/weights/exact_accuracy": ("validation, weights", "o-"),
    "valid/average/exact_accuracy": ("validation, moving average", "s-"),
}


def draw(records: Sequence[Record], path: Path) -> None:
    """Plots loss and exact accuracy by step. Raises ModuleNotFoundError without matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    def series(name: str) -> tuple[list[int], list[float]]:
        having = [record for record in records if name in record]
        return [record["step"] for record in having], [record[name] for record in having]

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(*series("lm_loss"))
    left.set(xlabel="step", title="Token loss")
    for name, (label, style) in _ACCURACIES.items():
        steps, values = series(name)
        if steps:
            right.plot(steps, values, style, label=label, markersize=4)
    right.set(xlabel="step", title="Exact accuracy", ylim=(-0.02, 1.02))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    for axes in left, right:
        axes.grid(alpha=0.3)
    with atomic.open_file(path) as stream:
        figure.savefig(stream, format="png", dpi=120)
