"""Splits puzzles so that no symmetric form of a held-out puzzle is trained on.

Training turns each puzzle at random. Where there are few puzzles, as in 4x4 Sudoku, it would
otherwise meet most of the test set.
"""

import collections
import hashlib
import random
from collections.abc import Callable

import numpy as np

from hrm.tasks._files import progress
from hrm.tasks._sources import MAX_REDRAWS, Examples, too_few
from hrm.tasks._task import Generator

ClassOf = Callable[[bytes], bytes]

_HELD_OUT_SHARE = 8  # Each held-out split gets one in so many of the generated classes.


def generate(
    generator: Generator, class_of: ClassOf, sizes: dict[str, int], seed: int, test: Examples
) -> dict[str, Examples]:
    """Returns distinct random examples for each split, none in a class of the `test` examples."""
    owners = dict(enumerate(name for name in ("valid", "test") if sizes[name]))
    rng, avoided = random.Random(seed), set(map(class_of, test))
    splits: dict[str, Examples] = {name: {} for name in sizes}
    for found in progress(range(total := sum(sizes.values())), desc="Generating"):
        for _ in range(MAX_REDRAWS):
            inputs, label = generator.draw(rng)
            lot = hashlib.sha256(b"%d " % seed + (key := class_of(inputs))).digest()[0]
            name = owners.get(lot % _HELD_OUT_SHARE, "train")
            if (
                key not in avoided
                and inputs not in splits[name]
                and len(splits[name]) < sizes[name]
            ):
                splits[name][inputs] = label
                break
        else:
            raise too_few(generator, found, total)
    return splits


def divide(
    pool: Examples, class_of: ClassOf, sizes: dict[str, int], rng: np.random.Generator
) -> dict[str, Examples]:
    """Gives each held-out split whole classes, as many as fit, and the rest to training.

    A split that still has room takes a part of the smallest class, whose other puzzles are unused.
    """
    puzzles, classes = list(pool), collections.defaultdict(list)
    for index in rng.permutation(len(puzzles)):
        classes[class_of(puzzles[index])].append(puzzles[index])
    free, chosen = list(classes.values()), {}
    for name, size in sizes.items():
        own: list[bytes] = []
        too_large = []
        for members in free:
            if len(own) + len(members) <= size:
                own += members
            else:
                too_large.append(members)
        if len(own) < size and too_large:
            too_large.remove(smallest := min(too_large, key=len))
            own += smallest[: size - len(own)]
        free, chosen[name] = too_large, set(own)
    return {name: {x: pool[x] for x in puzzles if x in own} for name, own in chosen.items()}
