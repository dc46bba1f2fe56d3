"""PopDist's questions about the processes that `xljax run` starts.

Without that launcher, a script is the only instance and has one replica.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from popart import _extensions  # noqa: F401  (scripts import this package first)
from xljax.device.distributed import meetings
from xljax.device.distributed.connection import is_connected
from xljax_launcher.instances import is_launched, this_instance

__all__ = [
    "checkNumIpusPerReplica",
    "execute_on_instances",
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "isBackendInitialized",
    "isPopdistEnvSet",
    "synchronize",
]

T = TypeVar("T")


def init() -> None:
    """Do nothing: the launcher connects the instances before their script starts."""


def isBackendInitialized() -> bool:
    """Return whether the instances are connected, which one alone always is."""
    return getNumInstances() == 1 or is_connected()


def isPopdistEnvSet() -> bool:
    return is_launched()


def getInstanceIndex() -> int:
    return this_instance().number


def getLocalInstanceIndex() -> int:
    return this_instance().number_on_host


def getNumInstances() -> int:
    return this_instance().total


def getNumLocalReplicas() -> int:
    return this_instance().replicas


def getNumTotalReplicas() -> int:
    return this_instance().all_replicas


def getReplicaIndexOffset() -> int:
    return this_instance().first_replica


def getNumIpusPerReplica() -> int:
    return this_instance().ipus_per_replica


def checkNumIpusPerReplica(expected: int) -> bool:
    """Return whether the launcher was given this number. Without one, any is right."""
    return not is_launched() or expected == getNumIpusPerReplica()


def synchronize() -> None:
    """Wait until all instances have called this."""
    if getNumInstances() > 1:
        meetings.require_connection()
        meetings.meet("synchronises")


def execute_on_instances(
    instances: Collection[int], function: Callable[..., T], *args: Any, **kwargs: Any
) -> T | None:
    """Call a function on some instances, while the others wait. If it raises, all of them do."""
    if unknown := [number for number in instances if number not in range(getNumInstances())]:
        raise ValueError(
            f"There are {getNumInstances()} instances, so none is number {unknown[0]}."
        )
    with meetings.together("waits for `execute_on_instances`"):
        return function(*args, **kwargs) if getInstanceIndex() in instances else None
