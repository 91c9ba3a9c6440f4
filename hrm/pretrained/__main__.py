"""Makes a checkpoint to ship, from a run.

Its matrices are flyte16, which is all that a bfloat16 model reads, and it halts a little later.
"""

import argparse
import sys

import flyte_jax as fj
from flyte_jax.internal import terminal
from hrm import load_checkpoint, save_checkpoint
from hrm.model.weights import dense_part

# It is taken from the logit of q_halt, and was chosen on the validation split. Training puts the
# threshold where an answer is as likely wrong as right, though one more segment would mend it.
_CAUTION = 4


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m hrm.pretrained", description=__doc__)
    parser.add_argument("run", help="Read this run's best checkpoint.")
    parser.add_argument("out", help="Write the new checkpoint to this folder.")
    args = parser.parse_args(arguments)
    model = load_checkpoint(args.run)
    dense = fj.decode_tree(dense_part(model.params))
    dense["q_head"]["bias"] = dense["q_head"]["bias"].at[0].subtract(_CAUTION)
    narrow = fj.encode_tree(dense, fj.flyte16, where=lambda _, x: x.ndim == 2)
    save_checkpoint(args.out, model.params | narrow, model.config, model.description)


if __name__ == "__main__":
    with terminal.command_line("Name a smaller model."):
        main(sys.argv[1:])
