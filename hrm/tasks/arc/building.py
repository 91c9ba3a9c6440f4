"""Makes an ARC dataset, in which a task is a group and each of its variants has an identifier."""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hrm.tasks._contents import BLANK, Arrays, BuildOptions, Contents
from hrm.tasks._files import progress
from hrm.tasks.arc import canvas, splitting, variants
from hrm.tasks.arc.reader import ArcTask, Pair
from hrm.tasks.arc.splitting import Division
from hrm.tasks.arc.variants import SYMMETRIES, TURNED, Variant

MAX_TOKENS = 2**34
MAX_VARIANTS = 4_000_000  # Their names are all in memory.
MAX_TASK_EXAMPLES = 100_000  # And so are one task's examples.

_MOVED_SHARE = 0.7  # Of the samples. The rest lie in the corner, as questions do.
_COLOUR_TOKENS = bytes(range(canvas.FIRST_COLOUR, canvas.KIND.vocab_size))


class _Group(NamedTuple):
    """A task's pairs by split, its variants, the first one's identifier, and its offsets' seed.

    If it has `samples`, it trains on those, each under the identifier of its symmetry.
    """

    pairs: dict[str, list[Pair]]
    variants: Sequence[Variant]
    samples: Sequence[Variant]
    first_identifier: int
    seed: int


def make(request: BuildOptions) -> Contents:
    """Reads the tasks and draws their variants. The examples are made as they are written."""
    divisions, notes, left_out = splitting.divide(request)
    _check_volume(divisions, request)
    sharing = len(TURNED) if request.samples else 1
    identifiers, groups = [BLANK] * sharing, []
    for task, pairs in progress(divisions, desc="Drawing variants", unit=" tasks"):
        rng = np.random.default_rng([request.seed, zlib.crc32(ascii(task.name).encode())])
        # Held-out outputs decide nothing, so a model fits the builds with and without them.
        known = [
            [grid for grid in (pair if split == "train" else pair[:1]) if grid is not None]
            for split in pairs
            for pair in pairs[split]
        ]
        drawn = TURNED if request.samples else variants.draw(known, request.augment, rng)
        samples = variants.sample(known, request.samples, rng) if request.samples else []
        groups.append(_Group(pairs, drawn, samples, len(identifiers), int(rng.integers(2**63))))
        identifiers += [variant.name(task.name) for variant in drawn]
    splits = dict.fromkeys(split for group in groups for split in group.pairs)
    tested = {task.name: _as_json(task) for task, pairs in divisions if "test" in pairs}
    return Contents(
        canvas.KIND,
        {split: _pieces(groups, split) for split in splits},
        identifiers,
        notes=[_summary(groups), *notes],
        left_out=left_out,
        test_puzzles=json.dumps(tested) if tested else None,
        puzzle_emb_variants=sharing,
    )


def _check_volume(divisions: list[Division], request: BuildOptions) -> None:
    flag = "--samples" if request.samples else "--augment"
    named = len(TURNED) if request.samples else 1 + request.augment
    sizes = [
        named * (request.samples or 1) * sum(map(len, pairs.values())) for _, pairs in divisions
    ]
    largest = divisions[np.argmax(sizes)].task.name
    for count, limit, what in (
        (sum(sizes), MAX_TOKENS // canvas.KIND.seq_len, "examples"),
        (named * len(divisions), MAX_VARIANTS, "variants"),
        (max(sizes), MAX_TASK_EXAMPLES, f"examples of the task {largest}"),
    ):
        if count > limit:
            raise ValueError(
                f"That makes up to {count:,} {what}, and the limit is {limit:,}. Lower {flag}, "
                "or use a part of the input."
            )


def _pieces(groups: list[_Group], split: str) -> Iterator[Arrays]:
    present = [group for group in groups if split in group.pairs]
    for group in progress(present, desc=f"Writing {split}", unit=" tasks"):
        yield _by_sample(group) if group.samples and split == "train" else _by_variant(group, split)


def _by_variant(group: _Group, split: str) -> Arrays:
    """Makes a puzzle of each variant. In training, all of its pairs but one are moved."""
    pairs, count = group.pairs[split], len(group.variants)
    rng = np.random.default_rng(group.seed)
    is_moved = np.full((count, len(pairs)), split == "train")
    is_moved[np.arange(count), rng.integers(len(pairs), size=count)] = False
    examples = _recoloured(_placed(pairs, group.variants, is_moved, rng), group.variants)
    return _as_group(examples, group.first_identifier + np.arange(count))


def _by_sample(group: _Group) -> Arrays:
    """Makes a puzzle of each example, so that a batch has as many tasks as it has rows."""
    pairs, rng = group.pairs["train"], np.random.default_rng(group.seed)
    is_moved = rng.random((len(group.samples), len(pairs))) < _MOVED_SHARE
    examples = _recoloured(_placed(pairs, group.samples, is_moved, rng), group.samples)
    symmetries = np.repeat([sample.symmetry for sample in group.samples], len(pairs))
    return _as_group(examples, group.first_identifier + symmetries)


def _as_group(examples: np.ndarray, identifiers: np.ndarray) -> Arrays:
    """Divides inputs and labels, (2, examples, 900), evenly between puzzles with `identifiers`."""
    (inputs, labels), count = examples, len(identifiers)
    return Arrays(
        inputs,
        labels,
        puzzle_indices=np.arange(count + 1, dtype=np.int32) * (len(inputs) // count),
        group_indices=np.array([0, count], np.int32),
        puzzle_identifiers=identifiers.astype(np.int32),
    )


def _placed(
    pairs: list[Pair], drawn: Sequence[Variant], is_moved: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns the canvases, (2, variants, pairs, 30, 30), of the inputs and the outputs.

    They are turned, but have the original's colours. A pair is at a random offset where `is_moved`,
    (variants, pairs), is set. An unknown output is all padding, which no loss or score counts.
    """
    canvases = np.zeros((2, *is_moved.shape, canvas.SIDE, canvas.SIDE), np.uint8)
    symmetries = np.array([variant.symmetry for variant in drawn])
    for symmetry in np.unique(symmetries):
        [chosen] = np.nonzero(symmetries == symmetry)
        for index, pair in enumerate(pairs):
            grids = [SYMMETRIES[symmetry](grid) for grid in pair if grid is not None]
            room = canvas.SIDE - np.max([grid.shape for grid in grids], axis=0)
            rows, columns = (
                rng.integers(room + 1, size=(len(chosen), 2)).T * is_moved[chosen, index]
            )
            for side, grid in enumerate(grids):
                canvases[side, chosen, index] = canvas.placements(grid)[rows, columns]
    return canvases


def _recoloured(canvases: np.ndarray, drawn: Sequence[Variant]) -> np.ndarray:
    """Gives the canvases of `_placed` their variants' colours, and returns (2, examples, 900)."""
    tokens = canvases.reshape(2, len(drawn), -1)
    for index, variant in enumerate(drawn):
        new_tokens = bytes(_COLOUR_TOKENS[colour] for colour in variant.colours)
        # NumPy's lookup would first widen each byte to an index, and takes several times as long.
        translated = (
            tokens[:, index].tobytes().translate(bytes.maketrans(_COLOUR_TOKENS, new_tokens))
        )
        tokens[:, index] = np.frombuffer(translated, np.uint8).reshape(2, -1)
    return tokens.reshape(2, -1, canvas.KIND.seq_len)


def _summary(groups: list[_Group]) -> str:
    puzzles = sum(len(group.variants) for group in groups)
    examples = sum(len(x.samples or x.variants) * len(x.pairs["train"]) for x in groups)
    return (
        f"They have {puzzles:,} variants, and {examples:,} training examples, among which are the "
        "held-out tasks' demonstrations."
    )


def _as_json(task: ArcTask) -> dict[str, object]:
    return {
        part: [
            {key: grid.tolist() for key, grid in pair._asdict().items() if grid is not None}
            for pair in pairs
        ]
        for part, pairs in (("train", task.train), ("test", task.test))
    }
