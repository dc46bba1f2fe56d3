"""The sharding rule of each primitive, in the notation of `einsum`.

A rule labels the dimensions of a node's operands and results. If all dimensions with one label are
split, each replica can apply the primitive to its own shards. A result that lacks the label is then
a partial sum. A dimension whose label is None cannot be split.

A dimension may also be a product of factors, given as a list of `(label, size)` with the slowest
first. A reshape from `(6,)` to `(2, 3)` labels its operand `[(a, 2), (b, 3)]` and its result `a,
b`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from xljax.dataflow.nodes import Node, Step
from xljax.ir.operator import Operator
from xljax.ir.spec import Shape
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.exchanging import ReplicatedAllToAll
from xljax.ops.collectives.gathering import TiledAllGather, TiledSlice
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.collectives.scattering import TiledReduceScatter
from xljax.ops.copies import Move

Dim: TypeAlias = Hashable | list[tuple[Hashable, int]]
Labels: TypeAlias = Sequence[Sequence[Dim]]
"""The labels of the dimensions of each operand, and then of each result."""
Params: TypeAlias = Any
Labelling: TypeAlias = Callable[[Params, Sequence[Shape]], Labels | None]
"""Gives the labels for a primitive's parameters and shapes, or None if it cannot be split."""


def _elementwise(_: Params, shapes: Sequence[Shape]) -> Labels:
    return [[d if size == shapes[-1][d] else None for d, size in enumerate(s)] for s in shapes]


def _but(whole: Callable[[Params, Sequence[Shape]], Iterable[int]]) -> Labelling:
    """Label each dimension with its position, except for those that `whole` returns."""

    def labelling(params: Params, shapes: Sequence[Shape]) -> Labels:
        fixed = set(whole(params, shapes))
        return [[None if d in fixed else d for d in range(len(shape))] for shape in shapes]

    return labelling


def _leading(count: Callable[[Params, Sequence[Shape]], int]) -> Labelling:
    """Label only the first `count` dimensions, which are the primitive's batch dimensions."""
    return _but(lambda p, shapes: range(count(p, shapes), max(map(len, shapes))))


def _resized(_: Params, shapes: Sequence[Shape]) -> Iterable[int]:
    """Return the dimensions whose size differs among the arrays. Scalar indices are ignored."""
    arrays = [shape for shape in shapes if shape]
    return (d for d, sizes in enumerate(zip(*arrays)) if len(set(sizes)) > 1)


def _windowed(params: Params, shapes: Sequence[Shape]) -> Iterable[int]:
    """Return the dimensions along which a pooling has a window, a stride, a dilation or padding."""
    ones = [1] * len(shapes[0])
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    columns = zip(params["padding"], *(params.get(key) or ones for key in keys))
    return (d for d, (padding, *sizes) in enumerate(columns) if any(padding) or max(sizes) > 1)


def _reduce(params: Params, shapes: Sequence[Shape]) -> Labels:
    dims = range(len(shapes[0]))
    return [dims, [d for d in dims if d not in params["axes"]]]


def _fold(params: Params, shapes: Sequence[Shape]) -> Labels:
    """Label `lax.reduce`. Its reduced dimensions stay whole, as it may combine in any way."""
    dims, count = range(len(shapes[0])), len(shapes) // 3
    operand = [None if d in params["dimensions"] else d for d in dims]
    return [operand] * count + [[]] * count + [[d for d in operand if d is not None]] * count


def _broadcast(params: Params, shapes: Sequence[Shape]) -> Labels:
    operand, result = shapes
    pairs = zip(params["broadcast_dimensions"], operand)
    return [[d if size == result[d] else None for d, size in pairs], range(len(result))]


def _reshape(params: Params, shapes: Sequence[Shape]) -> Labels | None:
    """Label a reshape by factoring both shapes from the front.

    A factor gets a label if it is in both shapes with the same product of factors before it, as it
    then selects the same elements in both. That product serves as the label.
    """
    if ("new_sizes" in params and params["dimensions"] is not None) or 0 in shapes[0]:
        return None
    factors: list[list[list[tuple[Hashable, int]]]] = [[[] for _ in shape] for shape in shapes]
    left, at, passed = [list(shape) for shape in shapes], [0, 0], [1, 1]

    def take(side: int, label: Hashable, size: int) -> None:
        factors[side][at[side]].append((label, size))
        left[side][at[side]] //= size
        passed[side] *= size

    while min(passed) < math.prod(shapes[0]):
        for side in (0, 1):
            while at[side] < len(left[side]) - 1 and left[side][at[side]] == 1:
                at[side] += 1
        sizes = [left[side][at[side]] for side in (0, 1)]
        if passed[0] == passed[1] and (common := math.gcd(*sizes)) > 1:
            take(0, passed[1], common)
            take(1, passed[1], common)
        else:
            behind = int(passed[1] < passed[0])
            take(behind, None, sizes[behind])
    return factors


def _joined(axis_key: str) -> Labelling:
    """Label `concatenate` or `split`, whose axis is in the parameter `axis_key`.

    If the pieces have equal lengths, the joined axis can be split too, with a stretch for each.
    """

    def labelling(params: Params, shapes: Sequence[Shape]) -> Labels:
        axis, longest = params[axis_key], max(shape[params[axis_key]] for shape in shapes)
        piece = longest // (len(shapes) - 1)
        labels: list[list[Dim]] = [[*range(len(shape))] for shape in shapes]
        is_even = piece and all(shape[axis] in (piece, longest) for shape in shapes)
        for own, shape in zip(labels, shapes):
            own[axis] = [(None, shape[axis] // piece), (axis, piece)] if is_even else None
        return labels

    return labelling


def _piece(params: Params, shapes: Sequence[Shape]) -> Labels:
    """Label `slice` or `pad`, each of which relates a short array to a part of a long one.

    A dimension can be split if the short array is exactly one of equal stretches of the long one.
    """
    labels: list[list[Dim]] = [[*range(len(shape))] for shape in shapes]
    if "padding_config" in params:
        starts = [
            None if inner or min(low, high) < 0 else low
            for low, high, inner in params["padding_config"]
        ]
    else:
        strides = params["strides"] or [1] * len(shapes[0])
        starts = [
            start if step == 1 else None for start, step in zip(params["start_indices"], strides)
        ]
    for d, start in enumerate(starts):
        short, long = sorted((shapes[0][d], shapes[-1][d]))
        is_even = start is not None and short and not (long % short or start % short)
        for own, shape in ((labels[0], shapes[0]), (labels[-1], shapes[-1])):
            own[d] = [(None, shape[d] // short), (d, short)] if is_even else None
    return labels


def _stacked(params: Params, shapes: Sequence[Shape]) -> Labels:
    dims, axis = [*range(min(map(len, shapes)))], params["axis"]
    return [dims if len(s) == len(dims) else [*dims[:axis], None, *dims[axis:]] for s in shapes]


def _tile(params: Params, shapes: Sequence[Shape]) -> Labels:
    pairs = enumerate(zip(params["reps"], shapes[0]))
    return [range(len(shapes[0])), [[(None, count), (d, size)] for d, (count, size) in pairs]]


def _dot(params: Params, shapes: Sequence[Shape]) -> Labels:
    contracted, batch = params["dimension_numbers"]
    operands: list[list[Dim]] = [[(i, d) for d in range(len(shapes[i]))] for i in (0, 1)]
    for side, own in enumerate(operands):
        for kind, dims in (("batch", batch[side]), ("sum", contracted[side])):
            for k, d in enumerate(dims):
                own[d] = kind, k
    free = [x for side in (0, 1) for d, x in enumerate(operands[side]) if x == (side, d)]
    return [*operands, [*(("batch", k) for k in range(len(batch[0]))), *free]]


def _conv(params: Params, shapes: Sequence[Shape]) -> Labels:
    """Label the batch, the features and the groups of a convolution. The image stays whole."""
    specs = params["dimension_numbers"]
    (batch, _), (outputs, inputs) = ([shapes[i][d] for d in specs[i][:2]] for i in (0, 1))
    by_feature, by_batch = params["feature_group_count"], params["batch_group_count"]
    features = [("group", by_feature * by_batch), ("out", outputs // (by_feature * by_batch))]
    rows = [("group", by_batch)] * (by_batch > 1) + [("batch", batch // by_batch)]
    columns = [("group", by_feature)] * (by_feature > 1) + [("in", inputs)]
    labels: list[list[Dim]] = [[None] * len(shape) for shape in shapes]
    for own, spec, dims in zip(
        labels, specs, [(rows, columns), (features, "in"), ("batch", features)]
    ):
        own[spec[0]], own[spec[1]] = dims
    return labels


def _indexed(numbers: Any, shapes: Sequence[Shape]) -> list[list[Dim]]:
    """Return the labels of a gather's or scatter's array, of its indices, and of the windows.

    The windows are a gather's result or a scatter's updates. An indexed dimension of the array can
    be split if each index selects one element of it. `local` then translates the indices.
    """
    window_dims, dropped, indexed, array_batch, index_batch = numbers
    array, indices, windows = shapes
    rows: list[Dim] = [("row", d) for d in range(len(indices) - 1)]
    kept = [d for d in range(len(array)) if d not in (*dropped, *array_batch)]
    sizes = dict(zip(kept, (windows[d] for d in window_dims)))
    own: list[Dim] = [None] * len(array)
    for d, size in enumerate(array):
        if d in array_batch:
            own[d] = rows[index_batch[array_batch.index(d)]]
        elif sizes.get(d, 1) == (1 if d in indexed else size):
            own[d] = d
    inside, outside = (None if d in indexed else own[d] for d in kept), iter(rows)
    return [
        own,
        [*rows, None],
        [next(inside if d in window_dims else outside) for d in range(len(windows))],
    ]


def _scatter(name: str) -> Labelling:
    def labelling(params: Params, shapes: Sequence[Shape]) -> Labels:
        labels = _indexed(params["dimension_numbers"], shapes[:3])
        if name not in LINEAR:  # replicas can share the updates only if those are added up
            labels[1:] = ([x if x in labels[0] else None for x in own] for own in labels[1:])
        return [*labels, labels[0]]

    return labelling


def _has_threefry_keys(step: Step) -> bool:
    """Return whether all keys are Threefry's. Other generators use only an array's first key."""
    types = (t.dtype for t in (*step.inputs, *step.outputs))
    return all(str(t) == "key<fry>" for t in types if jnp.issubdtype(t, jax.dtypes.prng_key))


_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj constrain convert_element_type cos cosh
    cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow iota is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul name ne neg nextafter not one_minus_square optimization_barrier or
    polygamma population_count pow random_fold_in random_gamma_grad random_seed real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage_boundary sub
    tan tanh tanpi threefry2x32 threefry_bits xor zeta
"""
_ROWS: dict[str, Labelling] = {
    _ELEMENTWISE: _elementwise,
    "bitcast_convert_type random_bits random_split random_unwrap random_wrap": _leading(
        lambda _, shapes: min(map(len, shapes))
    ),
    "cholesky eigh lu qr svd triangular_solve": _leading(lambda _, shapes: len(shapes[0]) - 2),
    "fft": _leading(lambda p, shapes: len(shapes[0]) - len(p["fft_lengths"])),
    "cumlogsumexp cummax cummin cumprod cumsum": _but(lambda p, _: [p["axis"]]),
    "sort": _but(lambda p, _: [p["dimension"]]),
    "top_k": _but(lambda p, shapes: [p.get("axis", -1) % len(shapes[0])]),
    "rev": _but(lambda p, _: p["dimensions"]),
    "slice pad": _piece,
    "dynamic_slice dynamic_update_slice": _but(_resized),
    """reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter_add""": _but(_windowed),
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum": _reduce,
    "reduce": _fold,
    "transpose": lambda p, shapes: [range(len(shapes[0])), p["permutation"]],
    "broadcast_in_dim": _broadcast,
    "reshape squeeze": _reshape,
    "concatenate": _joined("dimension"),
    "split": _joined("axis"),
    "stack unstack": _stacked,
    "tile": _tile,
    "dot_general": _dot,
    "conv_general_dilated": _conv,
    "gather": lambda p, shapes: _indexed(p["dimension_numbers"], shapes),
} | {
    f"scatter{end}": _scatter(f"scatter{end}")
    for end in ("", "-add", "-sub", "-mul", "-min", "-max")
}
LABELLINGS = {name: labelling for names, labelling in _ROWS.items() for name in names.split()}

_FIRST, _SECOND, _ALL = slice(1), slice(1, 2), slice(None)
_LINEAR_ROWS: dict[str, tuple[slice, ...]] = {
    """broadcast_in_dim cumsum dynamic_slice neg optimization_barrier reduce_sum reshape rev slice
    split squeeze stage_boundary tile transpose unstack convert_element_type div""": (_FIRST,),
    "add add_any concatenate pad stack sub": (_ALL,),
    "mul dot_general": (_FIRST, _SECOND),
    "select_n": (slice(1, None),),
    "dynamic_update_slice": (slice(2),),
    "scatter-add scatter-sub": (slice(0, 3, 2),),
}
LINEAR = {name: sets for names, sets in _LINEAR_ROWS.items() for name in names.split()}
"""For each primitive, the sets of operands in which it is linear, and which may be partial sums.

A product is linear in either operand, but not in both. A sum is linear in all of them together.
"""

_COMBINED = {"max": "max", "min": "min", "and": "and", "or": "or", "prod": "mul"}


class Rule(NamedTuple):
    """How a node can be divided."""

    labels: Labels
    linear: tuple[slice, ...] = ()
    """The sets of operands that may be partial sums, as in `LINEAR`."""
    reduction: Any = "add"
    """The all-reduce that combines the replicas' results if a label that they lack is split."""
    addend: int | None = None
    """The index of an operand that is added to that sum, such as the array of a `scatter-add`.

    It has to be a partial sum itself, or it would be counted once for each replica.
    """


def rule_of(node: Node) -> Rule | None:
    """Return the rule of a node that calls no block, if there is one."""
    shapes = [v.type.shape for v in (*node.inputs, *node.outputs)]
    if not isinstance(step := node.action, Step):
        return _of_operator(step, shapes)
    name = step.name
    if name not in LABELLINGS or not _has_threefry_keys(step):
        return None
    if (labels := LABELLINGS[name](step.params, shapes)) is None:
        return None
    is_inexact = all(jnp.issubdtype(t.dtype, jnp.inexact) for t in (*step.inputs, *step.outputs))
    is_linear = is_inexact or name not in ("convert_element_type", "div")
    reduction = _COMBINED.get(name.removeprefix("reduce_"), "add")
    addend = 0 if name.startswith("scatter") else None
    return Rule(labels, LINEAR.get(name, ()) * is_linear, reduction, addend)


def _of_operator(operator: Operator, shapes: Sequence[Shape]) -> Rule | None:
    """Return the rule of a copy between IPUs, or of a collective along another axis of the mesh."""
    match operator:
        case Move() | ReplicatedAllReduce(op="add"):
            return Rule(_elementwise(None, shapes), (_FIRST,))
        case AllReduce() | ReplicatedAllReduce():
            return Rule(_elementwise(None, shapes))
        case TiledAllGather() | TiledSlice() | TiledReduceScatter() | ReplicatedAllToAll():
            # The shards along the other axis are the stretches of the whole along this one.
            blocks = [*map(min, *shapes)]
            labels: Any = [
                [
                    [(None, size // (own or 1)), (d, own)]
                    for d, (size, own) in enumerate(zip(s, blocks))
                ]
                for s in shapes
            ]
            return Rule(labels, (_FIRST,))
    return None
