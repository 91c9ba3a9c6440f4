"""What the tests of files share."""

import json
import zlib
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np

VERSION_1 = Path(__file__).with_name("data") / "version_1.safetensors"


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_identical(actual, expected):
    """Compares containers, formats, types, shapes and bits, so NaN and -0.0 count too."""

    def exactly(leaf):
        if not hasattr(leaf, "dtype"):
            return repr(leaf)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return str(leaf.dtype), exactly(jax.random.key_data(leaf))
        return leaf.dtype.name, leaf.shape, np.asarray(leaf).tobytes()

    chex.assert_trees_all_equal_structs(actual, expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        chex.assert_equal(exactly(a), exactly(b))


def read_raw(path):
    """Returns the header and the data of a safetensors file, without the library."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def write_raw(path, header, data, **json_options):
    text = json.dumps(header, **json_options).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def rewrite_manifest(path, **changes):
    """Changes members of the manifest, and renews its checksum as docs/reference/files.md says."""
    header, data = read_raw(path)
    manifest = json.loads(header["__metadata__"]["flyte_jax"]) | changes
    del manifest["crc32"]
    rest = json.dumps(manifest)[1:]
    header["__metadata__"]["flyte_jax"] = f'{{"crc32":"{zlib.crc32(rest.encode()):08x}",{rest}'
    write_raw(path, header, data)
