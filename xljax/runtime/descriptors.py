"""What a Session's `device_desc` stands for."""

from __future__ import annotations

from xljax.device.devices import Device
from xljax.device.executable import count_ipus
from xljax.errors import ProgramError
from xljax.ir.ir import Ir

_NAMES = ("ipu_hw", "ipu_model", "cpu")


def device_for(ir: Ir, descriptor: str | Device) -> Device:
    """Return the device that is given, or a new and detached one that is large enough."""
    per_replica = count_ipus(ir)
    if isinstance(descriptor, Device):
        if per_replica > descriptor.num_ipus:
            raise ProgramError(
                f"The program uses IPU {per_replica - 1}, but the device has {descriptor.num_ipus}."
            )
        return descriptor
    if not per_replica:
        raise RuntimeError(f"{ir!r} has no graphs with ops in them, so there is nothing to run.")
    if descriptor not in _NAMES:
        raise ValueError(f"The device is a Device or one of {_NAMES}, not {descriptor!r}.")
    count = 1 << (per_replica * ir.instance_replication_factor - 1).bit_length()
    if descriptor == "cpu" and count > 1:
        raise ValueError(
            f'The "cpu" device has one IPU, but the program needs {count}. Use "ipu_model".'
        )
    return Device(count)
