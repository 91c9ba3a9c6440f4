"""What the target offers."""

import dataclasses

import jax

_MOSAIC_GPU_JAX = (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU, and whether it has `wgmma`, which neither older nor newer ones have."""

    name: str
    cores: int
    is_hopper: bool


H100 = Gpu("NVIDIA H100 80GB HBM3", cores=132, is_hopper=True)


def find_gpu() -> Gpu | None:
    """Returns the GPU that the current mesh describes, or else that of this machine."""
    described = jax.sharding.get_abstract_mesh().abstract_device
    if described is not None and described.device_kind.startswith("NVIDIA"):
        is_hopper = any(chip in described.device_kind for chip in ("H100", "H200", "H800", "H20"))
        return Gpu(described.device_kind, described.num_cores or H100.cores, is_hopper)
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    return Gpu(device.device_kind, device.core_count, device.compute_capability == "9.0")


def count_cores() -> int:
    """Returns those of the GPU. A machine without one lowers and interprets as for an H100."""
    return (find_gpu() or H100).cores


def has_tpu() -> bool:
    described = jax.sharding.get_abstract_mesh().abstract_device
    return (described.platform if described else jax.default_backend()) == "tpu"


def mosaic_gpu_obstacle(gpu: Gpu | None) -> str | None:
    """Says why the Mosaic GPU kernels cannot run on `gpu`, if they cannot."""
    if jax.__version_info__ < _MOSAIC_GPU_JAX:
        return f"the kernels need jax 0.11.2 or newer, and this is {jax.__version__}"
    if gpu is None:
        return "the kernels need a Hopper GPU, and there is no NVIDIA GPU"
    if not gpu.is_hopper:
        return f"the kernels need a Hopper GPU (compute capability 9.0), and this is {gpu.name}"
    return None
