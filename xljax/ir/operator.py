"""Operators: what an op computes, declared once."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from xljax.ir.building import builder
from xljax.ir.spec import TensorSpec

if TYPE_CHECKING:
    from jax import Array

    from xljax.ir.graph import Graph
    from xljax.ir.op import Op
    from xljax.ir.settings import Placement
    from xljax.ir.storage.remote import RemoteBuffer
    from xljax.ir.storage.streams import Stream
    from xljax.ir.tensor import Tensor
    from xljax.ops.collectives.base import ReplicaCollective


class Saves(enum.Flag):
    """The forward values that a gradient takes. It receives them inputs first, in index order."""

    NOTHING = 0
    OPERAND = enum.auto()
    """The inputs whose gradients are computed."""
    SIBLINGS = enum.auto()
    """Where each input has a gradient op of its own, the other `differentiable` inputs."""
    CONTROLS = enum.auto()
    """The inputs that are not `differentiable`, such as indices, conditions and seeds."""
    RESULT = enum.auto()
    """The outputs."""
    INPUTS = OPERAND | SIBLINGS | CONTROLS


@dataclass(frozen=True)
class SavesOnly:
    """The forward values that a gradient takes, by index, where no `Saves` describes them."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


SavesRule: TypeAlias = Saves | SavesOnly | tuple[Saves, ...]


class Callee(NamedTuple):
    """A graph that an op calls, and how its inputs and outputs correspond to the op's."""

    graph: Graph
    first_input: int = 0
    """The op's input that feeds the graph's input 0."""
    first_output: int = 0
    """The graph's output that gives the op's output 0."""


class Check(NamedTuple):
    """A condition that only a run can test. If it fails, `Session.run` raises `error`."""

    holds: Array
    value: Array
    """An integer scalar, which replaces `{value}` in the message."""
    message: str
    error: type[Exception]
    relayed: bool = False
    """Whether the cause may lie on another replica, whose own failure is then reported instead."""


@dataclass(frozen=True)
class Operator:
    """A kind of op, with its attributes as dataclass fields. Calling it adds the op to a graph.

    `infer` and `apply` take one argument for each input, None for a gap.
    """

    in_place: bool = field(default=False, kw_only=True)
    """Whether output 0 is written over input 0."""

    operands: ClassVar[tuple[str, ...]] = ("t",)
    """The inputs' parameter names, for messages. The last stands for all further inputs too."""
    optional: ClassVar[tuple[str, ...]] = ()
    """The operands that may be None, which leaves a gap."""
    unplaced: ClassVar[tuple[str, ...]] = ()
    """The operands that need not be on the same IPU and tile set as the others."""
    has_effects: ClassVar[bool] = False
    """Whether the op must run even if nothing uses its outputs."""
    takes_widest_float: ClassVar[bool] = False
    """Whether `building.promotion` casts the inputs even though `infer` accepts mixed dtypes."""

    differentiable: ClassVar[tuple[int, ...] | None] = None
    """The inputs that get a gradient. None means all."""

    @property
    def stops_gradient_unexpectedly(self) -> bool:
        """Whether `autodiff` warns when a gradient reaches the op and goes no further."""
        return False

    @property
    def saves(self) -> SavesRule:
        """The forward values that `grad` takes.

        A tuple has one entry for each input, and each input then gets a gradient op of its own.
        """
        return Saves.INPUTS

    def infer(self, *args: Any, **kwargs: Any) -> TensorSpec | Sequence[TensorSpec]:
        """Return the outputs' specs, given the inputs', or raise for inputs that do not fit."""
        raise NotImplementedError

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs as a pure JAX function.

        An operator that `writes` an input which no output `aliases` returns its new value too,
        after the outputs.
        """
        raise NotImplementedError

    def grad(self, *args: Any, **kwargs: Any) -> Any:
        """Return the `differentiable` inputs' gradients from the outputs' and the saved values.

        Where `saves` is a tuple, return only that of input `wrt`, a keyword. The result is summed
        over broadcast axes and cast afterwards. Operators that do not override this get `jax.vjp`
        of `apply`, with zeros in place of the inputs that were not saved.
        """
        raise NotImplementedError

    def has_gradient(self, index: int, spec: TensorSpec) -> bool:
        """Return whether an input of this spec gets a gradient. A boolean one never does."""
        return self.differentiable is None or index in self.differentiable

    def adjoint(self, op: Op) -> Operator | None:
        """Return the operator that maps the outputs' gradients to the inputs', if there is one.

        It is used instead of `grad`, for ops that move data between IPUs or replicas. An op that
        must not be differentiated at all raises ProgramError here.
        """
        return None

    def with_exact_gradient(self) -> Operator:
        """Return the operator to differentiate when `autodiff` is asked for exact gradients."""
        return self

    def validate(self, op: Op) -> None:
        """Raise ProgramError for an op that may be built but cannot be compiled."""

    def checks(self, op: Op, *args: Any, **kwargs: Any) -> Sequence[Check]:
        """Return what a run must verify about the inputs' values."""
        return ()

    @property
    def needs_float64(self) -> bool:
        """Whether `apply` computes in float64 although none of the op's tensors has that dtype."""
        return False

    @property
    def writes(self) -> Sequence[int]:
        """The inputs that the op overwrites."""
        return (0,) if self.in_place else ()

    @property
    def aliases(self) -> Mapping[int, int]:
        """Maps each output that shares storage with an overwritten input to that input."""
        return {0: 0} if self.in_place else {}

    @property
    def sources(self) -> Sequence[Sequence[int] | None] | None:
        """For each output, the inputs that decide its value, or None if it comes from outside.

        The default, None, means that every output depends on all inputs.
        """
        return None

    @property
    def collective(self) -> ReplicaCollective | None:
        """The collective across replicas that the op takes part in, if any."""
        return None

    @property
    def only_target_is_ordered(self) -> bool:
        """Whether the check for ambiguous in-place use ignores what the op merely reads."""
        return False

    @property
    def callees(self) -> Sequence[Callee]:
        """The graphs that the op runs."""
        return ()

    @property
    def resources(self) -> Sequence[Stream | RemoteBuffer]:
        """The streams and remote buffers that the op itself loads from or stores to."""
        return ()

    def calling(self, graphs: Mapping[Graph, Graph]) -> Operator:
        """Return the operator with each of its callees replaced."""
        old = {callee.graph for callee in self.callees}
        new: dict[str, Any] = {k: graphs[g] for k, v in vars(self).items() for g in old if v is g}
        return replace(self, **new) if new else self

    def result_spec(self, index: int) -> TensorSpec | None:
        """For an op with callees, return the spec of an output, or None if they lack it."""
        return None

    def feeds_back(self, index: int) -> bool:
        """For an op with callees, return whether their outputs replace an input, as in a loop."""
        return False

    def input_placement(self, op: Op, index: int) -> Placement:
        """Return where the op expects an input."""
        return op.placement

    def output_placement(self, op: Op, index: int) -> Placement:
        """Return where the op leaves an output."""
        return op.placement

    @property
    def name(self) -> str:
        """The name in printed programs and messages: that of the function which adds the op."""
        return _snake_case(type(self).__name__) + "_" * self.in_place

    def operand_name(self, index: int) -> str:
        """Return the parameter name of an input."""
        return self.operands[min(index, len(self.operands) - 1)]

    def output_name(self, index: int, inputs: Sequence[Any]) -> str:
        """Return the default name of an output, given the input tensors."""
        return f"{self.name.rstrip('_')}_out"

    def emit(self, *inputs: Tensor | None, names: Sequence[str | None] = ()) -> Op:
        """Check the inputs, add the op to the current graph and return it."""
        return builder.emit(self, inputs, names)

    def __call__(self, *inputs: Tensor | None, name: str | None = None) -> Tensor:
        """Add the op to the current graph and return its first output."""
        return builder.emit(self, inputs, (name,)).results[0]


class View(Operator):
    """An operator that only picks and arranges elements.

    In place, it writes nothing: its output is another name for those elements.
    """

    saves = Saves.NOTHING

    def select(self, *args: Any, **kwargs: Any) -> Any:
        """Pick the output's elements, from NumPy and JAX arrays alike."""
        raise NotImplementedError

    def write_back(self, new: Array, *args: Any, **kwargs: Any) -> Sequence[Array]:
        """Return the inputs, given as the further arguments, with the picked elements replaced."""
        raise NotImplementedError

    def apply(self, *values: Array) -> Array:
        return self.select(*values)

    @property
    def writes(self) -> Sequence[int]:
        return ()

    @property
    def aliases(self) -> Mapping[int, int]:
        return {}


def as_values(returned: Any) -> Sequence[Any]:
    """Return what `apply` or `grad` returned, one value or several, as a sequence."""
    return returned if isinstance(returned, tuple | list) else (returned,)


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
