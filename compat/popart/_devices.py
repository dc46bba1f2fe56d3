"""PopART's devices. A DeviceInfo is an xljax Device, with further names for its attributes."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from xljax import device
from xljax.device import ConnectionType, Device, DeviceKind, Target
from xljax.device.manager import catalogue
from xljax.errors import ProgramError

DeviceInfo = Device


class DeviceType(enum.Enum):
    """The kind of a device: a CPU, an IPU model, a simulator, IPUs, or IPUs to compile for only."""

    Cpu = DeviceKind.CPU
    IpuModel = DeviceKind.MODEL
    Sim = DeviceKind.SIMULATOR
    Ipu = DeviceKind.HARDWARE
    OfflineIpu = DeviceKind.OFFLINE


class SyncPattern(enum.Enum):
    """PopART's names for the members of `xljax.device.SyncPattern`."""

    Full = device.SyncPattern.FULL
    SinglePipeline = device.SyncPattern.SINGLE_PIPELINE
    ReplicaAndLadder = device.SyncPattern.REPLICA_AND_LADDER

    def __str__(self) -> str:
        return self.name[0].lower() + self.name[1:]


class DeviceConnectionType(enum.Enum):
    """When a device is attached: at once, when it is first needed, or never."""

    Always = ConnectionType.ALWAYS
    OnDemand = ConnectionType.ON_DEMAND
    Never = ConnectionType.NEVER


class DeviceSelectionCriterion(enum.Enum):
    """A hint: all devices are free and alike, so the first is taken."""

    First = enum.auto()
    Random = enum.auto()


class DeviceManager:
    """Finds and makes devices. There is one manager in a process, and no device is ever busy."""

    _instance: ClassVar[DeviceManager | None] = None
    _manager = device.DeviceManager()

    def __new__(cls) -> DeviceManager:
        cls._instance = cls._instance or super().__new__(cls)
        return cls._instance

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> Device:
        """Return emulated hardware with `numIpus` IPUs and the sync pattern `pattern`.

        A `tilesPerIpu` of 0 stands for all tiles, and `connectionType` says when the device is
        attached. `selectionCriterion` is a hint without effect.
        """
        target = Target(numIpus, tiles_per_ipu=tilesPerIpu, sync_pattern=pattern.value)
        return self._manager.acquire(target, connectionType.value)

    tryAcquireAvailableDevice = acquireAvailableDevice

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> Device:
        """Return the device with this `id`. The other arguments are `acquireAvailableDevice`'s."""
        return self._manager.acquire_by_id(id, pattern.value, connectionType.value)

    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[Device]:
        """List the devices that `acquireAvailableDevice` could return for the same arguments.

        The list is empty unless `deviceType` is `Ipu`, as other devices are made on request.
        """
        target = Target(numIpus, tiles_per_ipu=tilesPerIPU, sync_pattern=pattern.value)
        listed = self._manager.enumerate(target, connectionType.value)
        return listed if deviceType is DeviceType.Ipu else []

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Do nothing. `attachTimeout` is a hint without effect, as attaching never has to wait."""

    def createCpuDevice(self) -> Device:
        """Return a CPU device, which stands for one IPU."""
        return Device(Target(), DeviceKind.CPU)

    def createIpuModelDevice(self, opts: Mapping[str, Any]) -> Device:
        """Return an IPU model with the `numIPUs`, `tilesPerIPU` and `ipuVersion` of `opts`.

        The option `compileIPUCode` is a hint without effect. Any other raises ProgramError.
        """
        return Device(_target(opts, 4, "ipuVersion", "compileIPUCode"), DeviceKind.MODEL)

    def createSimDevice(self, opts: Mapping[str, Any]) -> Device:
        """Return a simulator with the `numIPUs` and `tilesPerIPU` of `opts`."""
        return Device(_target(opts, 4), DeviceKind.SIMULATOR)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> Device:
        """Return a device to compile for, with the `numIPUs`, `ipuVersion` and `syncPattern` given.

        These are keys of `opts`. The keys `tilesPerIPU` and `gatewayMode` are hints without effect,
        as the device has all tiles. Any other raises ProgramError.
        """
        target = _target(opts, 0, "ipuVersion", "syncPattern", "gatewayMode")
        return Device(dataclasses.replace(target, tiles_per_ipu=0), DeviceKind.OFFLINE)

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: Device) -> Device:
        """Return a device to compile for, with the same target as `deviceInfo`."""
        return Device(deviceInfo.target, DeviceKind.OFFLINE)

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> Device:
        """Return a device to compile for, with `numIpus` IPUs of a `system` such as `"ipu2"`."""
        return Device(Target.from_system(system, numIpus), DeviceKind.OFFLINE)


def _target(options: Mapping[str, Any], tiles: int, *other_keys: str) -> Target:
    known = ("numIPUs", "tilesPerIPU", *other_keys)
    if unknown := [key for key in options if key not in known]:
        raise ProgramError(f"The options of this device are {known}, and not {unknown}.")
    patterns = {str(pattern): pattern.value for pattern in SyncPattern}

    def get(key: str, default: Any, parse: Callable[[str], Any]) -> Any:
        text = str(options.get(key, default))
        try:
            return parse(text)
        except (KeyError, ValueError):
            raise ProgramError(f"{text!r} is not a value of the device option {key}.") from None

    return Target(
        get("numIPUs", 1, int),
        get("ipuVersion", "ipu2", str),
        get("tilesPerIPU", tiles, int),
        get("syncPattern", SyncPattern.Full, patterns.__getitem__),
    )


def _driver_ids(info: Device) -> list[int]:
    if info.kind is not DeviceKind.HARDWARE:
        return [0]
    first = catalogue()[info.id].start
    return list(range(first, first + info.target.num_ipus))


_PROPERTIES: dict[str, Callable[[Device], Any]] = {
    "type": lambda info: DeviceType(info.kind),
    "connectionType": lambda info: DeviceConnectionType(info.connection),
    "version": lambda info: f"<emulated {info.kind.name.lower()}>",
    "ipuVersion": lambda info: info.target.architecture,
    "numIpus": lambda info: info.target.num_ipus,
    "tilesPerIPU": lambda info: info.target.tiles_per_ipu,
    "tilesPerIpu": lambda info: info.target.tiles_per_ipu,
    "numWorkerContexts": lambda info: 6,
    "driverIds": _driver_ids,
    "isAttached": lambda info: info.is_attached,
}


def install() -> None:
    attributes: dict[str, Any] = {name: property(get) for name, get in _PROPERTIES.items()}
    attributes["tryAttachUntilTimeout"] = Device.attach
    for name, value in attributes.items():
        setattr(Device, name, value)
