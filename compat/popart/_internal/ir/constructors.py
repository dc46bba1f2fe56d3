"""xljax's operator for each of PopART's op classes that can be built from its arguments."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from popart._internal.ir.op_names import NAMES
from popart._internal.ir.tensor import UNSET, DataType, TensorInfo, TensorType
from xljax import Tensor, dtype
from xljax.errors import ProgramError
from xljax.ir.operator import Operator
from xljax.ir.settings import Placement
from xljax.ir.spec import as_shape
from xljax.ops import (
    activations,
    arithmetic,
    assembly,
    casts,
    copies,
    dynamic,
    extrema,
    indexing,
    linalg,
    losses,
    normalisation,
    ordering,
    random,
    reductions,
    shapes,
    slicing,
)
from xljax.ops.control_flow.operators import Call
from xljax.ops.var_updates.base import Update
from xljax.transforms.gradients.operators import AddN

Constructor: TypeAlias = Callable[..., Operator]


class InitType(enum.Enum):
    NoInit = enum.auto()
    Zero = enum.auto()


class ReductionType(enum.Enum):
    Sum = "sum"
    Mean = "mean"
    NoReduction = "none"


def _slice(
    starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = (), steps: Sequence[int] = ()
) -> Operator:
    columns = (axes or range(len(starts)), starts, ends, steps or [1] * len(starts))
    return slicing.Slice(tuple(slicing.Cut(*cut) for cut in zip(*columns, strict=True)))


def _reshape(shape: Iterable[int], handleZero: bool = True) -> Operator:
    if 0 in (sizes := as_shape(shape)) and handleZero:
        raise ProgramError(f"Give the sizes of {sizes} in full. A 0 does not copy the input's.")
    return shapes.Reshape(sizes)


def _init(tensor_info: TensorInfo, tensor_type: TensorType, init_type: InitType) -> Operator:
    """Either `init_type` gives zeros."""
    if tensor_type is not TensorType.ActGrad or not tensor_info.isSet():
        raise ProgramError("An InitOp makes an ActGrad tensor, and needs its info.")
    return copies.Init(tensor_info.spec)


def _matmul(
    available_memory_proportion: float | None = None, *, outputType: DataType | None = None
) -> Operator:
    return linalg.Matmul(available_memory_proportion, outputType.value if outputType else None)


def _nll(
    ignoreIndex: int | None, reduction: ReductionType, inputIsLogProbability: bool
) -> Operator:
    return losses.NllLoss(ignoreIndex, reduction.value, inputIsLogProbability)


def _reduction(kind: type[reductions.Reduction]) -> Constructor:
    return lambda axes, keepdims: kind(as_shape(axes) if axes else None, bool(keepdims))


def _windowed(kind: type[dynamic.Windowed]) -> Constructor:
    return lambda axes, sizes, noOverlap: kind(as_shape(axes), as_shape(sizes), bool(noOverlap))


# By the operator's name. The forms that are in place take the same arguments.
_WITH_ATTRIBUTES: dict[str, Constructor] = {
    "add_n": lambda: AddN(UNSET),
    "argmax": lambda axis, keepdims: ordering.Argmax((axis,), bool(keepdims)),
    "argmin": lambda axis, keepdims: ordering.Argmin((axis,), bool(keepdims)),
    "call": lambda callee, modified=(): Call(callee.target, modified=as_shape(modified)),
    "cast": lambda to: casts.Cast(dtype.as_dtype(to.value)),
    "clip": lambda min, max: extrema.Clip(float(min), float(max)),
    "concat": lambda axis: assembly.Concat(axis),
    "dropout": lambda ratio: random.Dropout(float(ratio)),
    "dynamic_slice": _windowed(dynamic.DynamicSlice),
    "dynamic_update": _windowed(dynamic.DynamicUpdate),
    "gather": lambda axis: indexing.Gather(axis),
    "group_norm": lambda num_groups, epsilon: normalisation.GroupNorm(num_groups, epsilon),
    "increment_mod": lambda increment, modulus: arithmetic.IncrementMod(increment, modulus),
    "init": _init,
    "ipu_copy": lambda sourceIpu, destIpu: copies.IpuCopy(Placement(sourceIpu), Placement(destIpu)),
    "matmul": _matmul,
    "maximum": lambda: extrema.Maximum(0),
    "minimum": lambda: extrema.Minimum(0),
    "nll_loss": _nll,
    "reshape": _reshape,
    "scaled_add": lambda scale_0, scale_1: arithmetic.ScaledAdd(float(scale_0), float(scale_1)),
    "slice": _slice,
    "softmax": lambda axis: activations.Softmax(axis),
    "split": lambda axis, split: assembly.Split(as_shape(split), axis),
    "subsample": lambda strides: slicing.Subsample(as_shape(strides)),
    "transpose": lambda perm=(): shapes.Transpose(as_shape(perm) or None),
}


def _in_place(constructor: Constructor, *args: Any, **kwargs: Any) -> Operator:
    return dataclasses.replace(constructor(*args, **kwargs), in_place=True)


def _plain(operator: Operator) -> Constructor:
    return lambda: operator


def _built_in(kind: type[Operator]) -> Iterator[type[Operator]]:
    for subclass in kind.__subclasses__():
        if subclass.__module__.startswith("xljax.ops."):
            yield subclass
        yield from _built_in(subclass)


@functools.cache
def constructors() -> dict[str, Constructor]:
    """Return, by class name, functions of PopART's arguments other than `opid` and `settings`."""
    by_name = dict(_WITH_ATTRIBUTES)
    for kind in _built_in(Operator):
        attributes = [f.name for f in dataclasses.fields(kind) if f.name != "in_place"]
        if not attributes:
            by_name.setdefault(kind().name, _plain(kind(in_place=issubclass(kind, Update))))
        elif attributes == ["axis", "keepdims"] and issubclass(kind, reductions.Reduction):
            by_name.setdefault(kind(None, False).name, _reduction(kind))
    by_name |= {f"{name}_": functools.partial(_in_place, c) for name, c in by_name.items()}
    return {NAMES[name].path.rpartition(".")[2]: c for name, c in by_name.items() if name in NAMES}


def fitted(operator: Operator, inputs: Sequence[Tensor | None]) -> Operator:
    """Return an operator with those attributes filled in that PopART reads off the inputs."""
    match operator:
        case AddN() if operator.spec is UNSET:
            if not inputs or inputs[0] is None:
                raise ValueError("There is nothing to sum.")
            return AddN(inputs[0].spec)
        case extrema.Extremum():
            return dataclasses.replace(operator, count=len(inputs))
        case arithmetic.ScaledAdd():
            numbers = operator.a, operator.b
            a, b = (number if t is None else None for number, t in zip(numbers, inputs[2:]))
            return dataclasses.replace(operator, a=a, b=b)
    return operator
