"""Collectives across the IPUs of one replica."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from xljax import primitives
from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.settings import Placement
from xljax.ir.spec import TensorSpec, as_shape
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import known_ipu, require
from xljax.ops.collectives.combining import (
    CollectiveOps,
    check_differentiable,
    check_op,
    check_reducible,
    combine,
    fold_rows,
)


def _reduce(*xs: Array, op: CollectiveOps, **_: Any) -> list[Array]:
    return [combine(op, jnp.stack(xs), len(xs), fold_rows)] * len(xs)


_all_reduce_p = primitives.define("all_reduce", _reduce, lambda *xs, **_: xs, multiple_results=True)


@dataclass(frozen=True)
class AllReduce(Operator):
    """Reduces one input from each of `ipus`, and leaves the result on each."""

    op: CollectiveOps
    ipus: tuple[int, ...]
    identical_inputs: bool = False
    """Whether the forward op only copies each input, without reducing."""
    identical_grad_inputs: bool = False
    """Whether the gradient only copies each output's gradient, without summing."""
    reason: str = field(default="", kw_only=True)
    """Why a transform added the op, for printed programs, pictures and reports to show."""
    exact: bool = field(default=False, kw_only=True)
    """Whether `autodiff` is in its exact mode, in which not only `"add"` has a gradient."""
    operands = unplaced = ("ts",)
    saves = Saves.NOTHING

    def infer(self, *ts: TensorSpec) -> Sequence[TensorSpec]:
        check_op(self.op)
        if len(ts) != len(self.ipus):
            raise ValueError(f"The {len(ts)} tensors need one IPU each, but got {self.ipus}.")
        if not ts:
            raise ProgramError("There is nothing to reduce.")
        if len({(t.shape, t.dtype) for t in ts}) > 1:
            raise ProgramError("All tensors to reduce must have the same shape and dtype.")
        return ts

    def validate(self, op: Op) -> None:
        if not self.identical_inputs:
            check_reducible(self.op, op.operand(0).dtype)

    def apply(self, *xs: Array) -> Sequence[Array]:
        return xs if self.identical_inputs else _all_reduce_p.bind(*xs, op=self.op, ipus=self.ipus)

    def adjoint(self, op: Op) -> Operator:
        check_differentiable(self.op, op)
        return AllReduceGrad(
            self.op,
            self.ipus,
            self.identical_grad_inputs,
            self.identical_inputs,
            reason=self.reason,
        )

    def with_exact_gradient(self) -> Operator:
        is_exempt = self.identical_inputs or self.identical_grad_inputs
        return self if is_exempt or self.op == "add" else replace(self, exact=True)

    def input_placement(self, op: Op, index: int) -> Placement:
        return op.placement._replace(ipu=self.ipus[index])

    output_placement = input_placement


class AllReduceGrad(AllReduce):
    """The gradient of an all-reduce. It differs only in its name in printed graphs."""


def all_reduce(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Reduce tensors that are on different IPUs of one replica, and return the result on each.

    With `"add"`, each input's gradient is the sum of the outputs' gradients. The other reductions
    have a gradient only if `autodiff` is given `collectives="exact"`. To reduce across replicas,
    use `replicated_all_reduce`.

    Args:
        ts: One tensor for each IPU, all of the same shape and dtype.
        ipus: The IPU of each tensor. By default, it is inferred from the tensor.
        op: `"add"`, `"mean"`, `"mul"`, `"min"`, `"max"`, the logical `"and"` and `"or"`, or
            `"square_add"` for the sum of squares.

    Returns:
        A list with the result on each of the IPUs.

    Raises:
        TypeError: If `ts` is one tensor and not a list.
        ValueError: If `op` is unknown, `ipus` has another length, or an IPU cannot be inferred.
        ProgramError: If `ts` is empty, or its shapes or dtypes differ. At compile, for float8, or
            for the minimum or maximum of complex numbers.
    """
    return _emit(ts, ipus, op)


def all_reduce_identical_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Return copies of tensors on different IPUs, and sum their gradients across those IPUs.

    Use it where one value enters a computation that is split over IPUs. It raises the errors of
    `all_reduce` for arguments that do not fit.

    Args:
        ts: The same value on each IPU. That the values are equal is not checked.
        ipus: The IPU of each tensor. By default, it is inferred from the tensor.
        op: The reduction of the gradients. Only `"add"` can be differentiated.

    Returns:
        A list with a copy of each tensor.
    """
    return _emit(ts, ipus, op, identical_inputs=True)


def all_reduce_identical_grad_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Reduce tensors across IPUs, and give each input the gradient of its own output alone.

    Use it where the parts of a split computation meet, and every IPU then computes the same. It
    raises the errors of `all_reduce`.

    Args:
        ts: One tensor for each IPU, all of the same shape and dtype.
        ipus: The IPU of each tensor. By default, it is inferred from the tensor.
        op: A reduction, as for `all_reduce`. Only `"add"` can be differentiated.

    Returns:
        A list with the result on each of the IPUs.
    """
    return _emit(ts, ipus, op, identical_grad_inputs=True)


def _emit(
    ts: Iterable[Tensor], ipus: Iterable[int] | None, op: CollectiveOps, **flags: Any
) -> list[Tensor]:
    if isinstance(ts, Tensor):
        raise TypeError(
            f"`ts` ({get_current_context().source()}) must be a list of tensors, one for each IPU, "
            f"but is {ts.describe()}."
        )
    ts = list(ts)
    for t in ts:
        require(ts=t)
    ipus = [known_ipu(t, "ipus") for t in ts] if ipus is None else ipus
    return list(AllReduce(op, as_shape(ipus), **flags).emit(*ts).results)
