"""Gathers, scatters and windows, beyond their rows in the op table."""

import numpy as np
import pytest

import xljax
from helpers import gradients, run, run_gradients
from op_checks import (
    assert_adds_one_op,
    assert_builds_but_does_not_compile,
    assert_refused,
    compiled,
    gradient_of,
    integers,
    zeros,
)
from xljax import ops
from xljax.errors import ProgramError


def reduce(indices, reduction="sum", **options):
    return ops.scatter_reduce(
        zeros(3, 2), integers(*indices), reduction, **{"axis_size": 4} | options
    )


def update(t, index, t_update, form=ops.dynamic_update):
    return form(t, index, t_update, [0], [1], True)


@pytest.mark.parametrize(
    ("build", "kind", "class_name"),
    [
        (lambda t, i: ops.gather(t, i), "Gather", "GatherOp"),
        (lambda t, i: ops.groupedgather(t, i, 1, 2), "Gather", "GatherOp"),
        (lambda t, i: ops.tied_gather(t, i), "PopartTiedGather", "TiedGatherOp"),
        (lambda t, i: ops.scatter(t, i, t), "Scatter", "ScatterOp"),
        (lambda t, i: ops.scatter_reduce(t, i, "min", t), "ScatterReduce", "ScatterReduceOp"),
        (lambda t, i: ops.onehot(i, i, t, -1), "OneHot", "OnehotOp"),
        (
            lambda t, i: ops.dynamic_slice(t, i, [0], [1], True),
            "DynamicSlice",
            "dynamic.DynamicSliceOp",
        ),
        (lambda t, i: update(t, i, t), "DynamicUpdate", "dynamic.DynamicUpdateOp"),
        (
            lambda t, i: update(t, i, t, ops.dynamic_update_),
            "DynamicUpdateInplace",
            "dynamic.DynamicUpdateInplaceOp",
        ),
    ],
)
def test_each_function_adds_one_op_and_one_tensor(ir, build, kind, class_name):
    assert_adds_one_op(build, [zeros(1, 1), integers(1, 1)], kind, class_name)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (ops.gather, 1),
        (lambda t, i: ops.scatter(t, i, -t), 1),
        (lambda t, i: ops.scatter_reduce(t, i, "sum", -t), 1),
        (lambda t, i: ops.scatter_reduce(t, i, "max", -t), 4),
        (lambda t, i: ops.onehot(i, xljax.constant(3), t, 0), 1),
        (lambda t, i: ops.dynamic_slice(t, i, [0], [1], True), 1),
        (lambda t, i: update(t, i, -t), 1),
    ],
)
def test_gradients_save_only_the_indices_unless_they_compare_values(ir, function, count):
    saved, _ = gradient_of(function, zeros(2), integers(2), required=[0])
    assert len(saved) == count


@pytest.mark.parametrize(("reduction", "sign"), [("max", 1), ("min", -1)])
def test_every_tied_value_gets_the_full_gradient(reduction, sign):
    def function(data, initial):
        return ops.scatter_reduce(data, xljax.constant([0, 0, 0, 1, 5]), reduction, initial)

    data, initial = np.float32([2, 2, 1, 3, 0]), np.float32([2, 4, 0])
    d_data, d_initial = run_gradients(function, sign * data, sign * initial)
    np.testing.assert_array_equal(d_data, [1, 1, 0, 0, 0])
    np.testing.assert_array_equal(d_initial, [1, 1, 1])


def test_repeated_float16_indices_add_up_in_float32():
    indices, ones = np.zeros(5000, np.int32), np.ones(5000, np.float16)
    assert run(lambda x, i: ops.scatter_reduce(x, i, "sum", axis_size=1), ones, indices) == 5000
    assert run_gradients(ops.gather, ones[:1], indices, required=[0]) == [5000]

    def grouped(t, i):
        return ops.groupedgather(t, i, 1, 2)

    (dt,) = run_gradients(grouped, ones[:2, None], np.stack([indices] * 2), required=[0])
    np.testing.assert_array_equal(dt, [[5000], [5000]])


def test_integer_tensors_get_gradients():
    def function(t):
        i, one = xljax.constant([1, 1, 0]), xljax.constant(1)
        return (
            ops.gather(t, i),
            ops.scatter_reduce(t, i, "sum", axis_size=1),
            update(t, one, ops.dynamic_slice(t, one + 1, [0], [1], True)),
        )

    expected = np.sum([[1, 2, 0], [0, 0, 1], [1, 0, 2]], axis=0)
    np.testing.assert_array_equal(run_gradients(function, np.int32([5, 6, 7])), [expected])


@pytest.mark.parametrize("dtype", [xljax.float8_143, xljax.float8_152, xljax.bool, xljax.float64])
@pytest.mark.real_compiler
def test_moving_ops_keep_the_bits_of_any_dtype(dtype):
    data = xljax.ir.host.data.to_numpy([0.1, 0.0, 3.0], dtype)

    def build():
        t, i = xljax.variable(data, dtype), xljax.constant([2, -1, 0])
        first = ops.dynamic_slice(t, i[2], [0], [1], True)
        return ops.gather(t, i), ops.scatter(t, i, t), update(t, i[0], first)

    expected = data[[2, 1, 0]], data[[2, 1, 0]], data[[0, 1, 0]]
    assert [a.tobytes() for a in run(build)] == [a.tobytes() for a in expected]


def test_a_window_that_would_leave_the_tensor_is_moved_to_its_end():
    def build(t, index):
        return [ops.dynamic_slice(t, index[k], [0], [2], True) for k in range(2)]

    np.testing.assert_array_equal(run(build, np.arange(4.0), np.int32([3, -3])), [[2, 3]] * 2)


def test_a_constant_negative_start_moves_the_window_to_the_end_too():
    def window(t):
        return ops.dynamic_slice(t, xljax.constant([-1]), [0], [2], True)

    def build(t):
        return window(t), *gradients(window, [t])[1], update(t, xljax.constant([-1]), t[:1])

    results = run(build, np.float32([1, 2, 3]))
    assert [result.tolist() for result in results] == [[2, 3], [0, 1, 1], [1, 2, 1]]


@pytest.mark.real_compiler
def test_an_update_in_place_does_not_copy_its_target():
    function = compiled(
        lambda: update(zeros(512, 512), integers(), zeros(512), ops.dynamic_update_)
    )
    assert function.memory_analysis().temp_size_in_bytes < 512 * 512


def test_an_update_needs_ordering_for_what_it_reads_only_if_it_is_not_in_place():
    def build(form):
        row = zeros(2)
        update(zeros(2, 2), integers(), row, form)
        ops.add_(row, zeros(2))

    compiled(lambda: build(ops.dynamic_update_))
    assert_builds_but_does_not_compile("Inplacing ambiguity", lambda: build(ops.dynamic_update))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ops.gather(zeros(2), [0]), TypeError, "`indices`"),
        (lambda: ops.gather(zeros(2), integers(), 1), ProgramError, "Axis 1"),
        (
            lambda: ops.groupedgather(zeros(2, 2), integers(2), 0, 2),
            ProgramError,
            "holds the groups",
        ),
        (lambda: ops.scatter(zeros(2), integers(2), 0), TypeError, "`values`"),
        (lambda: reduce([3], "mul"), ValueError, "'sum', 'min', 'max', 'none'"),
        (lambda: reduce([3], axis_size=None), ValueError, "`initial_values` or `axis_size`"),
        (lambda: reduce([3], axis_size=-1), ProgramError, "negative"),
        (lambda: reduce([3], axis=2), ProgramError, "Axis 2"),
        (lambda: reduce([2, 2]), ProgramError, "a vector along"),
        (lambda: reduce([4]), ProgramError, "a vector along"),
        (lambda: reduce([3, 1, 1]), ProgramError, "a vector along"),
        (lambda: reduce([3], enable_index_broadcast=False), ProgramError, "rank of `data`"),
        (lambda: reduce([3, 3], enable_index_broadcast=False), ProgramError, "no larger"),
        (lambda: ops.onehot(integers(2), integers(2), zeros(2), 0), ProgramError, "one element"),
        (lambda: ops.gather(zeros(2), integers(), 0.0), TypeError, "must be an integer"),
        (lambda: ops.onehot(integers(2), integers(), zeros(2), 2), ProgramError, "Axis 2"),
        (lambda: ops.dynamic_slice(zeros(2), integers(), [1], [1], True), ProgramError, "Axis 1"),
        (
            lambda: ops.dynamic_slice(zeros(2), integers(), [0], [1, 1], True),
            ProgramError,
            "axis each",
        ),
    ],
)
def test_bad_arguments_are_refused_and_add_nothing(ir, build, error, message):
    assert_refused(error, message, build)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.gather(zeros(2), zeros()), "must be integers"),
        (lambda: ops.groupedgather(zeros(2, 2), integers(2), 1, 3), "`group_size`, 3"),
        (lambda: ops.scatter(zeros(2, 2), integers(2), zeros(2)), "must fit in the output"),
        (lambda: ops.scatter(zeros(2, 2), integers(1, 3), zeros(1, 3)), "must fit in the output"),
        (lambda: ops.scatter(zeros(2), integers(2), zeros(1)), "fit in it"),
        (lambda: ops.scatter(zeros(2), integers(2), integers(2)), "dtype of `t`"),
        (lambda: reduce([3], initial_values=zeros(4, 1)), "must fit in the output"),
        (
            lambda: ops.grouped_scatter_reduce(zeros(2, 3), integers(2, 3), "sum", None, 0, 2, 2),
            "holds the groups",
        ),
        (lambda: ops.onehot(integers(2), xljax.constant(2), zeros(3), 0), "two elements"),
        (lambda: ops.dynamic_slice(zeros(2), integers(), [0], [3], True), "does not fit"),
        (lambda: ops.dynamic_slice(zeros(2), integers(2), [0], [1], True), "one element for each"),
        (lambda: update(zeros(3, 2), integers(), zeros(2, 2)), "`t_update` must have"),
        (lambda: update(zeros(3, 2), integers(), integers(1, 2)), "`t_update` must have"),
    ],
)
def test_operands_that_do_not_fit_build_but_do_not_compile(build, message):
    assert_builds_but_does_not_compile(message, build)


def test_onehot_needs_a_number_of_classes_that_is_known(ir):
    assert_refused(ProgramError, "a constant", ops.onehot, integers(2), -integers(), zeros(2), 0)
