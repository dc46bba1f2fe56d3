"""Listing and acquiring emulated hardware, by its number of IPUs or by its id."""

from __future__ import annotations

from xljax.device.devices import ConnectionType, Device, DeviceKind
from xljax.device.targets import SyncPattern, Target
from xljax.errors import ProgramError

_RACK = 64
_LARGEST = 1 << 16


class DeviceManager:
    """Hands out emulated hardware, which is never busy: handles with one id are independent.

    Devices are numbered as in a rack of 64 IPUs: 0 to 63 have one IPU, 64 to 95 two, and so on up
    to 126, which has all. Each further id has twice as many as the one before.

    Examples:
        >>> with xljax.device.DeviceManager().acquire(xljax.device.Target(num_ipus=2)) as device:
        ...     device.id, device.is_attached
        (64, True)
    """

    def enumerate(
        self, target: Target, connection: ConnectionType = ConnectionType.ALWAYS
    ) -> list[Device]:
        """Return a detached handle on each device that has as many IPUs as `target`.

        The handles have that target, and record `connection`. The list is empty unless the number
        of IPUs is a power of two up to 65,536.
        """
        if not isinstance(target, Target):
            raise TypeError(f"Expected a Target, such as `Target(num_ipus=2)`, but got {target!r}.")
        ids = [number for number, ipus in enumerate(catalogue()) if len(ipus) == target.num_ipus]
        return [_handle(target, connection, number) for number in ids]

    def acquire(self, target: Target, connection: ConnectionType = ConnectionType.ALWAYS) -> Device:
        """Return the first device that `enumerate` lists.

        Args:
            target: The device's target.
            connection: `ALWAYS` attaches it at once, and `ON_DEMAND` when a program is loaded.

        Raises:
            ProgramError: No device has that number of IPUs, or `connection` is `NEVER`.
        """
        if not (devices := self.enumerate(target, connection)):
            raise ProgramError(
                f"The number of IPUs must be a power of two up to {_LARGEST}, "
                f"not {target.num_ipus}."
            )
        return _connected(devices[0])

    def acquire_by_id(
        self,
        id: int,
        sync_pattern: SyncPattern = SyncPattern.FULL,
        connection: ConnectionType = ConnectionType.ALWAYS,
    ) -> Device:
        """Return a device by its number. Its architecture is `"ipu2"`.

        Args:
            id: The number, which decides how many IPUs the device has. See `DeviceManager`.
            sync_pattern: The sync pattern of the device's target.
            connection: `ALWAYS` attaches it at once, and `ON_DEMAND` when a program is loaded.

        Raises:
            ProgramError: No device has that id, or `connection` is `NEVER`.
        """
        devices = catalogue()
        if id not in range(len(devices)):
            raise ProgramError(f"The ids of devices are 0 to {len(devices) - 1}, not {id!r}.")
        target = Target(len(devices[id]), sync_pattern=sync_pattern)
        return _connected(_handle(target, connection, id))


def catalogue() -> list[range]:
    """Return the IPUs that make up each device, in the order of their ids."""
    sizes = (1 << power for power in range(_LARGEST.bit_length()))
    return [range(first, first + size) for size in sizes for first in range(0, _RACK, size)]


def _handle(target: Target, connection: ConnectionType, number: int) -> Device:
    if not isinstance(connection, ConnectionType):
        raise TypeError(f"Expected a ConnectionType, but got {connection!r}.")
    device = Device(target, DeviceKind.HARDWARE)
    device._id, device._connection = number, connection
    return device


def _connected(device: Device) -> Device:
    if device.connection is ConnectionType.NEVER:
        raise ProgramError("A device that never connects cannot be acquired. Make an offline one.")
    if device.connection is ConnectionType.ALWAYS:
        device.attach()
    return device
