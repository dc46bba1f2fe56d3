"""Adding the ops of a gradient to a graph, outside the user's contexts and hooks."""

from __future__ import annotations

from collections.abc import Sequence

from xljax.ir.graph import Graph
from xljax.ir.operator import Operator
from xljax.ir.settings import ExecutionContext, Settings
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.casts import Cast
from xljax.ops.copies import Init
from xljax.transforms.gradients.operators import AddN


class Writer:
    """Appends ops that take the placement and source line of the forward op they stem from."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph = graph
        self.settings = settings._replace(phase=ExecutionContext.Normal, scope=())
        self.captured: dict[Tensor, Tensor] = {}

    def append(
        self, operator: Operator, inputs: Sequence[Tensor | None], names: Sequence[str] = ()
    ) -> list[Tensor]:
        """Add an op and return its outputs."""
        return self.graph.append(operator, inputs, self.settings, names).results

    def capture(self, outer: Tensor) -> Tensor:
        """Return the input through which the graph gets a tensor of its caller."""
        if outer not in self.captured:
            self.captured[outer] = self.graph.add_input(outer.name, outer.spec, outer.source)
        return self.captured[outer]

    def total(self, terms: Sequence[Tensor], spec: TensorSpec, name: str | None = None) -> Tensor:
        """Return the sum of any number of terms, with exactly this spec.

        A single term that has the spec is returned as it is, unless the sum is to have a `name`.
        """
        if not terms:
            return self.append(Init(spec), (), ("zeros",))[0]
        terms = [
            t if t.dtype is spec.dtype else self.append(Cast(spec.dtype), [t])[0] for t in terms
        ]
        if name is None and len(terms) == 1 and terms[0].spec == spec:
            return terms[0]
        return self.append(AddN(spec), terms, (name or "sum",))[0]
