"""This process's place among those that `xljax run` started."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

VARIABLE = "XLJAX_INSTANCE"
"""The environment variable that holds the place, so that a script's own workers know it too."""


class Instance(NamedTuple):
    """One of `total` processes that run the same script, each with `replicas` of the replicas."""

    number: int = 0
    total: int = 1
    replicas: int = 1
    number_on_host: int = 0
    total_on_host: int = 1
    ipus_per_replica: int = 1

    @property
    def all_replicas(self) -> int:
        """The number of replicas of all instances together."""
        return self.total * self.replicas

    @property
    def first_replica(self) -> int:
        """The index, among all replicas, of this instance's first."""
        return self.number * self.replicas

    def environment(self) -> dict[str, str]:
        """Return what makes a process this instance."""
        return {VARIABLE: json.dumps(self._asdict())}


def is_launched() -> bool:
    """Return whether `xljax run` started this process."""
    return VARIABLE in os.environ


def this_instance() -> Instance:
    """Return this process's place. Without the launcher, it is alone and has one replica."""
    return Instance(**json.loads(os.environ.get(VARIABLE, "{}")))
