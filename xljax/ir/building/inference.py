"""Shape inference, with errors that name the user's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from xljax.errors import ProgramError
from xljax.ir.source import Source
from xljax.ir.spec import TensorSpec

if TYPE_CHECKING:
    from xljax.ir.operator import Operator
    from xljax.ir.tensor import Tensor


def infer_outputs(
    operator: Operator, inputs: Sequence[Tensor | None], source: Source
) -> Sequence[TensorSpec]:
    """Run `operator.infer`, which sees only specs, and add the op and its tensors to any error."""
    try:
        specs = operator.infer(*[None if t is None else t.spec for t in inputs])
    except (ProgramError, ValueError, TypeError) as error:
        raise type(error)(f"{error} {describe_use(operator, inputs, source)}") from None
    return (specs,) if isinstance(specs, TensorSpec) else specs


def describe_use(operator: Operator, inputs: Sequence[Tensor | None], source: Source) -> str:
    """Return a sentence that gives an op's name, line and first few operands."""
    operands = [
        f"{operator.operand_name(index)} {t.describe()}"
        for index, t in enumerate(inputs)
        if t is not None
    ]
    shown = ", ".join(operands[:8] + ["..."] * (len(operands) > 8))
    return f"In `{operator.name}` ({source})" + (f", with {shown}." if shown else ".")
