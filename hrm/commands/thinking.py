"""The flags with which `eval` and `solve` think for longer."""

import argparse
import dataclasses
import warnings

from flyte_jax.internal import Parser
from hrm.config import Config
from hrm.model import voting
from hrm.tasks import Symmetries, Task

MAX_SEGMENTS = 100_000
FLAGS = "halt_max_steps", "most_confident", "votes"


def define_flags(parser: Parser) -> None:
    add = parser.add_flag
    add("halt_max_steps", int, "Run up to this many segments. Default: as in training.")
    add("most_confident", bool, "Run all segments, and answer with the highest q_halt.", False)
    help = (
        "Solve each puzzle under this many symmetries, and let the answers vote. It suits only "
        "puzzles with one answer, such as mazes with one shortest path."
    )
    add("votes", int, help, 1)


def symmetries(args: argparse.Namespace, task: Task, config: Config) -> Symmetries | None:
    """Returns the symmetries that vote, and warns if votes suit only some of the task's puzzles."""
    found = voting.symmetries(task, args.votes, config)
    if found and task.votes_suit:
        warnings.warn(task.votes_suit, stacklevel=1)
    return found


def config(args: argparse.Namespace, trained: Config) -> Config:
    """Returns a model's config, with the number of segments that the flags ask for."""
    if (segments := args.halt_max_steps) is None:
        return trained
    if not 1 <= segments <= MAX_SEGMENTS:
        raise ValueError(f"Got --halt_max_steps={segments}. Use from 1 to {MAX_SEGMENTS:,}.")
    return dataclasses.replace(trained, halt_max_steps=segments)
