"""Printing tensors while a program runs."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace
from operator import index
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from xljax.ir.op import Op
from xljax.ir.operator import Operator, Saves
from xljax.ir.spec import TensorSpec
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require, require_choice
from xljax.ops.bases import Elementwise

__all__ = ["print_tensor"]

FloatFormat: TypeAlias = Literal["auto", "fixed", "scientific", "none"]


class Style(NamedTuple):
    """How values are laid out. `print_tensor` explains the fields."""

    summarise_threshold: int
    edge_items: int
    max_line_width: int
    digits: int
    float_format: FloatFormat
    separator: str
    open_bracket: str
    close_bracket: str

    def check(self) -> None:
        """Raise for an option that cannot be used."""
        for name, value in self._asdict().items():
            if name in ("separator", "open_bracket", "close_bracket"):
                if not isinstance(value, str) or len(value) != 1:
                    raise ValueError(f"`{name}` must be a single character, but is {value!r}.")
            elif name != "float_format" and index(value) < 0:
                raise ValueError(f"`{name}` cannot be negative, but is {value}.")

    def summarises(self, size: int) -> bool:
        """Return whether only the edges of a tensor with this many elements are shown."""
        return 0 < self.summarise_threshold < size

    def text(self, values: np.ndarray, summarise: bool) -> str:
        """Return values as text, whatever NumPy's own print options are."""
        formatter: Any = {}
        if self.float_format == "none" or not self.digits:
            formatter = {"all": str}
        elif self.float_format != "auto":
            code = f".{self.digits}{'f' if self.float_format == 'fixed' else 'e'}"
            formatter = {"float_kind": lambda value: format(value, code)}
        text = np.array2string(
            values,
            max_line_width=self.max_line_width or sys.maxsize,
            precision=self.digits,
            suppress_small=False,
            separator="|",
            formatter=formatter,
            threshold=0 if summarise else sys.maxsize,
            edgeitems=self.edge_items,
            sign="-",
            floatmode="maxprec",
        )
        marks = str.maketrans("|[]", self.separator + self.open_bracket + self.close_bracket)
        return "\n".join(line.rstrip(" ") for line in text.translate(marks).split("\n"))


@dataclass(frozen=True)
class PrintTensor(Elementwise):
    """Copies a tensor. The tracer adds the printing, because it has to keep all prints in order."""

    title: str
    print_self: bool
    print_gradient: bool
    style: Style = field(repr=False)
    has_effects = True
    saves = Saves.NOTHING

    def infer(self, t: TensorSpec) -> TensorSpec:
        self.style.check()
        return t

    def apply(self, x: Array) -> Array:
        return x

    def grad(self, dy: Array) -> Array:
        return dy

    def text(self, values: np.ndarray, summarised: bool, label: str) -> str:
        """Return the lines to print, with a label after the title."""
        if jnp.issubdtype(values.dtype, jnp.floating) and not issubclass(
            values.dtype.type, np.floating
        ):
            values = values.astype(np.float32)
        body = self.style.text(values, summarised)
        space = "\n" if "\n" in body else " "
        return f"{self.title}{label}:{space}{body}"

    def adjoint(self, op: Op) -> Operator | None:
        if not self.print_gradient:
            return None
        return replace(self, title=f"{self.title}_gradient", print_self=True, print_gradient=False)


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: FloatFormat = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Print a tensor each time the op runs, even if the copy that it returns is never used.

    The text goes to `sys.stdout` just before the run returns: replica by replica, each labelled if
    there are several, and in program order within one.

    Args:
        t: The tensor to print.
        title: What to print it under, by default `print_<name>`.
        print_self: Whether to print `t`.
        print_gradient: Whether to print the gradient of the returned copy, as `<title>_gradient`.
        summarise_threshold: Larger tensors show only their edges. 0 turns that off.
        edge_items: The number of items at each end of an axis in such a summary.
        max_line_width: Where lines wrap. With 0 they do not.
        digits: The number of digits after the point, which for "auto" is an upper limit. 0 has the
            effect of the format "none".
        float_format: "fixed", "scientific", "auto" to choose by the values, or "none" for the
            shortest exact form, unaligned.
        separator: The character between elements.
        open_bracket: The character that starts an axis.
        close_bracket: The character that ends an axis.

    Returns:
        A copy of `t`.

    Raises:
        KeyError: If `float_format` is unknown.
        ValueError: If a count is negative, or a separator or bracket is not a single character.

    Examples:
        >>> with xljax.Ir().main_graph as main:
        ...     _ = ops.print_tensor(xljax.variable([0.5, 1 / 3]), "h", digits=2)
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        h: [0.5  0.33]
    """
    require(t=t)
    require_choice("float_format", float_format, FloatFormat, KeyError)
    sizes = summarise_threshold, edge_items, max_line_width, digits
    style = Style(*sizes, float_format, separator, open_bracket, close_bracket)
    title = f"print_{t.name}" if title is None else str(title)
    return PrintTensor(title, bool(print_self), bool(print_gradient), style)(t)
