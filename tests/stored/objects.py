"""The objects that `objects.pickle` and `orbax/` hold, as the release, d8c74ae, stored them.

Running this file there, on jax 0.10.2, wrote both into the folder that its argument names.
"""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import flyte_jax as fj
import hrm

VALUES = np.array([[1 / 3, -2e-30, 7e30], [0, np.inf, -np.pi]])
GRADIENT = np.array([0.3, -1.7, 2.9], np.float32)


def flytes():
    """Needs 64-bit mode."""
    narrow = {name: fj.encode(VALUES.astype(np.float32), name) for name in ("flyte16", "flyte24")}
    return narrow | {name: fj.encode(VALUES, name) for name in ("flyte40", "flyte48", "flyte56")}


def optimizer():
    return fj.compress_state(optax.scale_by_adam(), fj.flyte16, key=jax.random.key(0))


def configs():
    return {
        "fj.Config": fj.Config("kern_a_pack_b", 128, 64, 32, 3, split_k=2),
        "hrm.Config": hrm.Config(16, 6, hidden_size=32, num_heads=2, puzzle_emb_ndim=32),
        "hrm.Recipe": hrm.Recipe(steps=7, batch_size=4, lr=0.5),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    _, state = optimizer().update(GRADIENT, optimizer().init(GRADIENT))
    objects = {"flyte": fj.encode(VALUES.astype(np.float32), fj.flyte24), "state": state}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects | configs()))
    with jax.enable_x64(True), ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", jax.tree.map(np.asarray, flytes()))
