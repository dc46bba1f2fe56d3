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
    """What an input or output of a gradient graph holds.

    `Fwd` is the value of a forward tensor, and `FwdGrad` is its gradient.
    """

    Fwd = "Fwd"
    """The value of a forward tensor."""
    FwdGrad = "FwdGrad"
    """The gradient of a forward tensor."""


class ExpectedConnection:
    """One input or output of a gradient graph, as a `GradGraphInfo` lists it.

    Attributes:
        connection_type: Whether it holds the value or the gradient of `fwd_tensor`.
        fwd_tensor: The tensor of the forward graph that it stands for.
    """

    connection_type: ExpectedConnectionType
    fwd_tensor: Tensor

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
    """A gradient graph, and what to connect to it. `autodiff` and `recompute` return one.

    The usual call is `ops.call(info.graph, dy, inputs_dict=info.inputs_dict(forward_site))`.

    Attributes:
        graph: The gradient graph.
        forward_graph: The graph that was differentiated.

    Examples:
        >>> spec = xljax.TensorSpec((), xljax.float32)
        >>> info = transforms.autodiff(xljax.Ir().create_graph(lambda x, w: x * w, spec, spec))
        >>> [c.fwd_tensor.name for c in info.expected_inputs if not c.is_gradient]
        ['mul_out', 'w', 'x']
        >>> [t.name for t in info.outputs]
        ['x', 'w']
    """

    graph: Graph
    forward_graph: Graph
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
        """The forward tensor that each input of the gradient graph stands for."""
        return tuple(connection.fwd_tensor for connection in self._expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The forward tensor whose gradient each output of the gradient graph is."""
        return tuple(connection.fwd_tensor for connection in self._expected_outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """Return the `inputs_dict` that passes a forward call's saved values to the gradient graph.

        Args:
            fwd_call_info: What `ops.call_with_info` returned for a call of the forward graph.

        Returns:
            The caller's tensor for each input of the gradient graph that takes a forward value.
                The inputs that take gradients are left for you to pass.

        Raises:
            TypeError: If `fwd_call_info` does not describe a call of the forward graph.
        """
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
        """Return the results of a gradient call, by the forward graph's own tensors.

        Args:
            grad_call_info: What `ops.call_with_info` returned for a call of the gradient graph.

        Returns:
            A dict from each tensor of `outputs` to the caller's tensor that holds its gradient.

        Raises:
            TypeError: If `grad_call_info` does not describe a call of the gradient graph.
        """
        _check_site(grad_call_info, self.graph, "gradient")
        return dict(zip(self.outputs, grad_call_info.outputs))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """Return the results of a gradient call, by the tensors that the forward call was given.

        If one tensor was passed for several inputs, the dict holds only the last of their
        gradients. Use `fwd_graph_ins_to_grad_parent_outs` then, and add them up.

        Args:
            fwd_call_info: What `ops.call_with_info` returned for a call of the forward graph.
            grad_call_info: What it returned for the matching call of the gradient graph.

        Returns:
            A dict from each differentiated argument to the tensor that holds its gradient.

        Raises:
            TypeError: If either does not describe a call of its graph.

        Examples:
            >>> with xljax.Ir().main_graph as main:
            ...     x, w = xljax.variable(2.0), xljax.variable(5.0)
            ...     graph = main.ir.create_graph(lambda x, w: x * w, x, w)
            ...     info = transforms.autodiff(graph)
            ...     site = ops.call_with_info(graph, x, w)
            ...     back = ops.call_with_info(info.graph, 1.0, inputs_dict=info.inputs_dict(site))
            >>> dw = info.fwd_parent_ins_to_grad_parent_outs(site, back)[w]
            >>> with xljax.Session(main.ir, watch=[dw]) as session:
            ...     _ = session.run()
            >>> float(session.watched[dw])
            2.0
        """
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
