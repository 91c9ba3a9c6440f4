"""Makes a dataset of a task whose puzzles are single examples, by splitting them at random."""

import itertools
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import numpy as np

from hrm.tasks import _classes, _files, _sources
from hrm.tasks._contents import LEFT_OUT, Arrays, BuildOptions, Contents, Kind
from hrm.tasks._files import PuzzleFiles
from hrm.tasks._sources import Examples, LeftOut, as_tokens
from hrm.tasks._task import Task, UnusableError

_DEFAULT_GENERATED = 1000
_MAX_GENERATED = 1_000_000
_MAX_TOKENS = 2**30


class _Splits(NamedTuple):
    tokens: dict[str, np.ndarray]  # Inputs and labels, (2, examples, seq_len).
    rng: np.random.Generator  # As the split left it. The stored copies are drawn from it.
    left_out: list[LeftOut]
    unchecked: int = 0
    symmetric: int = 0  # The puzzles that are unused because a form of them is held out.


def make(task: Task, request: BuildOptions) -> Contents:
    """Reads or generates the puzzles that `request` names, and divides them between the splits."""
    file, test_file = (
        _files.read_files(task, paths) if paths else None
        for paths in (request.inputs, request.test_inputs)
    )
    kind = file.kind if file else task.generators[str(request.generate)].kind
    if test_file and test_file.kind != kind:
        raise ValueError(
            f"{test_file.name} holds {test_file.kind.title}, but the dataset is of {kind.title}. "
            "Test on the same kind of puzzle."
        )
    puzzles = request.count or (len(file) if file else _DEFAULT_GENERATED)
    _check_volume(task, kind, puzzles, request.augment)

    test, left_out = _labelled(task, test_file, lambda _: False) if test_file else ({}, [])
    if file and kind in task.symmetry_classes:
        splits = _split_by_class(task, file, request, test)
    elif file:
        splits = _split_some(task, file, request, test) or _split_all(task, file, request, test)
    else:
        splits = _split_generated(task, request, puzzles, test)
    tokens = splits.tokens | ({"test": as_tokens(kind, test)} if test else {})
    held_out = {row.tobytes() for name in ("valid", "test") for row in tokens[name][0]}
    arrays = {
        name: _arrays(task, part, request.augment * (name == "train"), held_out, splits.rng)
        for name, part in tokens.items()
        if part.size
    }
    left_out = splits.left_out + left_out
    notes = list(_notes(request, splits, left_out))
    return Contents(kind, arrays, notes=notes, left_out=list(map(str, left_out)))


def _labelled(
    task: Task, files: PuzzleFiles, is_tested: Callable[[bytes], bool]
) -> tuple[Examples, list[LeftOut]]:
    pool, left_out = _sources.usable(files, task, is_tested)
    return pool.examples(), left_out


def _each_as_tokens(kind: Kind, splits: dict[str, Examples]) -> dict[str, np.ndarray]:
    return {name: as_tokens(kind, examples) for name, examples in splits.items()}


def _check_volume(task: Task, kind: Kind, puzzles: int, augment: int) -> None:
    most = task.max_copies if task.copy else 0
    if most is not None and augment > most:
        raise ValueError(
            f"Got --{augment=}, but {kind.title} have {most} symmetric copies. Pass at most {most}."
        )
    if (examples := puzzles * (1 + augment)) > (limit := _MAX_TOKENS // kind.seq_len):
        raise ValueError(
            f"That makes {examples:,} examples, and the limit for {kind.title} is {limit:,}. "
            "Lower --count or --augment."
        )


def _split_generated(task: Task, request: BuildOptions, train: int, test: Examples) -> _Splits:
    sizes = {**_held_out_sizes(train, request), "train": train}
    if (total := sum(sizes.values())) > _MAX_GENERATED:
        raise ValueError(
            f"That makes {total:,} puzzles to generate, and the limit is {_MAX_GENERATED:,}. "
            "Lower --count, --valid_count or --test_count."
        )
    generator = task.generators[str(request.generate)]
    if class_of := task.symmetry_classes.get(generator.kind):
        examples = _classes.generate(generator, class_of, sizes, request.seed, test)
        return _Splits(
            _each_as_tokens(generator.kind, examples), np.random.default_rng(request.seed), []
        )
    tokens = as_tokens(generator.kind, _sources.generate(generator, total, request.seed, test))
    rng = np.random.default_rng(request.seed)
    return _Splits(_divide(lambda rows: tokens[:, rows], rng.permutation(total), sizes), rng, [])


def _split_all(task: Task, file: PuzzleFiles, request: BuildOptions, test: Examples) -> _Splits:
    """Checks every puzzle of a file, and splits the usable ones."""
    pool, left_out = _sources.usable(file, task, test.__contains__)
    sizes, rng = split_sizes(len(pool.rows), request), np.random.default_rng(request.seed)
    check_enough(len(pool.rows), sizes)
    return _Splits(_divide(pool.tokens, rng.permutation(len(pool.rows)), sizes), rng, left_out)


def _split_by_class(
    task: Task, file: PuzzleFiles, request: BuildOptions, test: Examples
) -> _Splits:
    """As `_split_all`, but a puzzle goes where its symmetric forms go."""
    class_of, rng = task.symmetry_classes[file.kind], np.random.default_rng(request.seed)
    tested = set(map(class_of, test))
    pool, left_out = _labelled(task, file, lambda inputs: class_of(inputs) in tested)
    sizes = split_sizes(len(pool), request)
    check_enough(len(pool), sizes)
    examples = _classes.divide(pool, class_of, sizes, rng)
    if (found := len(examples["train"])) < (request.count or 1):
        raise ValueError(
            f"Only {found:,} puzzles of the input are not symmetric forms of held-out ones. Lower "
            "--count, --valid_count or --test_count."
        )
    return _Splits(
        _each_as_tokens(file.kind, examples), rng, left_out, symmetric=sizes["train"] - found
    )


def check_enough(puzzles: int, sizes: dict[str, int]) -> None:
    """Raises ValueError unless the puzzles can fill splits of these sizes."""
    if sum(sizes.values()) > puzzles:
        wanted = ", ".join(f"{size:,} for {split}" for split, size in sizes.items())
        raise ValueError(
            f"The input has {puzzles:,} usable puzzles, too few for {wanted}. "
            "Lower --count, --valid_count or --test_count."
        )


def _split_some(
    task: Task, file: PuzzleFiles, request: BuildOptions, test: Examples
) -> _Splits | None:
    """Checks only the puzzles that it draws. If all are usable, the splits are `_split_all`'s.

    It returns None unless there is a --count, and the file has more usable puzzles than needed.
    """
    if request.count is None:
        return None
    pool, left_out = _sources.usable(file, None, test.__contains__)
    sizes, rng = split_sizes(len(pool.rows), request), np.random.default_rng(request.seed)
    if (needed := sum(sizes.values())) >= len(pool.rows):
        return None
    order = iter(rng.permutation(len(pool.rows)))

    def usable() -> Iterator[int]:
        for index in order:
            question = file.question(row := int(pool.rows[index]))
            try:
                pool.labels[question.inputs] = task.label(question)
                yield int(index)
            except UnusableError as error:
                left_out.append(LeftOut(*file.place(row), error.fault, error.detail))

    drawn = np.array(list(_files.progress(itertools.islice(usable(), needed), "Checking", needed)))
    if len(drawn) < needed:
        return None
    return _Splits(_divide(pool.tokens, drawn, sizes), rng, sorted(left_out), sum(1 for _ in order))


def _held_out_sizes(puzzles: int, request: BuildOptions) -> dict[str, int]:
    valid, test = request.valid_count, 0 if request.test_inputs else request.test_count
    return {
        "valid": min(puzzles // 10, 500) if valid is None else valid,
        "test": min(puzzles // 10, 1000) if test is None else test,
    }


def split_sizes(puzzles: int, request: BuildOptions) -> dict[str, int]:
    """Returns how many of an input's puzzles go to each split, with training last."""
    sizes = _held_out_sizes(puzzles, request)
    return {**sizes, "train": request.count or max(1, puzzles - sum(sizes.values()))}


def _divide(
    tokens_of: Callable[[np.ndarray], np.ndarray], drawn: np.ndarray, sizes: dict[str, int]
) -> dict[str, np.ndarray]:
    """Fills each split in turn with the positions that are `drawn`, and sorts it by position.

    Training comes last in `sizes`, so a smaller training set leaves the others as they were.
    """
    parts = np.split(drawn, np.cumsum(list(sizes.values())))
    return {split: tokens_of(np.sort(part)) for split, part in zip(sizes, parts, strict=False)}


def _arrays(
    task: Task,
    original: np.ndarray,
    copies: int,
    held_out: Container[bytes],
    rng: np.random.Generator,
) -> Arrays:
    """Returns a group for each example: the example itself, and then its symmetric copies."""
    _, examples, seq_len = original.shape
    # All is allocated first, so that a lack of memory shows before the work.
    tokens = np.repeat(original[:, :, None], 1 + copies, axis=2) if copies else original
    offsets = np.arange(examples * (1 + copies) + 1, dtype=np.int32)
    identifiers = np.zeros(len(offsets) - 1, np.int32)
    for number in range(1, 1 + copies):
        assert task.copy
        changed = np.stack(task.copy(rng, number, *original))
        # A symmetry can turn a training puzzle into a held-out one. The original then stands in.
        unseen = np.array([row.tobytes() not in held_out for row in changed[0].astype(np.uint8)])
        tokens[:, unseen, number] = changed[:, unseen]
    inputs, labels = tokens.reshape(2, -1, seq_len)
    return Arrays(inputs, labels, offsets, offsets[:: 1 + copies], identifiers)


def _notes(request: BuildOptions, splits: _Splits, left_out: list[LeftOut]) -> Iterator[str]:
    if request.augment:
        yield f"Symmetric copies of each training puzzle: {request.augment:,}."
    if splits.symmetric:
        yield f"Left out as symmetric forms of held-out puzzles: {splits.symmetric:,}."
    if unchecked := splits.unchecked:
        yield f"Puzzles of the input that were not needed, and so not checked: {unchecked:,}."
    if left_out:
        yield f"Left out: {_sources.tally(left_out)}. {LEFT_OUT} there lists them all."
        yield from _sources.listing(left_out)
