"""The in-place updates that optimisers are made of. None of them has a gradient.

A factor is a Python number or a scalar tensor. Nothing is broadcast. Operands may differ in their
floating-point dtypes, and 16-bit floats are computed in float32 and rounded once.
"""

from xljax.ops.var_updates.accumulators import (
    accumulate_,
    accumulate_mean_,
    accumulate_moving_average_,
    accumulate_moving_average_square_,
    accumulate_square_,
    accumulator_scale_,
    accumulator_zero_,
)
from xljax.ops.var_updates.adam import adam_updater, adam_var_update, adamax_updater, lamb_updater
from xljax.ops.var_updates.copy import copy_var_update_
from xljax.ops.var_updates.sparse import sparse_accumulate_

__all__ = [
    "accumulate_",
    "accumulate_mean_",
    "accumulate_moving_average_",
    "accumulate_moving_average_square_",
    "accumulate_square_",
    "accumulator_scale_",
    "accumulator_zero_",
    "adam_updater",
    "adam_var_update",
    "adamax_updater",
    "copy_var_update_",
    "lamb_updater",
    "sparse_accumulate_",
]
