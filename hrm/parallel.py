"""Data parallelism: one mesh axis divides the rows, and every device has all the weights."""

import ipaddress
import socket
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

AXIS = "data"
WHOLE, BY_ROWS = P(), P(AXIS)


def all_devices() -> Mesh:
    """Returns a mesh of every process's devices, along `AXIS`."""
    return Mesh(np.array(jax.devices()), (AXIS,))


def rows_per_device(batch_size: int, devices: int) -> int:
    """Returns each device's share of a batch, or raises ValueError if the shares would differ."""
    if batch_size % devices:
        raise ValueError(
            f"Got {batch_size=}, which {devices} devices cannot share equally. Use a multiple of "
            f"{devices}."
        )
    return batch_size // devices


def place(tree: Any, mesh: Mesh, specs: Any) -> Any:
    """Returns `tree` sharded on `mesh` by `specs`, a prefix of it. Every process passes it all."""

    def place_all(spec: P, arrays: Any) -> Any:
        sharding = NamedSharding(mesh, spec)
        if jax.process_count() == 1:
            return jax.device_put(arrays, sharding)
        # Here `device_put` would first compare the processes' values, over the network.
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__),
            arrays,
        )

    return jax.tree.map(place_all, specs, tree)


def fetch(tree: Any) -> Any:
    """Returns whole NumPy copies of the arrays in `tree`. Every process must call it."""

    def gather(x: Any) -> Any:
        is_here = not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
        return x if is_here else multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(np.array, jax.device_get(jax.tree.map(gather, tree)))


def least(number: int) -> int:
    """Returns the least of all processes' numbers. Every process must call it."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).min())


def disagreements(values: Mapping[str, object]) -> list[str]:
    """Returns the names whose values differ among the processes. Each must pass the same names."""
    if jax.process_count() == 1:
        return []
    digests = np.array([zlib.crc32(ascii(value).encode()) for value in values.values()], np.uint32)
    everyone = multihost_utils.process_allgather(digests)
    return [name for name, own in zip(values, everyone.T, strict=True) if len(set(own)) > 1]


def join(coordinator: str, processes: int, process_id: int) -> None:
    """Connects this process to the others. Process 0 listens at `coordinator`, HOST:PORT."""
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=bind_address(coordinator) if process_id == 0 else None,
        cluster_detection_method="deactivate",
    )


def bind_address(coordinator: str) -> str:
    """Returns where process 0 listens: only on the interface named, if others can reach it there.

    Many systems resolve their own host name to a loopback address, which no other machine can
    reach. Then it listens on every interface. "localhost" and a literal address are kept.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal()):
        raise ValueError(f"Got --coordinator={coordinator}. Give the HOST:PORT of process 0.")
    try:
        addresses = {info[4][0] for info in socket.getaddrinfo(host.strip("[]"), None)}
    except OSError as error:
        raise ValueError(
            f"Cannot find the coordinator {host} ({error}). Give its address."
        ) from None
    is_meant = host.strip("[]") in addresses or host.lower() == "localhost"
    is_loopback = all(ipaddress.ip_address(address).is_loopback for address in addresses)
    return f"[::]:{port}" if is_loopback and not is_meant else coordinator


def limit_queue(results: Sequence[Any]) -> None:
    """Waits until at most eight of these steps' results are pending, which keeps a GPU busy.

    On several CPU devices, XLA's collectives can deadlock once 32 calls are queued.
    """
    jax.block_until_ready(results[-9:-8])
