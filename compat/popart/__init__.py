"""PopART's names for xljax's exceptions, devices and sessions, and for its internals."""

import xljax
from popart import _devices, _extensions, _internal, _session
from popart._data_flow import AnchorReturnType, DataFlow, PyStepIO
from popart._devices import (
    DeviceConnectionType,
    DeviceInfo,
    DeviceManager,
    DeviceSelectionCriterion,
    DeviceType,
    SyncPattern,
)
from popart._internal.ir.grouping import CommGroup, CommGroupType
from popart._internal.ir.options import VirtualGraphMode
from popart._internal.ir.patterns import Patterns, PatternsLevel
from popart._internal.ir.tensor import DataType
from popart._logging import getLogger
from popart._session import InferenceSession, PyWeightsIO
from xljax.errors import DeviceError, InternalError, ProgramError, RunError, TargetError

__all__ = [
    "AnchorReturnType",
    "CommGroup",
    "CommGroupType",
    "DataFlow",
    "DataType",
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "InferenceSession",
    "Patterns",
    "PatternsLevel",
    "PyStepIO",
    "PyWeightsIO",
    "SyncPattern",
    "VirtualGraphMode",
    "_internal",
    "getLogger",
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
    """Return xljax's name and version, in place of PopART's."""
    return f"xljax {xljax.__version__}"
