"""PopDist's questions about the processes that `xljax run` starts.

Without that launcher, a script is the only instance and has one replica.
"""

from xljax.ir.instances import is_launched, this_instance

__all__ = [
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "isPopdistEnvSet",
]


def init() -> None:
    """Do nothing: the launcher connects the instances before their script starts."""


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
