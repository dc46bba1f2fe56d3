"""Graphs: ops and tensors, and the few verbs that edit them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from xljax.errors import InternalError, ProgramError
from xljax.ir.context import get_current_context
from xljax.ir.inference import infer_outputs
from xljax.ir.op import Op
from xljax.ir.settings import Settings
from xljax.ir.source import Source
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ir.variables import Constant, Variable

if TYPE_CHECKING:
    from xljax.ir.ir import Ir
    from xljax.ir.operator import Operator

T = TypeVar("T", bound=Tensor)


class Graph:
    """A sequence of ops with inputs and outputs. Ops made inside `with graph:` go into it.

    A graph never freezes: it can gain ops, inputs and outputs even after it has been called.
    Between edits it may be invalid, as it is checked only when it is compiled.
    """

    ir: Ir
    id: str
    """Unique in the Ir. The main graph's is empty."""
    call_sites: dict[Op, None]
    """The ops that call this graph."""
    safe_to_differentiate: bool
    """If false, a caller can be differentiated only with this graph's gradient supplied."""
    _ops: dict[int, Op]
    _tensors: dict[str, Tensor]
    _inputs: list[Tensor]
    _input_indices: dict[Tensor, int]
    _outputs: list[Tensor]
    _by_ref_inputs: set[Tensor]
    _hooks: dict[int, Callable[[Op], Any]]
    _hook_handles: Iterator[int]
    _entered_by: dict[Source, CodeType]

    def __init__(self) -> None:
        raise TypeError("A Graph cannot be constructed. Use `ir.main_graph` or `ir.create_graph`.")

    @classmethod
    def _create(cls, ir: Ir, graph_id: str) -> Graph:
        self = object.__new__(cls)
        self.ir, self.id, self.call_sites, self.safe_to_differentiate = ir, graph_id, {}, True
        self._ops, self._tensors, self._inputs, self._outputs = {}, {}, [], []
        self._by_ref_inputs, self._hooks, self._hook_handles = set(), {}, itertools.count()
        self._input_indices, self._entered_by = {}, {}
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
        """Return an input, or None for an index out of range."""
        return self._inputs[index] if 0 <= index < len(self._inputs) else None

    def output_at(self, index: int) -> Tensor | None:
        """Return an output, or None for an index out of range."""
        return self._outputs[index] if 0 <= index < len(self._outputs) else None

    def ops_after(self, op_id: int) -> list[Op]:
        """Return the ops made after the one with this id, in order of creation."""
        return [*itertools.takewhile(lambda op: op.id > op_id, reversed(self._ops.values()))][::-1]

    def has_op(self, op: Op) -> bool:
        """Return whether the op is in this graph and has not been erased."""
        return self._ops.get(op.id) is op

    def get_op(self, op_id: int) -> Op:
        """Return the op with this id."""
        if op_id not in self._ops:
            raise ProgramError(f"There is no op {op_id!r} in {self.describe()}.")
        return self._ops[op_id]

    def get_tensor(self, tensor_id: str) -> Tensor:
        """Return the tensor with this full id."""
        if tensor_id not in self._tensors:
            raise ProgramError(f"There is no tensor {tensor_id!r} in {self.describe()}.")
        return self._tensors[tensor_id]

    def describe(self) -> str:
        """Return the graph's name, as error messages give it."""
        return "`main`" if self.is_main else f"`{self.id}`"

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
        """A cell, unlike the body of a loop, is compiled anew each time that it runs."""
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
        """Call `fn(op)` whenever an op function adds an op here. Returns a handle to remove it."""
        handle = next(self._hook_handles)
        self._hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        """Remove a hook by the handle that registering it returned."""
        if self._hooks.pop(handle, None) is None:
            raise ValueError(f"{self.describe()} has no hook with the handle {handle!r}.")

    def run_op_created_hooks(self, op: Op) -> None:
        """Show a new op to each hook, in order of registration."""
        for hook in tuple(self._hooks.values()):
            hook(op)

    # Editing tensors

    def fresh_tensor_id(self, name: str | None, scope: Sequence[str] = ()) -> str:
        """Return an id, made of the name scopes and the name, that no tensor here has."""
        wanted = "/".join(filter(None, (self.id, *scope, name or "t")))
        tensor_id = wanted
        while tensor_id in self._tensors:
            tensor_id = f"{wanted}__t{next(self.ir._tensor_suffixes)}"
        return tensor_id

    def add_tensor(self, kind: type[T], tensor_id: str, spec: TensorSpec, source: Source) -> T:
        """Add a tensor without a producer."""
        if tensor_id in self._tensors:
            raise InternalError(f"{self.describe()} already has a tensor {tensor_id!r}.")
        tensor = self._tensors[tensor_id] = kind._create(self, tensor_id, spec, source)
        return tensor

    def add_like(self, t: Tensor) -> Tensor:
        """Add a tensor without a producer that is like another. A constant keeps its value."""
        tensor_id = self.fresh_tensor_id(t.name)
        if not isinstance(t, Constant):
            return self.add_tensor(Tensor, tensor_id, t.spec, t.source)
        copy = self.add_tensor(Constant, tensor_id, t.spec, t.source)
        copy.host_data = t.host_data
        return copy

    def remove_tensor(self, tensor: Tensor) -> None:
        """Remove a tensor that no op produces or takes."""
        if tensor.producer is not None or tensor.consumers:
            raise InternalError(f"{tensor.describe()} cannot be removed: it is still connected.")
        del self._tensors[tensor.id]

    def add_input(
        self, name: str | None, spec: TensorSpec, source: Source, scope: Sequence[str] = ()
    ) -> Tensor:
        """Append an input. Existing call sites must then be given a tensor for it."""
        tensor = self.add_tensor(Tensor, self.fresh_tensor_id(name, scope), spec, source)
        self.mark_input(tensor)
        return tensor

    def mark_input(self, tensor: Tensor, index: int | None = None, replace: bool = False) -> None:
        """Make a tensor that has no producer an input: the last, or the one at `index`."""
        _place(self._inputs, tensor, index, replace)
        if index is None:
            self._input_indices.setdefault(tensor, len(self._inputs) - 1)
        else:
            self._input_indices = {t: i for i, t in reversed([*enumerate(self._inputs)])}

    def mark_output(self, tensor: Tensor, index: int | None = None, replace: bool = False) -> None:
        """Make a tensor an output: the last, or the one at `index`. Call sites stay as they are."""
        _place(self._outputs, tensor, index, replace)

    def add_output(self, tensor: Tensor) -> None:
        """Append an output. Existing call sites gain it too."""
        self.mark_output(tensor)
        for site in self.call_sites:
            while (spec := site.operator.result_spec(len(site.outputs))) is not None:
                site.graph._add_result(site, len(site.outputs), spec, None)

    def remove_output(self, index: int) -> None:
        """Remove an output, from existing call sites too. Later outputs move down."""
        index = range(len(self._outputs))[index]
        del self._outputs[index]
        for site in self.call_sites:
            if site.operator.result_spec(len(site.outputs) - 1) is not None:
                continue  # a conditional, which has dropped it for its other branch
            at = index - site.operator.callees[0].first_output
            if 0 <= at < len(site.outputs) and (removed := site.outputs.pop(at)) is not None:
                removed.producer = None
                if not removed.consumers and removed not in site.graph._outputs:
                    site.graph.remove_tensor(removed)
                for later in filter(lambda t: t is not None, site.results[at:]):
                    later.output_index -= 1

    # Editing ops

    def add_op(self, operator: Operator, settings: Settings) -> Op:
        """Add an op that is not connected yet."""
        op = Op(self, self.ir._new_op_id(), operator, settings)
        self._ops[op.id] = op
        for callee in operator.callees:
            callee.graph.call_sites[op] = None
        return op

    def connect(self, op: Op, index: int, tensor: Tensor) -> None:
        """Make a tensor an input of an op."""
        _fill(op, op.inputs, index, tensor)
        tensor.consumers[op] = tensor.consumers.get(op, 0) + 1
        self.ir._placements.add(op.operator.input_placement(op, index))

    def connect_output(self, op: Op, index: int, tensor: Tensor) -> None:
        """Make a tensor that has no producer an output of an op."""
        if tensor.producer is not None:
            raise InternalError(f"{tensor.describe()} already has a producer.")
        _fill(op, op.outputs, index, tensor)
        tensor.producer, tensor.output_index = op, index
        self.ir._placements.add(op.operator.output_placement(op, index))

    def disconnect(self, op: Op, index: int) -> None:
        """Leave a gap in an op's inputs."""
        if (tensor := op.input_at(index)) is not None:
            op.inputs[index] = tensor._uses = None
            tensor.consumers[op] -= 1
            if not tensor.consumers[op]:
                del tensor.consumers[op]

    def disconnect_output(self, op: Op, index: int) -> None:
        """Leave a gap in an op's outputs, and the tensor without a producer."""
        if (tensor := op.output_at(index)) is not None:
            op.outputs[index] = tensor.producer = None

    def disconnect_outputs(self, op: Op) -> None:
        """Leave an op's outputs without a producer."""
        for tensor in op.outputs:
            if tensor is not None:
                tensor.producer = None
        op.outputs = []

    def replace_uses(self, old: Tensor, new: Tensor) -> None:
        """Give every op that takes one tensor another instead. The graph's outputs stay."""
        for op, count in list(old.consumers.items()):
            index = -1
            for _ in range(count):
                index = op.inputs.index(old, index + 1)
                self.disconnect(op, index)
                self.connect(op, index, new)

    def replace_result(self, old: Tensor, new: Tensor) -> None:
        """Let the producer of one tensor make another instead, which has no producer yet."""
        if (op := old.producer) is None or new.producer is not None:
            raise InternalError(f"{new.describe()} cannot take the producer of {old.describe()}.")
        op.outputs[old.output_index] = old.producer = None
        self.connect_output(op, old.output_index, new)

    def order(self, first: Op, second: Op) -> None:
        """Require that one op runs before another."""
        first.before[second] = second.after[first] = None

    def infer(self, op: Op) -> None:
        """Set the specs of an op's outputs from its inputs, and make the outputs that it lacks."""
        self.set_result_specs(op, infer_outputs(op.operator, op.inputs, op.source))

    def set_result_specs(self, op: Op, specs: Sequence[TensorSpec]) -> None:
        """Give an op's outputs these specs, and make the outputs that it lacks."""
        for index, spec in enumerate(specs):
            if (tensor := op.output_at(index)) is not None:
                tensor.spec = spec
            else:
                self._add_result(op, index, spec, None)

    def append(
        self,
        operator: Operator,
        inputs: Sequence[Tensor | None],
        settings: Settings,
        names: Sequence[str | None] = (),
    ) -> Op:
        """Add an op with its inputs and new outputs. If they do not fit, nothing is added."""
        specs = infer_outputs(operator, inputs, settings.source)
        op = self.add_op(operator, settings)
        op.inputs = [None] * len(inputs)
        for index, tensor in enumerate(inputs):
            if tensor is not None:
                self.connect(op, index, tensor)
        for index, spec in enumerate(specs):
            self._add_result(op, index, spec, names[index] if index < len(names) else None)
        return op

    def erase(self, op: Op, successor: Op | None = None) -> None:
        """Remove an op, but not its tensors. Its ordering edges move to `successor` or vanish."""
        for index in range(len(op.inputs)):
            self.disconnect(op, index)
        self.disconnect_outputs(op)
        for earlier in op.after:
            del earlier.before[op]
            if successor is not None and successor is not earlier:
                self.order(earlier, successor)
        for later in op.before:
            del later.after[op]
            if successor is not None and successor is not later:
                self.order(successor, later)
        for callee in op.operator.callees:
            callee.graph.call_sites.pop(op, None)
        del self._ops[op.id]

    def _add_result(self, op: Op, index: int, spec: TensorSpec, name: str | None) -> None:
        name = name or op.operator.output_name(index, op.inputs)
        tensor = self.add_tensor(Tensor, self.fresh_tensor_id(name, op.scope), spec, op.source)
        self.connect_output(op, index, tensor)


def _place(tensors: list[Tensor], tensor: Tensor, index: int | None, replace: bool) -> None:
    index = len(tensors) if index is None else index
    if not 0 <= index <= len(tensors):
        raise ProgramError(
            f"{tensor.describe()} cannot take the index {index} of {tensor.graph.describe()}, "
            f"where the next free one is {len(tensors)}."
        )
    tensors[index : index + replace] = [tensor]


def _fill(op: Op, slots: list[Tensor | None], index: int, tensor: Tensor) -> None:
    slots.extend([None] * (index + 1 - len(slots)))
    if slots[index] is not None:
        raise InternalError(f"Index {index} of {op.describe()} is already connected.")
    slots[index] = tensor
