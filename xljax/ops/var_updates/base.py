"""The base operator of the optimiser updates."""

from __future__ import annotations

from typing import ClassVar

from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ops.bases import Unary


class Update(Unary):
    """A step of an optimiser. Its output keeps the meta shape, so it works on shards too."""

    only_target_is_ordered = True
    differentiable = ()

    aligned: ClassVar[tuple[str, ...]] = ("t", "X")
    scalars: ClassVar[tuple[str, ...]] = ("f",)
    """The operands that have one element."""

    def validate(self, op: Op) -> None:
        shape, count = op.results[0].shape, op.results[0].nelms
        for index, (role, t) in enumerate(zip(self.operands, op.inputs)):
            name = self.operand_name(index)
            if t is not None and role in self.aligned and t.nelms != count:
                raise ProgramError(f"`{name}` must have the shape {shape}: it is not broadcast.")
            if t is not None and role in self.scalars and t.nelms != 1:
                raise ProgramError(f"`{name}` must be a scalar.")
