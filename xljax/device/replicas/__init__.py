"""Which XLA device holds which replicas, and how their arrays get there and back."""

from xljax.device.replicas.arrangement import arrange
from xljax.device.replicas.placement import Compiled, Replicas, cpu_devices
from xljax.device.replicas.platforms import find_devices

__all__ = ["Compiled", "Replicas", "arrange", "cpu_devices", "find_devices"]
