"""What each primitive means for memory."""

from __future__ import annotations

import enum

from xljax.dataflow.nodes import Node, Step, Value


class Kind(enum.Enum):
    """How a node's results relate to its operands."""

    VIEW = enum.auto()
    """The same elements in another arrangement, which takes no storage."""
    CHEAP = enum.auto()
    """Elementwise, and faster to repeat than to keep."""
    COSTLY = enum.auto()
    """Any other function of an element."""
    REDUCTION = enum.auto()
    OTHER = enum.auto()

    @property
    def is_elementwise(self) -> bool:
        """Whether the node can be computed within the loop of one that uses it."""
        return self in (Kind.CHEAP, Kind.COSTLY)


_NAMES = {
    Kind.VIEW: "broadcast_in_dim iota name optimization_barrier reshape rev squeeze transpose",
    Kind.CHEAP: (
        "abs add add_any and bitcast_convert_type ceil clamp complex concatenate conj "
        "convert_element_type div dynamic_slice eq floor ge gt imag integer_pow is_finite le lt "
        "max min mul ne neg not one_minus_square or pad real reduce_precision rem round select_n "
        "shift_left shift_right_arithmetic shift_right_logical sign slice square stack sub tile xor"
    ),
    Kind.COSTLY: (
        "acos acosh asin asinh atan atan2 atanh cbrt cos cosh digamma erf erf_inv erfc exp exp2 "
        "expm1 lgamma log log1p log2 logistic pow rsqrt sin sinh sqrt tan tanh threefry_bits"
    ),
    Kind.REDUCTION: "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_SMALL = 8
"""A value is negligible beside another that has at least this many times its elements."""


def kind_of(node: Node) -> Kind:
    """Return the kind of a node."""
    return _KINDS.get(node.action.name, Kind.OTHER) if isinstance(node.action, Step) else Kind.OTHER


def is_small(v: Value, beside: Value) -> bool:
    """Return whether a value's size is negligible beside another's, as is the mean of a row."""
    return v.data is not None or v.type.size * _SMALL <= beside.type.size
