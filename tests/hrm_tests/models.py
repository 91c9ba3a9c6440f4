"""What the tests of the model share: one very small model, so that they share compilations too."""

import contextlib
import dataclasses
import io

import jax
import numpy as np
import pytest

import flyte_jax as fj
import hrm
from hrm.__main__ import main

CONFIG = hrm.Config(
    seq_len=16,
    vocab_size=6,
    puzzle_emb_ndim=8,
    hidden_size=8,
    num_heads=2,
    H_layers=1,
    L_layers=1,
    H_cycles=1,
    L_cycles=1,
    halt_max_steps=3,
    halt_exploration_prob=0.5,
    forward_dtype="float32",
)
RECIPE = hrm.Recipe(
    steps=6,
    batch_size=8,
    lr=1e-2,
    puzzle_emb_lr=1e-2,
    lr_warmup_steps=2,
    lr_min_ratio=0.1,
    average_decay=0.5,
    augment=True,
)
# The same sizes, with every part of the preset `quick`.
QUICK = dataclasses.replace(
    CONFIG,
    architecture="trm",
    H_layers=0,
    pos_encodings="none",
    position_tables="sudoku",
    qk_norm=True,
    normed_mlp=True,
    answer_feedback=True,
    halt_loss_weight=0.05,
    loss_type="softmax_cross_entropy",
)
QUICK_RECIPE = dataclasses.replace(
    RECIPE, muon_lr=0.02, clip_norm=1.0, auxiliary_loss=0.3, feedback_noise=0.15
)


def config(**changes):
    return dataclasses.replace(CONFIG, **changes)


def recipe(**changes):
    return dataclasses.replace(RECIPE, **changes)


def random_batch(config, size, seed=0):
    rng = np.random.default_rng(seed)
    inputs, labels = rng.integers(1, config.vocab_size, (2, size, config.seq_len), np.int32)
    ids = rng.integers(0, config.num_puzzle_identifiers, size, np.int32)
    return {"inputs": inputs, "labels": labels, "puzzle_identifiers": ids}


def by_name(params):
    """Returns the decoded parameters as NumPy arrays, under the authors' names."""
    leaves = jax.tree.leaves_with_path(jax.jit(fj.decode_tree)(params))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.array(x) for path, x in leaves
    }


def shapes_of(config, weight_format="flyte24"):
    """Returns the shapes and types of fresh parameters."""
    return jax.eval_shape(lambda: hrm.init(jax.random.key(0), config, weight_format))


def random_weights(config, seed=0):
    """Returns a state dictionary in which, unlike a fresh one, nothing is zero."""
    shapes = shapes_of(config, None)
    rng = np.random.default_rng(seed)
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.float32(
            rng.standard_normal(x.shape) / np.sqrt(x.shape[-1])
        )
        for path, x in jax.tree.leaves_with_path(shapes)
    }


def command(*argv):
    """Runs `python -m hrm` in this process."""
    main(list(map(str, argv)))


def refusal(*argv):
    """Returns the message with which a command exits. The parser prints its own, with status 2."""
    with pytest.raises(SystemExit) as raised, contextlib.redirect_stderr(io.StringIO()) as printed:
        command(*argv)
    message = printed.getvalue().rstrip("\n") if raised.value.code == 2 else raised.value.code
    assert message.startswith("error: ")
    return message
