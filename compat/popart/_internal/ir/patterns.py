"""PopART's patterns, and the rewrites of xljax that stand for them."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple, Self

from xljax.errors import ProgramError

__all__ = ["Patterns", "PatternsLevel"]


class PatternsLevel(enum.Enum):
    """The preset choices of `Patterns`. Each level includes the patterns of those below it."""

    NoPatterns = 0
    Minimal = 1
    Default = 2
    All = 3


class _Row(NamedTuple):
    level: PatternsLevel
    """The lowest level that has the pattern. Those of `Minimal` are mandatory."""
    rewrite: str | None = None
    """The name of xljax's equivalent pattern, or None if there is nothing for it to rewrite."""


_MANDATORY, _DEFAULT, _OFF = PatternsLevel.Minimal, PatternsLevel.Default, PatternsLevel.All

_ROWS = {
    "Slice2SliceSubsample": _Row(_OFF),
    "ExpandCast": _Row(_DEFAULT, "cast_before_broadcast"),
    "ConvFlipWeightsDoubleFlip": _Row(_DEFAULT),
    "ConvFlipWeightsGradOp": _Row(_MANDATORY),
    "Atan2Arg0GradOp": _Row(_MANDATORY),
    "Atan2Arg1GradOp": _Row(_MANDATORY),
    "DecomposeBinaryConstScalar": _Row(_DEFAULT),
    "Log1pGradOp": _Row(_MANDATORY),
    "Expm1GradOp": _Row(_MANDATORY),
    "ZerosLikeOpPattern": _Row(_MANDATORY),
    "RandomUniformLikeOpPattern": _Row(_MANDATORY),
    "RandomNormalLikeOpPattern": _Row(_MANDATORY),
    "FmodArg0GradOp": _Row(_MANDATORY),
    "UpsampleToResize": _Row(_DEFAULT),
    "InitAccumulate": _Row(_DEFAULT),
    "PreUniRepl": _Row(_DEFAULT, "drop_copy_into_producer"),
    "PostNRepl": _Row(_DEFAULT, "drop_copy"),
    "SoftmaxGradDirect": _Row(_DEFAULT, "fuse_softmax_grad"),
    "NlllWithSoftmaxGradDirect": _Row(_DEFAULT, "fuse_loss_with_softmax_grad"),
    "OpToIdentity": _Row(_DEFAULT, "no_op_to_identity"),
    "SubtractArg1GradOp": _Row(_MANDATORY),
    "MulArgGradOp": _Row(_MANDATORY),
    "ReciprocalGradOp": _Row(_MANDATORY),
    "DivArg0GradOp": _Row(_MANDATORY),
    "DivArg1GradOp": _Row(_MANDATORY),
    "SinGradOp": _Row(_MANDATORY),
    "CosGradOp": _Row(_MANDATORY),
    "SqrtGradOp": _Row(_MANDATORY),
    "ExpGradOp": _Row(_MANDATORY),
    "LogGradOp": _Row(_MANDATORY),
    "CoshOp": _Row(_MANDATORY),
    "NegativeOneScale": _Row(_DEFAULT, "minus_one_to_negate"),
    "PadSum": _Row(_DEFAULT, "padded_sum_to_concat"),
    "AbsGradOp": _Row(_MANDATORY),
    "SplitGather": _Row(_OFF),
    "ConvDataGrad": _Row(_MANDATORY),
    "SumToAdd": _Row(_DEFAULT, "sum_to_add"),
    "SplitGradOpToConcat": _Row(_DEFAULT, "split_grad_to_concat"),
    "SplitOp": _Row(_DEFAULT, "split_to_slices"),
    "PowArg0GradOp": _Row(_MANDATORY),
    "PowArg1GradOp": _Row(_MANDATORY),
    "MatMulOp": _Row(_MANDATORY),
    "MatMulLhsGradOp": _Row(_MANDATORY),
    "MatMulRhsGradOp": _Row(_MANDATORY),
    "LSTMOp": _Row(_OFF),
    "AllReduceToIdentity": _Row(_MANDATORY, "all_reduce_to_identity"),
    "ConvTranspose": _Row(_MANDATORY),
    "LambSerialisedWeight": _Row(_DEFAULT),
    "LoopScanOut": _Row(_MANDATORY),
    "PackedDataBlock": _Row(_DEFAULT),
    "RemoveUnnecessaryLossGradCast": _Row(_DEFAULT, "skip_loss_grad_cast"),
    "ScanToLoop": _Row(_MANDATORY),
    "TiedGather": _Row(_OFF),
    "TiedGatherAccumulate": _Row(_OFF),
    "TransposeToIdentityOrReshapePattern": _Row(_DEFAULT, "transposes_to_reshape"),
}

# The second is a hint about the layout of memory on tiles, and has no effect.
_FLAGS = ("InPlace", "UpdateInplacePrioritiesForIpu")


def _known(name: str) -> str:
    if name not in _ROWS and name not in _FLAGS:
        raise ProgramError(f"Unknown pattern {name}")
    return name


class Patterns:
    """A choice of PopART's patterns, for the low-level Ir's `setPatterns`.

    Patterns that have nothing to rewrite in xljax's graphs can be chosen, but have no effect.

    Args:
        level: A `PatternsLevel`, or a list with the names of exactly the patterns to enable.

    Raises:
        ProgramError: If a name is unknown.
        TypeError: If `level` is a single string.
    """

    def __init__(self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default) -> None:
        if isinstance(level, str):
            raise TypeError(f"Expected a PatternsLevel or a list of names, but got {level!r}.")
        if isinstance(level, PatternsLevel):
            names = [name for name, row in _ROWS.items() if row.level.value <= level.value]
            level = names + ["InPlace"] * (level.value >= _DEFAULT.value)
        self._enabled = frozenset(map(_known, level))
        self._asserts = True

    @staticmethod
    def getAllPreAliasPatternNames() -> list[str]:
        """Return the names of all patterns."""
        return list(_ROWS)

    @staticmethod
    def isMandatory(name: str) -> bool:
        """Return whether the pattern `name` is one that cannot be disabled."""
        return name in _ROWS and _ROWS[name].level is _MANDATORY

    def isPatternEnabled(self, name: str) -> bool:
        """Return whether the pattern `name` is chosen. An unknown name raises ProgramError."""
        return _known(name) in self._enabled

    def enablePattern(self, name: str, on: bool) -> Self:
        """Enable the pattern `name` if `on`, or else disable it. Return self.

        Raises:
            ProgramError: The name is unknown, or a mandatory pattern is to be disabled.
        """
        if not on and self.isMandatory(name):
            raise ProgramError(f"Pattern '{name}' is mandatory and cannot be disabled")
        self._enabled = self._enabled | {_known(name)} if on else self._enabled - {_known(name)}
        return self

    def enableRuntimeAsserts(self, on: bool) -> Self:
        """If `on`, applying the patterns fails when a mandatory one is missing. Return self."""
        self._asserts = bool(on)
        return self

    def rewrites(self) -> list[str]:
        """Return the names of the chosen rewrites, for `xljax.transforms.apply_patterns`.

        Raises:
            ProgramError: Runtime asserts are on, and a mandatory pattern is not enabled.
        """
        for name in _ROWS:
            if self._asserts and self.isMandatory(name) and name not in self._enabled:
                raise ProgramError(f"Pattern '{name}' must be enabled")
        rewrites = (row.rewrite for name, row in _ROWS.items() if name in self._enabled)
        return ["fold_constants", *filter(None, rewrites)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patterns) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Patterns({[name for name in (*_ROWS, *_FLAGS) if name in self._enabled]})"
