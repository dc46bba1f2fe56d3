"""`jax.grad` of `to_jax` for each op with a gradient rule of its own, against the op table."""

import jax
import numpy as np
import pytest

import xljax
from helpers import need_torch
from op_table import ROWS
from test_table import Call, assert_close
from xljax.ir.operator import Operator


def graph_of(call):
    specs = (xljax.TensorSpec(array.shape, array.dtype) for array in call.arrays)
    return xljax.Ir().create_graph(lambda *inputs: call.build(call.row.op, inputs), *specs)


CALLS = [
    call
    for row in ROWS
    if "float32" in row.dtypes
    and (call := Call(row, row.cases[0], "float32", np.random.default_rng(0))).varied
    and any(type(op.operator).grad is not Operator.grad for op in graph_of(call).ops)
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.row.op.__name__)
def test_the_gradient_matches_the_reference(call):
    if call.row.library == "torch":
        need_torch()
    function, dys = xljax.to_jax(graph_of(call)), call.dys

    def total(*xs):
        return sum((y * dy).sum() for y, dy in zip(function(*xs), dys))

    gradients = jax.jit(jax.grad(total, call.varied))(*call.arrays)
    for actual, expected in zip(gradients, call.expected_gradients(), strict=True):
        assert_close(call, np.asarray(actual), expected, "gradient")
