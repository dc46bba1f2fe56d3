"""Making CPU clients: the one use of APIs that JAX does not make public."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def make_cpu_client(
    devices: int, asynchronous: bool = True, listen_on: Callable[[str], str] | None = None
) -> Any:
    """Return a new CPU client.

    JAX's own client does not suit us. Its number of devices is the user's to choose and is fixed
    when JAX starts, and among several processes it listens wherever the host's name resolves to.

    Args:
        devices: The number of devices in this process.
        asynchronous: Whether a call returns before its computation has ended.
        listen_on: For a client that spans the processes of `jax.distributed`, a function from the
            coordinator's address to that on which Gloo is to listen.
    """
    from jaxlib import xla_client

    if listen_on is None:
        return xla_client.make_cpu_client(asynchronous, num_devices=devices)

    # Only `xljax run` comes this far, so nothing else breaks if JAX moves these.
    from jax._src.distributed import global_state as job
    from jaxlib._jax import make_gloo_tcp_collectives

    return xla_client.make_cpu_client(
        asynchronous,
        num_devices=devices,
        distributed_client=job.client,
        node_id=job.process_id,
        num_nodes=job.num_processes,
        collectives=make_gloo_tcp_collectives(job.client, listen_on(str(job.coordinator_address))),
    )
