from collections.abc import Iterable

import numpy as np
import pytest

import xljax
from helpers import floats, on_purpose, op_names, run
from xljax import ops


@on_purpose
def test_a_tensor_is_an_object_and_not_an_array(ir):
    w = xljax.variable([[1, 2, 3]], name="w")
    assert repr(w) == "Variable[w popxl.dtypes.int32 (1, 3)]"
    assert (len(w), w.rank, w.nelms, w.strides(), w.strides((2, 3, 4))) == (
        1,
        2,
        3,
        (12, 4),
        (48, 16, 4),
    )
    assert (w == w, w == xljax.variable([[1, 2, 3]]), w == 1) == (True, False, False)
    assert not isinstance(w, Iterable)
    for misuse in (list, np.asarray, abs, lambda t: 1 in t, lambda t: t < 1, lambda t: t // 1):
        with pytest.raises(TypeError):
            misuse(w)
    with pytest.raises(ValueError, match="no length"):
        len(xljax.constant(1))
    assert not ir.main_graph.ops


def test_operators_compute_what_numpy_does():
    a, b, m = np.abs(floats(2, 2)) + 1, floats(2, 2, seed=1), floats(2, 2, seed=2)

    def expressions(a, b):
        return [
            a + b,
            1 + a,
            a - b,
            2 - a,
            a * b,
            3 * a,
            b / a,
            2 / a,
            a**b,
            a**2,
            2**a,
            -a,
            a @ b,
            m @ a,
        ]

    for actual, expected in zip(run(expressions, a, b), expressions(a, b), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_remainders_follow_the_dividend_and_logic_treats_non_zero_as_true():
    results = run(lambda t: [t % 3, 7 % (t + 1), t & [0, 1, 1], 0 | t, ~t], np.int32([-7, 0, 5]))
    assert [r.tolist() for r in results] == [
        [-1, 0, 2],
        [1, 0, 1],
        [False, False, True],
        [True, False, True],
        [False, True, False],
    ]


def test_a_host_operand_takes_the_dtype_of_the_tensor(ir):
    with pytest.raises(ValueError, match="empty"):
        xljax.variable(1) + np.zeros(0)
    assert not ir.main_graph.constants
    assert (xljax.variable(1, xljax.float16) * np.float64(2)).dtype is xljax.float16


@on_purpose
def test_an_integer_times_a_half_is_zero():
    assert run(lambda t: t * 0.5, np.int32(8)) == 0


@on_purpose
def test_only_plus_equals_is_in_place(ir):
    w = same = other = xljax.variable(1.0)
    same += 1
    other -= 1
    assert same is w
    assert other is not w
    assert op_names(ir.main_graph) == ["add_", "sub"]


def test_subscripts_copy_what_numpy_selects():
    data = floats(4, 5, 2)
    keys = [1, -1, np.int64(2), (), (0, -2), slice(None), (slice(1, 3), 0), slice(None, None, -2)]
    keys += [
        (slice(9, None, -1), slice(3, 1)),
        (slice(-9, 9, 3), 4, 1),
        [3, 0],
        np.array([[1], [1]]),
    ]
    for key, actual in zip(keys, run(lambda t: [t[k] for k in keys], data), strict=True):
        np.testing.assert_array_equal(actual, data[key], str(key), strict=True)


def test_a_tensor_subscript_gathers_and_a_boolean_one_masks():
    data, mask = floats(3, 2), np.array([True, False])
    gathered, *masked = run(
        lambda t, i, m: [t[i], t[m], t[mask], t[[True, False]]], data, np.int32([2, 0]), mask
    )
    np.testing.assert_array_equal(gathered, data[[2, 0]])
    np.testing.assert_array_equal(masked, [data * mask] * 3)


@pytest.mark.parametrize(
    "key", [True, "a", 1.0, None, ..., (0, None), [0.5], np.float32(1), slice(0.5, 1)]
)
def test_other_subscripts_are_refused(ir, key):
    with pytest.raises(TypeError):
        xljax.variable(floats(2, 2))[key]


@pytest.mark.parametrize("key", [2, -3, (0, 0, 0), slice(None, None, 0)])
def test_a_subscript_out_of_range_is_refused(ir, key):
    with pytest.raises(ValueError, match="`w`"):
        xljax.variable(floats(2, 2), name="w")[key]


def test_the_diagonal_of_any_matrix():
    wide, tall = floats(2, 4), floats(5, 2)
    for actual, data in zip(run(lambda a, b: [a.diag(), b.diag()], wide, tall), (wide, tall)):
        np.testing.assert_array_equal(actual, np.diag(data))
    with pytest.raises(ValueError, match="rank 2"):
        run(lambda t: t.diag(), floats(2))


def test_data_is_copied_and_narrowed_unless_told_otherwise(ir):
    data = np.ones(2)
    tensors = [
        xljax.variable(data),
        xljax.variable(data, downcast=False),
        xljax.constant([1, 2]),
        xljax.constant(1, xljax.int64),
        xljax.constant(True),
    ]
    data[:] = 0
    assert [t.dtype.name for t in tensors] == ["float32", "float64", "int32", "int64", "bool"]
    ops.relu(tensors[0])
    assert xljax.Session(ir).get_tensor_data(tensors[1]).tolist() == [1, 1]


def test_float8_data_needs_floats_and_its_options_need_float8(ir):
    packed = xljax.variable([0.75], xljax.float8_143, log2_scale=1).host_data
    assert packed.view(np.uint8).tolist() == [68]
    assert xljax.variable(packed).dtype is xljax.float8_143
    for misuse in (lambda: xljax.constant(packed), lambda: xljax.variable([1], xljax.float8_152)):
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(RuntimeError):
        xljax.variable(1.0, log2_scale=1)


def test_negative_indices_in_a_list_or_array_count_from_the_end():
    x = np.arange(400, dtype=np.float32).reshape(200, 2)
    keys = [[0, -1], np.array([[-128], [3]], np.int8), np.array(-2)]
    results = run(lambda t: [t[key] for key in keys], x)
    for key, result in zip(keys, results):
        np.testing.assert_array_equal(result, x[key])
