"""What the tests of products share: operands, the float64 oracle, and ways to see what ran."""

import contextlib
import dataclasses
import functools
import re
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import flyte_jax as fj
from pallas_kernels import dispatch, hardware
from pallas_kernels.gemm import xla
from pallas_kernels.gemm.problem import Problem
from pallas_kernels.gemm.schemes.floats import FloatArithmetic
from tests import oracle

RTX_3090 = hardware.Device("cuda", "NVIDIA GeForce RTX 3090", (8, 6), 82)


def operand(shape, kind="flyte24", seed=0, positive=False):
    """Returns a random operand, and its values by the oracle."""
    rng = np.random.default_rng([seed, *shape])
    return stored(rng.random(shape) if positive else rng.standard_normal(shape), kind)


def stored(values, kind="flyte24"):
    if kind.startswith("flyte"):
        return fj.encode(np.asarray(values, np.float64), kind), oracle.round_to(values, kind)
    values = np.asarray(values).astype(jnp.dtype(kind))
    return jnp.asarray(values), values.astype(np.float64)


def error(result, exact):
    chex.assert_shape(result, exact.shape)
    return np.linalg.norm(oracle.widen(result) - exact) / (np.linalg.norm(exact) or 1)


def tolerance(*kinds):
    return 1e-5 if "float32" in kinds else 5e-6


@functools.partial(jax.jit, static_argnums=0)
def on_hopper(schedule, a, b):
    from pallas_kernels.gemm.hopper import kernel

    return kernel.gemm(a, b, schedule, cores=2)  # Few, so that a ring runs on from tile to tile.


def kernels(function, *args):
    """Returns the names of the kernels in a function that is lowered for CUDA."""
    return kernels_in(cuda_text(function, *args))


def cuda_text(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels_in(text):
    return re.findall(r"@mosaic_gpu_v2.*?(flyte_\w+?)_mosaic_gpu", text)


def tpu_kernels(function, *args):
    """Returns the names of the kernels in a function that is lowered for a TPU."""
    with as_if_on("TPU v5p"):
        text = jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    return re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', text)


def compilers_smem(function, *args):
    """Returns the SMEM bytes with which each kernel in a function is launched."""
    from jax.experimental.mosaic.gpu import core

    with mock.patch.object(core, "_launch", wraps=core._launch) as launch:
        kernels(function, *args)
    return [core._smem_tree_size(call.args[4]) for call in launch.call_args_list]


def as_if_on(name=hardware.H100.name, axis_type=AxisType.Explicit, **axes):
    """A context in which products are chosen for a device that need not be there."""
    is_tpu = name.startswith("TPU")
    types = (axis_type,) * len(axes)
    device = AbstractDevice(
        device_kind=name, num_cores=1 if is_tpu else 132, platform="tpu" if is_tpu else "cuda"
    )
    mesh = AbstractMesh(tuple(axes.values()), tuple(axes), types, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


@contextlib.contextmanager
def tensor_core_passes_on_cpu():
    """Sends the CPU down the path of a GPU that has no kernels."""

    def as_on_an_accelerator(*args, cpu, default):
        return default(*args)

    def passes_first(scheme, problem, device):
        """Small products would otherwise take float arithmetic, which has the fewest launches."""
        is_slow = isinstance(scheme, FloatArithmetic) and not problem.is_wide
        return estimate(scheme, problem, device) + 1e9 * is_slow

    estimate, on_accelerator = xla.estimate, mock.Mock(platform_dependent=as_on_an_accelerator)
    jax.clear_caches()
    with (
        mock.patch.multiple(xla, lax=on_accelerator, estimate=passes_first),
        mock.patch.object(Problem, "passes_gain_nothing", False),
    ):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def guarded_first():
    """Has small products on Hopper take the guarded scheme of large ones."""
    from pallas_kernels.gemm.hopper import backend

    def estimate(schedule, cores, usual=backend.estimate):
        return usual(schedule, cores) + 1e6 * (not schedule.scheme.guard)

    jax.clear_caches()
    with mock.patch.object(backend, "estimate", estimate):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def posing_as(device):
    """Has kernels chosen, sized and lowered for `device`, whichever GPU then runs them, if any."""
    from jax.experimental.mosaic.gpu import utils

    with (
        mock.patch.object(hardware, "_present", return_value=device),
        # jax 0.10 lacks it, and runs no kernel.
        mock.patch.object(utils, "_infer_arch", return_value=device.capability, create=True),
    ):
        yield


@contextlib.contextmanager
def on_a_machine_with(name, **axes):
    """As `as_if_on`, with that card as JAX's default device too."""
    with as_if_on(name, **axes):
        card = dataclasses.replace(hardware.target(), is_foreign=False)
        with posing_as(card):
            yield


def implementation_of(backend):
    names = {"gpu": "mosaic_gpu", "interpreter": "mosaic_gpu", "tpu_interpreter": "mosaic_tpu"}
    return "mosaic_gpu_mma" if backend.startswith("mma") else names.get(backend, "xla")


def context_of(backend):
    if backend == "mma_cp_async":
        return posing_as(RTX_3090)
    if backend.endswith("interpreter"):
        from tests import interpreter

        return interpreter.as_gpu() if backend == "interpreter" else interpreter.as_tpu()
    return tensor_core_passes_on_cpu() if backend == "xla_passes" else contextlib.nullcontext()


def checked(function, backend, kernel):
    """Returns `function` on a backend. It checks that the implementation is the one meant."""
    implementation = implementation_of(backend)

    def call(*args, **options):
        named = functools.partial(function, implementation=implementation, **options)
        is_empty = any(0 in np.shape(leaf) for leaf in jax.tree.leaves(args))
        text = str(jax.make_jaxpr(named)(*args))
        assert (kernel in text) == (implementation != "xla" and not is_empty)
        assert ("vmem" in text) == (implementation == "mosaic_tpu" and not is_empty)
        return named(*args)

    return call


@contextlib.contextmanager
def running(backend):
    with context_of(backend):
        yield checked(fj.matmul, backend, "flyte_gemm")


GPU = pytest.param("gpu", marks=pytest.mark.gpu)
INTERPRETER = pytest.param("interpreter", marks=pytest.mark.interpreter)
TPU_INTERPRETER = pytest.param("tpu_interpreter", marks=pytest.mark.interpreter)
# The mma kernel as the GPU at hand runs it, and as one without TMA does.
MMA = [
    pytest.param(name, marks=pytest.mark.gpu(dispatch.AMPERE)) for name in ("mma", "mma_cp_async")
]
FAST_BACKENDS = ["xla", "xla_passes", GPU, *MMA]
BACKENDS = [*FAST_BACKENDS, INTERPRETER, TPU_INTERPRETER]
