"""The XLA devices among which a program's replicas can be placed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from xljax.device.distributed.meetings import require_connection
from xljax.errors import ProgramError
from xljax.ir.ir import Ir
from xljax.ir.options import MAX_REPLICAS
from xljax.ir.source import user_source
from xljax_launcher.instances import this_instance


class Pool(NamedTuple):
    """The JAX devices that a program may use. If there are none, it gets CPU devices of our own."""

    platform: str | None = None
    """The platform that the user asked for."""
    by_instance: Sequence[Sequence[Any]] = ()
    own: Sequence[Any] = ()
    precision: str | None = None
    """The precision of matmuls and convolutions, if the user asked for a platform."""

    @property
    def size(self) -> int:
        """How many devices each instance can have."""
        return min(map(len, self.by_instance), default=MAX_REPLICAS)

    def take(self, count: int) -> list[Any] | None:
        """Return `count` devices of each instance, or None to use CPU devices of our own."""
        return [device for devices in self.by_instance for device in devices[:count]] or None


def find_devices(ir: Ir, platform: str | None) -> Pool:
    """Return a platform's devices in each instance that holds replicas of a program."""
    instance, options = this_instance(), ir.options
    spans_instances = options.distributed and _check_share(ir) > 1
    if platform is None and not spans_instances:
        return Pool()
    devices = _devices_of("cpu" if platform is None else platform)
    here = jax.process_index(devices[0].client)
    sees_only_own = devices[0].platform == "cpu" or instance.own_gpus()
    sharers = 1 if sees_only_own else instance.started_here
    shares = divide(devices, range(instance.total) if spans_instances else [here], sharers)
    if not all(shares.values()):
        raise ProgramError(
            f"Each instance needs a device of its own on the platform {platform!r} "
            f"({user_source()}). Start fewer instances on each host."
        )
    precision = "tensorfloat32" if options.allow_tf32 else "highest"
    return Pool(platform, [*shares.values()], shares[here], None if platform is None else precision)


def divide(devices: Sequence[Any], numbers: Iterable[int], sharers: int) -> dict[int, list[Any]]:
    """Return the devices of each instance in `numbers`.

    `sharers` instances on a host see the same devices, and so have to divide them.
    """
    seen = {n: [device for device in devices if device.process_index == n] for n in numbers}
    return {n: devices[n % sharers :: sharers] for n, devices in seen.items()}


def _devices_of(platform: str) -> Sequence[Any]:
    if not isinstance(platform, str) or not platform:
        raise TypeError(f'A platform ({user_source()}) is a name like "gpu", not {platform!r}.')
    try:
        return jax.devices(platform)
    except RuntimeError as error:
        raise ValueError(
            f"JAX has no devices on the platform {platform!r} ({user_source()}). Install its "
            f'support for them, as in `pip install "jax[cuda13]"`, or leave `platform` out. '
            f"JAX says: {error}"
        ) from None


def _check_share(ir: Ir) -> int:
    """Return the number of instances, after checking the Ir's replicas against the launcher's."""
    instance, local = this_instance(), ir.instance_replication_factor
    given = ir.replication_factor, ir.options.global_replica_offset
    if given != (local * instance.total, local * instance.number):
        raise ProgramError(
            f"The program ({user_source()}) is to have {local} of {given[0]} replicas here, from "
            f"replica {given[1]} on, but this is instance {instance.number} of {instance.total}. "
            'Make it with `Ir("popdist")`, and give the numbers only to `xljax run`.'
        )
    if instance.total > 1:
        require_connection()
    return instance.total
