"""Errors that only a run can find. XLA cannot raise, so the program records the first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax.errors import RunError


class Fault(NamedTuple):
    """What to raise if a check failed."""

    error: type[Exception]
    message: str
    dtype: np.dtype
    relayed: bool
    """Whether another replica's fault may have caused this one, which is then reported last."""
    details: Sequence[str] = ()
    """Optional endings for the message, of which the recorded value selects one."""

    def exception(self, value: np.uint32, replica: int) -> Exception:
        """Return the exception, given the value in the record and the replica that it is from."""
        message = self.message.replace("{value}", str(value.astype(self.dtype)))
        detail = self.details[int(value)] if self.details else ""
        return self.error(f"{message}{detail} This happened on replica {replica}.")


class Unequal(RunError):
    """A comparison of replicas has failed. The engine raises an explanation in its place."""

    def __init__(self, op: int | None, distance: np.uint32, replica: int) -> None:
        super().__init__(f"Replica {replica} differs from the first of its group.")
        self.op, self.distance, self.replica, self.at_end = op, distance, replica, op is None


class Comparison(NamedTuple):
    """A check that replicas agree on the operand of the op with this id, or else on variables."""

    op: int | None
    relayed: bool = True

    def exception(self, value: np.uint32, replica: int) -> Exception:
        """Return the exception, given a replica and its distance from the first of its group."""
        return Unequal(self.op, value, replica)


AnyFault: TypeAlias = Fault | Comparison


def first_error(faults: Sequence[AnyFault], records: np.ndarray) -> Exception | None:
    """Return the exception for the earliest fault in the replicas' records, or None."""

    def precedence(replica: int) -> tuple[bool, int]:
        # One replica's fault can cause others further on, so report the earliest check.
        return faults[records[replica, 0] - 1].relayed, records[replica, 0]

    if not (failed := np.flatnonzero(records[:, 0]).tolist()):
        return None
    number, value = records[replica := min(failed, key=precedence)]
    return faults[number - 1].exception(value, replica)


def record(
    faults: list[AnyFault], so_far: Array, fault: AnyFault, holds: Array, value: Array
) -> Array:
    """Add a check to the program's faults, and return the record with its outcome."""
    faults.append(fault)
    failure = jnp.stack([jnp.uint32(len(faults)), value.astype(jnp.uint32)])
    return jnp.where(holds | (so_far[0] != 0), so_far, failure)
