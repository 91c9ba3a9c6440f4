"""The flags with which `eval` and `solve` think for longer."""

import dataclasses

from absl import flags

from hrm.commands import options
from hrm.config import Config

MAX_SEGMENTS = 100_000

FLAGS: options.Table = {
    "halt_max_steps": (int, "Run up to this many segments. Default: as in training.", None),
    "most_confident": (bool, "Run all segments, and answer with that of highest q_halt.", False),
    "votes": (int, "Solve each puzzle under this many symmetries, and let the answers vote.", 1),
}


def config(values: flags.FlagValues, trained: Config) -> Config:
    """Returns a model's config, with the number of segments that the flags ask for."""
    if (segments := values.halt_max_steps) is None:
        return trained
    if not 1 <= segments <= MAX_SEGMENTS:
        raise ValueError(f"Got --halt_max_steps={segments}. Use from 1 to {MAX_SEGMENTS:,}.")
    return dataclasses.replace(trained, halt_max_steps=segments)
