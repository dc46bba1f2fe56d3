"""Each row of the op table: values and gradients against the reference, in each dtype."""

import functools
import inspect

import jax
import numpy as np
import pytest

import xljax
from helpers import gradients, need_torch, torch
from op_checks import run_many
from op_table import FAMILIES, ROWS
from op_table.rows import FLOATS, Data
from xljax import ops

TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 1e-2}

# These compute nothing themselves. The tests of control flow and of exchanges cover them.
STRUCTURAL = {*ops.control_flow.__all__, *ops.exchange.__all__}


def kind(array):
    return "f" if array.dtype == "bfloat16" else array.dtype.kind


class Call:
    """One case of a row, with its data drawn."""

    def __init__(self, row, case, dtype, rng):
        self.row, self.dtype, self.rng = row, dtype, rng
        self.leaves, self.structure = jax.tree.flatten(case)
        self.data = [leaf for leaf in self.leaves if isinstance(leaf, Data)]
        self.arrays = [data.make(rng, dtype) for data in self.data]
        has_gradient = row.gradient and dtype in FLOATS
        self.varied = [i for i, d in enumerate(self.data) if has_gradient and d.differentiable]
        self.label = f"{row.op.__name__}{self.arguments([a.shape for a in self.arrays])}"

    def arguments(self, values):
        values = iter(values)
        leaves = [next(values) if isinstance(leaf, Data) else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)

    def apply(self, function, values):
        args, kwargs = self.arguments(values)
        result = function(*args, **kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]

    def build(self, function, tensors):
        pairs = zip(self.data, self.arrays, tensors)
        operands = [xljax.constant(a, a.dtype) if d.constant else t for d, a, t in pairs]
        return self.apply(function, operands)

    def widened(self):
        """Return the arrays in 64 bits. Those of float8 become their bytes."""
        return [a.astype({"f": np.float64, "b": bool}.get(kind(a), np.int64)) for a in self.arrays]

    @functools.cached_property
    def expected(self):
        convert = torch.from_numpy if self.row.library == "torch" else np.asarray
        with np.errstate(all="ignore"):
            return [
                np.asarray(y) for y in self.apply(self.row.reference, map(convert, self.widened()))
            ]

    @functools.cached_property
    def dys(self):
        """The outputs' gradients. Multiples of 1/8 are exact in every floating-point type."""
        return [
            np.asarray(self.rng.integers(-8, 9, y.shape) / 8 * (kind(y) == "f"))
            for y in self.expected
        ]

    def expected_gradients(self):
        """Differentiate the sum of `y * dy` over the floating-point outputs."""
        arrays, dys = self.widened(), self.dys
        if self.row.library == "torch":
            xs = [torch.tensor(a, requires_grad=i in self.varied) for i, a in enumerate(arrays)]
            ys = self.apply(self.row.reference, xs)
            total = sum((y * torch.tensor(dy)).sum() for y, dy in zip(ys, dys) if y.requires_grad)
            varied = [xs[i] for i in self.varied]
            return [g.numpy() for g in torch.autograd.grad(total, varied, materialize_grads=True)]

        def total(i, at, step):
            moved = [a.copy() for a in arrays]
            moved[i][at] += step
            return sum(np.sum(y * dy) for y, dy in zip(self.apply(self.row.reference, moved), dys))

        def gradient(i):
            slopes = [
                total(i, at, 1e-6) - total(i, at, -1e-6) for at in np.ndindex(arrays[i].shape)
            ]
            return np.reshape(slopes, arrays[i].shape) / 2e-6

        return [gradient(i) for i in self.varied]


def assert_close(call, actual, expected, what):
    label = f"{what} of {call.label}"
    assert actual.shape == expected.shape, label
    if kind(actual) != "f":
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype), label)
        return
    tolerance = (TOLERANCE | call.row.tolerance).get(call.dtype, TOLERANCE["float32"])
    with np.errstate(over="ignore"):
        rounded = expected.astype(actual.dtype).astype(np.float64)
    np.testing.assert_allclose(
        actual.astype(np.float64), rounded, tolerance, tolerance, err_msg=label
    )


def build_call(call, tensors):
    """Return the outputs of each form of the op, and then the gradients of each that has them."""
    row, values, dxs = call.row, [], []
    for form in filter(None, (row.op, row.view)):
        if call.varied:  # the forward graph gives the values too, so they are compiled only once

            def forward(*inputs, form=form):
                return call.build(form, inputs)

            outputs, own = gradients(forward, tensors, call.dys, call.varied)
            values += outputs
            dxs += own
        else:
            values += call.build(form, tensors)
    if row.in_place and values[0].shape == tensors[0].shape:
        values += [*call.build(row.in_place, tensors), tensors[0]]
    return values, dxs


def check_values(call, actual):
    row, expected = call.row, call.expected
    dtypes = row.result_dtype if isinstance(row.result_dtype, tuple) else [row.result_dtype]
    assert actual and len(actual) % len(expected) == 0, call.label
    assert len(actual) == len(expected) or row.view or row.in_place, call.label
    for index, array in enumerate(actual):
        assert array.dtype == (dtypes[index % len(dtypes)] or call.dtype), call.label
        assert_close(call, array, expected[index % len(expected)], "value")


def check_gradients(call, actual):
    forms = 2 if call.row.view else 1
    expected = call.expected_gradients() if call.varied else []
    for array, index, wanted in zip(actual, call.varied * forms, expected * forms, strict=True):
        assert array.dtype == call.arrays[index].dtype, call.label
        assert_close(call, array, wanted, f"gradient {index}")


def marks_of(row):
    """XLA's quicker code generator gets the least numbers of `float8_152` wrong."""
    return [pytest.mark.real_compiler] if "pow2scale" in row.op.__name__ else []


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        pytest.param(row, dtype, id=f"{row.op.__name__}-{dtype}", marks=marks_of(row))
        for row in ROWS
        for dtype in row.dtypes
        if dtype != "bfloat16"
    ],
)
@pytest.mark.filterwarnings("ignore:`increment` is -1.5")  # a row shows that it is truncated
def test_values_and_gradients_match_the_reference(row, dtype):
    if row.library == "torch":
        need_torch()
    rng = np.random.default_rng(0)
    check_calls([Call(row, case, dtype, rng) for case in row.cases])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.real_compiler
def test_the_first_case_of_each_row_matches_in_bfloat16(family):
    """It takes float16's paths, so time is saved with fewer cases and one program for a family."""
    rows = [row for row in FAMILIES[family] if "bfloat16" in row.dtypes]
    if any(row.library == "torch" for row in rows):
        need_torch()
    check_calls([Call(row, row.cases[0], "bfloat16", np.random.default_rng(0)) for row in rows])


def check_calls(calls):
    def build(*tensors):
        tensors = iter(tensors)
        return [build_call(call, [next(tensors) for _ in call.arrays]) for call in calls]

    results = run_many(build, *(array for call in calls for array in call.arrays))
    for call, (values, dxs) in zip(calls, results, strict=True):
        check_values(call, values)
        check_gradients(call, dxs)


def test_every_exported_op_has_a_row():
    covered = {form for row in ROWS for form in (row.op, row.in_place, row.view)}
    covered |= {inspect.unwrap(form) for form in covered if form}
    missing = [
        name
        for module in (ops, ops.var_updates)
        for name in set(module.__all__) - STRUCTURAL
        if inspect.isfunction(op := getattr(module, name)) and op not in covered
    ]
    assert not missing
