"""Starting JAX as one of several processes."""

from __future__ import annotations

import functools
import ipaddress
import os
import socket
from urllib.parse import urlsplit

import jax
from jax.extend.backend import register_backend_factory

from xljax.device.backend import timeouts
from xljax.device.backend.cpu_client import make_cpu_client
from xljax.device.distributed import exchange
from xljax.ir.options import check_replica_count
from xljax_launcher.instances import Instance, this_instance


def connect(instance: Instance) -> None:
    """Join the other instances, before JAX has computed anything."""
    check_replica_count(instance.all_replicas)
    timeouts.lift("--xla_cpu_collective_timeout_seconds")  # Gloo's timeout, by default 30 minutes
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # The barriers run on CPUs. As the last platform, the CPU does not become the default.
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
    if instance.coordinator and any(name.lower().endswith("_proxy") for name in os.environ):
        os.environ.setdefault("no_grpc_proxy", _host(instance.coordinator))
    jax.distributed.initialize(
        instance.coordinator,
        instance.total,
        instance.number,
        local_device_ids=instance.own_gpus(),
        # Left to choose, JAX would also ask the metadata servers of some clouds.
        cluster_detection_method=instance.scheduler or "deactivate",
        coordinator_bind_address=instance.coordinator,
        # A launcher that sees all instances notices a failure long before the heartbeat does.
        heartbeat_timeout_seconds=100 if instance.started_here > 1 else 30,
    )
    count = max(instance.replicas, jax.config.values["jax_num_cpu_devices"])
    factory = functools.partial(make_cpu_client, count, listen_on=_own_address)
    register_backend_factory("cpu", factory, fail_quietly=False)
    # Gloo connects at the first exchange, and gives up on a peer that is half a minute late to it.
    exchange.all_gather(b"")


def is_connected() -> bool:
    """Return whether this process is one of several instances, and not just a child of one."""
    return jax.distributed.is_initialized() and this_instance().total > 1


def _own_address(coordinator: str) -> str:
    """Return the address from which this host reaches the coordinator."""
    candidates = socket.getaddrinfo(_host(coordinator), 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = candidates[0]
    if ipaddress.ip_address(address[0]).is_loopback:
        return "127.0.0.1"
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # this only looks up the route, and sends nothing
        return probe.getsockname()[0]


def _host(address: str) -> str:
    return urlsplit(f"//{address}").hostname or address.rpartition(":")[0]
