"""Matrix products and Einstein sums."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import jax.numpy as jnp
from jax import Array

from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.context import get_current_context
from xljax.ir.operator import Operator, Saves, SavesRule
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.bases import broadcast_shapes, check_same_dtype
from xljax.ops.precision import widened
from xljax.ops.products import Pow2Scaled, Product
from xljax.ops.shapes import Transpose

__all__ = ["einsum", "matmul", "matmul_pow2scaled"]

_PARTIALS_TYPES = {"": dtypes.float32, "float": dtypes.float32, "half": dtypes.float16}

# An axis of an Einstein sum: a letter or, under an ellipsis, a negative position from its end.
_Label: TypeAlias = str | int


@dataclass(frozen=True)
class Matmul(Product):
    available_memory_proportion: float | None = None
    output_type: dtypes.dtype | None = None
    partials_type: dtypes.dtype = dtypes.float32
    rhs_is_transposed: bool = field(default=False, repr=False, compare=False)
    """A hint with no effect on results: `rhs` is stored with its last two axes swapped."""
    operands: ClassVar[tuple[str, ...]] = ("lhs", "rhs")

    def result_shape(self, lhs: Shape, rhs: Shape) -> Shape:
        if self.partials_type not in (dtypes.bfloat16, dtypes.float16, dtypes.float32):
            raise ValueError(
                f"`partials_type` is bfloat16, float16 or float32, not {self.partials_type}."
            )
        if not lhs or not rhs:
            raise ProgramError("A matrix product does not take scalars.")
        inner, *columns = rhs[-2:]
        if lhs[-1] != inner:
            raise ProgramError(f"The contracting sizes {lhs[-1]} and {inner} differ.")
        return (*broadcast_shapes(lhs[:-2], rhs[:-2]), *lhs[-2:-1], *columns)

    def result_dtype(self, lhs: dtypes.dtype) -> dtypes.dtype:
        return self.output_type or lhs

    def apply(self, *values: Array) -> Array:
        lhs, rhs = values
        is_row = lhs.shape[-2:-1] == (1,)
        if self.rhs_is_transposed and is_row and rhs.ndim > 1 and lhs.dtype == rhs.dtype:
            # XLA would transpose the whole matrix for one row. Swapping the operands avoids that.
            return super().apply(rhs.mT, lhs.mT).mT
        return super().apply(lhs, rhs)

    def multiply(self, lhs: Array, rhs: Array) -> Array:
        return jnp.matmul(lhs, rhs)


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """Return the matrix product, as `np.matmul` does. The operator `lhs @ rhs` calls this.

    Axes before the last two are batch axes, which broadcast. The dtypes of the operands may differ,
    and 16-bit floats always accumulate in float32.

    Args:
        lhs: Matrices of shape `(..., m, k)`, or a vector of length `k`.
        rhs: Matrices of shape `(..., k, n)`, or a vector of length `k`.
        available_memory_proportion: A hint with no effect on results.
        output_type: The dtype of the result. By default, it is that of `lhs`.
        partials_type: A hint with no effect on results: bfloat16, float16 or float32. By default,
            it follows `ir.options.matmul_partials`.

    Returns:
        A tensor of shape `(..., m, n)`, without `m` if `lhs` is a vector or `n` if `rhs` is one.

    Raises:
        ProgramError: If an operand is a scalar, the sizes `k` differ, the batch axes do not
            broadcast, or an operand is float8, which needs `matmul_pow2scaled`.
        ValueError: If `partials_type` is not one of the three floats.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     x, w = xljax.constant([[1.0, 2.0]]), xljax.variable([[1.0, 0.0], [10.0, 1.0]])
        ...     y = ops.matmul(x, w)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[21.0, 2.0]]
    """
    output = None if output_type is None else dtypes.dtype.as_dtype(output_type)
    partials = _default_partials() if partials_type is None else partials_type
    partials = dtypes.dtype.as_dtype(partials)
    return Matmul(available_memory_proportion, output, partials, _is_transposed(rhs))(lhs, rhs)


def _is_transposed(t: Tensor) -> bool:
    operator = t.producer.operator if isinstance(t, Tensor) and t.producer else None
    return isinstance(operator, Transpose) and operator.axes(t.rank)[-2:-1] == (t.rank - 1,)


def _default_partials() -> dtypes.dtype:
    context = get_current_context()
    option = context.graph.ir.options.matmul_partials
    if (partials := _PARTIALS_TYPES.get(str(option).lower())) is None:
        raise ValueError(
            f"`matmul` ({context.source()}) needs the option `matmul_partials` "
            f"(partialsTypeMatMuls) to be 'float' or 'half', but it is {option!r}."
        )
    return partials


class MatmulPow2scaled(Pow2Scaled, Matmul):
    operands = ("lhs", "rhs", "log2_scale")


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """Return the matrix product of float8 tensors, multiplied by `2**log2_scale`.

    The op cannot be differentiated.

    Args:
        lhs: Float8 matrices of shape `(..., m, k)`, or a vector of length `k`.
        rhs: Float8 matrices of shape `(..., k, n)`, or a vector of length `k`.
        log2_scale: The exponent of the scale: an int32 scalar tensor in the range [-32, 32).
        available_memory_proportion: A hint with no effect on results.

    Returns:
        A float16 tensor, with the shape that `matmul` would give.

    Raises:
        TypeError: If `lhs` or `rhs` is not float8, or `log2_scale` is not int32.
        ValueError: If `log2_scale` is not a scalar.
        ProgramError: If the shapes do not fit together, as in `matmul`.
        DeviceError: From `Session.run`, if `log2_scale` is out of range and
            `ir.options.check_log2_scale` is on.
    """
    operator = MatmulPow2scaled(available_memory_proportion, dtypes.float16, dtypes.float16)
    return operator(lhs, rhs, log2_scale)


@dataclass(frozen=True)
class Einsum(Operator):
    subscripts: str
    operands = ("operands",)

    @property
    def saves(self) -> SavesRule:
        return (Saves.SIBLINGS,) * (self.subscripts.count(",") + 1)

    def infer(self, *operands: TensorSpec) -> TensorSpec:
        if not isinstance(self.subscripts, str):
            raise TypeError(f"`subscripts` must be a string, but is {self.subscripts!r}.")
        inputs, arrow, output = self.subscripts.replace(" ", "").partition("->")
        if len(terms := inputs.split(",")) != len(operands):
            raise ValueError(f"{self.subscripts!r} takes {len(terms)} operands.")
        check_same_dtype(*operands)
        if operands[0].dtype.is_float8:
            raise ProgramError("float8 operands need a scale: use `matmul_pow2scaled`.")

        sizes: dict[_Label, int] = {}
        for term, operand in zip(terms, operands):
            for label, size in _sizes_by_label(term, operand.shape).items():
                (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
        if not arrow:
            counts = Counter(filter(str.isalpha, inputs))
            output = "..." + "".join(sorted(c for c in counts if counts[c] == 1))
        batch = [label for label in sizes if isinstance(label, int)]
        labels = _labels(output, len(batch))
        if len(set(labels)) < len(labels) or not set(batch) <= set(labels) <= set(sizes):
            raise ValueError(
                f"The output of {self.subscripts!r} must have distinct letters from the inputs, "
                "and '...' if that stands for any of their axes."
            )
        return TensorSpec([sizes[label] for label in labels], operands[0].dtype)

    def apply(self, *operands: Array) -> Array:
        return jnp.einsum(self.subscripts, *map(widened, operands))


def _labels(term: str, ellipsis_rank: int) -> list[_Label]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term):
        raise ValueError(f"The subscripts {term!r} may hold only letters and one '...'.")
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-ellipsis_rank if ellipsis else 0, 0), *after]


def _sizes_by_label(term: str, shape: Shape) -> dict[_Label, int]:
    labels = _labels(term, len(shape) - len(term.replace("...", "")))
    sizes = dict(zip(labels, shape))
    if tuple(map(sizes.get, labels)) != shape:
        raise ProgramError(f"The subscripts {term!r} do not fit the shape {shape}.")
    return sizes


def einsum(subscripts: str, *operands: Tensor) -> Tensor:
    """Return an Einstein sum, as `np.einsum` does. 16-bit floats accumulate in float32.

    Args:
        subscripts: A letter for each axis of each operand, with commas between operands, as in
            `"ij,jk->ik"`. Letters that are missing after `->` are summed over, and `...` stands for
            batch axes. Without `->`, the result has the batch axes and then the letters that appear
            only once, in alphabetical order.
        *operands: Tensors of one dtype.

    Returns:
        A tensor with the dtype of the operands.

    Raises:
        ValueError: If `subscripts` is malformed, or is for another number of operands.
        ProgramError: If the shapes do not fit the subscripts, or the dtypes differ or are float8.

    Examples:
        >>> with xljax.Ir().main_graph:
        ...     queries = xljax.constant(np.zeros((2, 5, 8)))
        ...     keys = xljax.constant(np.zeros((2, 7, 8)))
        ...     print(ops.einsum("bqd,bkd->bqk", queries, keys).shape)
        (2, 5, 7)
    """
    return Einsum(subscripts)(*operands)
