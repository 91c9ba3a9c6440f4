"""Builds a dataset: a task makes its contents, and the writer stores them."""

import dataclasses
import os
from collections.abc import Sequence

from flyte_jax.internal import atomic, printable
from hrm import tasks
from hrm.data import _writer
from hrm.data._directory import SPLITS
from hrm.tasks import _splitting
from hrm.tasks._contents import PathLike


def build(
    out: PathLike,
    *,
    task: str | None = None,
    input: PathLike | Sequence[PathLike] | None = None,
    test_input: PathLike | Sequence[PathLike] | None = None,
    generate: str | None = None,
    count: int | None = None,
    valid_count: int | None = None,
    test_count: int | None = None,
    augment: int = 0,
    samples: int = 0,
    seed: int = 0,
    check_unique: bool = False,
    overwrite: bool = False,
) -> str:
    """Writes a dataset to the folder `out`, and returns a summary to print.

    The arguments are the flags of `python -m hrm data`. `input` and `test_input` may be lists. A
    mistake in them or in a file raises ValueError, and a failure to write raises OSError. Either
    way, `out` is as it was.
    """
    inputs, test_inputs = _paths(input), _paths(test_input)
    name = _choose_task(task, next(iter(inputs), None), generate)
    request = tasks.BuildOptions(
        inputs=inputs,
        test_inputs=test_inputs,
        generate=generate,
        count=count,
        valid_count=valid_count,
        test_count=test_count,
        augment=augment,
        samples=samples,
        seed=seed,
    )
    _writer.check_target(out, overwrite)
    atomic.check_outside(out, inputs + test_inputs)
    chosen = tasks.find(name)
    if samples and not chosen.takes_samples:
        raise ValueError(f"--samples={samples} has no effect on the task {name}. Leave it out.")
    if check_unique:
        if not (chosen.unique_label and inputs + test_inputs):
            cause = "no file is read" if chosen.unique_label else f"the task {name} has no search"
            raise ValueError(f"--check_unique has no effect, because {cause}. Leave it out.")
        chosen = dataclasses.replace(chosen, label=chosen.unique_label, confirms=None)
    try:
        contents = chosen.make(request) if chosen.make else _splitting.make(chosen, request)
        groups = _writer.write(out, name, contents, overwrite)
    except MemoryError:
        flag = "--samples" if samples else "--augment"
        raise ValueError(
            f"Out of memory while building {out}, which is unchanged. Lower --count or {flag}, "
            "or use a part of the input."
        ) from None
    return summary(out, contents, groups)


def summary(out: PathLike, contents: tasks.Contents, groups: dict[str, int]) -> str:
    """Returns the lines that describe a new dataset, given the groups in each of its splits."""
    sizes = ", ".join(f"{groups.get(split, 0):,} {split}" for split in SPLITS)
    lines = f"Wrote {contents.kind.title} to {out}: {sizes}.", *contents.notes
    return "\n".join(map(printable, lines))


def _paths(paths: PathLike | Sequence[PathLike] | None) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(dict.fromkeys(paths or ()))


def _choose_task(task: str | None, input: PathLike | None, generate: str | None) -> str:
    """Returns the name of the task: the one given, the generator's, an .npz's, or else Sudoku."""
    names = tasks.built_in() if task is None else [task]
    owners = {generator: name for name in names for generator in tasks.find(name).generators}
    if (input is None) == (generate is None):
        found = "neither" if input is None else "both"
        raise ValueError(
            f"Pass either --input=FILE or --generate={'|'.join(owners) or 'KIND'}. Got {found}."
        )
    if generate is None:
        return task or ("tokens" if str(input).lower().endswith(".npz") else "sudoku")
    if not owners:
        raise ValueError(f"The task {task} generates no puzzles. Pass --input=FILE instead.")
    if generate not in owners:
        raise ValueError(f"--generate must be one of {', '.join(owners)}, but got {generate!r}.")
    return owners[generate]
