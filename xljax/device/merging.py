"""Giving all instances the parts of a host array that each has."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from xljax import tracing
from xljax.device.cache import compile_afresh

_SMALLEST, _LARGEST = 2**12, 2**24
"""The bytes of a message. Each power of two between them is compiled for once."""


def merge(array: np.ndarray) -> None:
    """Fill in each instance's array, bit for bit, with what the others have where it has zeros."""
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, data.size, _LARGEST):
        part = data[start : start + _LARGEST]
        message = np.zeros(max(1 << (part.size - 1).bit_length(), _SMALLEST), np.uint8)
        message[: part.size] = part
        words = message.view(np.uint32)
        with tracing.neutral_config(False):
            part[:] = _adder(words.size)(words).view(np.uint8)[: part.size]


@functools.cache
def _adder(size: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that sums so many words over the instances."""
    firsts = [jax.local_devices(n, "cpu")[0] for n in range(jax.process_count("cpu"))]
    mesh = Mesh(np.array(firsts), ("instance",))
    rows, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["instance"], []))
    like = jax.ShapeDtypeStruct((len(firsts), size), np.uint32, sharding=rows)
    add = compile_afresh(jax.jit(lambda x: x.sum(0), out_shardings=whole).lower(like))
    return lambda words: np.asarray(
        add(jax.make_array_from_process_local_data(rows, words[None])).addressable_data(0)
    )
