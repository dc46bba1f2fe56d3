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
    Cpu = DeviceKind.CPU
    IpuModel = DeviceKind.MODEL
    Sim = DeviceKind.SIMULATOR
    Ipu = DeviceKind.HARDWARE
    OfflineIpu = DeviceKind.OFFLINE


class SyncPattern(enum.Enum):
    Full = device.SyncPattern.FULL
    SinglePipeline = device.SyncPattern.SINGLE_PIPELINE
    ReplicaAndLadder = device.SyncPattern.REPLICA_AND_LADDER

    def __str__(self) -> str:
        return self.name[0].lower() + self.name[1:]


class DeviceConnectionType(enum.Enum):
    Always = ConnectionType.ALWAYS
    OnDemand = ConnectionType.ON_DEMAND
    Never = ConnectionType.NEVER


class DeviceSelectionCriterion(enum.Enum):
    """A hint: all devices are free and alike, so the first is taken."""

    First = enum.auto()
    Random = enum.auto()


class DeviceManager:
    """The one manager of the process. No device is ever busy, so nothing waits or fails for it."""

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
        target = Target(numIpus, tiles_per_ipu=tilesPerIpu, sync_pattern=pattern.value)
        return self._manager.acquire(target, connectionType.value)

    tryAcquireAvailableDevice = acquireAvailableDevice

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> Device:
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
        """List hardware. The other types of device are made on request, so there are none."""
        target = Target(numIpus, tiles_per_ipu=tilesPerIPU, sync_pattern=pattern.value)
        listed = self._manager.enumerate(target, connectionType.value)
        return listed if deviceType is DeviceType.Ipu else []

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """A hint: attaching never has to wait."""

    def createCpuDevice(self) -> Device:
        return Device(Target(), DeviceKind.CPU)

    def createIpuModelDevice(self, opts: Mapping[str, Any]) -> Device:
        """`compileIPUCode` is a hint."""
        return Device(_target(opts, 4, "ipuVersion", "compileIPUCode"), DeviceKind.MODEL)

    def createSimDevice(self, opts: Mapping[str, Any]) -> Device:
        return Device(_target(opts, 4), DeviceKind.SIMULATOR)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> Device:
        """`tilesPerIPU` and `gatewayMode` are hints: the target has all tiles."""
        target = _target(opts, 0, "ipuVersion", "syncPattern", "gatewayMode")
        return Device(dataclasses.replace(target, tiles_per_ipu=0), DeviceKind.OFFLINE)

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: Device) -> Device:
        return Device(deviceInfo.target, DeviceKind.OFFLINE)

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> Device:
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
