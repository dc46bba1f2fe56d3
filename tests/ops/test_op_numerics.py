"""What the op table does not show: the corners of gradients, dtypes and NaN."""

import jax
import numpy as np
import pytest

import xljax
from helpers import floats, gradients, run, run_gradients
from xljax import ops
from xljax.errors import ProgramError

pytestmark = pytest.mark.real_compiler


def gradients_of(cases):
    """Return the gradient of each `(function, array)`, from one program."""
    functions, arrays = zip(*cases)
    results = run(lambda *ts: [gradients(f, [t])[1][0] for f, t in zip(functions, ts)], *arrays)
    return [result.tolist() for result in results]


def test_ties_each_get_the_full_gradient():
    t = np.float32([1, 3, 3, 1])
    assert gradients_of([(ops.max, t), (ops.min, t)]) == [[0, 1, 1, 0], [1, 0, 0, 1]]
    both = run_gradients(lambda a, b: ops.maximum(a, b) + ops.minimum(a, b), t, t)
    np.testing.assert_array_equal(both, np.full((2, 4), 2))


def test_one_element_gets_the_gradient_of_a_median():
    assert gradients_of([(ops.median, np.float32([5, 2, 2, 1]))]) == [[0, 1, 0, 0]]


def test_clip_has_no_gradient_on_its_bounds():
    t = np.float16([-1, 0.1, 0.5, 1, 2])
    assert gradients_of([(lambda t: ops.clip(t, 0.1, 1), t)]) == [[0, 0, 1, 0, 0]]


def test_detach_stops_the_gradient():
    t = np.float32([2, 3])
    cases = [(lambda t: t * t.detach(), t), (lambda t: t * t.detach_(), t)]
    assert gradients_of(cases) == [[2, 3], [2, 3]]


def test_integers_are_differentiated_by_the_same_formulas():
    expected = {
        (lambda t: t * t - t): [3, -7, 9],
        (lambda t: t**3): [12, 27, 75],
        (lambda t: 60 / t): [-15, -6, -2],
        (lambda t: ops.mean(t) * 7): [2, 2, 2],
        (lambda t: ops.scaled_add(t, t, 2, 3)): [5, 5, 5],
        (lambda t: ops.pad(t, 1, value=4)): [1, 1, 1],
        (lambda t: ops.pad(t, (2, 0), "edge")): [3, 1, 1],
        (lambda t: ops.subsample(t, 2)): [1, 0, 1],
        (lambda t: t[::-2]): [1, 0, 1],
        (lambda t: ops.topk(t, 1, 0, False, True)[0]): [0, 1, 0],
        ops.abs: [1, -1, 1],
        ops.sum: [1, 1, 1],
        ops.prod: [-15, 10, -6],
        ops.sumsquare: [4, -6, 10],
        ops.cumsum: [3, 2, 1],
        ops.median: [1, 0, 0],
    }
    cases = [(f, np.array([2, -3, 5], dtype)) for dtype in ("int32", "int8") for f in expected]
    assert gradients_of(cases) == list(expected.values()) * 2


def test_a_cast_from_integers_passes_no_gradient():
    with pytest.raises(ProgramError, match="No gradient reaches"):
        run_gradients(lambda t: ops.cast(t, xljax.float32), np.int32([1]))


def test_a_cast_rounds_even_if_it_is_undone():
    t = floats(8)
    there_and_back = run(lambda t: ops.cast(ops.cast(t, xljax.float16), xljax.float32), t)
    np.testing.assert_array_equal(there_and_back, t.astype(np.float16))


@pytest.mark.parametrize("length", [9, 8192])
def test_reductions_do_not_skip_nan(length):
    def build(t):
        together = xljax.constant([0] * length)
        return [
            *(op(t, 1) for op in (ops.max, ops.min, ops.median, ops.logsumexp)),
            *(op(t, 1)[:, 0] for op in (ops.softmax, ops.log_softmax)),
            *(ops.scatter_reduce(t, together, how, None, 1, 1)[:, 0] for how in ("max", "min")),
            *(ops.sum(op(t), 1) for op in (ops.relu, lambda t: ops.clip(t, 0))),
            *(ops.sum(op(t, t[1]), 1) for op in (ops.maximum, ops.minimum)),
            *(ops.sum(op(t[1], t), 1) for op in (ops.maximum, ops.minimum)),
            ops.stack([ops.nll_loss(ops.unsqueeze(t[row], 1), together) for row in (0, 1)]),
            ops.argmax(t, 1),
            ops.argmin(t, 1),
        ]

    t = np.ones((2, length), np.float32)
    t[0, 3:6] = 2, 0, np.nan
    *values, argmax, argmin = run(build, t)
    np.testing.assert_array_equal(np.isnan(values), [[True, False]] * len(values))
    np.testing.assert_array_equal([argmax, argmin], [t.argmax(1), t.argmin(1)])


def test_booleans_compute_as_in_c():
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    results = run(lambda a, b: [a + b, a - b, a * b, ops.maximum(a, b), ops.clip(a)], a, b)
    np.testing.assert_array_equal(results, [a | b, a ^ b, a & b, a | b, a])


def test_large_unsigned_numbers_compare_with_narrower_types_as_in_numpy():
    large = np.uint32([3_000_000_000, 1, 0])
    others = [np.ones(3, dtype) for dtype in (np.uint8, np.uint16, bool, np.float16)]
    pairs = {ops.greater: np.greater, ops.less: np.less, ops.equal: np.equal}
    results = run(lambda x, *ys: [f(x, y) for f in pairs for y in ys], large, *others)
    np.testing.assert_array_equal(results, [f(large, y) for f in pairs.values() for y in others])


def test_whole_factors_scale_integers_exactly_and_wrap_around():
    def build(unsigned, small, one):
        return [
            ops.scaled_add(unsigned, unsigned, 3, -1),
            ops.scaled_add(small, small, 128, 0),
            ops.scaled_add(one, one, 2**24 + 1, 2**32 + 2),
            ops.var_updates.accumulate_(unsigned, unsigned, -1),
        ]

    assert run(build, np.uint32(10), np.int8(-1), np.int32(1)) == [20, -128, 2**24 + 3, 0]


def test_complex_magnitudes_have_the_gradient_that_jax_gives_them():
    z = np.complex64([3 + 4j, -5 + 12j])
    expected = jax.grad(lambda z: abs(z).sum())(z)
    np.testing.assert_allclose(gradients_of([(ops.abs, z), (ops.l1, z)]), [expected] * 2, rtol=1e-6)


def test_norms_of_complex_numbers_take_their_magnitudes():
    z = np.complex64([3 + 4j, 12j])
    np.testing.assert_allclose(run(lambda z: [ops.l2(z), ops.lamb_square(z)], z), [13, 169], 1e-6)
    expected = [jax.grad(jax.numpy.linalg.norm)(z), 2 * z.conj()]
    np.testing.assert_allclose(gradients_of([(ops.l2, z), (ops.lamb_square, z)]), expected, 1e-6)


def test_a_scalar_has_nothing_to_pad_in_any_mode():
    assert run(lambda t: [ops.pad(t, 1), ops.pad(t, 1, "edge")], np.float32(2)) == [2, 2]


def test_the_mean_of_more_integers_than_their_type_can_count_truncates():
    assert run(ops.mean, np.int8([100] + [0] * 299)) == 0


def test_float16_accumulates_in_float32():
    def build(t):
        (dx,) = gradients(lambda one: ops.broadcast_to(one, t.shape), [t[:1]])[1]
        small = t / 20000
        return ops.mean(t), ops.l2(t), ops.logsum(t), ops.sum(small), ops.cumsum(small)[-1], dx[0]

    results = run(build, np.full(4096, 300, np.float16))
    expected = [300, 300 * 64, np.log(300 * 4096), 61.44, 61.44, 4096]
    np.testing.assert_allclose(results, expected, 2e-3)


def test_float16_divides_by_constants_whose_reciprocal_overflows():
    t, divisor = np.float16([1e-3]), np.float16(1e-6)
    np.testing.assert_allclose(run(lambda t: t / divisor, t), t / divisor, 1e-3)


def test_float64_keeps_its_precision():
    references = {
        ops.exp: np.exp,
        ops.log2: np.log2,
        ops.sqrt: np.sqrt,
        ops.cumsum: np.cumsum,
        ops.mean: np.mean,
        ops.median: np.median,
        ops.l2: np.linalg.norm,
        ops.logsumexp: np.logaddexp.reduce,
        ops.swish: lambda t: t / (1 + np.exp(-t)),
        (lambda t: ops.clip(t, 0.2)): lambda t: t.clip(0.2),
        (lambda t: ops.increment_mod(t, 0.1, 0.7)): lambda t: np.fmod(t + 0.1, 0.7),
        (lambda t: ops.scaled_add(t, t, 0.1, 0.3)): lambda t: 0.4 * t,
    }
    t = np.array([0.1, 1 / 3, 2.7])
    results = run(lambda: [op(xljax.variable(t, xljax.float64)) for op in references])
    for actual, reference in zip(results, references.values(), strict=True):
        np.testing.assert_allclose(actual, reference(t), 1e-13)
