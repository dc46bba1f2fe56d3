"""Passing the hosts' data between the instances, as collectives of one CPU device of each."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from xljax import tracing
from xljax.device.backend.cache import compile_afresh
from xljax.device.backend.mapping import Place, map_over
from xljax.errors import RunError
from xljax.ir.source import user_source
from xljax.primitives import REPLICA_AXIS

_PACKET = 64
"""The bytes of a message that are gathered at once, so that one compiled function serves all."""
_SMALLEST, _LARGEST = 2**12, 2**24
"""The range of bytes merged at once. Padding to a power of two keeps compilations few."""


class ConnectionLost(RunError):
    """Another instance has ended or cannot be reached. The launcher prints this class's name."""


def all_gather(message: bytes) -> list[bytes]:
    """Return each instance's message. Messages may differ in length, and hold no zero bytes."""
    rounds: list[np.ndarray] = []
    while not rounds or rounds[-1][:, -1].any():
        packet = message[len(rounds) * _PACKET :][:_PACKET].ljust(_PACKET, b"\0")
        rounds.append(_exchange(lax.all_gather, np.frombuffer(packet, np.uint8)))
    return [row.tobytes().rstrip(b"\0") for row in np.concatenate(rounds, axis=1)]


def merge(array: np.ndarray) -> None:
    """Combine the instances' arrays in place. Each byte must be nonzero on at most one instance."""
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, data.size, _LARGEST):
        part = data[start : start + _LARGEST]
        padded = np.zeros(max(1 << (part.size - 1).bit_length(), _SMALLEST), np.uint8)
        padded[: part.size] = part
        part[:] = _exchange(lax.psum, padded)[: part.size]


def _exchange(collective: Callable[..., Array], data: np.ndarray) -> np.ndarray:
    """Return the result of a collective on each instance's bytes, taken as 32-bit words."""
    words = data.view(np.uint32)
    with tracing.neutral_config(False):
        rows, compiled = _compile(collective, words.size)
        own = jax.device_put(words[None], rows.sharding.mesh.local_devices[0])
        operand = jax.make_array_from_single_device_arrays(rows.shape, rows.sharding, [own])
        try:
            (result,) = compiled(operand)
            return np.asarray(result.block_until_ready().addressable_data(0)).view(np.uint8)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either for Gloo
            raise ConnectionLost(
                f"Another instance has ended or cannot be reached ({user_source()}). {error}"
            ) from None


@functools.cache
def _compile(
    collective: Callable[..., Array], size: int
) -> tuple[jax.ShapeDtypeStruct, jax.stages.Compiled]:
    firsts = [jax.local_devices(n, "cpu")[0] for n in range(jax.process_count("cpu"))]
    mesh = Mesh(np.array(firsts), (REPLICA_AXIS,))
    sharding = NamedSharding(mesh, Place(0).spec)
    rows = jax.ShapeDtypeStruct((len(firsts), size), np.uint32, sharding=sharding)
    whole = Place(None, squeezed=False)
    mapped = map_over(mesh, lambda x: [collective(x, REPLICA_AXIS)], [Place(0)], [whole], ())
    return rows, compile_afresh(mapped.lower(rows), "cpu")
