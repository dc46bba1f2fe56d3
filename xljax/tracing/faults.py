"""Errors that only a run can find. XLA cannot raise, so the program records the first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax.ir.operator import Check


class Fault(NamedTuple):
    """What to raise if a check failed."""

    error: type[Exception]
    message: str
    dtype: np.dtype
    relayed: bool

    def exception(self, value: np.uint32, replica: int) -> Exception:
        """Return the exception, given the value in the record and the replica that it is from."""
        message = self.message.replace("{value}", str(value.astype(self.dtype)))
        return self.error(f"{message} This happened on replica {replica}.")


def first_error(faults: Sequence[Fault], records: np.ndarray) -> Exception | None:
    """Return what to raise, given each replica's record."""

    def precedence(replica: int) -> tuple[bool, int]:
        # One replica's fault can cause others further on, so report the earliest check.
        return faults[records[replica, 0] - 1].relayed, records[replica, 0]

    if not (failed := np.flatnonzero(records[:, 0]).tolist()):
        return None
    number, value = records[replica := min(failed, key=precedence)]
    return faults[number - 1].exception(value, replica)


def record(faults: list[Fault], so_far: Array, check: Check) -> Array:
    """Add a check to the program's faults, and return the record with its outcome."""
    faults.append(Fault(check.error, check.message, check.value.dtype, check.relayed))
    failure = jnp.stack([jnp.uint32(len(faults)), check.value.astype(jnp.uint32)])
    return jnp.where(check.holds | (so_far[0] != 0), so_far, failure)
