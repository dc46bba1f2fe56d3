"""What the custom operators share."""

from __future__ import annotations

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.spec import TensorSpec


class WithoutGradient(Operator):
    """An operator that `autodiff` refuses, if a required gradient passes through it."""

    def adjoint(self, op: Op) -> Operator:
        raise ProgramError(
            f"{op.describe()} of {op.operand(0).describe()} has no gradient. "
            "Apply it outside the graph, or supply the graph's gradient."
        )


def check_floats(*specs: TensorSpec) -> None:
    """Raise unless the operands are float16 or wider."""
    for spec in specs:
        if not spec.dtype.is_floating_point or spec.dtype.is_float8:
            raise ProgramError(f"Expected float16 or a wider type, but got {spec}.")
