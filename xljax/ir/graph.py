"""Graphs, as users build and look at them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.editing.verbs import GraphEditing
from xljax.ir.op import Op
from xljax.ir.source import Source
from xljax.ir.storage.variables import Constant, Variable
from xljax.ir.tensor import Tensor

if TYPE_CHECKING:
    from xljax.ir.ir import Ir


class Graph(GraphEditing):
    """A sequence of ops with inputs and outputs. Ops made inside `with graph:` go into it.

    Get one from `Ir.main_graph`, `Ir.create_graph` or `Ir.create_empty_graph`. A graph never
    freezes: it can gain ops, inputs and outputs even after it has been called. Between edits it may
    be invalid, as it is checked only when it is compiled.

    The methods that edit it directly, such as `add_op`, `connect` and `erase`, are for writing
    transforms.

    Examples:
        >>> spec = xljax.TensorSpec((2, 3), xljax.float32)
        >>> graph = xljax.Ir().create_graph(lambda x, y: ops.exp(x) + y, spec, spec)
        >>> [t.name for t in graph.inputs], [op.operator.name for op in graph.ops]
        (['x', 'y'], ['exp', 'add'])
    """

    safe_to_differentiate: bool
    """If false, a caller can be differentiated only with this graph's gradient supplied."""
    _is_glue = False
    """Whether a transform made this graph only to call others. It adds no level of nesting."""
    _is_gradient = False
    """Whether `autodiff` made this graph. Its ops then have their forward ops' source lines."""
    _by_ref_inputs: set[Tensor]
    _hooks: dict[int, Callable[[Op], Any]]
    _hook_handles: Iterator[int]
    _entered_by: dict[Source, CodeType]

    def __init__(self) -> None:
        raise TypeError("A Graph cannot be constructed. Use `ir.main_graph` or `ir.create_graph`.")

    @classmethod
    def _create(cls, ir: Ir, graph_id: str) -> Graph:
        self = object.__new__(cls)
        GraphEditing.__init__(self, ir, graph_id)
        self.safe_to_differentiate, self._by_ref_inputs, self._entered_by = True, set(), {}
        self._hooks, self._hook_handles = {}, itertools.count()
        return self

    # Looking

    @property
    def name(self) -> str:
        """The same as `id`."""
        return self.id

    @property
    def main_graph(self) -> Graph:
        """The main graph of this graph's Ir."""
        return self.ir.main_graph

    @property
    def is_main(self) -> bool:
        """Whether this is the graph that a run executes."""
        return not self.id

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs, in index order."""
        return tuple(self._inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        """The inputs, by their names."""
        return {t.name: t for t in self._inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The outputs, in index order."""
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All tensors, sorted by id."""
        return tuple(self._tensors[tensor_id] for tensor_id in sorted(self._tensors))

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables, sorted by id."""
        return tuple(t for t in self.tensors if isinstance(t, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The constants, sorted by id."""
        return tuple(t for t in self.tensors if isinstance(t, Constant))

    @property
    def ops(self) -> tuple[Op, ...]:
        """The ops, in order of creation."""
        return tuple(self._ops.values())

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        """The graphs that this one calls directly."""
        callees = (callee for op in self._ops.values() for callee in op.operator.callees)
        return tuple(dict.fromkeys(callee.graph for callee in callees))

    def input_at(self, index: int) -> Tensor | None:
        """Return the input at `index`, or None if that is negative or too large."""
        return self._inputs[index] if 0 <= index < len(self._inputs) else None

    def output_at(self, index: int) -> Tensor | None:
        """Return the output at `index`, or None if that is negative or too large."""
        return self._outputs[index] if 0 <= index < len(self._outputs) else None

    def ops_after(self, op_id: int) -> list[Op]:
        """Return the ops made after the one whose id is `op_id`, in order of creation."""
        return [*itertools.takewhile(lambda op: op.id > op_id, reversed(self._ops.values()))][::-1]

    def has_op(self, op: Op) -> bool:
        """Return whether the op is in this graph and has not been erased."""
        return self._ops.get(op.id) is op

    def _get_op(self, op_id: int) -> Op:
        if op_id not in self._ops:
            raise ProgramError(f"There is no op {op_id!r} in {self.describe()}.")
        return self._ops[op_id]

    def get_tensor(self, tensor_id: str) -> Tensor:
        """Return the tensor whose full id is `tensor_id`, or else raise ProgramError."""
        if tensor_id not in self._tensors:
            raise ProgramError(f"There is no tensor {tensor_id!r} in {self.describe()}.")
        return self._tensors[tensor_id]

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"Only a Tensor can be in a graph, not a {type(value).__name__}.")
        return self._tensors.get(value.id) is value

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.name}]"

    def __str__(self) -> str:
        from xljax.report.text import format_graph

        return format_graph(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from xljax.report.picture import draw

        return draw(self)._repr_mimebundle_()

    # Building

    def __enter__(self) -> Graph:
        entered = get_current_context().graphs
        if entered and entered[-1].ir is not self.ir:
            raise RuntimeError(
                f"A graph of {self.ir!r} cannot be entered while one of {entered[-1].ir!r} is."
            )
        self._warn_if_cell_runs_again(sys._getframe(1))
        entered.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        get_current_context().graphs.pop()

    def _warn_if_cell_runs_again(self, frame: FrameType) -> None:
        """Warn if a notebook cell that added ops to this graph is run again.

        A loop also enters the graph twice from one line, but only a cell has a new code object.
        """
        code = frame.f_code
        if code.co_name == "<module>":
            source = Source(code.co_filename, frame.f_lineno)
            first = self._entered_by.setdefault(source, code)
            if first is not code and first == code and self._ops:
                self.ir._warn(
                    f"This code has run before, so {self.describe()} will hold its ops twice. "
                    "Make a new Ir first, best in the same cell.",
                    source,
                )

    def register_op_created_hook(self, fn: Callable[[Op], Any]) -> int:
        """Call `fn(op)` whenever an op function, such as `ops.add`, adds an op to this graph.

        Returns:
            A handle for `remove_op_created_hook`.
        """
        handle = next(self._hook_handles)
        self._hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        """Remove the hook that was given `handle`. Raises ValueError if there is none."""
        if self._hooks.pop(handle, None) is None:
            raise ValueError(f"{self.describe()} has no hook with the handle {handle!r}.")

    def run_op_created_hooks(self, op: Op) -> None:
        """Call each hook with `op`, in order of registration."""
        for hook in tuple(self._hooks.values()):
            hook(op)
