"""What a row of the op table is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from helpers import torch

__all__ = ["FLOATS", "NUMBERS", "Row", "case", "fixed", "given", "known", "positive", "torch", "x"]

FLOATS = ("float32", "float16", "bfloat16")
NUMBERS = (*FLOATS, "int32")


@dataclass(frozen=True)
class Data:
    """An argument that becomes a tensor for the op, and an array for the reference."""

    make: Callable  # from a random generator and the dtype under test
    differentiable: bool = True
    constant: bool = False

    @property
    def no_gradient(self):
        return replace(self, differentiable=False)


def x(*shape):
    """Random values of both signs, in the dtype under test."""

    def make(rng, dtype):
        return np.asarray(rng.normal(size=shape) * (4 if "int" in dtype else 1)).astype(dtype)

    return Data(make)


def positive(*shape):
    """Random values from 1 to 4, in the dtype under test."""
    return Data(lambda rng, dtype: np.asarray(rng.uniform(1, 4, shape)).astype(dtype))


def given(values):
    """These values, in the dtype under test."""
    return Data(lambda rng, dtype: np.asarray(values).astype(dtype))


def fixed(values, dtype="int32"):
    """These values in a dtype of their own, without a gradient: indices, labels, conditions."""
    return Data(lambda rng, _: np.asarray(values, dtype), differentiable=False)


def known(values, dtype="int32"):
    """As `fixed`, but a constant of the graph."""
    return replace(fixed(values, dtype), constant=True)


def case(*args, **kwargs):
    """The arguments of one call. Lists of Data are allowed."""
    return args, kwargs


@dataclass(frozen=True)
class Row:
    op: Callable
    reference: Callable
    """Takes the op's arguments, with floating-point arrays widened to 64 bits."""
    cases: Sequence
    dtypes: Sequence[str] = FLOATS
    library: str = "torch"
    """Whose arrays the reference takes. With "numpy", gradients come from finite differences."""
    gradient: bool = True
    result_dtype: str | Sequence[str | None] | None = None
    """The dtype of the output, or of each, if that is not the dtype under test."""
    in_place: Callable | None = None
    """A form of the op that must give the same result and leave it in its first argument."""
    view: Callable | None = None
    """A form of the op that must give the same result and gradient."""
    tolerance: dict = field(default_factory=dict)
    """By dtype, in place of the usual one."""
