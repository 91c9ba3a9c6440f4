"""The record that tells one architecture from another, and how a config's name finds it."""

import dataclasses
import importlib
import importlib.util
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from hrm.config import Config
from hrm.model import architectures
from hrm.tiers.memory import Plan

Params = dict[str, Any]
Sums = dict[str, jax.Array]  # Named scalars, each summed over the rows of a batch.

# A checkpoint names its architecture, and must not be able to import just any module.
_PLUGIN_PREFIX = "hrm_architecture_"


class Parameter(NamedTuple):
    """An array's shape and first values: truncated normal with `std`, or else all `fill`."""

    shape: tuple[int, ...]
    std: float = 0.0
    fill: float = 0.0

    @classmethod
    def matrix(cls, outputs: int, inputs: int) -> "Parameter":
        """Returns an (outputs, inputs) matrix with LeCun's initial scale."""
        return cls((outputs, inputs), std=inputs**-0.5)


class Latents(NamedTuple):
    """The states of the H level and the L level, each (batch, positions, hidden_size)."""

    z_H: jax.Array
    z_L: jax.Array


class Outputs(NamedTuple):
    """Float32 logits of the tokens, (batch, seq_len, vocab_size), and of two Q-values, (batch,)."""

    logits: jax.Array
    q_halt: jax.Array
    q_continue: jax.Array


class Counts(NamedTuple):
    """How often a segment runs a block of each level, and passes a state between the levels."""

    l_blocks: int
    h_blocks: int
    handovers: int


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """What lies between the embeddings and the heads, which all architectures share.

    Attributes:
      parameters: `(config)` gives its own parameters, by dotted name. All are trained.
      counts: `(config)` gives the work of one segment, for the tier manager.
      segment: `(params, config, plan, latents, x)` gives the next latents, of the same types. `x`
        is the embedded puzzle, (batch, positions, hidden_size). The heads read `z_H`, and the
        gradient flows back from it as far as this function lets it.
      halts: `(config, outputs)` gives the rows that ask to halt in training, as booleans, (batch,).
      halting_loss: `(config, outputs, is_exact, is_last, look_ahead)` gives the terms of that
        loss, as sums over rows, under names that end in "_loss". `is_exact` marks the rows whose
        answer is right, and `is_last` those that have had their last segment. `look_ahead()` runs
        one more segment, with no gradient, for its outputs.
      check: `(config)` raises a ValueError if the architecture cannot have that config.
      ignores: The config's fields that it does not read, each with the value that says so.
      needs_positions: Whether only the config's encodings and tables tell positions apart.
    """

    parameters: Callable[[Config], dict[str, Parameter]]
    counts: Callable[[Config], Counts]
    segment: Callable[[Params, Config, Plan, Latents, jax.Array], Latents]
    halts: Callable[[Config, Outputs], jax.Array]
    halting_loss: Callable[[Config, Outputs, jax.Array, jax.Array, Callable[[], Outputs]], Sums]
    check: Callable[[Config], None] = lambda config: None
    ignores: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    needs_positions: bool = False


def q_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the binary cross-entropy of Q-value logits, summed over rows. Both are (batch,)."""
    return optax.sigmoid_binary_cross_entropy(logits, targets.astype(jnp.float32)).sum()


def architecture_of(config: Config) -> Architecture:
    """Returns the `ARCHITECTURE` of the module that `config.architecture` names.

    For NAME, that is hrm/model/architectures/NAME.py, or else hrm_architecture_NAME.py anywhere on
    Python's path. A config that the architecture cannot have is a ValueError.
    """
    name = config.architecture
    for module in f"{architectures.__name__}.{name}", _PLUGIN_PREFIX + name:
        if importlib.util.find_spec(module):
            found = getattr(importlib.import_module(module), "ARCHITECTURE", None)
            if not isinstance(found, Architecture):
                raise ValueError(f"{module} has no ARCHITECTURE. Define it as an Architecture.")
            found.check(config)
            return found
    built_in = ", ".join(module.name for module in pkgutil.iter_modules(architectures.__path__))
    raise ValueError(
        f"There is no architecture {name!r}. Use one that is built in ({built_in}), or put "
        f"{_PLUGIN_PREFIX}{name}.py on Python's path."
    )
