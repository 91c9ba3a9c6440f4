"""Prints the model's answers to the puzzles in each FILE, or on standard input."""

import argparse
import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flyte_jax.internal import Parser, printable
from hrm import data, pretrained, tasks
from hrm.checkpoints.checkpoint import Checkpoint, load_checkpoint, locate, read_header
from hrm.commands import options, thinking
from hrm.config import Config
from hrm.data._directory import peek
from hrm.model.inference import each_segment, predict
from hrm.model.segments import Prediction
from hrm.tasks import _files
from hrm.tasks._text import MAX_BYTES

_CHUNK = 4096  # Puzzles whose logits are held at a time.
_TRACED_CHUNK = 128  # With --trace, all the puzzles of a chunk run at once.
_TRACED_ANSWERS = 2**16  # Their answers wait to be printed, so long traces take smaller chunks.


class _Puzzle(NamedTuple):
    place: str
    inputs: bytes
    identifier: int = 0


class _Answer(NamedTuple):
    tokens: bytes
    q_halt: float
    steps: int


def define_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [FLAGS] [FILE ...]"
    help = "Read the puzzles in these files. Default: standard input."
    parser.add_argument("files", nargs="*", metavar="FILE", help=help)
    help = f"{options.CHECKPOINT_HELP} Default: the package's own model for 9x9 Sudoku."
    parser.add_flag("checkpoint", options.path, help, once=True)
    parser.add_flag("trace", bool, "Show the answer after each segment, up to the halt.", False)
    help = "For ARC, name the dataset that the model was trained on."
    parser.add_flag("data", options.path, help)
    thinking.define_flags(parser)


def run(args: argparse.Namespace) -> None:
    path, files = args.checkpoint or pretrained.SUDOKU, args.files
    header = read_header(locate(path)[0])  # The weights may be large, so the puzzles come first.
    task, config = _task_of(header), thinking.config(args, header.config)
    thinking.symmetries(args, task, config)  # A refusal must not wait for the puzzles.
    if args.trace and (args.most_confident or args.votes > 1):
        flag = "--most_confident" if args.most_confident else f"--votes={args.votes}"
        raise ValueError(f"--trace follows one run to its first halt. Leave out {flag}.")
    known = _Known(args.data, header) if args.data else None
    puzzles = [puzzle for file in files or ["-"] for puzzle in _read(task, file, header, known)]
    model = dataclasses.replace(load_checkpoint(path), config=config)
    flaws = [task.find_flaw and task.find_flaw(puzzle.inputs) for puzzle in puzzles]
    sound = [puzzle for puzzle, flaw in zip(puzzles, flaws, strict=True) if not flaw]
    histories = _traces(model, sound) if args.trace else _answers(args, model, task, sound)
    solved = 0
    for puzzle, flaw in zip(puzzles, flaws, strict=True):
        if flaw:
            print(f"# {puzzle.place}: {flaw}, so it has no answer\n")
            continue
        for tokens, q_halt, steps in next(histories):
            caption = _caption(args, config, q_halt, steps)
            if verdict := task.score and task.score(puzzle.inputs, tokens):
                caption += f", {verdict.reason}"
            print(f"# {puzzle.place}: {caption}\n{task.show(tokens)}\n")
        solved += verdict.solved if verdict else task.is_answer(tokens)
    print(f"# {'Solved' if task.score else 'Answered'} {solved:,} of {len(puzzles):,}.")


def _caption(args: argparse.Namespace, config: Config, q_halt: float, steps: int) -> str:
    """Says where an answer comes from."""
    if args.trace:
        return f"segment {steps}, q_halt {q_halt:+.2f}"
    segment = f"{steps} step{'s' * (steps != 1)}"
    if args.most_confident:
        segment = f"segment {steps} of {config.halt_max_steps}"
    return f"{segment}, chosen by {args.votes} votes" if args.votes > 1 else segment


def _task_of(model: Checkpoint) -> tasks.Task:
    """Returns the task that the model was trained on, if `solve` can put its puzzles to it."""
    name = model.description.task if model.description else _task_by_size(model.config)
    if not (task := tasks.find(name)).read:
        raise ValueError(
            f"The model was trained on the task {name}, for which solve reads no files. Use "
            "hrm.predict."
        )
    if task is tasks.find(None) and model.config.num_puzzle_identifiers > 1:
        raise ValueError(
            "The model was trained on plain tokens with puzzle identifiers, which a row of tokens "
            "does not give. Use hrm.predict."
        )
    if (size := model.config.vocab_size) > 256:  # A task has a byte for each token.
        raise ValueError(f"The model has {size:,} kinds of token, over 256. Use hrm.predict.")
    return task


def _task_by_size(config: Config) -> str:
    """Returns the name of the built-in task that generates puzzles of the model's sizes."""
    for name in tasks.built_in():
        for kind, _ in tasks.find(name).generators.values():
            if (kind.seq_len, kind.vocab_size) == (config.seq_len, config.vocab_size):
                return name
    raise ValueError(
        "The checkpoint does not say what data it is for. Give `import` that dataset as --data, "
        "or give hrm.save_checkpoint its description."
    )


class _Known:
    """The named puzzles of a dataset that a model was trained on."""

    def __init__(self, folder: str, model: Checkpoint) -> None:
        self._splits = [peek(folder, split) for split in data.splits(folder)]
        model.check_reads(self._splits[0].description)
        self.identifiers = {name: row for row, name in enumerate(self._splits[0].names)}

    def examples(self, name: str) -> list[np.ndarray]:
        """Returns the inputs and the labels that all splits have for a puzzle."""
        parts = [split.examples_of(self.identifiers[name]) for split in self._splits]
        return [np.concatenate([part[field] for part in parts]) for field in ("inputs", "labels")]


def _identifier(
    task: tasks.Task, question: tasks.Question, known: _Known | None, place: str
) -> int:
    """Returns a question's puzzle identifier, or raises if the model has none for it."""
    if not (name := question.puzzle):
        return 0
    if not known:
        cause = "--data is missing"
    elif name not in known.identifiers:
        cause = "--data has no task of that name"
    elif task.is_known and not task.is_known(question, *known.examples(name)):
        cause = "the task of that name in --data has other demonstrations"
    else:
        return known.identifiers[name]
    raise ValueError(
        f"{place}: {cause}. A model knows a task only from training on its examples. "
        "Give --data=DIR, a dataset that has the task and that the model was trained on."
    )


def _read(
    task: tasks.Task, file: str, model: Checkpoint, known: _Known | None
) -> Iterator[_Puzzle]:
    """Yields the puzzles of a file. They must be of the model's size, and any name `known`."""
    if file == "-":
        if sys.stdin.isatty():
            print("Type or paste a puzzle, and then press Ctrl-D.", file=sys.stderr)
        assert task.read
        name = "standard input"
        questions = task.read(sys.stdin.buffer.read(MAX_BYTES + 1), name)
    else:
        name, questions = printable(file), list(_files.each_question(task, file))
    config = model.config
    for question in questions:
        unit = f"task {printable(question.puzzle)}, question" if question.puzzle else "line"
        place, kind = f"{name}, {unit} {question.line}", question.kind
        if kind.seq_len != config.seq_len or kind.vocab_size > config.vocab_size:
            raise ValueError(
                f"{place} holds {kind.title} of {kind.seq_len} cells, but the model reads "
                f"{config.seq_len} cells, with a vocabulary of {config.vocab_size}. Use a "
                f"checkpoint that was trained on {kind.title}."
            )
        yield _Puzzle(place, question.inputs, _identifier(task, question, known, place))


def _answers(
    args: argparse.Namespace, model: Checkpoint, task: tasks.Task, puzzles: Sequence[_Puzzle]
) -> Iterator[Sequence[_Answer]]:
    """Yields for each puzzle one answer."""
    how = {"most_confident": args.most_confident, "votes": args.votes, "task": task}
    for inputs, ids in _chunks(puzzles, _CHUNK):
        yield from zip(_by_puzzle(predict(model.params, model.config, inputs, ids, **how)))


def _traces(model: Checkpoint, puzzles: Sequence[_Puzzle]) -> Iterator[Sequence[_Answer]]:
    """Yields for each puzzle the answer of each segment, up to its first halt."""
    size = min(_TRACED_CHUNK, math.ceil(_TRACED_ANSWERS / model.config.halt_max_steps))
    for inputs, ids in _chunks(puzzles, size):
        segments = map(_by_puzzle, each_segment(model.params, model.config, inputs, ids))
        for answers in zip(*segments, strict=True):
            yield answers[: next((a.steps for a in answers if a.q_halt > 0), None)]


def _chunks(puzzles: Sequence[_Puzzle], size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields tokens, (puzzles, seq_len), and identifiers, (puzzles,)."""
    for start in range(0, len(puzzles), size):
        _, inputs, ids = zip(*puzzles[start : start + size], strict=True)
        yield np.array(list(map(list, inputs)), np.int32), np.array(ids, np.int32)


def _by_puzzle(prediction: Prediction) -> list[_Answer]:
    tokens = map(bytes, np.asarray(prediction.logits).argmax(-1).tolist())
    return list(map(_Answer, tokens, prediction.q_halt.tolist(), prediction.steps.tolist()))
