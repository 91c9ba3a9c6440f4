"""The named lists of products that `--cases` accepts."""

import dataclasses
from collections.abc import Iterable

import jax.numpy as jnp

from flyte_jax.internal import Case, Operand, store

_BAND = "band:"


class Band(Case):
    """The square of the matrix exp(−|i − j| / 100), which every guard refuses."""

    def __str__(self) -> str:
        return _BAND + super().__str__()

    def random_operands(self, positive: bool = False) -> tuple[Operand, Operand]:
        def band(rows: int, columns: int, type_name: str) -> Operand:
            distances = jnp.abs(jnp.arange(rows)[:, None] - jnp.arange(columns)[None])
            return store(jnp.exp(distances.astype(float) / -100), type_name)

        return band(self.m, self.k, self.a), band(self.k, self.n, self.b)

    @property
    def tolerance(self) -> float:
        """The bound on any data. All values are positive, so it bounds the relative error too."""
        return {"tensorfloat32": 2**-9, "highest": self.k * 2**-24}.get(self.precision, 2**-14)


def _cubes(*sizes: int, types: str = "flyte24@flyte24") -> list[str]:
    return [f"{size}x{size}x{size}:{types}" for size in sizes]


_SQUARE = _cubes(1024, 2048, 4096, 8192)
_SKINNY = [
    f"{m}x8192x8192:{a}@flyte24{order}"
    for m in (1, 16)
    for a in ("float32", "bfloat16")
    for order in ("", ".T")
]
_MEDIUM = [f"{m}x8192x8192:float32@flyte24" for m in (64, 128, 256, 1024)]
_OTHER = [
    *_cubes(4096, types="bfloat16@flyte24"),
    "64x512x512x512",
    "16x768x50257:float32@flyte24",
    "16x768x50257:float32@flyte24.T",
    *_cubes(1000, 4097),
]

SUITES = {
    # The products in the H100's table.
    "table": _SQUARE + _SKINNY + _MEDIUM + _OTHER,
    # The products in the H200's table.
    "large": [
        f"{cube}:{precision}"
        for cube in _cubes(4096, 8192, types="float32@float32")
        for precision in ("tensorfloat32", "fast", "high", "highest")
    ],
    # The products of the table, the ones that XLA serves, and some that we lose.
    "gpu": [
        *_SQUARE,
        *_cubes(1024, 2048, 4096, 8192, types="float32@float32"),
        "16x8192x8192:float32@float32",
        *_cubes(2048, 4096, 8192, types="complex64@complex64"),
        "band:4096x4096x4096:float32@float32",
        *_SKINNY,
        *_MEDIUM,
        *_OTHER,
        *_cubes(4096, types="flyte16@flyte16"),
        "16x8192x8192:bfloat16@flyte16",
        *_cubes(256),
        "16384x16384x1:flyte40@float64",
        *(f"8192x8192x8192:flyte{bits}@flyte{bits}" for bits in (40, 48, 56)),
    ],
    # Those that `--implementation=mosaic_gpu_mma` is for.
    "few_rows": [
        f"{m}x8192x8192:float32@flyte24{order}" for m in (1, 16, 64, 128) for order in ("", ".T")
    ],
    "cpu": [f"{m}x4096x4096:float32@flyte24" for m in (1, 16, 512)],
    # Layers of public models, kept out of the table in order to judge the heuristic.
    "layers": [
        "1024x768x2304:float32@flyte24",  # GPT-2, QKV
        "1024x3072x768:float32@flyte24",  # GPT-2, MLP down
        "4096x1024x4096:float32@flyte24.T",  # BERT large, MLP up
        "6304x768x3072:float32@flyte24.T",  # ViT base, 32 images, MLP up
        "1500x1280x5120:float32@flyte24.T",  # Whisper large, MLP up
        "8x4096x11008:bfloat16@flyte24.T",  # Llama 2 7B, decoding, MLP up
        "32x14336x4096:bfloat16@flyte24.T",  # Llama 3 8B, decoding, MLP down
        "2048x4096x6144:bfloat16@flyte24.T",  # Llama 3 8B, prefill, QKV
        "128x384x30522:float32@flyte24.T",  # MiniLM, vocabulary
        "31488x512x3072:bfloat16@flyte24",  # HRM, gate and up
    ],
}
CASES_HELP = (
    f"Take these products, as [BATCHx]MxKxN[:A@B[.T]][:PRECISION], or one of {list(SUITES)}."
)


def parse(names: Iterable[str]) -> list[Case]:
    """Returns the products that `names` spell out, or name as suites."""
    cases = (_parse(case) for name in names for case in SUITES.get(name.strip(), [name]))
    return list(dict.fromkeys(cases))


def _parse(name: str) -> Case:
    case = Case.parse(name.removeprefix(_BAND))
    return Band(*dataclasses.astuple(case)) if name.startswith(_BAND) else case
