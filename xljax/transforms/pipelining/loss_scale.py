"""The factor that keeps small gradients from vanishing on their way back through a pipeline."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from xljax import ops
from xljax.errors import ProgramError
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context, get_current_graph, ipu
from xljax.ir.building.from_functions import graph_input
from xljax.ir.dtypes import dtype
from xljax.ir.placement import placement_of
from xljax.ir.storage.variables import constant
from xljax.ir.tensor import Tensor
from xljax.ops.arithmetic import Div
from xljax.transforms.pipelining.cycles import move
from xljax.transforms.pipelining.stages import BoundStage


class LossScale:
    """A checked `loss_scale`. Make it in the caller's graph, and use it in the pipeline's."""

    def __init__(self, given: Any, last: BoundStage, homes: Mapping[Tensor, int]) -> None:
        where = f"`loss_scale` ({get_current_context().source()})"
        self._loss, self._ipu = last.graph.outputs[0], last.ipu
        if not _is_float(self._loss.dtype):
            raise ProgramError(f"{where} cannot scale the loss {self._loss.describe()}.")
        if isinstance(given, Tensor):
            check_operand(get_current_graph(), "loss_scale", given)
            if given.nelms != 1 or not (given.dtype.is_int or _is_float(given.dtype)):
                raise ProgramError(f"{where} must hold one real number, unlike {given.describe()}.")
            self.argument, self._home = given, homes.get(given, _home_of(given, last.ipu))
        else:
            self.argument, self._home = _as_constant(given, self._loss, where), last.ipu
        self._on_ipus: dict[int, Tensor] = {}

    def take(self) -> Tensor:
        """Add an input for `argument`, and return the gradient that the loss starts with."""
        scale = move(graph_input(**self.argument.spec, name="loss_scale"), self._home, self._ipu)
        with ipu(self._ipu):
            self._on_ipus[self._ipu] = scale = ops.cast(scale, self._loss.dtype).reshape(())
            return scale * constant(np.ones(self._loss.shape), self._loss.dtype, "one")

    def remove_from_(self, gradient: Tensor, home: int) -> None:
        """Divide a gradient in place by the scale that was used, which is in the loss's dtype."""
        if home not in self._on_ipus:
            self._on_ipus[home] = move(self._on_ipus[self._ipu], self._ipu, home)
        Div(in_place=True)(gradient, ops.cast(self._on_ipus[home], gradient.dtype))


def _is_float(element: dtype) -> bool:
    return element.is_floating_point and not element.is_float8


def _home_of(t: Tensor, default: int) -> int:
    """Return a tensor's IPU or, if it has none yet, that of the current context or `default`."""
    known = placement_of(t)
    choices = (known and known.ipu, get_current_context().ipu_id)
    return next((n for n in choices if n is not None), default)


def _as_constant(number: Any, loss: Tensor, where: str) -> Tensor:
    if getattr(number, "shape", None) == ():
        number = number.item()
    if not isinstance(number, numbers.Real) or isinstance(number, bool):
        raise TypeError(f"{where} takes a number or a tensor, but got {number!r:.60}.")
    if not 0 < float(number) < 2.0**126:  # XLA multiplies by the reciprocal, which must not vanish
        raise ValueError(f"{where} must be positive and below 2**126, but is {number}.")
    limits = jnp.finfo(loss.dtype.as_jax())
    if not float(limits.tiny) <= float(number) <= float(limits.max):
        raise ValueError(
            f"{where} is {number}, which is beyond the range of the loss {loss.describe()}. "
            "Compute the loss in a wider dtype."
        )
    return constant(float(number), loss.dtype, "loss_scale")
