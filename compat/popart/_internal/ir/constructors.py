"""xljax's operator for each of PopART's op classes that can be built from its arguments."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from popart._internal.ir.op_names import NAMES
from popart._internal.ir.sited_constructors import FLAT, SITED, Site
from popart._internal.ir.tensor import UNSET, DataType, TensorInfo, TensorType
from xljax import Tensor, TensorSpec, dtype
from xljax.errors import ProgramError
from xljax.ir.operator import Operator
from xljax.ir.settings import Placement
from xljax.ir.spec import Shape, as_shape
from xljax.ops import (
    activations,
    arithmetic,
    assembly,
    casts,
    convolution,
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
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.combining import CollectiveOps
from xljax.ops.collectives.gathering import ReplicatedAllGather
from xljax.ops.control_flow.operators import Call, Repeat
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


class AutoPad(enum.Enum):
    NOTSET = "not_set"
    SAME_UPPER = "same_upper"
    SAME_LOWER = "same_lower"
    VALID = "valid"


@dataclasses.dataclass
class MultiConvOptions:
    """Hints, without effect on results."""

    availableMemoryProportions: list[float] = dataclasses.field(default_factory=list)
    partialsTypes: list[str] = dataclasses.field(default_factory=list)
    enableConvDithering: list[int] = dataclasses.field(default_factory=list)


def _listed(integers: Iterable[int] | None) -> Shape:
    """Return an optional list or array of integers as a tuple, which is empty for None."""
    return () if integers is None else as_shape(integers)


def _conv(
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    group: int,
    padType: AutoPad,
    convOpts: MultiConvOptions,
) -> Operator:
    hints = dataclasses.astuple(convOpts)
    return convolution.Conv.of((strides, pads, dilations), group, padType.value, hints)


def _drawn(shape: Iterable[int], dataType: DataType | None) -> TensorSpec:
    return TensorSpec(shape, dtype.as_dtype((dataType or DataType.FLOAT).value))


def _uniform(shape: Iterable[int], dataType: DataType | None, high: float, low: float) -> Operator:
    return random.RandomUniform(_drawn(shape, dataType), float(low), float(high))


def _normal(shape: Iterable[int], dataType: DataType | None, mean: float, scale: float) -> Operator:
    return random.RandomNormal(_drawn(shape, dataType), float(mean), float(scale))


def _all_reduce(
    op: CollectiveOps,
    ipus: Iterable[int],
    identicalInputs: bool = False,
    identicalGradInputs: bool = False,
) -> Operator:
    return AllReduce(op, as_shape(ipus), bool(identicalInputs), bool(identicalGradInputs))


def _loop(callee: Any) -> Operator:
    """Return a loop that carries all outputs but the condition. Its trip count starts as 0."""
    if not callee.target.outputs:
        raise ProgramError(
            f"{callee.target.describe()} lacks a loop's first output, the condition."
        )
    return Repeat(callee.target, 0, len(callee.target.outputs) - 1)


def _slice(
    starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = (), steps: Sequence[int] = ()
) -> Operator:
    starts, ends, axes, steps = map(_listed, (starts, ends, axes, steps))
    columns = (axes or range(len(starts)), starts, ends, steps or [1] * len(starts))
    return slicing.Slice(tuple(slicing.Cut(*cut) for cut in zip(*columns, strict=True)))


def _reshape(shape: Iterable[int], handleZero: bool = True) -> Operator:
    if 0 in (sizes := as_shape(shape)) and handleZero:
        raise ProgramError(f"Give the sizes of {sizes} in full. A 0 does not copy the input's.")
    return shapes.Reshape(sizes)


def _init(tensor_info: TensorInfo, tensor_type: TensorType, init_type: InitType) -> Operator:
    """Return an operator that gives zeros, whichever `init_type` is asked for."""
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
    return lambda axes, keepdims: kind(_listed(axes) or None, bool(keepdims))


def _windowed(kind: type[dynamic.Windowed]) -> Constructor:
    return lambda axes, sizes, noOverlap: kind(as_shape(axes), as_shape(sizes), bool(noOverlap))


# The constructors by operator name. An operator's in-place form takes the same arguments.
_WITH_ATTRIBUTES: dict[str, Constructor] = {
    "add_n": lambda: AddN(UNSET),
    "all_reduce": _all_reduce,
    "argmax": lambda axis, keepdims: ordering.Argmax((axis,), bool(keepdims)),
    "argmin": lambda axis, keepdims: ordering.Argmin((axis,), bool(keepdims)),
    "call": lambda callee, modified=(): Call(callee.target, modified=as_shape(modified)),
    "cast": lambda to: casts.Cast(dtype.as_dtype(to.value)),
    "clip": lambda min, max: extrema.Clip(float(min), float(max)),
    "concat": lambda axis: assembly.Concat(axis),
    "conv": _conv,
    "dropout": lambda ratio: random.Dropout(float(ratio)),
    "dynamic_slice": _windowed(dynamic.DynamicSlice),
    "dynamic_update": _windowed(dynamic.DynamicUpdate),
    "gather": lambda axis: indexing.Gather(axis),
    "group_norm": lambda num_groups, epsilon: normalisation.GroupNorm(num_groups, epsilon),
    "histogram": lambda levels, absoluteOfInput: ordering.Histogram(
        tuple(map(float, levels)), bool(absoluteOfInput)
    ),
    "increment_mod": lambda increment, modulus: arithmetic.IncrementMod(increment, modulus),
    "init": _init,
    "ipu_copy": lambda sourceIpu, destIpu: copies.IpuCopy(Placement(sourceIpu), Placement(destIpu)),
    "matmul": _matmul,
    "maximum": lambda: extrema.Maximum(0),
    "minimum": lambda: extrema.Minimum(0),
    "nll_loss": _nll,
    "random_normal": _normal,
    "random_uniform": _uniform,
    "repeat": _loop,
    "reshape": _reshape,
    "scaled_add": lambda scale_0, scale_1: arithmetic.ScaledAdd(float(scale_0), float(scale_1)),
    "shaped_dropout": lambda ratio, shape: random.ShapedDropout(float(ratio), as_shape(shape)),
    "slice": _slice,
    "softmax": lambda axis: activations.Softmax(axis),
    "split": lambda axis, split: assembly.Split(as_shape(split), axis),
    "subsample": lambda strides: slicing.Subsample(as_shape(strides)),
    "tied_gather": lambda axis: indexing.TiedGather(axis),
    "transpose": lambda perm=(): shapes.Transpose(as_shape(perm) or None),
}


def _in_place(constructor: Constructor, *args: Any, **kwargs: Any) -> Operator:
    return dataclasses.replace(constructor(*args, **kwargs), in_place=True)


def _anywhere(constructor: Constructor, site: Site, /, *args: Any, **kwargs: Any) -> Operator:
    return constructor(*args, **kwargs)


def _plain(operator: Operator) -> Constructor:
    return lambda: operator


def _built_in(kind: type[Operator]) -> Iterator[type[Operator]]:
    for subclass in kind.__subclasses__():
        if subclass.__module__.startswith("xljax.ops."):
            yield subclass
        yield from _built_in(subclass)


@functools.cache
def constructors() -> dict[str, Constructor]:
    """Return the constructor of each of PopART's classes. It takes a `Site` and then arguments."""
    by_name = dict(_WITH_ATTRIBUTES)
    for kind in _built_in(Operator):
        attributes = [f.name for f in dataclasses.fields(kind) if f.name != "in_place"]
        if not attributes:
            by_name.setdefault(kind().name, _plain(kind(in_place=issubclass(kind, Update))))
        elif attributes == ["axis", "keepdims"] and issubclass(kind, reductions.Reduction):
            by_name.setdefault(kind(None, False).name, _reduction(kind))
    by_name = {name: functools.partial(_anywhere, c) for name, c in by_name.items()} | SITED
    by_name |= {f"{name}_": functools.partial(_in_place, c) for name, c in by_name.items()}
    return {NAMES[name].path.rpartition(".")[2]: c for name, c in by_name.items() if name in NAMES}


def fitted(operator: Operator, inputs: Sequence[Tensor | None]) -> Operator:
    """Return `operator`, completed with the attributes that PopART infers from the inputs."""
    match operator:
        case AddN() if operator.spec is UNSET:
            if not inputs or inputs[0] is None:
                raise ValueError("There is nothing to sum.")
            return AddN(inputs[0].spec)
        case ReplicatedAllGather() if operator.shape == FLAT:
            length = operator.group.size * sum(t.nelms for t in inputs if t is not None)
            return dataclasses.replace(operator, shape=(length,))
        case extrema.Extremum():
            return dataclasses.replace(operator, count=len(inputs))
        case arithmetic.ScaledAdd():
            numbers = operator.a, operator.b
            a, b = (number if t is None else None for number, t in zip(numbers, inputs[2:]))
            return dataclasses.replace(operator, a=a, b=b)
    return operator
