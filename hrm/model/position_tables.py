"""A task's own position tables: one for each coordinate, such as a cell's row, column and box."""

import jax
import jax.numpy as jnp
import numpy as np

from hrm import tasks
from hrm.config import Config
from hrm.model import layers
from hrm.model.architecture import Parameter, Params


def parameters(config: Config) -> dict[str, Parameter]:
    """Returns a (values, hidden_size) table for each coordinate, by its dotted name."""
    return {
        f"embed_coordinates.{name}": Parameter.matrix(int(values.max()) + 1, config.hidden_size)
        for name, values in _coordinates(config).items()
    }


def embed(params: Params, config: Config) -> jax.Array:
    """Returns the sum of each token's rows, (positions, hidden_size). The prefix gets zeros."""
    coordinates, dtype = _coordinates(config), config.dtype("L")
    one_hot = np.hstack([np.eye(values.max() + 1)[values] for values in coordinates.values()])
    one_hot = np.pad(one_hot, [(config.prefix_len, 0), (0, 0)])
    tables = [params["embed_coordinates"][name].astype(dtype) for name in coordinates]
    return layers.multiply(jnp.asarray(one_hot, dtype), jnp.concatenate(tables))


def _coordinates(config: Config) -> dict[str, np.ndarray]:
    if not (name := config.position_tables):
        return {}
    if not (coordinates := tasks.find(name).coordinates):
        raise ValueError(
            f"Got position_tables={name!r}, but that task has no coordinates. Leave it empty, and "
            "use pos_encodings."
        )
    return coordinates(config.seq_len)
