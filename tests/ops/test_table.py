"""Each row of the op table: values and gradients against the reference, in each dtype."""

import inspect

import jax
import numpy as np
import pytest

import xljax
from helpers import gradients, need_torch, run, torch
from op_table import ROWS
from op_table.rows import Data
from xljax import ops

TOLERANCE = {"float32": 2e-5, "float16": 4e-3}

# These compute nothing themselves. The tests of control flow and of exchanges cover them.
STRUCTURAL = {*ops.control_flow.__all__, *ops.exchange.__all__}


class Call:
    """One case of a row, with its data drawn."""

    def __init__(self, row, case, dtype, rng):
        self.row = row
        self.leaves, self.structure = jax.tree.flatten(case)
        self.data = [leaf for leaf in self.leaves if isinstance(leaf, Data)]
        self.arrays = [data.make(rng, dtype) for data in self.data]
        self.varied = [i for i, data in enumerate(self.data) if data.differentiable]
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
        return [
            a.astype({"f": np.float64, "b": bool}.get(a.dtype.kind, np.int64)) for a in self.arrays
        ]

    def expected(self):
        convert = torch.from_numpy if self.row.library == "torch" else np.asarray
        with np.errstate(all="ignore"):
            return [
                np.asarray(y) for y in self.apply(self.row.reference, map(convert, self.widened()))
            ]

    def expected_gradients(self, dys):
        """Differentiate the sum of `y * dy` over the floating-point outputs."""
        arrays = self.widened()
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


def calls_of(row, dtype):
    if row.library == "torch":
        need_torch()
    rng = np.random.default_rng(0)
    return [Call(row, case, dtype, rng) for case in row.cases]


def run_all(calls, build):
    """Run `build(call, tensors)` for all calls in one program. Return a list of arrays for each."""
    counts = []

    def program(*tensors):
        tensors = iter(tensors)
        results = [list(build(call, [next(tensors) for _ in call.arrays])) for call in calls]
        counts.extend(map(len, results))
        return [t for own in results for t in own]

    arrays = iter(run(program, *(array for call in calls for array in call.arrays)))
    return [[next(arrays) for _ in range(count)] for count in counts]


def assert_close(call, dtype, actual, expected):
    assert actual.shape == expected.shape, call.label
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype), call.label)
        return
    tolerance = (TOLERANCE | call.row.tolerance).get(dtype, TOLERANCE["float32"])
    with np.errstate(over="ignore"):
        rounded = expected.astype(actual.dtype).astype(np.float64)
    np.testing.assert_allclose(actual, rounded, tolerance, tolerance, err_msg=call.label)


def each(rows, only=None):
    pairs = [(row, dtype) for row in rows for dtype in row.dtypes if only is None or dtype in only]
    ids = [f"{row.op.__name__}-{dtype}" for row, dtype in pairs]
    return pytest.mark.parametrize(("row", "dtype"), pairs, ids=ids)


@each(ROWS)
def test_values_match_the_reference(row, dtype):
    def build(call, tensors):
        results = call.build(row.op, tensors)
        if row.view:
            results += call.build(row.view, tensors)
        if row.in_place and results[0].shape == tensors[0].shape:
            results += [*call.build(row.in_place, tensors), tensors[0]]
        return results

    calls = calls_of(row, dtype)
    for call, actual in zip(calls, run_all(calls, build)):
        expected = call.expected()
        dtypes = row.result_dtype if isinstance(row.result_dtype, tuple) else [row.result_dtype]
        assert len(actual) % len(expected) == 0, call.label
        assert len(actual) == len(expected) or row.view or row.in_place, call.label
        for index, array in enumerate(actual):
            assert array.dtype == (dtypes[index % len(dtypes)] or dtype), call.label
            assert_close(call, dtype, array, expected[index % len(expected)])


@each([row for row in ROWS if row.gradient], only=TOLERANCE)
def test_gradients_match_the_reference(row, dtype):
    calls = [call for call in calls_of(row, dtype) if call.varied]
    rng = np.random.default_rng(1)
    # Multiples of 1/8 are exact in every floating-point type.
    dys = {
        call: [
            np.asarray(rng.integers(-8, 9, y.shape) / 8 * (y.dtype.kind == "f"))
            for y in call.expected()
        ]
        for call in calls
    }

    def build(call, tensors):
        for form in filter(None, (row.op, row.view)):

            def forward(*inputs, form=form):
                return call.build(form, inputs)

            yield from gradients(forward, tensors, dys[call], call.varied)[1]

    for call, actual in zip(calls, run_all(calls, build)):
        expected = call.expected_gradients(dys[call])
        for index, array in enumerate(actual):
            assert array.dtype == call.arrays[call.varied[index % len(expected)]].dtype, call.label
            assert_close(call, dtype, array, expected[index % len(expected)])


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
