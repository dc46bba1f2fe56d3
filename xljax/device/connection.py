"""Connecting the instances, through `jax.distributed`.

JAX has no public way to choose the address on which Gloo listens, nor to use its coordinator as a
store. This module holds the imports that those need.
"""

from __future__ import annotations

import functools
import ipaddress
import os
import socket
from typing import Any
from urllib.parse import urlsplit

import jax
from jax._src import distributed, xla_bridge
from jax.extend.backend import register_backend_factory
from jaxlib import _jax

from xljax.ir.options import check_replica_count
from xljax_launcher.instances import Instance

PATIENCE = 7 * 24 * 3600
"""The seconds for which an instance waits for another that is alive, but busy."""


def connect(instance: Instance) -> Any:
    """Start JAX as one of several processes, and return the client of their coordinator."""
    check_replica_count(instance.all_replicas)
    jax.config.update("jax_enable_preemption_service", False)  # which would swallow SIGTERM
    jax.config.update(
        "jax_num_cpu_devices", max(instance.replicas, jax.config.values["jax_num_cpu_devices"])
    )
    if instance.coordinator and any(name.lower().endswith("_proxy") for name in os.environ):
        os.environ.setdefault("no_grpc_proxy", _host(instance.coordinator))
    jax.distributed.initialize(
        instance.coordinator,
        instance.total,
        instance.number,
        # Left to choose, JAX would also ask the metadata servers of some clouds.
        cluster_detection_method=instance.scheduler or "deactivate",
        coordinator_bind_address=instance.coordinator,
        heartbeat_timeout_seconds=100 if instance.started_here > 1 else 30,
    )
    state = distributed.global_state
    assert state.client is not None and state.coordinator_address is not None
    gloo = _jax.make_gloo_tcp_collectives(state.client, _own_address(state.coordinator_address))
    factory = functools.partial(xla_bridge.make_cpu_client, gloo)
    register_backend_factory("cpu", factory, fail_quietly=False)
    jax.devices()  # Starting waits for all instances, so it cannot be left to the first use.
    return state.client


def _own_address(coordinator: str) -> str:
    """Return the address from which this host reaches the coordinator."""
    family, kind, _, _, address = socket.getaddrinfo(_host(coordinator), 1, type=socket.SOCK_DGRAM)[
        0
    ]
    if ipaddress.ip_address(address[0]).is_loopback:
        return "127.0.0.1"
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # which only looks up the route
        return probe.getsockname()[0]


def _host(address: str) -> str:
    return urlsplit(f"//{address}").hostname or address.rpartition(":")[0]
