"""Emulated IPU systems, and the programs that are compiled for them and run on them."""

from xljax.device.compiling import compile
from xljax.device.devices import ConnectionType, Device, DeviceKind
from xljax.device.engine import Engine
from xljax.device.executable import Executable
from xljax.device.manager import DeviceManager
from xljax.device.targets import SyncPattern, Target

__all__ = [
    "ConnectionType",
    "Device",
    "DeviceKind",
    "DeviceManager",
    "Engine",
    "Executable",
    "SyncPattern",
    "Target",
    "compile",
]
