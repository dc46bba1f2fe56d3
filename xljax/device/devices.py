"""Handles on emulated IPU systems."""

from __future__ import annotations

import enum
from typing import Self

from xljax.device.targets import Target
from xljax.errors import ProgramError


class DeviceKind(enum.Enum):
    """What a device stands for. All but offline devices run programs, and in the same way."""

    CPU = enum.auto()
    MODEL = enum.auto()
    SIMULATOR = enum.auto()
    HARDWARE = enum.auto()
    OFFLINE = enum.auto()
    """Only a target to compile for."""


class ConnectionType(enum.Enum):
    """When a device that is acquired is attached."""

    ALWAYS = enum.auto()
    """It is attached at once."""
    ON_DEMAND = enum.auto()
    """It is attached when a program is loaded."""
    NEVER = enum.auto()
    """It is never attached, as it is offline."""


class Device:
    """A handle on some emulated IPUs, for a `Session` or an `Engine` to run on.

    It starts detached. Detaching it discards the state of all programs that are loaded on it.
    `with device:` does not attach it, but detaches it at the end of the block.

    Args:
        target: The number and the kind of the IPUs.
        kind: What the device stands for. All kinds but `OFFLINE` run programs in the same way.
    """

    def __init__(self, target: Target, kind: DeviceKind = DeviceKind.MODEL) -> None:
        if not isinstance(target, Target) or not isinstance(kind, DeviceKind):
            raise TypeError(f"A Device takes a Target and a DeviceKind, not {target!r}, {kind!r}.")
        self._target, self._kind, self._id = target, kind, 0
        offline = kind is DeviceKind.OFFLINE
        self._connection = ConnectionType.NEVER if offline else ConnectionType.ALWAYS
        # A new object for each attachment, so that an engine can detect a detach and re-attach.
        self._attachment: object | None = None

    @property
    def target(self) -> Target:
        """The target for which a program must be compiled to load on this device."""
        return self._target

    @property
    def kind(self) -> DeviceKind:
        """What the device stands for."""
        return self._kind

    @property
    def connection(self) -> ConnectionType:
        """The `ConnectionType` with which the device was acquired."""
        return self._connection

    @property
    def id(self) -> int:
        """The DeviceManager's number for this device, or 0 if it is not from there."""
        return self._id

    @property
    def is_attached(self) -> bool:
        """Whether programs can run."""
        return self._attachment is not None

    def attach(self) -> bool:
        """Attach, unless attached already. Emulated IPUs are never busy, so this returns True.

        Raises:
            ProgramError: The device is offline.
        """
        self._refuse_offline("attached")
        self._attachment = self._attachment or object()
        return True

    def detach(self) -> None:
        """Detach, if attached. Engines that were loaded here lose their state on the device.

        Raises:
            ProgramError: The device is offline.
        """
        self._refuse_offline("detached")
        self._attachment = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._attachment = None

    def __repr__(self) -> str:
        state = "attached" if self.is_attached else "detached"
        return f"Device[{self.kind.name} {self.id}, {self.target}, {state}]"

    def _refuse_offline(self, done: str) -> None:
        if self.kind is DeviceKind.OFFLINE:
            raise ProgramError(f"An offline device cannot be {done}. It is only for compiling.")
