"""Builds a dataset from Sudoku files or from generated puzzles."""

import collections
from collections.abc import Container

import numpy as np

from hrm.data import _sources, _writer
from hrm.data._augment import augment_sudoku_on_host
from hrm.data._directory import PathLike
from hrm.data._generate import MAZE_SIDE
from hrm.data._sources import KINDS, Examples, Kind, LeftOut, SudokuFile
from hrm.data._text import printable

_DEFAULT_GENERATED = 1000
_MAX_GENERATED = 1_000_000  # Well below the number of 4x4 puzzles, so new ones are always found.
_MAX_TOKENS = 2**30
_MAX_LISTED = 30
_HARMLESS = "repeated", "in the test set"


def build(
    out: PathLike,
    *,
    input: PathLike | None = None,
    test_input: PathLike | None = None,
    generate: str | None = None,
    count: int | None = None,
    valid_count: int | None = None,
    test_count: int | None = None,
    augment: int = 0,
    seed: int = 0,
    overwrite: bool = False,
) -> str:
    """Writes a dataset to the folder `out`, and returns a summary to print.

    The arguments are the flags of `python -m hrm data`. A mistake in them or in a file raises
    ValueError, and then nothing is written.
    """
    _check_sources(input, generate, test_input, test_count)
    _check_range(1, count=count)
    _check_range(0, valid_count=valid_count, test_count=test_count, augment=augment, seed=seed)
    _writer.check_target(out, overwrite)

    file = None if input is None else _sources.read_file(input)
    test_file = None if test_input is None else _sources.read_file(test_input)
    kind = file.kind if file else KINDS[str(generate)]
    if test_file and test_file.kind != kind:
        raise ValueError(
            f"{test_file.name} holds {test_file.kind.title}, but the dataset is of {kind.title}. "
            "Test on the same kind of puzzle."
        )
    available = len(file.puzzles) if file else _DEFAULT_GENERATED
    _check_volume(kind, count or available, augment)

    test, left_out = _solve(test_file, {}) if test_file else ({}, [])
    held_out = valid_count, 0 if test_file else test_count
    if file:
        pool, unfit = _solve(file, test)
        left_out = unfit + left_out
        sizes = _divide(len(pool), count, *held_out)
    else:
        sizes = _generated_sizes(count or available, *held_out)
        pool = _sources.generate_examples(kind, sum(sizes.values()), seed, avoid=test)

    rng = np.random.default_rng(seed)
    parts = _deal(pool, sizes, rng)
    parts["test"] |= test
    with _writer.drafting(out, overwrite) as draft:
        for split, examples in parts.items():
            if examples:
                copies = augment if split == "train" else 0
                tokens = _stack(kind, examples, copies, parts["valid"] | parts["test"], rng)
                _writer.write_split(draft / split, *tokens, kind.task, kind.vocab_size)
        _writer.write_identifiers(draft)
        if left_out:
            _writer.write_lines(draft / _writer.LEFT_OUT, [str(item) for item in left_out])
    return _summary(printable(out), kind, parts, augment, left_out)


def _check_sources(
    input: PathLike | None,
    generate: str | None,
    test_input: PathLike | None,
    test_count: int | None,
) -> None:
    if (input is None) == (generate is None):
        found = "neither" if input is None else "both"
        raise ValueError(f"Pass either --input=FILE or --generate={'|'.join(KINDS)}. Got {found}.")
    if generate is not None and generate not in KINDS:
        raise ValueError(f"--generate must be one of {', '.join(KINDS)}, but got {generate!r}.")
    if test_input is not None and test_count is not None:
        raise ValueError(f"--test_input is the whole test set. Leave out --{test_count=}.")


def _check_range(low: int, **numbers: int | None) -> None:
    for name, value in numbers.items():
        if value is not None and not (isinstance(value, int) and value >= low):
            raise ValueError(f"--{name} must be an integer from {low} up, but got {value!r}.")


def _check_volume(kind: Kind, puzzles: int, augment: int) -> None:
    if kind.task == "maze" and augment > 7:
        raise ValueError(f"A maze has 7 other orientations, but got --{augment=}. Pass at most 7.")
    if (examples := puzzles * (1 + augment)) > (limit := _MAX_TOKENS // kind.seq_len):
        raise ValueError(
            f"That makes {examples:,} examples, and the limit for {kind.title} is {limit:,}. "
            "Lower --count or --augment."
        )


def _solve(file: SudokuFile, test: Container[bytes]) -> tuple[Examples, list[LeftOut]]:
    examples, left_out = _sources.solve_file(file, test)
    if not examples:
        head = f"{file.name} has no puzzle to use: {_tally(left_out)}. Correct it, or name another."
        raise ValueError("\n".join([head, *_listing(left_out)]))
    return examples, left_out


def _held_out_sizes(puzzles: int, valid: int | None, test: int | None) -> dict[str, int]:
    return {
        "valid": min(puzzles // 10, 500) if valid is None else valid,
        "test": min(puzzles // 10, 1000) if test is None else test,
    }


def _divide(usable: int, train: int | None, valid: int | None, test: int | None) -> dict[str, int]:
    sizes = _held_out_sizes(usable, valid, test)
    sizes["train"] = train or max(1, usable - sum(sizes.values()))
    if sum(sizes.values()) > usable:
        wanted = ", ".join(f"{size:,} for {split}" for split, size in sizes.items())
        raise ValueError(
            f"The input has {usable:,} usable puzzles, too few for {wanted}. "
            "Lower --count, --valid_count or --test_count."
        )
    return sizes


def _generated_sizes(train: int, valid: int | None, test: int | None) -> dict[str, int]:
    sizes = {**_held_out_sizes(train, valid, test), "train": train}
    if (total := sum(sizes.values())) > _MAX_GENERATED:
        raise ValueError(
            f"That makes {total:,} puzzles to generate, and the limit is {_MAX_GENERATED:,}. "
            "Lower --count, --valid_count or --test_count."
        )
    return sizes


def _deal(pool: Examples, sizes: dict[str, int], rng: np.random.Generator) -> dict[str, Examples]:
    """Deals in the order of `sizes`, so a smaller training set leaves the others as they were."""
    examples = list(pool.items())
    hands = np.split(rng.permutation(len(examples)), np.cumsum(list(sizes.values())))
    return {
        split: dict(examples[index] for index in np.sort(hand))
        for split, hand in zip(sizes, hands, strict=False)
    }


def _stack(
    kind: Kind, examples: Examples, copies: int, avoid: Container[bytes], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns inputs and labels of the shape (examples, 1 + copies, seq_len), originals first."""
    joined = b"".join([*examples, *examples.values()])
    original = np.frombuffer(joined, np.uint8).reshape(2, len(examples), kind.seq_len)
    tokens = np.repeat(original[:, :, None], 1 + copies, axis=2)
    for copy in range(1, 1 + copies):
        if kind.task == "maze":
            changed = _turn_mazes(original, copy)
        else:
            changed = np.stack(augment_sudoku_on_host(rng, *original))
        # A symmetry can turn a training puzzle into a held-out one. The original then stands in.
        unseen = np.array([row.tobytes() not in avoid for row in changed[0]])
        tokens[:, unseen, copy] = changed[:, unseen]
    return tokens[0], tokens[1]


def _turn_mazes(tokens: np.ndarray, orientation: int) -> np.ndarray:
    mazes = np.rot90(tokens.reshape(-1, MAZE_SIDE, MAZE_SIDE), orientation, axes=(1, 2))
    return (mazes if orientation < 4 else mazes.swapaxes(1, 2)).reshape(tokens.shape)


def _summary(
    out: str, kind: Kind, parts: dict[str, Examples], augment: int, left_out: list[LeftOut]
) -> str:
    sizes = ", ".join(f"{len(parts[split]):,} {split}" for split in ("train", "valid", "test"))
    lines = [f"Wrote {kind.title} to {out}: {sizes}."]
    if augment:
        lines.append(f"Symmetric copies of each training puzzle: {augment:,}.")
    if left_out:
        lines.append(f"Left out: {_tally(left_out)}. {_writer.LEFT_OUT} there lists them all.")
    return "\n".join([*lines, *_listing(left_out)])


def _tally(left_out: list[LeftOut]) -> str:
    faults = collections.Counter(item.fault for item in left_out)
    return ", ".join(f"{count:,} {fault}" for fault, count in faults.items())


def _listing(left_out: list[LeftOut]) -> list[str]:
    lines = [f"  {item}" for item in left_out if item.fault not in _HARMLESS]
    hidden = len(lines) - _MAX_LISTED
    return lines if hidden <= 0 else [*lines[:_MAX_LISTED], f"  and {hidden:,} more"]
