"""The TPU back end of the product. It has been interpreted and lowered, not timed."""

import jax

from pallas_kernels import dispatch
from pallas_kernels.gemm.config import Strategy
from pallas_kernels.gemm.problem import Matrix
from pallas_kernels.gemm.request import Call, Explanation, GemmBackend, three_pass_obstacle
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.hardware import Device


def _plan(call: Call) -> tuple[Bfloat16Passes, Strategy]:
    scheme = Bfloat16Passes.of(call.problem, "high")
    assert scheme is not None
    return scheme, call.request.strategy or "kern_a_kern_b"


def _explain(call: Call, device: Device) -> Explanation:
    scheme, strategy = _plan(call)
    return Explanation("mosaic_tpu", "", strategy, scheme=scheme.name)


def _run(call: Call, device: Device, a: Matrix, b: Matrix) -> jax.Array:
    from pallas_kernels.gemm.tpu import kernel  # Here, because Pallas takes a second to import.

    return kernel.gemm(a, b, *_plan(call)).astype(call.problem.out_dtype)


TPU = GemmBackend(
    "mosaic_tpu", _run, dispatch.TPU, three_pass_obstacle, dispatch.untimed, explain=_explain
)
