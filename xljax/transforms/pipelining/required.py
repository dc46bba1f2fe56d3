"""The tensors that a pipeline differentiates, and the form in which their gradients come back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from typing import Any

import jax

from xljax.errors import ProgramError
from xljax.ir.building import pytrees
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context, get_current_graph
from xljax.ir.building.pytrees import is_inexact_tensor
from xljax.ir.tensor import Tensor
from xljax.transforms.pipelining.passes import Passes
from xljax.transforms.pipelining.stages import BoundStage


class Required:
    """A checked `grads_required`, which is either a flat collection of tensors or a pytree."""

    def __init__(self, given: Any, stages: Sequence[BoundStage]) -> None:
        where = f"`grads_required` ({get_current_context().source()})"
        if isinstance(given, Tensor):
            raise TypeError(f"{where} takes a list or a pytree, but got just {given.describe()}.")
        self._given, self._is_flat, self._last = given, _is_flat(given), stages[-1]
        tensors = list(given) if self._is_flat else pytrees.leaves_of(given, is_inexact_tensor)
        if not tensors and not self._is_flat and jax.tree.leaves(given):
            raise TypeError(
                f"{where} holds no floating-point tensor to differentiate. "
                "Make its arrays variables with `trees.variables`."
            )
        _check(tensors, stages, where)
        self.tensors = dict.fromkeys(tensors)
        """The tensors to differentiate, each once."""

    def check_reached(self, passes: Mapping[BoundStage, Passes]) -> None:
        """Raise if any tensor of a flat collection, or all of a pytree, would get no gradient."""
        reached = {stage.arguments.get(i) for stage, own in passes.items() for i in own.derived}
        last = self._last
        missing = [t.describe() for t in self.tensors if t not in reached]
        if missing and (self._is_flat or len(missing) == len(self.tensors)):
            raise ProgramError(
                f"No gradient reaches {', '.join(missing)} from the loss, which is the first "
                f"output of {last.name} of the pipeline: {last.graph.outputs[0].describe()}."
            )

    def arranged(self, grads: Mapping[Tensor, Tensor]) -> Any:
        """Return the gradients as a dict for a flat collection, and otherwise as a pytree."""
        if self._is_flat:
            return grads
        leaves = pytrees.leaves_of(self._given, is_inexact_tensor)
        return pytrees.only_leaves(self._given, [grads[t] for t in leaves], is_inexact_tensor)


def _is_flat(given: Any) -> bool:
    if not isinstance(given, Iterable):
        return False
    # JAX warns if it is given an iterator or a dict's values, and treats a set as a leaf.
    if isinstance(given, Iterator | ValuesView) or jax.tree_util.all_leaves([given]):
        return True
    if type(given) in (list, tuple):
        return jax.tree_util.all_leaves(given)  # so that a stray item is refused, and not skipped
    return all(map(pytrees.is_tensor, given))


def _check(tensors: Sequence[Tensor], stages: Sequence[BoundStage], where: str) -> None:
    arguments = {t for stage in stages for t in stage.arguments.values()}
    state = {stage.arguments[index]: stage for stage in stages for index in stage.state}
    for t in tensors:
        check_operand(get_current_graph(), "grads_required", t)
        if t not in arguments:
            raise ProgramError(f"{where} lists {t.describe()}, which is passed to no stage.")
        if t in state:
            raise ProgramError(f"{where} lists {t.describe()}, which {state[t].name} updates.")
        if not (t.dtype.is_floating_point or t.dtype.is_complex) or t.dtype.is_float8:
            raise ProgramError(f"{where} lists {t.describe()}, whose gradients cannot be added up.")
    if tensors and not stages[-1].graph.outputs:
        raise ProgramError(f"{where} needs a loss, but {stages[-1].name} has no output.")
