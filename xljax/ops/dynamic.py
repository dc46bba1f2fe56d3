"""Windows of a fixed size, at positions that are known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import Shape, TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import as_integers
from xljax.ops.bases import resolve_axis
from xljax.ops.indices import unwrapped

__all__ = ["dynamic_slice", "dynamic_update", "dynamic_update_"]

_LARGE, _SPARSE = 2**12, 8
"""An update avoids copying a tensor that has at least `_LARGE` elements and is at least `_SPARSE`
times the size of the window."""


@dataclass(frozen=True)
class Windowed(Operator):
    """An operator on a window of its first input. Its second input holds the window's start."""

    axes: Shape
    sizes: Shape
    no_overlap: bool
    saves = Saves.CONTROLS

    def window(self, shape: Shape) -> Shape:
        """Return the window's shape."""
        sizes = {resolve_axis(axis, len(shape)): size for axis, size in zip(self.axes, self.sizes)}
        if not len(sizes) == len(self.axes) == len(self.sizes):
            raise ProgramError(f"The sizes {self.sizes} need one axis each, but got {self.axes}.")
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))

    def corner(self, index: Array, shape: Shape) -> list[Array]:
        """Return where the window starts on every axis."""
        starts = [jnp.uint32(0)] * len(shape)
        for axis, size, start in zip(self.axes, self.sizes, unwrapped(index).ravel()):
            # XLA clamps too, but reads a constant start as signed and moves it to the front.
            starts[axis] = lax.min(start, jnp.uint32(shape[axis] - size))
        return starts

    def validate(self, op: Op) -> None:
        t, index = op.operand(0), op.operand(1)
        if index.nelms != len(self.axes):
            raise ProgramError(f"`index` must have one element for each of the axes {self.axes}.")
        if not all(0 <= size <= whole for size, whole in zip(self.window(t.shape), t.shape)):
            raise ProgramError(f"A window of the shape {self.window(t.shape)} does not fit in `t`.")


class DynamicSlice(Windowed):
    operands = ("t", "index")
    differentiable = (0,)

    def infer(self, t: TensorSpec, index: TensorSpec) -> TensorSpec:
        return TensorSpec(self.window(t.shape), t.dtype)

    def apply(self, x: Array, index: Array) -> Array:
        return lax.dynamic_slice(x, self.corner(index, x.shape), self.window(x.shape))


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    """Copy a window of fixed size from a position that is known only at run time.

    On axis `axes[i]`, the window is `index[i] : index[i] + sizes[i]`. Other axes are taken whole.
    If a start is negative or too large, the window is moved to the end of that axis.

    Args:
        t: The tensor to read from.
        index: The starts of the window: an integer tensor with one element for each of `axes`.
        axes: The axes to slice, without repeats.
        sizes: The size of the window on each of `axes`.
        no_overlap: A hint with no effect on results.

    Returns:
        A tensor with the rank and dtype of `t`, and with `sizes` on `axes`.

    Raises:
        ProgramError: If an axis is repeated or out of range, or `sizes` and `axes` differ in
            length. At compile time, if `index` has the wrong number of elements or the window is
            larger than `t`.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     x, start = xljax.constant([10, 11, 12, 13]), xljax.variable([1])
        ...     y = ops.dynamic_slice(x, start, axes=[0], sizes=[2], no_overlap=True)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [11, 12]
    """
    return DynamicSlice(as_integers(axes), as_integers(sizes), no_overlap)(t, index)


class DynamicUpdate(Windowed):
    operands = ("t", "index", "t_update")
    takes_widest_float = True
    differentiable = (0, 2)

    @property
    def only_target_is_ordered(self) -> bool:
        return self.in_place

    def infer(self, t: TensorSpec, index: TensorSpec, update: TensorSpec) -> TensorSpec:
        return t

    def validate(self, op: Op) -> None:
        super().validate(op)
        t, _, update = op.operands
        window = self.window(t.shape)
        if _squeezed(update.shape) != _squeezed(window) or update.dtype is not t.dtype:
            raise ProgramError(f"`t_update` must have the dtype of `t` and the shape {window}.")

    def apply(self, x: Array, index: Array, update: Array) -> Array:
        update = update.reshape(self.window(x.shape))
        corner = self.corner(index, x.shape)
        if x.size < max(_LARGE, _SPARSE * update.size):
            return lax.dynamic_update_slice(x, update, corner)
        # XLA would repeat the update inside each reader of the result, on copies of all of `x`.
        # A loop prevents that fusion. XLA inlines a loop of one iteration, so this one has two.
        return lax.fori_loop(0, 2, lambda _, x: lax.dynamic_update_slice(x, update, corner), x)


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    """Return a copy of `t` in which a window, at a position known only at run time, is replaced.

    The window is the one that `dynamic_slice` would read. If a start is negative or too large, the
    window is moved to the end of that axis.

    Args:
        t: The tensor to copy.
        index: The starts of the window: an integer tensor with one element for each of `axes`.
        t_update: The new contents, with the dtype of `t` and the shape of the window. Axes of size
            1 may be left out.
        axes: The axes on which the window is a slice, without repeats. It spans all of the others.
        sizes: The size of the window on each of `axes`.
        no_overlap: A hint with no effect on results.

    Returns:
        A new tensor with the shape and dtype of `t`.

    Raises:
        ProgramError: At compile time, if `t_update` does not fit the window, or for any of the
            reasons that `dynamic_slice` gives.

    Examples:
        >>> ir = xljax.Ir()
        >>> with ir.main_graph:
        ...     cache, position = ops.init((3, 2), xljax.int32), xljax.variable([1])
        ...     row = xljax.constant([7, 8])
        ...     y = ops.dynamic_update(cache, position, row, axes=[0], sizes=[1], no_overlap=True)
        >>> with xljax.Session(ir, watch=[y]) as session:
        ...     _ = session.run()
        >>> session.watched[y].tolist()
        [[0, 0], [7, 8], [0, 0]]
    """
    return DynamicUpdate(as_integers(axes), as_integers(sizes), no_overlap)(t, index, t_update)


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    """Overwrite a window of `t` with `t_update`, and return an alias of `t`.

    See `dynamic_update` for the arguments and errors.
    """
    operator = DynamicUpdate(as_integers(axes), as_integers(sizes), no_overlap, in_place=True)
    return operator(t, index, t_update)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
