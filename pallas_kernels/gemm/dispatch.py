"""Which implementation multiplies, and why; and the product by that implementation."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import hardware, launch
from pallas_kernels.gemm import tuning, xla
from pallas_kernels.gemm.config import Config, Strategy, check_strategy
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.schedule import Schedule
from pallas_kernels.hardware import Gpu
from pallas_kernels.launch import Implementation

Precision = Literal["high", "highest"]


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller has named. Whatever is None is ours to choose."""

    precision: Precision = "high"
    implementation: Implementation | None = None
    strategy: Strategy | None = None
    config: Config | None = None

    def __post_init__(self) -> None:
        precision, implementation, strategy, config = vars(self).values()
        if precision not in get_args(Precision):
            raise ValueError(f"Unknown {precision=}. Use 'high' or 'highest'.")
        launch.check_implementation(implementation)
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
        if implementation == "xla" and (strategy or config):
            raise ValueError(
                f"XLA has no strategy or config, but got {strategy or config}. Drop it."
            )

    @property
    def kernel(self) -> Implementation | None:
        """The kernel that must run, if one is named or implied."""
        implied: Implementation | None = "mosaic_gpu" if self.strategy or self.config else None
        return None if self.implementation == "xla" else self.implementation or implied


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What will run. Only a kernel has a strategy, and only Hopper's a config and SMEM."""

    implementation: Implementation
    reason: str
    strategy: Strategy | None = None
    config: Config | None = None
    smem_bytes: int = 0


def choose(problem: Problem, request: Request, gpu: Gpu | None) -> Explanation:
    """Decides how to multiply on `gpu`, or without one. Raises if what is named cannot run."""
    if request.implementation == "xla":
        return Explanation("xla", "The caller named XLA.")
    on_tpu = request.kernel == "mosaic_tpu"
    if obstacle := _obstacle(problem, request) or (
        not on_tpu and hardware.mosaic_gpu_obstacle(gpu)
    ):
        return refer_to_xla(request, obstacle)
    if problem.is_empty:
        return Explanation("xla", "There is nothing to multiply.")
    if on_tpu:
        strategy = request.strategy or "kern_a_kern_b"
        return Explanation("mosaic_tpu", "The caller named the TPU kernel.", strategy)
    if not request.kernel and (advantage := tuning.xla_advantage(problem)):
        return refer_to_xla(request, advantage)

    assert gpu is not None
    if config := request.config:
        reason = "The caller gave the config."
    elif config := tuning.look_up(problem, gpu, request.strategy):
        reason = f"The config is in the table for {gpu.name}."
    else:
        config = tuning.guess(problem, gpu, request.strategy)
        reason = "The config is the heuristic's: no table has this product."
    schedule = Schedule.of(problem, config)
    if schedule.obstacle:
        raise ValueError(f"{config} does not fit these operands: {schedule.obstacle}.")
    return Explanation("mosaic_gpu", reason, config.strategy, config, schedule.smem_bytes)


def refer_to_xla(request: Request, reason: str) -> Explanation:
    """Explains that XLA runs, or raises if the caller has named a kernel."""
    if request.kernel:
        raise launch.cannot_run(request.kernel, reason)
    return Explanation("xla", f"XLA runs because {reason}.")


def gemm(a: Matrix, b: Matrix, out_dtype: np.dtype, request: Request, gpu: Gpu | None) -> jax.Array:
    """Returns `a @ b` on one device. The operands have the same rank; batch axes broadcast."""
    a, b, unfold = fold_batch(a, b)
    problem = Problem.of(a, b, out_dtype)
    if request.kernel:
        gpu = gpu or hardware.H100  # A machine without a GPU can still lower or interpret.
    choice = choose(problem, request, gpu)

    def on_cpu(a: Matrix, b: Matrix) -> jax.Array:
        return xla.on_cpu(a, b).astype(out_dtype)

    def on_accelerator(a: Matrix, b: Matrix) -> jax.Array:
        return xla.on_accelerator(a, b, request.precision == "highest", out_dtype).astype(out_dtype)

    kernel = functools.partial(_on_kernel, problem, choice, gpu)
    if problem.is_empty:
        return unfold(xla.zeros(a, b).astype(out_dtype))
    if request.kernel:
        return unfold(launch.insist(request.kernel, kernel, a, b))
    kernels = {"cuda": kernel} if choice.config else {}
    return unfold(lax.platform_dependent(a, b, cpu=on_cpu, default=on_accelerator, **kernels))


def _on_kernel(
    problem: Problem, choice: Explanation, gpu: Gpu | None, a: Matrix, b: Matrix
) -> jax.Array:
    # The kernels are imported here, because Pallas takes a second to import.
    if choice.config and gpu:
        from pallas_kernels.gemm import hopper

        return hopper.gemm(a, b, Schedule.of(problem, choice.config), gpu.cores)
    from pallas_kernels.gemm import tpu

    assert choice.strategy is not None
    return tpu.gemm(a, b, choice.strategy).astype(problem.out_dtype)


def fold_batch(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix, Callable[[jax.Array], jax.Array]]:
    """Makes one product of a batch that shares an operand, so that the operand is read once.

    Returns the new operands, and a function that gives their product the shape of the old one.
    """
    (*a_batch, m, k), (*b_batch, _, n) = a.shape, b.shape

    def folds(x: Matrix, other_batch: list[int]) -> bool:
        copy_is_cheap = not x.transposed or x.shape[-2] < 128
        return math.prod(x.shape[:-2]) > 1 and math.prod(other_batch) == 1 and copy_is_cheap

    def stack_rows(x: Matrix) -> Matrix:
        shape = *(1 for _ in a_batch), math.prod(x.shape[:-1]), k
        return x.stored(transposed=False).map(lambda plane: plane.reshape(shape))

    if folds(a, b_batch):
        return stack_rows(a), b, lambda out: out.reshape(*a_batch, m, n)
    if folds(b.mT, a_batch):
        return a, stack_rows(b.mT).mT, lambda out: jnp.moveaxis(out.reshape(m, *b_batch, n), 0, -2)
    return a, b, lambda out: out


def _obstacle(problem: Problem, request: Request) -> str | None:
    if problem.is_wide:
        return "the kernels have no float64 arithmetic"
    if request.precision == "highest":
        return "precision='highest' asks for float32 arithmetic, and the kernels use tensor cores"
    return None
