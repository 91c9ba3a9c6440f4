"""A tree as tensors and a manifest, written and read. docs/reference/files.md has the layout."""

import functools
import json
import re
import reprlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flyte_jax._array import FlyteArray, unpack
from flyte_jax._files.atomic import PathLike
from flyte_jax._files.structure import Keys, from_json, place, to_json
from flyte_jax._files.tensor_file import DTYPES, CorruptError, TensorFile, write_tensors
from flyte_jax._formats import FORMATS, Format

_VERSION = 1

# One entry holds everything. The library writes several in a random order, and then equal trees
# would give different files.
METADATA_KEY = "flyte_jax"

# The types that safetensors lacks. They are stored as uint8, with a last axis over their bytes.
_STORED_AS_BYTES = (
    *("int1", "int2", "int4", "uint1", "uint2", "uint4", "complex128"),
    *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"),
)
_DTYPE_NAMES = {*_STORED_AS_BYTES, *(dtype.name for dtype in DTYPES.values())}
_KEY_WORDS = {"threefry2x32": 2, "rbg": 4, "unsafe_rbg": 4}


def save(path: PathLike, tree: Any) -> None:
    """Writes `tree` to one safetensors file, atomically: a failure leaves `path` as it was.

    Args:
      path: The file to create or replace.
      tree: A pytree of flytes, JAX or NumPy arrays, PRNG keys, bool, int, float, str and None. A
        dictionary's keys are all str or all int. Containers other than dict, list and tuple, such
        as an optax state, load as dictionaries unless `fj.load` is given `like`.
    """
    tensors: dict[str, np.ndarray] = {}
    writer = TreeWriter(tensors.__setitem__)
    write_tensors(path, tensors, writer.metadata(to_json(tree, writer.leaf)))


class TreeWriter:
    """Hands each leaf's tensors to `store(name, tensor)`, and records them for the manifest."""

    def __init__(self, store: Callable[[str, np.ndarray], None]) -> None:
        self._store = store
        self._records: dict[str, Any] = {}

    def leaf(self, leaf: Any, keys: Keys) -> Any:
        """Stores `leaf`, and returns its node."""
        return _leaf_to_json(self._add, leaf, keys)

    def metadata(self, root: Any, origin: Any = None) -> dict[str, str]:
        """Returns the file's metadata. `origin` records the checkpoint that was converted."""
        manifest = {"version": _VERSION, "tree": root, "tensors": self._records, "origin": origin}
        text = json.dumps(manifest, separators=(",", ":"))
        return {METADATA_KEY: _seal(text.removeprefix("{"))}

    def _add(self, name: str, tensor: np.ndarray) -> None:
        self._records[name] = _record(tensor)
        self._store(name, _storable(tensor))


def holds_tree(file: TensorFile) -> bool:
    return METADATA_KEY in file.metadata


class TreeReader:
    """Reads a saved tree, one leaf at a time, and checks all that it reads."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        match _manifest(file):
            case {"version": 1, "tree": tree, "tensors": dict(records), "origin": origin}:
                self._tree, self._unread, self.origin = tree, records, origin
            case _:
                raise CorruptError("its manifest is incomplete")
        if strays := self._unread.keys() ^ file.sizes.keys():
            raise CorruptError(f"only one of its header and its manifest lists {min(strays)!r}")

    def unread_tree(self) -> Any:
        """Returns the tree, with a function that reads it, once, in the place of each array."""
        return from_json(self._tree, lambda node: functools.partial(self._leaf, node))

    def _leaf(self, node: Any) -> FlyteArray | np.ndarray | jax.Array:
        match node:
            case {"array": name}:
                return self._tensor(name)
            case {"flyte": str(format), "planes": list(names)} if format in FORMATS:
                planes = list(map(self._tensor, names))
                if _are_planes(planes, FORMATS[format]):
                    return FlyteArray(FORMATS[format], planes)
            case {"key": name, "impl": str(impl)} if impl in _KEY_WORDS:
                words = self._tensor(name)
                if words.dtype == np.uint32 and words.shape[-1:] == (_KEY_WORDS[impl],):
                    return jax.random.wrap_key_data(jnp.asarray(words), impl=impl)
        raise CorruptError(f"its tree has the invalid entry {reprlib.repr(node)}")

    def _tensor(self, name: Any) -> np.ndarray:
        # Once only, or a small file could fill memory by naming one tensor many times.
        if not isinstance(name, str) or name not in self._unread:
            raise CorruptError(f"tensor {reprlib.repr(name)} is missing or used twice")
        record, tensor = self._unread.pop(name), self._file.read(name)
        match record:
            case {"dtype": dtype} if dtype in _STORED_AS_BYTES:
                if tensor.dtype == np.uint8 and tensor.shape[-1:] == (jnp.dtype(dtype).itemsize,):
                    tensor = tensor.view(dtype)[..., 0]
        if _record(tensor) != record:
            raise CorruptError(f"tensor {name!r} does not match its checksum, type or shape")
        return tensor


def _manifest(file: TensorFile) -> Any:
    if not holds_tree(file):
        raise ValueError(
            f"{file.path} is an ordinary safetensors file, not one that flyte-jax wrote. Read it "
            "with fj.load(path, format=fj.flyte24), or run `flyte-jax convert` on it."
        )
    text = file.metadata[METADATA_KEY]
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"its manifest is not valid JSON ({error})") from None

    match manifest:  # The version comes first, because a later one may change any other rule.
        case {"version": int(version)} if version > _VERSION:
            raise ValueError(
                f"{file.path} has format version {version}, which is newer than the version "
                f"{_VERSION} that this release reads. Upgrade flyte-jax."
            )
    if text != _seal(text.partition(",")[2]):
        raise CorruptError("its manifest does not match its checksum")
    return manifest


def _seal(rest: str) -> str:
    """Opens a JSON object with the checksum of the `rest` of its text."""
    return f'{{"crc32":"{_crc(rest.encode())}",{rest}'


def _leaf_to_json(store: Callable[[str, np.ndarray], None], leaf: Any, keys: Keys) -> Any:
    """Returns the manifest's entry for `leaf`, and hands its tensors to `store`."""

    def add(array: Any, *suffix: str) -> str:
        if array.dtype.name not in _DTYPE_NAMES:
            raise TypeError(
                f"Cannot save {place(keys)}, an array of type {array.dtype}. Cast it to a type "
                "that JAX has, or view it as uint8."
            )
        name = "/" + "/".join(map(_escape, (*keys, *suffix)))
        # The library writes an array's memory as it lies, whatever its strides.
        store(name, np.asarray(array, jnp.dtype(array.dtype.name), order="C"))
        return name

    if isinstance(leaf, FlyteArray):
        planes, _ = unpack(leaf)
        if not _are_planes(planes, leaf.format):
            shapes = [plane.shape for plane in planes]
            raise ValueError(f"The planes of {place(keys)} have {shapes=}. Reshape them alike.")
        return {
            "flyte": leaf.format.name,
            "planes": list(map(add, planes, leaf.format.plane_names)),
        }
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        if (impl := str(jax.random.key_impl(leaf))) not in _KEY_WORDS:
            raise TypeError(f"Cannot save {place(keys)}, a {impl} key. Save jax.random.key_data.")
        return {"key": add(jax.random.key_data(leaf)), "impl": impl}
    if isinstance(leaf, jax.Array | np.ndarray | np.generic) and not np.ma.isMaskedArray(leaf):
        return {"array": add(leaf)}
    raise TypeError(
        f"Cannot save {place(keys)}, of type {type(leaf).__name__}: it is neither an array nor "
        "a pytree. Use a plain dict, list, tuple or array, or register the class as a pytree."
    )


def _escape(key: str | int) -> str:
    """Keeps the names of different paths apart, and within UTF-8."""
    return re.sub("[%/\ud800-\udfff]", lambda match: f"%{ord(match[0]):X}", str(key))


def _are_planes(planes: Sequence[Any], format: Format) -> bool:
    dtypes = tuple(plane.dtype for plane in planes)
    return dtypes == format.plane_dtypes and len({plane.shape for plane in planes}) == 1


def _record(tensor: np.ndarray) -> dict[str, Any]:
    crc = _crc(tensor.reshape(-1).view(np.uint8).data)
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "crc32": crc}


def _crc(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def _storable(tensor: np.ndarray) -> np.ndarray:
    return tensor[..., None].view(np.uint8) if tensor.dtype.name in _STORED_AS_BYTES else tensor
