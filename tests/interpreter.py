"""Runs kernels on the CPU. A GPU kernel with a data race fails."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.experimental.pallas.tpu as pltpu
import jax.numpy as jnp
import numpy as np


@contextlib.contextmanager
def as_tpu():
    params = pltpu.InterpretParams(uninitialized_memory="nan")
    with jax.default_device(jax.devices("cpu")[0]), pltpu.force_tpu_interpret_mode(params):
        yield


@contextlib.contextmanager
def as_gpu(detect_races=True):
    from jax._src.effects import custom_derivatives_allowed_effects as allowed
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    with contextlib.ExitStack() as stack:
        for patch in _stand_ins():
            stack.enter_context(patch)
        # A gradient rule with `optimize_remat` would refuse the interpreter's callbacks.
        stack.enter_context(mock.patch.object(allowed, "filter_not_in", return_value=[]))
        copy_out = _with_predicate(gpu_callbacks.copy_smem_to_gmem)
        stack.enter_context(mock.patch.object(gpu_callbacks, "copy_smem_to_gmem", copy_out))
        get = _with_peers(gpu_callbacks)
        stack.enter_context(mock.patch.object(gpu_callbacks, "call_get", get))
        if jax.__version_info__[:2] == (0, 11):
            wgmma = gpu_callbacks.fail_on_exception(_with_registers(gpu_callbacks))
            stack.enter_context(mock.patch.object(gpu_callbacks, "wgmma", wgmma))
            stack.enter_context(mock.patch.object(pl, "run_state", _run_on_accumulator))
        stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        stack.enter_context(
            plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=detect_races))
        )
        yield
        jax.effects_barrier()
    assert not (
        detect_races and gpu_callbacks.get_races().races_found
    )  # jax 0.11 only prints them.


def _stand_ins():
    """The interpreter has no layouts and no warps, and cannot set an accumulator."""
    from jax._src.pallas.mosaic_gpu import primitives
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax._src.state.primitives import ref_set

    from pallas_kernels.gpu import ptx
    from pallas_kernels.hopper import intrinsics

    races = gpu_callbacks.GPURaceDetectionState
    registers, check = gpu_callbacks.memory.get_memory_space_idx(plgpu.REGS), races.check_write

    def check_write(self, thread, clock, key, *rest, **options):
        if key.memory_space_id != registers:  # It would take two programs' registers for the same.
            check(self, thread, clock, key, *rest, **options)

    yield mock.patch.object(races, "check_write", check_write)
    yield mock.patch.multiple(intrinsics, untiled=lambda ref: ref, _TILING_IS_FIXED=False)
    yield mock.patch.object(intrinsics, "any_in_warp", lambda conditions: conditions.any())
    yield mock.patch.object(primitives, "wgmma_accumulator_store", lambda a, x: ref_set(a, ..., x))
    yield mock.patch.object(ptx, "copy_chunks", _copy_chunks)
    yield mock.patch.object(plgpu, "copy_smem_to_gmem", _with_addition(plgpu.copy_smem_to_gmem))
    yield mock.patch.multiple(ptx, commit_copies=lambda: None, wait_for_copies=lambda pending: None)


def _copy_chunks(stack, row, column, buffer, place, sizes, stride):
    """The interpreter cannot run PTX. These copies are done at once, and only if aligned."""
    chunk, first = 16 // stack.dtype.itemsize, row * stack.shape[-1] + column
    assert buffer.size % chunk == stride % chunk == 0
    within = jnp.arange(chunk)[None, :, None]
    offsets = stride * jnp.arange(len(sizes))[:, None, None] + within
    sizes = jnp.where((first | place)[None] % chunk == 0, jnp.stack(sizes), -1)[:, None]
    values = stack[...].ravel()[first[None, None] + offsets]
    values = jnp.where(within * stack.dtype.itemsize < sizes, values, 0)
    places = jnp.where(sizes < 0, buffer.size, place[None, None] + offsets)
    buffer[...] = buffer[...].ravel().at[places].set(values, mode="drop").reshape(buffer.shape)


def _with_addition(copy_out):
    """The interpreter's TMA cannot add. This adds at once."""

    def copy(source, destination, *rest, reduction_op=None, **options):
        if reduction_op is None:
            return copy_out(source, destination, *rest, **options)
        destination[...] += source[...]

    return copy


def _run_on_accumulator(body):
    """jax 0.11 cannot interpret `run_state`. This starts from zeros, and adds the rest last."""

    def from_zeros(accumulator):
        body(accumulator)
        return accumulator[...]

    def run(initial):
        first = initial._init
        return first + pl.run_scoped(from_zeros, plgpu.ACC(first.shape, first.dtype))

    return run


def _with_predicate(copy_out):
    """A pipeline with outputs passes a predicate, which the interpreter does not take."""

    def copy(*, predicate, **call):
        wanted = predicate is None or bool(predicate)
        return copy_out(predicate=None, **call) if wanted else call["token"]

    return copy


def _with_peers(callbacks):
    """The interpreter cannot read a peer's SMEM, whose keys differ from one's own in the block."""
    from jax._src.pallas.mosaic_gpu.core import ClusterRefTransform

    call_get = callbacks.call_get
    fields = [field.name for field in dataclasses.fields(callbacks.HostAllocationKey)]

    def get(*, allocation_key_as_array, transforms, **call):
        key, own = allocation_key_as_array, []
        for transform in transforms:
            if isinstance(transform, ClusterRefTransform):
                key = key.at[fields.index("block_id")].set(transform.idxs[0])
            else:
                own.append(transform)
        return call_get(allocation_key_as_array=key, transforms=tuple(own), **call)

    return get


def _with_registers(callbacks):
    """jax 0.11 mistakes a left operand that is held in registers for the key of a ref."""
    from_smem = callbacks.wgmma

    def wgmma(**call):
        a = np.asarray(call["a_allocation_key_as_array"])
        if a.ndim == 1:
            return from_smem(**call)
        memory, thread = callbacks._get_shared_memory(), call["thread"]

        def ref(name):
            key = callbacks.HostAllocationKey.from_array(call[f"{name}_allocation_key_as_array"])
            transforms = callbacks._remove_noop_transforms(call[f"{name}_transforms"])
            return key, memory.access(key, jax.tree.map(int, transforms))

        b, acc = (memory.get_buffer_content(*ref(name), thread)[0] for name in ("b", "acc"))
        memory.store_buffer_content(*ref("acc"), acc + np.matmul(a, b, dtype=acc.dtype), thread)
        return call["token"]

    return wgmma
