"""What a Session's `device_desc` stands for."""

from __future__ import annotations

import os

from xljax.device import ConnectionType, Device, DeviceKind, DeviceManager, Target
from xljax.device.compiling import count_ipus, smallest_target
from xljax.device.targets import architecture_of
from xljax.ir.ir import Ir
from xljax.ir.source import user_source

_OVERRIDE = "POPXL_OFFLINE_DEVICE"


def device_for(ir: Ir, descriptor: str | Device) -> Device:
    """Return the device that is given, or a new and detached one that is large enough."""
    if isinstance(descriptor, Device):
        offline = descriptor.kind is DeviceKind.OFFLINE
        return Device(descriptor.target, DeviceKind.HARDWARE) if offline else descriptor
    if not count_ipus(ir):
        raise RuntimeError(f"{ir!r} has no graphs with ops in them, so there is nothing to run.")
    target = smallest_target(ir)
    override = os.environ.get(_OVERRIDE) if isinstance(descriptor, str) else None
    name = override or descriptor
    if name == "cpu":
        if target.num_ipus > 1:
            raise ValueError(
                f'The "cpu" device ({user_source()}) has one IPU, but the program needs '
                f'{target.num_ipus}. Use "ipu_model".'
            )
        return Device(target, DeviceKind.CPU)
    if name == "ipu_model":
        return Device(target, DeviceKind.MODEL)
    if name == "ipu_hw":
        return DeviceManager().acquire(target, ConnectionType.ON_DEMAND)
    if architecture_of(name):
        return DeviceManager().acquire(
            Target.from_system(name, target.num_ipus), ConnectionType.ON_DEMAND
        )
    raise ValueError(
        f'The device ({_OVERRIDE if override else user_source()}) is "ipu_hw", "ipu_model", "cpu", '
        f'the name of a system such as "ipu2", or a Device, but not {name!r}.'
    )
