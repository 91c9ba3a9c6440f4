"""`flyte-jax tune`: prints the fastest config of each product on this GPU."""

from collections.abc import Sequence
from pathlib import Path

from flyte_jax._measure import search
from flyte_jax._measure.cases import Case
from flyte_jax._measure.sweep import WORKERS, sweep


def tune(names: Sequence[str], log: str, seconds: float, workers: int | None) -> None:
    """Prints two lines for each product: its time, and its config as JSON."""
    if not seconds >= 0:
        raise ValueError(f"Got --seconds={seconds:g}. Use 0 or more.")
    if workers is not None and workers < 1:
        raise ValueError(f"Got --workers={workers}. Use 1 or more.")
    cases = list(dict.fromkeys(map(Case.parse, names)))
    gpu = search.device_for(cases)
    results = sweep(search.search_order(cases, gpu), Path(log), seconds, workers or WORKERS)
    rows = [search.summary(case, results, gpu) for case in cases]
    for row in (row for row in rows if "config" in row):
        line = "{case}: {microseconds:,.1f} microseconds, best of {tried} tried ({failed} failed)."
        if row["heuristic_ratio"]:
            line += " The heuristic's takes {heuristic_ratio:.2f} times as long."
        print(line.format(**row), row["config"], sep="\n")
    if missing := [row["case"] for row in rows if "config" not in row]:
        raise ValueError(
            f"No config of {', '.join(missing)} has run and passed its check. Run this again to go "
            f"on, with more --seconds. {log} has the reason for each failure."
        )
