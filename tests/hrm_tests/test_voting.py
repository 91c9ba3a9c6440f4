"""The tasks' symmetries, and the vote among the answers that they give."""

import decimal
import random
from decimal import Decimal

import jax
import numpy as np
import pytest

from hrm import tasks
from hrm.model import voting
from tests.hrm_tests import models

pytestmark = pytest.mark.unoptimised


def winner(answers, logits):
    tokens, q_halt = np.int32(answers).reshape(1, len(logits), -1), np.float32([logits])
    return int(jax.jit(voting.winners)(tokens, q_halt)[0])


@pytest.mark.parametrize(
    ("answers", "logits", "expected"),
    [
        ([1, 2, 2, 2], [3, -2, -2, -2], 0),  # One confident answer beats many unsure ones.
        ([1, 2, 2, 3], [9, 1, 2, -1], 2),  # Two fairly sure ones beat it.
        ([1, 1, 2, 2], [30, 40, 20, 50], 3),  # Every weight is 1.
        ([1, 2, 3, 4], [-900, -500, -700, -600], 1),  # Every sigmoid is 0 in float32.
        ([1, 2, 2, 3], [-500, -500.5, -500.25, -600], 2),
        ([1, 2, 2, 2], [-9, -np.inf, -np.inf, -np.inf], 0),
        ([1, 2, 3, 4], [0, 0, 0, 0], 0),
    ],
)
def test_votes_weigh_by_their_confidence(answers, logits, expected):
    assert winner(answers, logits) == expected


def test_random_votes_against_exact_arithmetic():
    rng = np.random.default_rng(0)
    for _ in range(200):
        answers = list(map(tuple, rng.integers(0, 2, (9, 2))))
        logits = np.float32(rng.normal(rng.choice([-300, 0]), 2, 9)).tolist()
        with decimal.localcontext(prec=50):
            weights = dict.fromkeys(answers, Decimal(0))
            for answer, q in zip(answers, logits, strict=True):
                weights[answer] += 1 / (1 + Decimal(-q).exp())
        expected = max(range(9), key=lambda vote: (weights[answers[vote]], logits[vote]))
        assert winner(answers, logits) == expected


@pytest.mark.parametrize(
    ("name", "generator", "count"),
    [("sudoku", "sudoku4", voting.MAX_VOTES), ("sudoku", "sudoku9", 70), ("maze", "maze", 8)],
)
def test_symmetries_keep_a_puzzle_solved_and_can_be_undone(name, generator, count):
    task = tasks.find(name)
    kind, draw = task.generators[generator]
    sizes = kind.seq_len, kind.vocab_size + 1  # A model may have tokens to spare.
    symmetries = task.symmetries(count, *sizes)
    puzzle, solution = (np.tile(list(x), (count, 1)) for x in draw(random.Random(0)))

    @jax.jit
    def there_and_back(symmetries):
        answers = symmetries.apply(solution)
        logits = symmetries.undo_logits(jax.nn.one_hot(answers, sizes[1]))
        return symmetries.apply(puzzle), answers, symmetries.undo(answers), logits.argmax(-1)

    puzzles, answers, *back = np.uint8(there_and_back(symmetries))
    assert all(task.score(bytes(x), bytes(y)).solved for x, y in zip(puzzles, answers, strict=True))
    np.testing.assert_array_equal(back, [solution, solution])
    tables = np.hstack(symmetries)
    assert tables[0].tolist() == [*range(sizes[0]), *range(sizes[1])]
    assert len(np.unique(tables, axis=0)) == count
    np.testing.assert_array_equal(np.hstack(task.symmetries(3, *sizes)), tables[:3])


@pytest.mark.parametrize(
    ("name", "votes", "sizes", "message"),
    [
        ("maze", 9, {}, "a maze has 8 symmetries. Use at most 8"),
        ("maze", 2, {"seq_len": 15}, "not square"),
        ("tokens", 2, {}, "no symmetries"),
        ("arc", 2, {}, "already votes.* variants"),
        (None, 2, {}, "no task"),
        ("sudoku", 2, {"vocab_size": 5}, "has 6 tokens"),
        *[("sudoku", votes, {}, f"votes={votes}. .* 1 to 1,024") for votes in (0, 2.5, 10**30)],
    ],
)
def test_impossible_votes_are_refused(name, votes, sizes, message):
    with pytest.raises(ValueError, match=message):
        voting.symmetries(name and tasks.find(name), votes, models.config(**sizes))
