"""Token mixing: a gated MLP along the positions, then the residual sum and a norm along them."""

import functools
from typing import NamedTuple, get_args

import jax

from pallas_kernels import platforms
from pallas_kernels.rowwise.rms_norm import residual_rms_norm
from pallas_kernels.rowwise.swiglu import swiglu
from pallas_kernels.tiers import SMEM_BYTES
from pallas_kernels.transformer.mixer.schedule import STAGES, Kernel, MixerSchedule, obstacle
from pallas_kernels.transformer.needs import LayerShape, Needs, Option
from pallas_kernels.transformer.operands import Projection, ResidualStream
from pallas_kernels.transformer.plan import LayerKernels

Arrays = tuple[jax.Array, ...]
Normed = tuple[ResidualStream, jax.Array]  # The result, and each feature's scale in float32.


def mix_and_norm(
    kernels: LayerKernels, h: ResidualStream, gate_up: Projection, down: Projection, eps: float
) -> ResidualStream:
    """Returns the transpose of the RMSNorm of `swiglu(x @ gate_up.T) @ down.T + x`.

    `h` and the result are (batch, positions, hidden), and `x` is `h.branch.mT`, which gets the
    whole cotangent. `gate_up` is (2 × intermediate, positions), the gate first, and `down` is
    (positions, intermediate).
    """
    stages = kernels.plan.fusion.mixer
    if stages is None:
        y = _twin(h.branch.mT, gate_up, down, eps).mT
        return ResidualStream(y, y)
    operands = platforms.vary_alike([h.branch, gate_up.bfloat16(), down.bfloat16()])
    _check(stages, *operands)
    return _fused(_FusedMixer(stages, kernels.device.cores, eps), *operands)[0]


def needs(shape: LayerShape) -> Needs:
    positions, intermediate = shape.positions, shape.mixer_intermediate
    assert positions
    assert intermediate
    state = 2 * shape.rows * shape.hidden
    traffic = [(state + 2 * 3 * positions * intermediate, state)]
    if reason := obstacle(positions, shape.hidden):
        return Needs("mixer", [], reason, traffic)
    options = [Option(n, f"{n} stages", _smem_bytes(positions, intermediate, n)) for n in STAGES]
    return Needs("mixer", options, None, traffic)


def _twin(x: jax.Array, gate_up: Projection, down: Projection, eps: float) -> jax.Array:
    """XLA fuses the transposes with the norm, where a row kernel would need padded copies."""
    mixed = down(swiglu(gate_up(x), implementation="xla"))
    return residual_rms_norm(mixed, x, eps=eps, implementation="xla")


def _smem_bytes(positions: int, intermediate: int, stages: int) -> int:
    schedules = (MixerSchedule(each, positions, intermediate, stages) for each in get_args(Kernel))
    return max(schedule.smem_bytes for schedule in schedules)


def _check(stages: int, h: jax.Array, gate_up: jax.Array, down: jax.Array) -> None:
    """The kernels pad the positions, which would hide a weight for a few more or fewer."""
    (_, positions, hidden), intermediate = h.shape, down.shape[1]
    if (gate_up.shape, down.shape) != ((2 * intermediate, positions), (positions, intermediate)):
        raise ValueError(
            f"Got weights of shapes {gate_up.shape} and {down.shape} for {positions} positions. "
            f"Give (2 × intermediate, {positions}) and ({positions}, intermediate)."
        )
    if obstacle(positions, hidden) or _smem_bytes(positions, intermediate, stages) > SMEM_BYTES:
        raise ValueError(
            f"Got a stream of shape {h.shape}, and a plan that mixes its tokens in {stages} "
            "stages. Make the plan for this model."
        )


class _FusedMixer(NamedTuple):
    stages: int
    cores: int
    eps: float


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(op: _FusedMixer, *operands: jax.Array) -> Normed:
    # Imported here, because Pallas takes a second to import.
    from pallas_kernels.transformer.mixer import launch

    y, scale = launch.forward(*op, *operands)
    return ResidualStream(y, y), scale


def _forward(op: _FusedMixer, *operands: jax.Array) -> tuple[Normed, Arrays]:
    stream, scale = _fused(op, *operands)  # An outer derivative then gets this gradient too.
    return (stream, scale), (*operands, stream.branch, scale)


def _backward(op: _FusedMixer, saved: Arrays, cotangents: Normed) -> Arrays:
    from pallas_kernels.transformer.mixer import launch

    *operands, y, scale = saved
    return launch.backward(op.stages, op.cores, operands, (y, *cotangents[0], scale))


_fused.defvjp(_forward, _backward)
