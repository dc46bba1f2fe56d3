"""PopART's names for xljax's exceptions and devices, and for the internals that programs use."""

import xljax
from popart import _devices, _extensions, _internal, _session
from popart._devices import (
    DeviceConnectionType,
    DeviceInfo,
    DeviceManager,
    DeviceSelectionCriterion,
    DeviceType,
    SyncPattern,
)
from popart._internal.ir.patterns import Patterns, PatternsLevel
from popart._session import PyWeightsIO
from xljax.errors import DeviceError, InternalError, ProgramError, RunError, TargetError

__all__ = [
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "Patterns",
    "PatternsLevel",
    "PyWeightsIO",
    "SyncPattern",
    "_internal",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_application_runtime_error",
    "poplar_exception",
    "versionString",
]

popart_exception = ProgramError
popart_internal_exception = InternalError
popart_runtime_error = RunError
poplar_application_runtime_error = DeviceError
poplar_exception = TargetError

_devices.install()
_extensions.install()
_session.install()


def versionString() -> str:
    return f"xljax {xljax.__version__}"
