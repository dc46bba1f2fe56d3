"""What one replica computes for a step whose arrays are split.

Most primitives apply to shards unchanged. Some have parameters that hold sizes, which
`local_params` adjusts. A few depend on where a shard lies in the whole array, and `by_rank`
replaces those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from xljax.dataflow.nodes import Step, Type
from xljax.dataflow.parts import evaluate
from xljax.ir.spec import Shape
from xljax.ir.storage.splits import Cut
from xljax.transforms.partitioning.layouts import Axis
from xljax.transforms.partitioning.ways import Way


def _slice(p: Any, shapes: Sequence[Shape], whole: Shape) -> dict[str, Any]:
    return {
        key: tuple(index * own // (size or 1) for index, own, size in zip(p[key], shapes[0], whole))
        for key in ("start_indices", "limit_indices")
    }


def _pad(p: Any, shapes: Sequence[Shape], whole: Shape) -> dict[str, Any]:
    counts = (size // own if own else 1 for own, size in zip(shapes[0], whole))
    pairs = zip(p["padding_config"], counts)
    return {
        "padding_config": tuple((low // n, high // n, inner) for (low, high, inner), n in pairs)
    }


def _conv(p: Any, shapes: Sequence[Shape], whole: Shape) -> dict[str, Any]:
    lhs, rhs, out = ([s[d] for d in spec] for s, spec in zip(shapes, p["dimension_numbers"]))
    sizes = {"feature_group_count": (lhs[1], rhs[1]), "batch_group_count": (lhs[0], out[0])}
    return {key: total // each for key, (total, each) in sizes.items() if each}


_SIZES: dict[str, Callable[[Any, Sequence[Shape], Shape], dict[str, Any]]] = {
    "broadcast_in_dim": lambda p, shapes, _: {"shape": shapes[-1]},
    "iota": lambda p, shapes, _: {"shape": shapes[-1]},
    "reshape": lambda p, shapes, _: {"new_sizes": shapes[-1]},
    "dynamic_slice": lambda p, shapes, _: {"slice_sizes": shapes[-1]},
    "gather": lambda p, shapes, _: {"slice_sizes": tuple(map(min, p["slice_sizes"], shapes[0]))},
    "split": lambda p, shapes, _: {"sizes": tuple(shape[p["axis"]] for shape in shapes[1:])},
    "slice": _slice,
    "pad": _pad,
    "conv_general_dilated": _conv,
}
"""For each primitive with sizes in its parameters, a function that gives their local values.

It takes the parameters, the local shapes of the operands and results, and the whole shape of the
first operand.
"""


def local_params(step: Step, shapes: Sequence[Shape]) -> dict[str, Any]:
    """Return a step's parameters for the local shapes of its operands and results."""
    resize, whole = _SIZES.get(step.name), step.inputs[0].shape if step.inputs else ()
    return {**step.params, **(resize(step.params, shapes, whole) if resize else {})}


def by_rank(step: Step, way: Way, axis: Axis) -> tuple[Callable[..., Any], Cut] | None:
    """Return a replacement for a step that depends on which shard a replica holds, or else None.

    Those steps are an `iota` that counts along the split dimension, and a gather or scatter that
    indexes it. The result is `(function, cut)`, to be called as `function(local_step, cut, rank,
    *operands)`, where `rank` is the replica's index on the axis.
    """
    if step.name == "iota" and way.outputs[0].dim == step.params["dimension"]:
        return _iota, axis.cut(way.outputs[0])
    is_indexed = step.name.startswith(("gather", "scatter"))
    if is_indexed and way.inputs[0].dim in step.params["dimension_numbers"][2]:
        return _gather if step.name == "gather" else _scatter, axis.cut(way.inputs[0])
    return None


def _iota(step: Step, cut: Cut, rank: Array) -> Array:
    """Return the positions that this replica's elements have in the whole dimension."""
    (shape, dtype), length = step.outputs[0], step.outputs[0].shape[cut.axis] // cut.outer
    own = lax.iota(jnp.int32, shape[cut.axis])
    stretch = 0 if cut.outer == 1 else own // length * (length * (cut.blocks - 1))
    return lax.broadcast_in_dim((own + stretch + rank * length).astype(dtype), shape, [cut.axis])


def _own_indices(step: Step, cut: Cut, rank: Array, indices: Array) -> tuple[Array, Array]:
    """Translate indices into the whole array to indices into this replica's shard.

    An index that belongs to another replica becomes -1, which is out of bounds. The second result
    says which indices are within the bounds of the whole array.
    """
    numbers, shape = step.params["dimension_numbers"], step.inputs[0].shape
    windows = step.params.get("slice_sizes") or _windows(step)
    last = jnp.array([cut.whole(shape)[d] - windows[d] for d in numbers[2]], jnp.int32)
    if jnp.issubdtype(indices.dtype, jnp.unsignedinteger) and indices.dtype.itemsize > 2:
        indices = jnp.minimum(indices, 2**31 - 1)
    indices = indices.astype(jnp.int32)
    is_dropped = step.params["mode"] is lax.GatherScatterMode.FILL_OR_DROP
    if not is_dropped and (step.name == "gather" or step.params["mode"].name == "CLIP"):
        indices = jnp.clip(indices, 0, last)
    is_inside = ((indices >= 0) & (indices <= last)).all(-1)
    length = shape[cut.axis] // cut.outer
    block, offset = jnp.divmod(indices, length)
    own = jnp.where(block % cut.blocks == rank, block // cut.blocks * length + offset, -1)
    return jnp.where(jnp.array([d == cut.axis for d in numbers[2]]), own, indices), is_inside


def _windows(scatter: Step) -> list[int]:
    """Return the size of a scatter's window in each dimension, like a gather's `slice_sizes`."""
    window_dims, inserted, _, batch, _ = scatter.params["dimension_numbers"]
    sizes = (scatter.inputs[2].shape[d] for d in window_dims)
    return [
        1 if d in (*inserted, *batch) else next(sizes) for d in range(len(scatter.inputs[0][0]))
    ]


_DROPPING = {
    "mode": lax.GatherScatterMode.FILL_OR_DROP,
    "unique_indices": False,
    "indices_are_sorted": False,
}


def _gather(step: Step, cut: Cut, rank: Array, rows: Array, indices: Array) -> Array:
    """Gather from a shard, with zeros for other replicas' rows, so the result is a partial sum.

    Only the first replica gives the fill value for an index that is out of bounds.
    """
    own, is_inside = _own_indices(step, cut, rank, indices)
    (found,) = evaluate(step, rows, own, **_DROPPING, fill_value=0)
    if step.params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
        return found
    dims = [d for d in range(found.ndim) if d not in step.params["dimension_numbers"][0]]
    is_filled = lax.broadcast_in_dim(~is_inside & (rank == 0), found.shape, dims)
    return jnp.where(is_filled, jnp.array(step.params["fill_value"], found.dtype), found)


def _scatter(step: Step, cut: Cut, rank: Array, rows: Array, indices: Array, new: Array) -> Array:
    """Scatter into a shard, and drop the updates of other replicas' rows."""
    return evaluate(step, rows, _own_indices(step, cut, rank, indices)[0], new, **_DROPPING)[0]


def once(rank: Array, x: Array) -> Array:
    """Turn a replicated value into a partial sum, by zeroing it on all replicas but the first."""
    return jnp.where(rank == 0, x, jnp.zeros((), x.dtype))


def is_first(rank: Array) -> Array:
    """Return whether a replica is the first along an axis."""
    return rank == 0


def zeros(types: Sequence[Type]) -> list[Array]:
    """Return an array of zeros for each type."""
    return [jnp.zeros(*t) for t in types]
