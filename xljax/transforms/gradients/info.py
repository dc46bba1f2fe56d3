"""How a gradient graph's inputs and outputs relate to its forward graph."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Self

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.ops.control_flow.sites import CallSiteInfo
from xljax.transforms.gradients.modes import CollectiveGradients


class ExpectedConnectionType(enum.Enum):
    """What an input or output of a gradient graph holds."""

    Fwd = "Fwd"
    """The value of a forward tensor."""
    FwdGrad = "FwdGrad"
    """The gradient of a forward tensor."""


class ExpectedConnection:
    """One input or output of a gradient graph: a forward tensor's value or gradient."""

    connection_type: ExpectedConnectionType
    """Whether it is the value or the gradient."""
    fwd_tensor: Tensor
    """The tensor of the forward graph."""

    def __init__(self) -> None:
        raise TypeError("An ExpectedConnection cannot be constructed. Use `autodiff`.")

    @classmethod
    def _create(cls, connection_type: ExpectedConnectionType, fwd_tensor: Tensor) -> Self:
        self = object.__new__(cls)
        self.connection_type, self.fwd_tensor = connection_type, fwd_tensor
        return self

    @property
    def is_gradient(self) -> bool:
        """Whether this is the forward tensor's gradient, and not its value."""
        return self.connection_type is ExpectedConnectionType.FwdGrad

    def __repr__(self) -> str:
        return f"ExpectedConnection[{self.connection_type.name} {self.fwd_tensor!r}]"


def gradients_of(tensors: Iterable[Tensor]) -> list[ExpectedConnection]:
    """Return a connection for each tensor's gradient."""
    return [ExpectedConnection._create(ExpectedConnectionType.FwdGrad, t) for t in tensors]


def values_of(tensors: Iterable[Tensor]) -> list[ExpectedConnection]:
    """Return a connection for each tensor's value."""
    return [ExpectedConnection._create(ExpectedConnectionType.Fwd, t) for t in tensors]


class GradGraphInfo:
    """A gradient graph, and what to connect to it.

    The usual call is `ops.call(info.graph, dy, inputs_dict=info.inputs_dict(forward_site))`.
    """

    graph: Graph
    """The gradient graph."""
    forward_graph: Graph
    """The graph that was differentiated."""
    _expected_inputs: list[ExpectedConnection]
    _expected_outputs: list[ExpectedConnection]
    _collectives: CollectiveGradients
    _crossed: tuple[Op, ...]
    """The collectives that the gradient goes through, in called graphs too."""

    def __init__(self) -> None:
        raise TypeError("A GradGraphInfo cannot be constructed. Use `autodiff`.")

    @classmethod
    def _create(
        cls,
        graph: Graph,
        forward_graph: Graph,
        inputs: Iterable[ExpectedConnection],
        outputs: Iterable[ExpectedConnection],
        collectives: CollectiveGradients = "popxl",
        crossed: Iterable[Op] = (),
    ) -> Self:
        self = object.__new__(cls)
        self.graph, self.forward_graph = graph, forward_graph
        self._expected_inputs, self._expected_outputs = list(inputs), list(outputs)
        self._collectives, self._crossed = collectives, tuple(crossed)
        return self

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        """What each input of the gradient graph takes: gradients first, then saved values."""
        return tuple(self._expected_inputs)

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        """What each output of the gradient graph gives."""
        return tuple(self._expected_outputs)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The forward tensor of each expected input."""
        return tuple(connection.fwd_tensor for connection in self._expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The forward tensor of each expected output."""
        return tuple(connection.fwd_tensor for connection in self._expected_outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """Return the gradient graph's inputs for saved values, each with a forward call's."""
        _check_site(fwd_call_info, self.forward_graph, "forward")
        saved = {
            parameter: connection.fwd_tensor
            for parameter, connection in zip(self.graph.inputs, self._expected_inputs)
            if not connection.is_gradient
        }
        return dict(zip(saved, fwd_call_info._parents_of(saved.values())))

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """Return the forward graph's inputs, each with its gradient from a call."""
        _check_site(grad_call_info, self.graph, "gradient")
        return dict(zip(self.outputs, grad_call_info.outputs))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """Return the tensors passed to a forward call, each with its gradient from a call."""
        _check_site(fwd_call_info, self.forward_graph, "forward")
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return dict(zip(fwd_call_info._parents_of(gradients), gradients.values()))

    def __repr__(self) -> str:
        return (
            f"GradGraphInfo[graph={self.graph!r} expected_inputs={self.expected_inputs} "
            f"expected_outputs={self.expected_outputs}]"
        )


def _check_site(site: CallSiteInfo, graph: Graph, role: str) -> None:
    if not isinstance(site, CallSiteInfo):
        raise TypeError(f"Expected the result of `ops.call_with_info`, but got {site!r}.")
    if all(callee.graph is not graph for callee in site._op.operator.callees):
        raise TypeError(f"{site!r} does not call the {role} graph {graph.describe()}.")
