"""This process's place among those that `xljax run` started."""

from __future__ import annotations

import glob
import json
import os
from typing import NamedTuple

VARIABLE = "XLJAX_INSTANCE"
"""The environment variable that holds the `Instance`, so that child processes know it too."""


class Instance(NamedTuple):
    """One of `total` processes that run the same script, each with `replicas` of the replicas."""

    number: int = 0
    total: int = 1
    replicas: int = 1
    number_on_host: int = 0
    started_here: int = 1
    """How many instances the same command started."""
    ipus_per_replica: int = 1
    coordinator: str | None = None
    """The address of instance 0, unless it is left to JAX to find."""
    scheduler: str | None = None
    """JAX's name for the job scheduler that started the instances."""

    @property
    def all_replicas(self) -> int:
        """The number of replicas of all instances together."""
        return self.total * self.replicas

    @property
    def first_replica(self) -> int:
        """The index, among all replicas, of this instance's first."""
        return self.number * self.replicas

    def own_gpus(self) -> list[int] | None:
        """Return this instance's share of the GPUs, by JAX's ids, if its command started several.

        Otherwise, or if there are too few to share, return None, which leaves the choice to JAX.
        """
        if self.started_here == 1:
            return None
        # Where no GPU can be counted, assume one for each, as JAX does under a scheduler.
        gpus = _visible_gpus() or list(range(self.started_here))
        if len(gpus) < self.started_here:
            return None
        return gpus[self.number_on_host :: self.started_here]

    def environment(self) -> dict[str, str]:
        """Return the environment variables that make a process this instance."""
        return {VARIABLE: json.dumps(self._asdict())}


class Report(NamedTuple):
    """A message to the launcher that instance `number` has failed or, with no problem, finished."""

    number: int
    problem: str | None
    may_be_effect: bool = False
    """Whether the problem looks like the loss of a peer, and so perhaps is not the first."""

    def encode(self) -> bytes:
        """Return the report as one line of JSON."""
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Report:
        """Read a line that `encode` gave."""
        return cls(*json.loads(line))


def _visible_gpus() -> list[int]:
    """Return the ids of the host's GPUs. JAX cannot be asked, as it would take hold of them all."""
    if chosen := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return [int(each) for each in chosen.split(",")]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return list(range(len(visible.split(",") if visible else glob.glob("/dev/nvidia[0-9]*"))))


def is_launched() -> bool:
    """Return whether `xljax run` started this process."""
    return VARIABLE in os.environ


def this_instance() -> Instance:
    """Return this process's place. Without the launcher, it is alone and has one replica."""
    return Instance(**json.loads(os.environ.get(VARIABLE, "{}")))
