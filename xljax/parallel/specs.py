"""Meshes and partition specs, as users give them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from xljax.ir.source import user_source
from xljax.ir.spec import Shape
from xljax.ir.tensor import Tensor
from xljax.ops.marks import Constrain, Spec, constrain_p

T = TypeVar("T")


def constrain(x: T, spec: PartitionSpec) -> T:
    """Say how a value and its gradient are to be split when their program is partitioned.

    This does nothing in a program that is not partitioned, so the same code also runs on one
    replica and under `jax.jit`.

    Args:
        x: A Tensor, or an array in a JAX function such as a custom op.
        spec: For each leading dimension of `x`, the axis or axes of the mesh to split it along,
            None to keep it whole, or `PartitionSpec.UNCONSTRAINED` to leave that to `partition`.

    Returns:
        The same value, which is to be used in place of `x`.

    Raises:
        TypeError: If `spec` is not a PartitionSpec.
        ValueError: If it has more entries than `x` has dimensions, or names an axis twice.

    Examples:
        >>> from jax.sharding import PartitionSpec as P
        >>> with xljax.Ir().main_graph as main:
        ...     rows = ops.exp(parallel.constrain(xljax.variable(np.ones((8, 4))), P("rows")))
        ...     ops.host_store(xljax.d2h_stream((), xljax.float32), ops.sum(rows))
        >>> "float32[2, 4] = exp(" in str(parallel.partition(main.ir, {"rows": 4}, {}))
        True
    """
    if isinstance(x, Tensor):
        return Constrain(parsed(spec, x.shape, x.describe()))(x)  # type: ignore[return-value]
    array = jnp.asarray(x)
    return constrain_p.bind(
        array, spec=parsed(spec, array.shape, f"an array of shape {array.shape}")
    )


def parsed(spec: Any, shape: Shape, what: str) -> Spec:
    """Check a user's spec, and return the mesh axes for each dimension. `what` is for errors."""
    where = f"The spec {spec} ({user_source()}) for {what}"
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"{where} must be a `jax.sharding.PartitionSpec`.")
    entries: list[Any] = [*spec]
    if len(entries) > len(shape):
        raise ValueError(f"{where} has {len(entries)} entries, for only {len(shape)} dimensions.")
    entries += [None] * (len(shape) - len(entries))
    dims = tuple(
        None if x is PartitionSpec.UNCONSTRAINED else (x,) if isinstance(x, str) else tuple(x or ())
        for x in entries
    )
    names = [name for each in dims for name in each or ()]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{where} uses the axis {twice[0]!r} twice.")
    return dims


def checked_mesh(mesh: Any) -> dict[str, int]:
    """Check that a user's mesh gives each axis a positive size, and return a copy of it."""
    where, is_jaxs = f"The mesh ({user_source()})", isinstance(mesh, Mesh | AbstractMesh)
    if not isinstance(mesh, Mapping) or not all(isinstance(name, str) for name in mesh):
        given = "a JAX mesh. Pass `dict(mesh.shape)`" if is_jaxs else f"{mesh!r:.60}"
        raise TypeError(f'{where} must be a dict such as {{"data": 2}}, not {given}.')
    for name, size in mesh.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
            raise ValueError(f"{where} must give the axis {name!r} a positive size, not {size!r}.")
    return {name: int(size) for name, size in mesh.items()}


def check_fit(spec: Spec, shape: Shape, mesh: Mapping[str, int], what: str) -> None:
    """Raise ValueError unless a mesh has a spec's axes, and they divide the dimensions."""
    for dim, names in enumerate(spec):
        for name in names or ():
            if name not in mesh:
                raise ValueError(
                    f"{what} is to be split along {name!r}, but the mesh is {dict(mesh)}."
                )
        if shape[dim] % (count := math.prod(mesh[name] for name in names or ())):
            raise ValueError(
                f"{what} cannot be split along {' and '.join(map(repr, names or ()))}: its "
                f"dimension {dim} has the size {shape[dim]}, which {count} does not divide."
            )
