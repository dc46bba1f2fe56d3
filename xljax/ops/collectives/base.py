"""What all collectives across replicas share."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeAlias

from jax import Array
from jax.extend.core import Primitive

from xljax import primitives
from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context, get_ir
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves, SavesRule
from xljax.ir.spec import Shape, TensorSpec, as_meta_shape
from xljax.ir.storage.remote_variables import shard_size
from xljax.ir.tensor import Tensor
from xljax.ops.bases import resized
from xljax.ops.collectives.transport import Groups, Transport

Side: TypeAlias = Literal["operand", "result"]

COLLECTIVES: dict[Primitive, Callable[..., Array]] = {}
"""The implementation of each collective's primitive. It takes a Transport, then the operands."""


def define(
    name: str, function: Callable[..., Array], *abstract_eval: Callable[..., Any]
) -> Primitive:
    """Register a collective's implementation for all layouts of replicas. Return its primitive."""
    primitive = primitives.define(name, functools.partial(function, Transport()), *abstract_eval)
    COLLECTIVES[primitive] = function
    return primitive


@dataclass(frozen=True)
class ReplicaCollective(Operator):
    """An operator that each group of replicas applies together."""

    group: Groups | None
    """None stands for all replicas, however many there are when the program is compiled."""
    ipu: int | None = field(default=0, kw_only=True)
    """The op's IPU, for the jaxpr to show."""
    exact: bool = field(default=False, kw_only=True)
    """Whether the gradient is the op's true transpose, even when `autodiff` is in PopXL's mode."""
    reason: str = field(default="", kw_only=True)
    """Why a transform added the op, for printed programs, pictures and reports to show."""
    popxl_shares: ClassVar[Side | None] = None
    """The value of `shared` under PopXL's gradient. Leave it None if `shared` is overridden."""
    gradient_communicates: ClassVar[bool] = False
    """Whether `grad` communicates between replicas too."""
    depends_on_rank: ClassVar[bool] = True
    """Whether members may get different results, even from equal operands."""
    suffix: ClassVar[str] = "all_reduce"
    """The result's name is the operand's name with this suffix."""

    @property
    def saves(self) -> SavesRule:
        return Saves.NOTHING

    @property
    def collective(self) -> ReplicaCollective:
        return self

    @property
    def communicates(self) -> bool:
        """Whether a member waits for the others."""
        return True

    @property
    def shared(self) -> Side | None:
        """The operand or result that the gradient assumes to be equal on all members, if any."""
        return None if self.exact else self.popxl_shares

    @property
    def always_shares(self) -> bool:
        """Whether the gradient makes the assumption of `shared` even in the exact mode."""
        return self.shared is not None and self.popxl_shares is None

    @property
    def inherited(self) -> dict[str, Any]:
        """The keyword fields to pass on to the operators that compute the gradient."""
        return {"ipu": self.ipu, "exact": self.exact, "reason": self.reason}

    def with_exact_gradient(self) -> Operator:
        return self if self.always_shares else replace(self, exact=True)

    def output_name(self, index: int, inputs: Sequence[Tensor]) -> str:
        return f"{inputs[0].name}_{self.suffix}"

    def groups_among(self, replicas: int) -> Groups:
        """Return the groups in a program with this number of replicas."""
        return self.group or Groups.whole(replicas)

    def validate(self, op: Op) -> None:
        replicas = op.graph.ir.replication_factor
        if (expected := self.groups_among(replicas).replicas) != replicas:
            raise ProgramError(
                f"The collective has a grouping of {expected} replicas, but there are {replicas}. "
                "Set the replication factor before making groupings and collectives."
            )


@dataclass(frozen=True)
class Scattering(ReplicaCollective):
    """An operator that leaves each member one piece of a flattened and padded value."""

    group: Groups
    sharded: bool = False
    """Whether the output has the input's shape as its meta shape."""
    shape: Shape | None = field(default=None, kw_only=True)
    """The shape of a piece. None stands for the shortest vector that is long enough."""

    def infer(self, t: TensorSpec) -> TensorSpec:
        shape = (shard_size(t.nelms, self.group.size),) if self.shape is None else self.shape
        return TensorSpec(shape, t.dtype, as_meta_shape(t.shape) if self.sharded else ())

    @property
    def piece(self) -> dict[str, Shape]:
        """The primitive's `shape` parameter, or no parameters if the piece has the default."""
        return {} if self.shape is None else {"shape": self.shape}


@dataclass(frozen=True)
class Tiled(ReplicaCollective):
    """An operator that cuts or joins equal blocks along an axis, in order of rank."""

    group: Groups
    axis: int
    """The axis to cut or join along. It is never negative."""


def whole_shape(block: Shape, axis: int, count: int) -> Shape:
    """Return the shape of `count` blocks, joined along an axis."""
    return resized(block, axis, _length(block, axis) * count)


def block_shape(whole: Shape, axis: int, count: int) -> Shape:
    """Return the shape of one of `count` equal blocks along an axis."""
    length, rest = divmod(_length(whole, axis), count)
    if rest:
        raise ValueError(f"The group size {count} must divide axis {axis} of the shape {whole}.")
    return resized(whole, axis, length)


def _length(shape: Shape, axis: int) -> int:
    if not 0 <= axis < len(shape):
        raise ValueError(f"Axis {axis} is out of range for the shape {shape}.")
    return shape[axis]


def abstract_result(x: Any, *, group: Groups, shape: Shape | None = None, **_: Any) -> Any:
    """Return the abstract value of a result of `shape`, which defaults to a flat shard of `x`."""
    return primitives.reshaped(x, (shard_size(x.size, group.size),) if shape is None else shape)


def groups_of(group: ReplicaGrouping | None) -> Groups:
    """Return the groups for a user's `group` argument."""
    ir = get_ir()
    if group is None:
        return Groups.whole(ir.replication_factor)
    where = f"`group` ({get_current_context().source()})"
    if not isinstance(group, ReplicaGrouping):
        raise TypeError(f"{where} must come from `ir.replica_grouping`, but is {group!r}.")
    if group.ir is not ir:
        raise ValueError(f"{where} belongs to another Ir. Make it again in this one.")
    if not group.is_const:
        raise NotImplementedError(f"{where} must have a constant stride, unlike {group!r}.")
    return Groups(group.num_replicas, group.stride, group.group_size)


def current_ipu() -> int | None:
    """Return the IPU that a new op goes on."""
    return get_current_context().settings().placement.ipu


def check_integer(axis: Any, t: Tensor) -> None:
    """Raise unless an axis of `t` is an integer."""
    if not isinstance(axis, numbers.Integral):
        raise ValueError(
            f"The axis for {t.describe()} ({get_current_context().source()}) must be an integer, "
            f"not {axis!r}."
        )


def checked_axis(axis: int, rank: int, t: Tensor) -> int:
    """Return an axis counted from the front, or raise if it is out of range for `rank`."""
    check_integer(axis, t)
    if not -rank <= axis < rank:
        raise ValueError(
            f"Axis {axis} ({get_current_context().source()}) is out of range for {t.describe()}."
        )
    return int(axis) % rank
