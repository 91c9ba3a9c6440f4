"""Times a model on each tier routing: a step and a segment, the training loop, or solving.

python -m benchmarks.hrm                                               # the published model, Sudoku
python -m benchmarks.hrm --seq_len=900 --vocab_size=6 --batch_size=96  # the same, mazes
python -m benchmarks.hrm --preset=trm-sudoku --L_cycles=4              # any preset, and any field
python -m benchmarks.hrm --data=sudoku9                                # the training loop
python -m benchmarks.hrm --checkpoint=run --data=sudoku9               # puzzles a second
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from absl import app, flags

import hrm
from benchmarks import hrm_loop, hrm_solving, hrm_steps, report
from hrm import data, fields
from hrm.config import DATA_FIELDS
from hrm.training.presets import PRESETS, Preset

_PRESET = flags.DEFINE_enum("preset", "published", list(PRESETS), "Time this preset's model.")
_SEQ_LEN = flags.DEFINE_integer("seq_len", 81, "A puzzle has this many tokens.")
_VOCAB_SIZE = flags.DEFINE_integer("vocab_size", 11, "There are this many kinds of token.")
_BATCH_SIZE = flags.DEFINE_integer(
    "batch_size", None, "Time batches of this size. Default: 384 in steps, 128 in solving.", 1
)
_ROUTINGS = flags.DEFINE_list(
    "routings", ["L", "split", "H"], "Time any of the routings split, L and H."
)
_KERNELS = flags.DEFINE_integer("kernels", 12, "List this many of a step's longest kernels.", 0)
_CHECKPOINT = flags.DEFINE_string("checkpoint", None, "Time this trained model's solving.")
_DATA = flags.DEFINE_string(
    "data", None, "Solve this dataset or, with no --checkpoint, train on it."
)
_STEPS = flags.DEFINE_integer("steps", 200, "Time this many steps of the training loop.", 2)
_PUZZLES = flags.DEFINE_integer("puzzles", 4096, "Solve at most this many puzzles.", 1)
_OUT = flags.DEFINE_string("out", None, "Write the results to this JSON file.")
_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
_MODEL_FLAGS = [
    _DEFINE[fields.flag_type(field)](field.name, None, field.metadata["help"])
    for field in dataclasses.fields(hrm.Config)
    if field.name not in DATA_FIELDS
]


def _preset() -> Preset:
    preset = PRESETS[_PRESET.value]
    given = {flag.name: flag.value for flag in _MODEL_FLAGS if flag.present}
    return preset.changed(config=given, recipe={})


def _training_batch_size() -> int:
    if _BATCH_SIZE.value is None and jax.default_backend() == "cpu":
        raise ValueError("The default batch of 384 is for a GPU. On a CPU, try --batch_size=2.")
    return _BATCH_SIZE.value or 384


def _refuse(unused: Sequence[flags.FlagHolder[Any]], subject: str) -> None:
    if ignored := [f"--{flag.name}" for flag in unused if flag.present]:
        raise ValueError(
            f"Got {ignored[0]}, which does not apply to timing {subject}. Leave it out."
        )


def _time_steps() -> None:
    _refuse([_STEPS], "single steps")
    preset = _preset()
    config = hrm.Config(**preset.config, seq_len=_SEQ_LEN.value, vocab_size=_VOCAB_SIZE.value)
    recipe = hrm.Recipe(**{**preset.recipe, "steps": 10**6, "batch_size": _training_batch_size()})
    totals, kernels = hrm_steps.benchmark(config, recipe, _ROUTINGS.value, _KERNELS.value)
    report.publish(totals, None)
    print()
    report.print_table(kernels)
    if _OUT.value:
        report.write_json(_OUT.value, [*totals, *kernels])


def _time_loop(folder: str) -> None:
    _refuse([_SEQ_LEN, _VOCAB_SIZE, _KERNELS, _PUZZLES], "the loop on a dataset")
    dataset = data.load(folder, "train")
    rows = hrm_loop.benchmark(
        _preset(), dataset, _training_batch_size(), _STEPS.value, _ROUTINGS.value
    )
    report.publish(rows, _OUT.value)


def _time_solving(path: str) -> None:
    if not _DATA.value:
        raise ValueError(f"Got --checkpoint={path}. Give --data too, for its puzzles.")
    _refuse([_PRESET, _SEQ_LEN, _VOCAB_SIZE, _STEPS], "a checkpoint")
    _refuse(_MODEL_FLAGS, "a checkpoint")
    checkpoint, dataset = hrm.load_checkpoint(path), data.load(_DATA.value, "test")
    checkpoint.check_reads(dataset.description)
    puzzles = next(dataset.test_batches(min(_PUZZLES.value, len(dataset))))
    rows = hrm_solving.benchmark(checkpoint, puzzles, _BATCH_SIZE.value or 128, _ROUTINGS.value)
    report.publish(rows, _OUT.value)


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv, _OUT.value):
        if not _ROUTINGS.value:
            raise ValueError("Got an empty --routings. Name any of split, L and H.")
        if _CHECKPOINT.value:
            _time_solving(_CHECKPOINT.value)
        elif _DATA.value:
            _time_loop(_DATA.value)
        else:
            _time_steps()


if __name__ == "__main__":
    app.run(main)
