"""The JAX settings under which programs are traced, compiled and run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def neutral_config(float64: bool, precision: str | None = None) -> Iterator[None]:
    """Override the user's JAX settings that would change or break a program, the mesh included."""
    # While a program is traced, there is no mesh and none can be set.
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    no_mesh = jax.set_mesh(None) if has_mesh else contextlib.nullcontext()
    with no_mesh, neutral_arithmetic(float64, precision):
        yield


@contextlib.contextmanager
def neutral_arithmetic(float64: bool, precision: str | None = None) -> Iterator[None]:
    """Override the user's JAX settings except the mesh, which cannot change inside `jax.jit`."""
    with (
        jax.enable_x64(float64),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.threefry_partitionable(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(precision),
    ):
        yield
