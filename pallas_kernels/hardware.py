"""What a device offers, and which device a computation will run on."""

import dataclasses
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

Capability = tuple[int, int]

# A mesh describes a GPU by its name alone. The first pattern that matches gives its capability.
_CAPABILITIES: dict[str, Capability] = {
    r"G?H(100|200|800|20)": (9, 0),
    r"G?B[12]00": (10, 0),
    r"G?B300": (10, 3),
    r"RTX 50[5-9]0|Blackwell": (12, 0),
    r"L4|L40S?|RTX 40[5-9]0|Ada": (8, 9),
    r"A(100|800|30)": (8, 0),
    r"A(2|10G?|16|40|[2456]000|[45]500)|RTX 30[5-9]0": (8, 6),
    r"T4|RTX 20[6-8]0": (7, 5),
    r"V100S?": (7, 0),
}
# Of the data-centre chips. The others differ from card to card in L2, and have the least SMEM.
_SMEM_KIB = {(8, 0): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
_L2_MIB = {(8, 0): 40, (9, 0): 50, (10, 0): 126, (10, 3): 126}
AMPERE: Capability = (8, 0)
HOPPER: Capability = (9, 0)
_H100_CORES = 132


@dataclasses.dataclass(frozen=True)
class Device:
    """One device, which need not be in this machine.

    Attributes:
      platform: What JAX lowers for: "cpu", "cuda", "rocm" or "tpu".
      name: Its `device_kind`.
      capability: Its CUDA compute capability. (0, 0) if it has none, or an unknown one.
      cores: The streaming multiprocessors (SMs) of a GPU.
      is_foreign: Whether it is a GPU that Mosaic would not compile for in this process. Mosaic
        compiles for JAX's default device, and lowers for Hopper if asked about any other card.
    """

    platform: str
    name: str
    capability: Capability = (0, 0)
    cores: int = 1
    is_foreign: bool = False

    @property
    def smem_bytes(self) -> int:
        """The most SMEM that one program can have, or the least of its generation if unknown."""
        return _SMEM_KIB.get(self.capability, 99 if self.capability >= AMPERE else 48) * 2**10

    @property
    def l2_bytes(self) -> int:
        """The size of the L2 cache, or a low estimate where cards of one capability differ."""
        return _L2_MIB.get(self.capability, 4) * 2**20

    @property
    def lacks_bfloat16(self) -> bool:
        """Whether it is known to be a GPU from before Ampere, with no bfloat16 tensor cores."""
        return (0, 0) < self.capability < AMPERE

    @property
    def accumulates_finely(self) -> bool:
        """Whether its tensor cores truncate as little as Hopper's. Ampere's lose twice as much."""
        return self.capability >= HOPPER

    @property
    def has_fast_float64(self) -> bool:
        """Whether float64 runs at half of float32's rate or more, as on an A100 but no RTX card."""
        return self.capability in ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))


H100 = Device("cuda", "NVIDIA H100 80GB HBM3", HOPPER, _H100_CORES)
OTHER_PLATFORM = Device("other", "a device of another platform")  # What a fallback is traced for.


def target(*operands: Any) -> Device:
    """Returns the device on which a computation on the arrays in `operands` will run.

    That is the device of the mesh in force, or of an operand's mesh, or the one to which an operand
    is committed, or else JAX's default device. A tracer shows its mesh, but not a single device.
    """
    default = _default()
    device = _placement(operands) or default
    is_compiled_as_hopper = default.platform != "cuda" or default.capability == HOPPER
    is_own = device.name == default.name or (device.capability == HOPPER and is_compiled_as_hopper)
    return dataclasses.replace(device, is_foreign=device.platform == "cuda" and not is_own)


def named(name: str) -> Device:
    """Returns the device that has this `device_kind`, as if it were JAX's default device.

    A GPU is taken to have as many SMs as an H100.
    """
    if isinstance(name, str) and name.lower().startswith(("cpu", "tpu")):
        return Device(name[:3].lower(), name)
    if not isinstance(name, str) or (capability := _capability(name)) == (0, 0):
        raise ValueError(f"Unknown device={name!r}. Name a device_kind, such as {H100.name!r}.")
    return Device("cuda", name, capability, _H100_CORES)


def tracing_for(device: Device) -> AbstractContextManager[Any]:
    """Returns a context in which `target` is that device, unless a mesh is in force."""
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        return nullcontext()
    described = jax.sharding.AbstractDevice(device.name, device.cores, device.platform)
    return jax.sharding.use_abstract_mesh(mesh.update(abstract_device=described))


def _placement(operands: Any) -> Device | None:
    arrays = [x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    for mesh in meshes:
        if mesh.abstract_device is not None:
            return _described(mesh.abstract_device)
    for x in arrays:
        if not isinstance(x, jax.core.Tracer) and x.committed:
            return _present(min(x.devices(), key=lambda device: device.id))
    return None


def _default() -> Device:
    default = jax.config.jax_default_device
    is_device = isinstance(default, jax.Device)
    return _present(default if is_device else jax.local_devices(backend=default)[0])


def _present(device: Any) -> Device:
    if device.platform != "gpu":
        return Device(device.platform, device.device_kind)
    if not (match := re.fullmatch(r"(\d+)\.(\d+)", device.compute_capability)):
        return Device("rocm", device.device_kind)
    return Device("cuda", device.device_kind, (int(match[1]), int(match[2])), device.core_count)


def _described(device: Any) -> Device:
    name = device.device_kind
    if device.platform not in ("gpu", "cuda"):
        return Device(device.platform, name)
    if twins := [local for local in jax.local_devices() if local.device_kind == name]:
        return dataclasses.replace(_present(twins[0]), cores=device.num_cores or _H100_CORES)
    return Device("cuda", name, _capability(name), device.num_cores or _H100_CORES)


def _capability(name: str) -> Capability:
    matches = (c for chips, c in _CAPABILITIES.items() if re.search(rf"\b({chips})\b", name, re.I))
    return next(matches, (0, 0))
