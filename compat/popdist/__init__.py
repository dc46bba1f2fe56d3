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
    """Return whether the instances are connected. A single instance always counts as connected."""
    return getNumInstances() == 1 or is_connected()


def isPopdistEnvSet() -> bool:
    """Return whether `xljax run` or `poprun` started this process."""
    return is_launched()


def getInstanceIndex() -> int:
    """Return the number of this instance among all, counting from 0."""
    return this_instance().number


def getLocalInstanceIndex() -> int:
    """Return the number of this instance among those on the same host, counting from 0."""
    return this_instance().number_on_host


def getNumInstances() -> int:
    """Return the number of instances, each of which is a process."""
    return this_instance().total


def getNumLocalReplicas() -> int:
    """Return the number of replicas that this instance runs."""
    return this_instance().replicas


def getNumTotalReplicas() -> int:
    """Return the number of replicas of all instances together."""
    return this_instance().all_replicas


def getReplicaIndexOffset() -> int:
    """Return the number of this instance's first replica among all replicas."""
    return this_instance().first_replica


def getNumIpusPerReplica() -> int:
    """Return the number of IPUs that the launcher gives each replica."""
    return this_instance().ipus_per_replica


def checkNumIpusPerReplica(expected: int) -> bool:
    """Return whether each replica has `expected` IPUs. Without a launcher, it is always true."""
    return not is_launched() or expected == getNumIpusPerReplica()


def synchronize() -> None:
    """Wait until all instances have called this."""
    if getNumInstances() > 1:
        meetings.require_connection()
        meetings.meet("synchronises")


def execute_on_instances(
    instances: Collection[int], function: Callable[..., T], *args: Any, **kwargs: Any
) -> T | None:
    """Call a function on some instances, while the others wait. All instances must call this.

    If the function raises on one instance, all instances raise.

    Args:
        instances: The numbers of the instances that call the function.
        function: What to call.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Returns:
        The function's result on those instances, and None on the others.

    Raises:
        ValueError: If there is no instance with one of the numbers.
    """
    if unknown := [number for number in instances if number not in range(getNumInstances())]:
        raise ValueError(
            f"There are {getNumInstances()} instances, so none is number {unknown[0]}."
        )
    with meetings.together("waits for `execute_on_instances`"):
        return function(*args, **kwargs) if getInstanceIndex() in instances else None
