"""The operators and methods of Tensor that add ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from xljax.ir.tensor import Tensor


def _ops() -> Any:
    from xljax import ops  # the ops are defined in terms of Tensor

    return ops


def _binary(name: str, *, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    def method(self: Tensor, value: Any) -> Tensor:
        op = getattr(_ops(), name)
        if isinstance(value, TensorSyntax):
            return op(value, self) if reflected else op(self, value)
        with self.ir.transaction():
            return method(self, _ops().utils.ensure_tensor(value, like=self))

    return method


def _rebinding(name: str, symbol: str) -> Callable[[Any, Any], Tensor]:
    def method(self: Tensor, value: Any) -> Tensor:
        message = (
            f"`{symbol}=` makes a new tensor, and leaves {self.describe()} as it is. Only `+=` "
            "and the ops whose names end in `_` update in place."
        )
        if self._keeps_writes:
            self.ir._warn(message)
        result = _binary(name)(self, value)
        result._rebinding_message = message
        return result

    return method


class TensorSyntax:
    """Python's operators as ops. A number or array operand becomes a constant of the same dtype."""

    __array_ufunc__ = None  # NumPy then defers to the reflected operators
    __iter__ = None  # or Python would iterate by adding one slice after another
    __contains__ = None
    _rebinding_message: str | None = None
    """For the result of `-=` or the like, the warning to give if nothing uses it."""

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __mod__, __rmod__ = _binary("fmod"), _binary("fmod", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", reflected=True)
    __and__, __rand__ = _binary("logical_and"), _binary("logical_and", reflected=True)
    __or__, __ror__ = _binary("logical_or"), _binary("logical_or", reflected=True)

    __isub__, __imul__ = _rebinding("sub", "-"), _rebinding("mul", "*")
    __itruediv__, __imod__ = _rebinding("div", "/"), _rebinding("fmod", "%")
    __ipow__, __imatmul__ = _rebinding("pow", "**"), _rebinding("matmul", "@")
    __iand__, __ior__ = _rebinding("logical_and", "&"), _rebinding("logical_or", "|")

    def __iadd__(self, value: Any) -> Tensor:
        """Add in place. The other augmented assignments make a new tensor."""
        _binary("add_")(self, value)
        return cast("Tensor", self)

    def __neg__(self) -> Tensor:
        return _ops().negate(self)

    def __invert__(self) -> Tensor:
        return _ops().logical_not(self)

    def __getitem__(self, key: Any) -> Tensor:
        """Copy out ints and slices, gather rows by integers, or zero where a mask is false."""
        return _ops().subscripts.subscript(self, key)

    @property
    def T(self) -> Tensor:
        """A copy with the axes reversed."""
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        """A view with the axes reversed."""
        return self.transpose_()

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        """Return a copy whose axis `i` is axis `permutation[i]`. By default, axes are reversed."""
        return _ops().transpose(self, permutation)

    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        """Like `transpose`, but return a view, which shares this tensor's storage."""
        return _ops().transpose_(self, permutation)

    def reshape(self, shape: Iterable[int]) -> Tensor:
        """Return a copy with the same elements in `shape`, in which one size may be -1."""
        return _ops().reshape(self, shape)

    def reshape_(self, shape: Iterable[int]) -> Tensor:
        """Like `reshape`, but return a view, which shares this tensor's storage."""
        return _ops().reshape_(self, shape)

    def flatten(self) -> Tensor:
        """Return a copy with one axis."""
        return _ops().flatten(self)

    def flatten_(self) -> Tensor:
        """Return a view with one axis."""
        return _ops().flatten_(self)

    def detach(self) -> Tensor:
        """Return a copy that no gradient flows through."""
        return _ops().detach(self)

    def detach_(self) -> Tensor:
        """Return a view that no gradient flows through."""
        return _ops().detach_(self)

    def diag(self) -> Tensor:
        """Return the main diagonal of a matrix. Raises ValueError if the rank is not 2."""
        return _ops().subscripts.diagonal(self)

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        """Return a copy on the IPU `destination`. `source` defaults to this tensor's IPU."""
        return _ops().ipu_copy(self, destination, source)
