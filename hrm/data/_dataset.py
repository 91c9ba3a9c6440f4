"""One split of a dataset, and the batches drawn from it."""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from hrm.data._description import Description
from hrm.tasks import Arrays
from hrm.tasks._contents import IGNORED

Batch = dict[str, np.ndarray]

# Batches are planned a round of whole epochs at a time. A round is long enough that dropping its
# last, incomplete batch loses little, and short enough that a resumed run replans it at once.
_MIN_ROUND_STEPS = 128

# Checkpoints store fingerprints, so a change to these would keep their runs from resuming.
_FINGERPRINT_BLOCKS = 256
_FINGERPRINT_BLOCK_TOKENS = 2**16


class Dataset:
    """A split's sets, end to end. Its length is its number of examples.

    A batch is a dictionary of int32 NumPy arrays: `inputs` and `labels` of shape
    (batch, seq_len), where an ignored label is -100, and `puzzle_identifiers` of shape (batch,).
    `names` has the name of each puzzle identifier.
    """

    def __init__(
        self, name: str, description: Description, sets: Sequence[Arrays], names: Sequence[str] = ()
    ) -> None:
        self.description, self.names = description, names
        self._name, self._sets = name, tuple(sets)
        self._set_starts = np.cumsum([0, *(len(part.inputs) for part in sets)])
        self._puzzle_starts = _join_offsets([part.puzzle_indices for part in sets])
        self._group_starts = _join_offsets([part.group_indices for part in sets])
        self._identifiers = np.concatenate([part.puzzle_identifiers for part in sets])
        self._cached_round = functools.lru_cache(maxsize=1)(self._plan_round)

    def __len__(self) -> int:
        return int(self._set_starts[-1])

    def count_examples(self, groups: int | None = None) -> int:
        """Returns the number of examples in the first `groups` groups, or in all."""
        starts = self._group_starts if groups is None else self._group_starts[: groups + 1]
        return int(self._puzzle_starts[starts[-1]])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A SHA-256, in hexadecimal, of the examples, their order, groups and identifiers.

        It does not depend on the folder's name, the arrays' integer type or who built them. Of a
        set with more than about 2**24 input tokens, it covers 256 evenly spaced blocks of examples.
        """
        digest = hashlib.sha256(repr(self.description.ignore_label_id).encode())
        tokens = (
            block
            for part in self._sets
            for array in (part.inputs, part.labels)
            for block in _spaced_blocks(array)
        )
        for array in (self._group_starts, self._puzzle_starts, self._identifiers, *tokens):
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array, "<i4").data)
        return digest.hexdigest()

    def training_batch(self, step: int, batch_size: int, seed: int) -> Batch:
        """Returns the batch of a step, counted from 0. The same arguments give the same batch.

        Each epoch visits the groups in a fresh order. A visit picks one of the group's puzzles and
        adds its examples in random order, as far as they fit.
        """
        _check_batch_size(batch_size)
        if step < 0 or seed < 0:
            raise ValueError(f"The step and seed must not be negative, but got {step=}, {seed=}.")
        round_, index = divmod(int(step), self._round_steps(batch_size))
        puzzles = self._cached_round(round_, batch_size, int(seed))[index]
        sizes = self._sizes(puzzles)
        visit = np.repeat(np.arange(len(puzzles)), sizes)
        shifts = self._puzzle_starts[puzzles] - (np.cumsum(sizes) - sizes)
        examples = np.arange(len(visit)) + shifts[visit]
        noise = np.random.default_rng([1, int(seed), int(step)]).random(len(visit))
        chosen = np.lexsort((noise, visit))[:batch_size]
        return self._gather(examples[chosen], puzzles[visit[chosen]])

    def test_batches(self, batch_size: int, limit: int | None = None) -> Iterator[Batch]:
        """Yields the first `limit` examples, or all, in order. Rows of padding have no labels."""
        _check_batch_size(batch_size)
        fills = {
            "inputs": self.description.pad_id,
            "labels": IGNORED,
            "puzzle_identifiers": self.description.blank_identifier_id,
        }
        stop = len(self) if limit is None else min(limit, len(self))
        for start in range(0, stop, batch_size):
            examples = np.arange(start, min(start + batch_size, stop))
            puzzles = np.searchsorted(self._puzzle_starts, examples, side="right") - 1
            batch = self._gather(examples, puzzles)
            yield {name: _pad(batch[name], batch_size, fill) for name, fill in fills.items()}

    def examples_of(self, identifier: int) -> Batch:
        """Returns all the examples that have a puzzle identifier."""
        (puzzles,) = np.nonzero(self._identifiers == identifier)
        examples = [x for i in puzzles for x in range(*self._puzzle_starts[i : i + 2])]
        return self._gather(np.array(examples, int), puzzles.repeat(self._sizes(puzzles)))

    def _round_steps(self, batch_size: int) -> int:
        groups, puzzles = len(self._group_starts) - 1, len(self._identifiers)
        epoch_examples = groups * len(self) // puzzles
        epochs = math.ceil(_MIN_ROUND_STEPS * batch_size / epoch_examples)
        return epochs * epoch_examples // batch_size

    def _plan_round(self, round_: int, batch_size: int, seed: int) -> list[np.ndarray]:
        """Returns the puzzles of each batch of a round."""
        rng = np.random.default_rng([0, seed, round_])
        steps, groups = self._round_steps(batch_size), len(self._group_starts) - 1
        epochs = math.ceil(steps * batch_size / groups)  # Enough even at one example a visit.
        order = rng.permuted(np.tile(np.arange(groups), (epochs, 1)), axis=1).ravel()
        puzzles = rng.integers(self._group_starts[order], self._group_starts[order + 1])
        examples_before = np.concatenate([[0], np.cumsum(self._sizes(puzzles))])
        batches, start = [], 0
        for _ in range(steps):
            stop = int(examples_before.searchsorted(examples_before[start] + batch_size))
            batches.append(puzzles[start:stop])
            start = stop
        return batches

    def _sizes(self, puzzles: np.ndarray) -> np.ndarray:
        return self._puzzle_starts[puzzles + 1] - self._puzzle_starts[puzzles]

    def _gather(self, examples: np.ndarray, puzzles: np.ndarray) -> Batch:
        inputs, labels = np.empty((2, len(examples), self.description.seq_len), np.int64)
        for part, start in zip(self._sets, self._set_starts, strict=False):
            here = (start <= examples) & (examples < start + len(part.inputs))
            rows = examples[here] - start
            inputs[here], labels[here] = part.inputs[rows], part.labels[rows]
        if self.description.ignore_label_id is not None:
            labels[labels == self.description.ignore_label_id] = IGNORED
        self._check_tokens("inputs", inputs)
        self._check_tokens("labels", labels[labels != IGNORED])
        return {
            "inputs": inputs.astype(np.int32),
            "labels": labels.astype(np.int32),
            "puzzle_identifiers": self._identifiers[puzzles].astype(np.int32),
        }

    def _check_tokens(self, field: str, tokens: np.ndarray) -> None:
        """Runs on each batch, since a check on loading would read the whole of a mapped file."""
        for token in tokens.min(initial=0), tokens.max(initial=0):
            if not 0 <= token < self.description.vocab_size:
                raise ValueError(
                    f"The {field} of {self._name} hold the token {token}, but vocab_size is "
                    f"{self.description.vocab_size}. Correct dataset.json, or build the data again."
                )


def _spaced_blocks(tokens: np.ndarray) -> list[np.ndarray]:
    """Returns blocks of rows from the first row to the last: all of them, if they are few."""
    rows = math.ceil(_FINGERPRINT_BLOCK_TOKENS / tokens.shape[1])
    blocks = math.ceil(len(tokens) / rows)
    last = _FINGERPRINT_BLOCKS - 1
    chosen = sorted({index * (blocks - 1) // last for index in range(_FINGERPRINT_BLOCKS)})
    return [tokens[block * rows : (block + 1) * rows] for block in chosen]


def _join_offsets(offsets: Sequence[np.ndarray]) -> np.ndarray:
    sizes = [np.diff(part.astype(np.int64)) for part in offsets]
    return np.cumsum(np.concatenate([[0], *sizes]))


def _pad(array: np.ndarray, rows: int, fill: int) -> np.ndarray:
    padded = np.full((rows, *array.shape[1:]), fill, np.int32)
    padded[: len(array)] = array
    return padded


def _check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise ValueError(f"The batch size must be at least 1, but got {batch_size}.")
