"""Constant folding. It uses NumPy, and so starts no JAX backend and compiles nothing."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from xljax.ir import dtypes
from xljax.ir.host.data import to_device_type, to_host_type
from xljax.ir.op import Op
from xljax.ir.operator import Operator, View
from xljax.ir.storage.variables import Constant
from xljax.ops.arithmetic import Add, Div, Mul, Negate, Sub
from xljax.ops.casts import Cast
from xljax.ops.shapes import BroadcastTo
from xljax.transforms.patterns.editor import Editor

MOST_ELEMENTS = 2**16
"""A larger result is left to the device, as the host would have to hold it."""

_UFUNCS: dict[type[Operator], np.ufunc] = {
    Add: np.add,
    Sub: np.subtract,
    Mul: np.multiply,
    Negate: np.negative,
}


class Folded(Constant):
    """A constant that folding made. Unlike the user's own, it is removed once it is unused."""


def fold_constants(editor: Editor, op: Op) -> bool:
    """Replace arithmetic, a cast or a rearrangement of constants with its result."""
    graph, result = op.graph, op.results[0]
    operands = [t for t in op.inputs if isinstance(t, Constant)]
    if (
        len(operands) < len(op.inputs)
        or result.nelms > MOST_ELEMENTS
        or result.meta_shape
        or result in editor.outputs
        or not (editor.is_value(result) and editor.may_be_constant(result))
        or not editor.may_remove(op)
    ):
        return False
    try:
        arrays = [to_device_type(t.host_data, t.dtype) for t in operands]
    except ValueError:
        return False  # compiling reports a value that the device cannot hold
    with np.errstate(all="ignore"):
        if (value := _evaluate(op.operator, arrays)) is None:
            return False

    tensor_id = graph.fresh_tensor_id(f"{result.name}_folded")
    folded = graph.add_tensor(Folded, tensor_id, result.spec, result.source)
    folded.host_data = to_host_type(np.array(value, order="C"), result.dtype)
    editor.remove(op, folded)
    for t in dict.fromkeys([*operands, folded]):
        if isinstance(t, Folded) and not t.consumers and t not in editor.outputs:
            graph.remove_tensor(t)
    return True


def _evaluate(operator: Operator, arrays: list[np.ndarray]) -> np.ndarray | None:
    """Return an op's result, unless the device might give another."""
    if isinstance(operator, View):
        return operator.select(*arrays)
    if type(operator) is BroadcastTo:
        return np.broadcast_to(arrays[0], operator.shape)
    if type(operator) not in (Cast, Div, *_UFUNCS) or not all(map(_is_ordinary, arrays)):
        return None
    if type(operator) is Cast:
        value = _cast(arrays[0], operator.to)
    elif arrays[0].dtype == bool:
        return None
    else:
        value = _divide(*arrays) if type(operator) is Div else _UFUNCS[type(operator)](*arrays)
    return value if value is not None and _is_ordinary(value) else None


def _is_ordinary(x: np.ndarray) -> bool:
    """Return whether NumPy and XLA agree on such numbers. XLA flushes subnormals, for one."""
    if x.dtype not in (jnp.bfloat16, np.float16, np.float32):
        return x.dtype.kind in "biu"
    return bool(np.all(np.isfinite(x) & ((x == 0) | (abs(x) > jnp.finfo(x.dtype).tiny))))


def _cast(x: np.ndarray, to: dtypes.dtype) -> np.ndarray | None:
    if jnp.issubdtype(x.dtype, jnp.floating) and to.is_int:
        limits, exact = np.iinfo(to.as_jax()), x.astype(np.float64)
        if np.any((exact < limits.min) | (exact > limits.max)):
            return None
    return x.astype(to.as_jax())


def _divide(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray | None:
    if jnp.issubdtype(lhs.dtype, jnp.floating):
        # XLA may multiply by the reciprocal, which is the same only for a power of two.
        is_exact = np.all(abs(np.frexp(rhs)[0]) == 0.5) and _is_ordinary(1 / rhs)
        return lhs / rhs if is_exact else None
    return (lhs - np.fmod(lhs, rhs)) // rhs if np.all(rhs > 0) else None
