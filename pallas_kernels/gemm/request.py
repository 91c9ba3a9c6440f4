"""What a caller asks of a product, and how each of its back ends answers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, get_args

from pallas_kernels import dispatch
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gemm.config import Config, Strategy, check_strategy
from pallas_kernels.gemm.problem import Precision, Problem
from pallas_kernels.hardware import Device


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller has named. Whatever is None is ours to choose.

    `is_derivative` says that the caller named it for another product, whose derivative this is in.
    `is_gram` says that B is A's transpose.
    """

    precision: Precision = "high"
    implementation: Implementation | None = None
    strategy: Strategy | None = None
    config: Config | None = None
    is_derivative: bool = False
    is_gram: bool = False

    def __post_init__(self) -> None:
        precision, implementation, strategy, config, *_ = vars(self).values()
        if precision not in get_args(Precision):
            raise ValueError(f"Unknown {precision=}. Use one of {get_args(Precision)}.")
        dispatch.check_implementation(implementation)
        if strategy is not None:
            check_strategy(strategy)
        if not isinstance(config, Config | None):
            raise TypeError(
                f"Got {config=}. Pass fj.explain(...).config, or fj.Config.from_json(text)."
            )
        if config and strategy not in (None, config.strategy):
            raise ValueError(f"Got {strategy=}, but the config is for {config.strategy}. Drop one.")
        if implementation == "mosaic_tpu" and config:
            raise ValueError(f"A config is for Hopper, but got {implementation=}. Drop the config.")
        if implementation in ("xla", "mosaic_gpu_mma") and (strategy or config):
            owner = "XLA" if implementation == "xla" else "The mma kernel"
            raise ValueError(
                f"{owner} has no strategy or config, but got {strategy or config}. Drop it."
            )

    @property
    def named(self) -> Implementation | None:
        """The implementation that must run, if one is named or implied."""
        return self.implementation or ("mosaic_gpu" if self.strategy or self.config else None)


class Call(NamedTuple):
    """A product as the dispatcher and the back ends see it.

    `on_mixed_mesh` says that the mesh has Auto axes beside others, so that XLA must divide it.
    """

    problem: Problem
    request: Request
    on_mixed_mesh: bool = False


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What will run.

    Attributes:
      implementation: The back end.
      reason: Why that one, and why that scheme.
      strategy: Where a kernel converts each operand.
      config: The parameters of Hopper's kernel.
      smem_bytes: The shared memory of one program of a GPU kernel.
      scheme: How it multiplies, such as "two float16 passes".
      fallback: The scheme that runs instead if the guard refuses the data. Empty with no guard.
    """

    implementation: Implementation
    reason: str
    strategy: Strategy | None = None
    config: Config | None = None
    smem_bytes: int = 0
    scheme: str = ""
    fallback: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmBackend(dispatch.Backend):
    """A back end of the product. `explain(call, device)` says how its `run` would multiply."""

    explain: Callable[[Call, Device], Explanation]


def kernel_obstacle(call: Call, device: Device) -> str | None:
    """Says why no kernel can make this product, on whatever device."""
    if call.on_mixed_mesh:
        return (
            "the mesh has Auto axes beside Explicit or Manual ones, and only XLA can divide over "
            "those"
        )
    if call.problem.is_wide:
        return "the kernels have no float64 arithmetic"
    return None


def three_pass_obstacle(call: Call, device: Device) -> str | None:
    """Says why a kernel that has only the bfloat16 passes of "high" cannot make this product."""
    if call.request.precision == "highest":
        return "only Hopper's wgmma kernels match float32 arithmetic, as precision='highest' asks"
    return kernel_obstacle(call, device)


def kernel_drawback(call: Call, device: Device) -> str | None:
    """Says why XLA is the better choice than a GPU kernel for this product, if it is."""
    problem = call.problem
    if problem.is_bfloat16:
        return "both operands are bfloat16, so nothing needs converting"
    if problem.passes_gain_nothing:
        return "float32 arithmetic is as fast for a short K, or for a vector times plain floats"
    if problem.is_k_major_matvec:
        return "it decodes and sums the rows of a matrix-vector product at full bandwidth"
    if problem.is_short_matvec:
        return "a kernel would save a small matrix-vector product little, and compiles slowly"
    if problem.is_thin or problem.m * problem.k * problem.n < 16**3:
        return "the matrices are much smaller than a tile"
    return None
