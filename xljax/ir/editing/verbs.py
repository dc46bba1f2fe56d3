"""The methods through which every edit of a graph goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from xljax.errors import InternalError, ProgramError
from xljax.ir.building.inference import infer_outputs
from xljax.ir.op import Op
from xljax.ir.settings import Settings
from xljax.ir.source import Source, user_source
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor

if TYPE_CHECKING:
    from xljax.ir.graph import Graph
    from xljax.ir.ir import Ir
    from xljax.ir.operator import Operator

T = TypeVar("T", bound=Tensor)


class GraphEditing:
    """The ops and tensors of a Graph. Each edit keeps producers, consumers and call sites right.

    Each also goes through the Ir's journal, so that a transaction can undo it.
    """

    ir: Ir
    """The Ir that the graph belongs to."""
    id: str
    """A string that is unique in the Ir. The main graph's is empty."""
    call_sites: dict[Op, None]
    """The ops that call this graph."""

    _ops: dict[int, Op]
    _tensors: dict[str, Tensor]
    _inputs: list[Tensor]
    _input_indices: dict[Tensor, int]
    _outputs: list[Tensor]

    def __init__(self, ir: Ir, graph_id: str) -> None:
        self.ir, self.id, self.call_sites = ir, graph_id, {}
        self._ops, self._tensors, self._inputs, self._outputs = {}, {}, [], []
        self._input_indices, self._journal = {}, ir._journal

    def describe(self) -> str:
        """Return the graph's name, as error messages give it."""
        return f"`{self.id or 'main'}`"

    # Tensors

    def fresh_tensor_id(self, name: str | None, scope: Sequence[str] = ()) -> str:
        """Return an id that no tensor of this graph has.

        It joins the graph's id, the name scopes in `scope` and `name`, which defaults to `"t"`. If
        that id is taken, it gets a suffix such as `__t0`.
        """
        if name and not isinstance(name, str):
            raise TypeError(f"A tensor's name ({user_source()}) must be a string, not {name!r}.")
        wanted = "/".join(filter(None, (self.id, *scope, name or "t")))
        tensor_id = wanted
        while tensor_id in self._tensors:
            tensor_id = f"{wanted}__t{self.ir._tensor_suffixes}"
            self.ir._tensor_suffixes += 1
        return tensor_id

    def add_tensor(self, kind: type[T], tensor_id: str, spec: TensorSpec, source: Source) -> T:
        """Add a tensor without a producer, and return it.

        Args:
            kind: `Tensor` or a subclass.
            tensor_id: Its full id, as from `fresh_tensor_id`.
            spec: Its shape and dtype.
            source: The user's line that error messages give for it.

        Raises:
            InternalError: The id is taken.
        """
        if tensor_id in self._tensors:
            raise InternalError(f"{self.describe()} already has a tensor {tensor_id!r}.")
        tensor = kind._create(cast("Graph", self), tensor_id, spec, source)
        self._journal.put(self._tensors, tensor_id, tensor)
        return tensor

    def remove_tensor(self, tensor: Tensor) -> None:
        """Remove a tensor. Raises InternalError if an op still produces or takes it."""
        if tensor.producer is not None or tensor.consumers:
            raise InternalError(f"{tensor.describe()} cannot be removed: it is still connected.")
        self._journal.pop(self._tensors, tensor.id)

    def add_input(
        self, name: str | None, spec: TensorSpec, source: Source, scope: Sequence[str] = ()
    ) -> Tensor:
        """Append and return a new input. Existing call sites must then be given a tensor for it.

        Args:
            name: The tensor's name, which is made unique.
            spec: Its shape and dtype.
            source: The user's line that error messages give for it.
            scope: The name scopes that go before the name.
        """
        tensor = self.add_tensor(Tensor, self.fresh_tensor_id(name, scope), spec, source)
        self.mark_input(tensor)
        return tensor

    def mark_input(self, tensor: Tensor) -> None:
        """Append a tensor that has no producer to the inputs."""
        self._journal.save(self)
        if tensor not in self._input_indices:
            self._journal.put(self._input_indices, tensor, len(self._inputs))
        self._inputs.append(tensor)

    def _insert_input(self, tensor: Tensor, index: int, replace: bool) -> None:
        self._journal.save(self)
        self._inputs[index : index + replace] = [tensor]
        self._input_indices = {t: i for i, t in reversed([*enumerate(self._inputs)])}
        self.ir._arguments.clear()

    def _insert_output(self, tensor: Tensor, index: int, replace: bool = False) -> None:
        """Insert or replace an output. Unlike `add_output`, this does not update call sites."""
        if not 0 <= index <= len(self._outputs):
            raise ProgramError(
                f"{tensor.describe()} cannot take the index {index} of {self.describe()}, "
                f"where the next free one is {len(self._outputs)}."
            )
        self._journal.save(self)
        self._outputs[index : index + replace] = [tensor]

    def add_output(self, tensor: Tensor) -> None:
        """Append `tensor` to the outputs. Existing call sites gain a result for it."""
        self._journal.save(self)
        self._outputs.append(tensor)
        for site in self.call_sites:
            while (spec := site.operator.result_spec(len(site.outputs))) is not None:
                site.graph._add_result(site, len(site.outputs), spec, None)

    def remove_output(self, index: int) -> None:
        """Remove the output at `index`, from existing call sites too. Later outputs move down.

        Raises:
            IndexError: There is no such output. A negative index counts from the end.
        """
        index = range(len(self._outputs))[index]
        self._journal.save(self)
        del self._outputs[index]
        self.ir._arguments.clear()
        for site in self.call_sites:
            if site.operator.result_spec(len(site.outputs) - 1) is not None:
                continue  # a conditional that lost the result when its other branch did
            at = index - site.operator.callees[0].first_output
            if 0 <= at < len(site.outputs):
                caller, old = site.graph, site.outputs[at]
                caller._disconnect_output(site, at)
                caller.amend(site, outputs=site.outputs[:at] + site.outputs[at + 1 :])
                if old is not None and not old.consumers and old not in caller._outputs:
                    caller.remove_tensor(old)
                for later in site.outputs[at:]:
                    if later is not None:
                        caller.amend(later, output_index=later.output_index - 1)

    # Ops

    def add_op(
        self, operator: Operator, settings: Settings, inputs: Sequence[Tensor | None] = ()
    ) -> Op:
        """Add an op without outputs, and return it. Nothing is checked until `infer` is called.

        Args:
            operator: What the op computes.
            settings: Its placement, phase, name scope and line, such as another op's `settings`.
            inputs: Its input tensors. None leaves a gap.
        """
        op = Op(cast("Graph", self), self.ir._new_op_id(), operator, settings)
        self._journal.put(self._ops, op.id, op)
        for callee in operator.callees:
            self._journal.put(callee.graph.call_sites, op)
        op.inputs = [None] * len(inputs)
        for index, tensor in enumerate(inputs):
            if tensor is not None:
                self.connect(op, index, tensor)
        return op

    def connect(self, op: Op, index: int, tensor: Tensor) -> None:
        """Make `tensor` the input of `op` at `index`. Raises InternalError if that is occupied."""
        _fill(op, op.inputs, index, tensor)
        self._journal.put(indices := op._indices.setdefault(tensor, {}), index)
        self._journal.put(tensor.consumers, op, len(indices))
        self.ir._placements.add(op.operator.input_placement(op, index))

    def connect_output(self, op: Op, index: int, tensor: Tensor) -> None:
        """Make `tensor` the output of `op` at `index`.

        Raises:
            InternalError: The tensor has a producer already, or the op has an output there.
        """
        if tensor.producer is not None:
            raise InternalError(f"{tensor.describe()} already has a producer.")
        _fill(op, op.outputs, index, tensor)
        self.amend(tensor, producer=op, output_index=index)
        self.ir._placements.add(op.operator.output_placement(op, index))

    def disconnect(self, op: Op, index: int) -> None:
        """Remove the input of `op` at `index`, if there is one, and leave a gap there."""
        if (tensor := op.input_at(index)) is not None:
            self._journal.save(op)
            op.inputs[index] = tensor._uses = None
            self._journal.pop(indices := op._indices[tensor], index)
            if indices:
                self._journal.put(tensor.consumers, op, len(indices))
            else:
                self._journal.pop(tensor.consumers, op)
            self.ir._arguments.clear()

    def _disconnect_output(self, op: Op, index: int) -> None:
        """Leave a gap in an op's outputs, and the tensor without a producer."""
        if (tensor := op.output_at(index)) is not None:
            self._journal.save(op)
            self._journal.save(tensor)
            op.outputs[index] = tensor.producer = None
            self.ir._arguments.clear()

    def disconnect_outputs(self, op: Op) -> None:
        """Leave an op's outputs without a producer."""
        for tensor in op.outputs:
            if tensor is not None:
                self.amend(tensor, producer=None)
        self.amend(op, outputs=[])  # a new list, as a caller may still hold the old results
        self.ir._arguments.clear()

    def amend(self, target: Op | Tensor, **attributes: Any) -> None:
        """Set `attributes` of an op or tensor `target`, in a way that a transaction can undo.

        Nothing else is updated, so this is for attributes such as an op's position or a tensor's
        spec, and not for connections.
        """
        self._journal.save(target)
        vars(target).update(attributes)

    def replace_uses(self, old: Tensor, new: Tensor) -> None:
        """Make every op that takes `old` take `new` instead. The graph's outputs do not change."""
        for op in list(old.consumers):
            for index in op.indices_of(old):
                self.disconnect(op, index)
                self.connect(op, index, new)

    def replace_result(self, old: Tensor, new: Tensor) -> None:
        """Make the op that produces `old` produce `new` instead.

        Raises:
            InternalError: `old` has no producer, or `new` has one already.
        """
        if (op := old.producer) is None or new.producer is not None:
            raise InternalError(f"{new.describe()} cannot take the producer of {old.describe()}.")
        self._disconnect_output(op, old.output_index)
        self.connect_output(op, old.output_index, new)

    def order(self, first: Op, second: Op) -> None:
        """Require that the op `first` runs before the op `second`."""
        self._journal.put(first.before, second)
        self._journal.put(second.after, first)

    def unorder(self, first: Op, second: Op) -> None:
        """Remove the requirement that `order` made for `first` and `second`, if there is one."""
        self._journal.pop(first.before, second)
        self._journal.pop(second.after, first)

    def infer(self, op: Op) -> None:
        """Set the specs of an op's outputs from its inputs, and make the outputs that it lacks."""
        self._set_result_specs(op, infer_outputs(op.operator, op.inputs, op.source))

    def _set_result_specs(self, op: Op, specs: Sequence[TensorSpec]) -> None:
        """Give an op's outputs these specs, and make the outputs that it lacks."""
        for index, spec in enumerate(specs):
            if (tensor := op.output_at(index)) is not None:
                self.amend(tensor, spec=spec)
            else:
                self._add_result(op, index, spec, None)

    def append(
        self,
        operator: Operator,
        inputs: Sequence[Tensor | None],
        settings: Settings,
        names: Sequence[str | None] = (),
    ) -> Op:
        """Add an op with new outputs, and return it. If the inputs do not fit, nothing is added.

        Unlike an op function, this ignores `in_sequence` and does not run the graph's hooks.

        Args:
            operator: What the op computes. Its `infer` checks the inputs.
            inputs: The input tensors. None leaves a gap.
            settings: The op's placement, phase, name scope and line.
            names: Names for the first outputs. The operator names the others.
        """
        specs = infer_outputs(operator, inputs, settings.source)
        op = self.add_op(operator, settings, inputs)
        for index, spec in enumerate(specs):
            self._add_result(op, index, spec, names[index] if index < len(names) else None)
        return op

    def erase(self, op: Op, successor: Op | None = None) -> None:
        """Remove an op, but not its tensors. Its ordering edges move to `successor` or vanish."""
        for index in range(len(op.inputs)):
            self.disconnect(op, index)
        self.disconnect_outputs(op)
        for earlier in list(op.after):
            self.unorder(earlier, op)
            if successor is not None and successor is not earlier:
                self.order(earlier, successor)
        for later in list(op.before):
            self.unorder(op, later)
            if successor is not None and successor is not later:
                self.order(successor, later)
        for callee in op.operator.callees:
            self._journal.pop(callee.graph.call_sites, op)
        self._journal.pop(self._ops, op.id)

    def _add_result(self, op: Op, index: int, spec: TensorSpec, name: str | None) -> None:
        name = name or op.operator.output_name(index, op.inputs)
        tensor = self.add_tensor(Tensor, self.fresh_tensor_id(name, op.scope), spec, op.source)
        self.connect_output(op, index, tensor)


def _fill(op: Op, slots: list[Tensor | None], index: int, tensor: Tensor) -> None:
    if index < 0:
        raise InternalError(f"{op.describe()} has no index {index}.")
    op.graph._journal.save(op)
    slots.extend([None] * (index + 1 - len(slots)))
    if slots[index] is not None:
        raise InternalError(f"Index {index} of {op.describe()} is already connected.")
    slots[index] = tensor
