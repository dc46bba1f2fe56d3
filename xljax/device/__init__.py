"""Emulated IPU systems, and the programs that are compiled for them and run on them."""

from xljax.device.devices import Device
from xljax.device.engine import Engine
from xljax.device.executable import Executable, compile

__all__ = ["Device", "Engine", "Executable", "compile"]
