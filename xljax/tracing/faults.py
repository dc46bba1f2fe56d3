"""Errors that only a run can find. XLA cannot raise, so the program records the first."""

from __future__ import annotations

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

    def exception(self, value: np.uint32, replica: int) -> Exception:
        """Return the exception, given the value in the record and the replica that it is from."""
        message = self.message.replace("{value}", str(value.astype(self.dtype)))
        return self.error(f"{message} This happened on replica {replica}.")


def record(faults: list[Fault], so_far: Array, check: Check) -> Array:
    """Add a check to the program's faults, and return the record with its outcome."""
    faults.append(Fault(check.error, check.message, check.value.dtype))
    failure = jnp.stack([jnp.uint32(len(faults)), check.value.astype(jnp.uint32)])
    return jnp.where(check.holds | (so_far[0] != 0), so_far, failure)
