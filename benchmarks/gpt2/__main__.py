"""GPT-2 in stock NNX layers: lifted onto flytes, against the same model on float32 weights.

python -m benchmarks.gpt2 --parts=compile,accuracy --weights=gpt2    # the public model's folder
python -m benchmarks.gpt2 --parts=token,step                         # width 4096, for a GPU
python -m benchmarks.gpt2 --parts=run --text=FILE

compile:  seconds to trace, lower and compile a model of the public one's shape.
accuracy: the public model's logits and greedy tokens, and the temporaries of one token.
token:    one token after 128 cached ones, for 1 and 16 sequences.
step:     a training step on 8,192 tokens, on float32 weights, lifted at each precision.
run:      300 AdamW steps on the bytes of a text, with weights and moments in 7 bytes a parameter.
"""

import dataclasses
import itertools
import os
import time
from collections.abc import Iterator, Sequence

from absl import app, flags

from benchmarks import report
from benchmarks.gpt2 import inference, training
from benchmarks.gpt2.sizes import FULL, TOY

_PARTS = flags.DEFINE_list("parts", "compile", "Choose among compile, accuracy, token, step, run.")
_WEIGHTS = flags.DEFINE_string(
    "weights", None, "Name openai-community/gpt2's folder, for accuracy."
)
_TEXT = flags.DEFINE_string("text", None, "The part `run` trains on this file's bytes.")
_LAYERS = flags.DEFINE_integer("layers", None, "Give token and step this depth, not 4.", 1)
_TOY = flags.DEFINE_bool("toy", False, "Make every part tiny, to see that it runs.")
_OUT = flags.DEFINE_string("out", None, "Write the results to this JSON file.")


def chosen_parts() -> list[Iterator[report.Row]]:
    """Returns the rows of each part. Nothing is measured until they are read."""
    sizes = TOY if _TOY.value else FULL
    wide = dataclasses.replace(sizes.wide, layers=_LAYERS.value or sizes.wide.layers)
    folder, text = _WEIGHTS.value or "", _TEXT.value or ""
    parts = {
        "compile": inference.compile_time(sizes.public, sizes.cached_tokens),
        "accuracy": inference.accuracy(folder, sizes.new_tokens),
        "token": inference.one_token(wide, sizes.token_sequences, sizes.cached_tokens),
        "step": training.one_step(wide, *sizes.step_batch),
        "run": training.run(text, sizes.bytewise, *sizes.run_batch, sizes.run_steps),
    }
    if not _PARTS.value or set(_PARTS.value) - parts.keys():
        raise ValueError(f"Got --parts={','.join(_PARTS.value)}. Choose from {', '.join(parts)}.")
    if "accuracy" in _PARTS.value and not os.path.isdir(folder):
        raise ValueError(f"Got --weights={folder}. Name a folder with openai-community/gpt2.")
    if "run" in _PARTS.value and not os.path.isfile(text):
        raise ValueError(f"Got --text={text}. Name a file to train on.")
    return [parts[name] for name in _PARTS.value]


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv, _OUT.value):
        parts, rows, start = chosen_parts(), [], time.perf_counter()
        print(", ".join(f"{key}: {value}" for key, value in report.machine().items()))
        # Each row is shown and kept at once, so that a later failure loses nothing.
        for row in itertools.chain(*parts):
            rows.append(row)
            print(f"{time.perf_counter() - start:4.0f} s  {report.as_line(row)}", flush=True)
            if _OUT.value is not None:
                report.write_json(_OUT.value, rows)


if __name__ == "__main__":
    app.run(main)
