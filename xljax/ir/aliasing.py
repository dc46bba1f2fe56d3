"""Which tensors share storage. Tensors do not record it: it follows from their producers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from xljax.ir.operator import View
from xljax.ir.storage.variables import Constant
from xljax.ir.tensor import Tensor

if TYPE_CHECKING:
    from xljax.ir.graph import Graph
    from xljax.ir.op import Op

T = TypeVar("T")


class _Sharing(NamedTuple):
    """The storage behind one tensor. The methods of `Aliases` define `base` and `roots`."""

    base: Tensor
    roots: tuple[Tensor, ...]
    whole: bool  # the tensor covers all elements of its roots
    tangled: bool  # it reaches a root along two paths, so it may hold an element twice


def view_operator(t: Tensor) -> View | None:
    """Return the operator of a tensor's producer if the tensor is a view, and otherwise None."""
    operator = t.producer.operator if t.producer is not None else None
    return operator if isinstance(operator, View) and operator.in_place else None


def is_view(op: Op) -> bool:
    """Return whether an op's result is just another name for elements of its inputs."""
    return (result := op.output_at(0)) is not None and view_operator(result) is not None


def targets_of(op: Op) -> list[Tensor]:
    """Return an op's outputs, and then the inputs that it overwrites and no output aliases."""
    named = set(op.operator.aliases.values())
    return op.results + [op.operand(index) for index in op.operator.writes if index not in named]


def viewed(t: Tensor) -> Sequence[Tensor]:
    """Return the operands of `t`'s producer that share their storage with `t`."""
    if (op := t.producer) is None:
        return ()
    if view_operator(t):
        return op.operands
    target = op.operator.aliases.get(t.output_index)
    return () if target is None else (op.operand(target),)


def fold(
    t: Tensor,
    results: dict[Tensor, T],
    parents: Callable[[Tensor], Sequence[Tensor]],
    combine: Callable[[Tensor, list[T]], T],
) -> T:
    """Return `results[t]`, filling it in from its parents' results without recursion."""
    pending = [t]
    while pending:
        if pending[-1] in results:
            pending.pop()
        elif missing := [p for p in parents(pending[-1]) if p not in results]:
            pending += missing
        else:
            last = pending.pop()
            results[last] = combine(last, [results[p] for p in parents(last)])
    return results[t]


class Aliases:
    """Answers questions about shared storage. It caches answers, so make a new one after edits."""

    def __init__(self) -> None:
        self._sharing: dict[Tensor, _Sharing] = {}
        self._spans: dict[tuple[Tensor, Tensor], tuple[int, int]] = {}

    def base(self, t: Tensor) -> Tensor:
        """Return `t` or, for the result of an in-place op, the tensor that the op overwrote."""
        return self._of(t).base

    def roots(self, t: Tensor) -> tuple[Tensor, ...]:
        """Return the tensors that own the storage which `t` names."""
        return self._of(t).roots

    def is_constant(self, t: Tensor) -> bool:
        """Return whether all of the storage that `t` names belongs to constants."""
        return all(isinstance(root, Constant) for root in self.roots(t))

    def is_tangled(self, t: Tensor) -> bool:
        """Return whether `t` is cut from a concatenation that uses some storage twice."""
        return self._of(t).tangled

    def is_whole(self, t: Tensor) -> bool:
        """Return whether a write to `t` replaces every element of its roots."""
        return self._of(t).whole and not self._of(t).tangled

    def overlap(self, a: Tensor, b: Tensor) -> bool:
        """Return whether two tensors have an element in common."""
        shared = set(self.roots(a)) & set(self.roots(b))
        if not shared or not a.nelms or not b.nelms:
            return False
        if len(self.roots(a)) == len(self.roots(b)) == 1 and (
            self._of(a).whole or self._of(b).whole
        ):
            return True
        for root in shared:
            (a_first, a_last), (b_first, b_last) = self._span(a, root), self._span(b, root)
            if a_last < b_first or b_last < a_first:
                continue
            covered = np.zeros(root.nelms + 1, bool)  # the last entry takes the -1s
            covered[self.elements(a, root)] = True
            covered[-1] = False
            if covered[self.elements(b, root)].any():
                return True
        return False

    def cells(self, tensors: Iterable[Tensor], root: Tensor) -> dict[Tensor, list[int]]:
        """Partition the elements of `root` into cells, and return the cells that each alias covers.

        Each of `tensors` covers a cell wholly or not at all. So two overlap in `root` exactly if
        they have a cell in common, which spares comparing all pairs.
        """
        tensors = dict.fromkeys(tensors)
        known: dict[Tensor, np.ndarray] = {}
        parts = {t: self._elements(t, root, known) for t in tensors if not self._of(t).whole}
        parts = {t: indices[indices >= 0] for t, indices in parts.items()}
        labels, count = np.zeros(root.nelms, int), 1
        for indices in parts.values():
            split = np.unique(old := labels[indices])
            labels[indices] = count + np.searchsorted(split, old)
            count += len(split)
        cells = {t: np.unique(labels[indices]).tolist() for t, indices in parts.items()}
        everything = list({0}.union(*cells.values())) if root.nelms else []
        return {t: cells.get(t, everything) for t in tensors}

    def elements(self, t: Tensor, root: Tensor) -> np.ndarray:
        """Return, for each element of `t`, its flat index in `root`, or -1 if it lies elsewhere."""
        return self._elements(t, root, {})

    def _elements(self, t: Tensor, root: Tensor, known: dict[Tensor, np.ndarray]) -> np.ndarray:
        def select(view: Tensor, parents: list[np.ndarray]) -> np.ndarray:
            if view is root:
                return np.arange(root.nelms).reshape(root.shape)
            operator = view_operator(view)
            return operator.select(*parents) if operator else np.broadcast_to(-1, view.shape)

        return fold(self.base(t), known, self.parents, select)

    def parents(self, base: Tensor) -> list[Tensor]:
        """Return the bases of the tensors that a view is cut from. A root has none."""
        return [self.base(t) for t in viewed(base)] if view_operator(base) else []

    def _span(self, t: Tensor, root: Tensor) -> tuple[int, int]:
        """Return the least and greatest of `elements(t, root)`, a quick test for no overlap."""
        if (t, root) not in self._spans:
            indices = self.elements(t, root)
            self._spans[t, root] = int(indices.min()), int(indices.max())
        return self._spans[t, root]

    def _of(self, t: Tensor) -> _Sharing:
        return self._sharing.get(t) or fold(t, self._sharing, viewed, _combine)


def _combine(t: Tensor, parents: list[_Sharing]) -> _Sharing:
    roots = [root for parent in parents for root in parent.roots]
    if not view_operator(t):
        # A modifying op cannot change a constant, so its result has storage of its own.
        owns_storage = all(isinstance(root, Constant) for root in roots)
        return _Sharing(t, (t,), True, False) if owns_storage else parents[0]
    distinct = tuple(dict.fromkeys(roots))
    whole = all(p.whole for p in parents) and t.nelms == sum(p.base.nelms for p in parents)
    tangled = len(distinct) < len(roots) or any(parent.tangled for parent in parents)
    return _Sharing(t, distinct, whole, tangled)


def is_written_by(t: Tensor, ops: Iterable[Op]) -> bool:
    """Return whether one of these ops may overwrite an element of a tensor, through any name."""
    aliases = Aliases()
    targets = (op.input_at(index) for op in ops for index in op.operator.writes)
    return any(target is not None and aliases.overlap(t, target) for target in targets)


def is_written(parameter: Tensor) -> bool:
    """Return whether an op writes to a graph's input, through any name and any depth of calls."""
    seen, pending = {parameter}, [parameter]
    while pending:
        t = pending.pop()
        names = {op.results[0] for op in t.consumers if is_view(op)}
        for op in t.consumers:
            for index in op.indices_of(t):
                if index in op.operator.writes:
                    if (inner := op.parameter_at(index)) is None or op.operator.feeds_back(index):
                        return True
                    names.add(inner)
        pending += names - seen
        seen |= names
    return False


def written_among(tensors: Iterable[Tensor], graph: Graph) -> list[Tensor]:
    """Return those of `tensors` that a graph's ops overwrite, or pass on by reference."""
    aliases = Aliases()
    targets = (op.operand(index) for op in graph.ops for index in op.operator.writes)
    roots = {root for target in targets for root in aliases.roots(target)}
    return [t for t in tensors if t in roots]
