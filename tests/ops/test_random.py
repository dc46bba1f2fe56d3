"""Random numbers, dropout and seeds."""

from statistics import NormalDist

import jax
import numpy as np
import pytest

import xljax
from helpers import compile_program, gradients, run
from op_checks import (
    assert_builds_but_does_not_compile,
    assert_refused,
    class_named,
    gradient_of,
    integers,
    zeros,
)
from xljax import ops
from xljax.errors import ProgramError

SEED = np.uint32([0, 1])
COUNT = 40_000
# A true sample's distribution function strays this far less than once in a thousand.
KOLMOGOROV_LIMIT = 1.95 / COUNT**0.5


def new_seed():
    return zeros(2, dtype=xljax.uint32)


def draw_all(seed):
    uniform = ops.random_uniform(seed, (64,))
    return (
        uniform,
        ops.random_normal(seed, (64,)),
        ops.dropout(uniform, seed, 0.5),
        ops.shaped_dropout(uniform.reshape((16, 4)), seed, (16, 1), 0.5),
        *ops.split_random_seed(seed),
    )


def assert_all_equal(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("dtype", [xljax.float16, xljax.float32, xljax.float64])
def test_numbers_have_their_distributions(dtype):
    def build(seed):
        return [op(seed, (COUNT,), -1, 3, dtype) for op in (ops.random_uniform, ops.random_normal)]

    uniform, normal = run(build, SEED)
    assert uniform.dtype == normal.dtype == dtype.as_numpy()
    assert -1 <= uniform.min() < uniform.max() <= 3
    for sample, cdf in ((uniform, lambda x: (x + 1) / 4), (normal, NormalDist(-1, 3).cdf)):
        shares = [cdf(x) for x in sorted(sample.tolist())]
        assert np.abs(shares - np.linspace(0, 1, COUNT)).max() < KOLMOGOROV_LIMIT


def test_float64_numbers_use_their_low_bits():
    numbers = run(lambda seed: ops.random_uniform(seed, (64,), dtype=xljax.float64), SEED)
    assert (numbers * 2**32 % 1 != 0).all()


def test_a_seed_gives_the_same_numbers_in_every_call_run_and_replica():
    session, feed, streams = compile_program(
        lambda seed: draw_all(seed) + draw_all(seed), np.stack([SEED] * 2), replicas=2
    )
    with session:
        first, second = (
            [out[s] for s in streams] for out in (session.run(feed), session.run(feed))
        )
    assert_all_equal(first, second)
    assert_all_equal(first[:6], first[6:])
    assert_all_equal(*zip(*first))


def test_numbers_do_not_depend_on_the_settings_of_jax():
    expected = run(draw_all, SEED)
    with jax.default_prng_impl("rbg"), jax.threefry_partitionable(False), jax.enable_x64(True):
        assert_all_equal(run(draw_all, SEED), expected)


def test_related_seeds_give_uncorrelated_numbers():
    def build(*seeds):
        return [ops.random_normal(s, (COUNT,)) for s in (*seeds, *ops.split_random_seed(seeds[0]))]

    samples = run(build, *np.uint32([[0, 0], [0, 1], [1, 0]]))
    samples.append(np.roll(samples[0], 1))
    assert np.abs(np.corrcoef(samples) - np.eye(6)).max() < 4 / COUNT**0.5


def test_neighbouring_seeds_share_no_word_of_their_children():
    seeds = np.uint32([[0, 0], [0, 1], [1, 0], [1, 1]])
    children = run(lambda *ss: [c for s in ss for c in ops.split_random_seed(s, 3)], *seeds)
    assert len(np.unique(children)) == 4 * 3 * 2


def test_dropout_zeroes_its_share_and_scales_the_rest():
    y = run(lambda t, seed: ops.dropout(t, seed, 0.2), np.ones(COUNT, np.float32), SEED)
    np.testing.assert_array_equal(np.unique(y), [0, 1.25])
    assert abs(np.mean(y == 0) - 0.2) < 4 * (0.2 * 0.8 / COUNT) ** 0.5


def test_dropout_clears_the_infinities_that_it_drops():
    y = run(lambda t, seed: ops.dropout(t, seed, 0.5), np.full(64, np.inf, np.float16), SEED)
    np.testing.assert_array_equal(np.unique(y), [0, np.inf])


@pytest.mark.parametrize(
    "function",
    [lambda t, seed: ops.dropout(t, seed, 0.5), lambda t, s: ops.shaped_dropout(t, s, [32], 0.5)],
)
def test_the_gradient_of_dropout_draws_the_same_mask_from_the_seed_alone(function):
    def build(*arguments):
        outputs, dxs = gradients(function, arguments, required=[0])
        return *outputs, *dxs

    y, dx = run(build, np.ones((2, 32), np.float32), SEED)
    np.testing.assert_array_equal(np.unique(y), [0, 2])
    np.testing.assert_array_equal(dx, y)
    with xljax.Ir().main_graph:
        assert gradient_of(function, zeros(2, 32), new_seed(), required=[0])[0] == [SEED.shape]


@pytest.mark.parametrize(
    ("build", "kinds", "added"),
    [
        (lambda seed: ops.random_uniform(seed, (2,), dtype=xljax.int32), ["RandomUniform"], 1),
        (lambda seed: ops.random_normal(seed, ()), ["RandomNormal"], 1),
        (lambda seed: ops.dropout(integers(2), seed, 7), ["Dropout"], 2),
        (lambda seed: ops.shaped_dropout(integers(2), seed, [1], 0.5), ["ShapedDropout"], 2),
        (lambda seed: ops.split_random_seed(seed, 3), ["ModifyRandomSeed"] * 3, 6),
    ],
)
def test_ops_and_tensors_are_counted_as_in_popxl(ir, build, kinds, added):
    graph = ir.main_graph
    build(new_seed())
    for op, kind in zip(graph.ops, kinds, strict=True):
        assert op.opType() == kind
        assert isinstance(op, class_named(f"{kind}Op"))
    assert len(graph.tensors) == 1 + added


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ops.split_random_seed(integers(2)), ValueError, "uint32"),
        (lambda: ops.split_random_seed(zeros(3, dtype="uint32")), ValueError, "shape"),
        (lambda: ops.split_random_seed(new_seed(), -1), ValueError, "-1 seeds"),
        (lambda: ops.create_random_seed(integers(2), integers()), ValueError, "uint32"),
        (lambda: ops.create_random_seed(new_seed(), integers()), ProgramError, "modifier"),
        (lambda: ops.create_random_seed(new_seed(), new_seed()), ProgramError, "modifier"),
        (lambda: ops.random_normal(new_seed(), (-1,)), ValueError, "negative"),
        (lambda: ops.dropout(zeros(2), 0, 0.5), TypeError, "`seed_tensor`"),
        (lambda: ops.shaped_dropout(zeros(2), new_seed(), [3], 0.5), ProgramError, "Broadcast"),
        (lambda: ops.shaped_dropout(zeros(1), new_seed(), [3], 0.5), ProgramError, "Broadcast"),
    ],
)
def test_bad_arguments_are_refused_and_add_nothing(ir, build, error, message):
    assert_refused(error, message, build)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.dropout(zeros(2), new_seed(), 1.5), "from 0 to 1"),
        (lambda: ops.dropout(integers(2), new_seed(), 0.5), "not int32"),
        (lambda: ops.random_uniform(new_seed(), (2,), dtype=xljax.int32), "not int32"),
        (lambda: ops.random_normal(zeros(2), (2,)), "`seed_tensor` must be"),
        (lambda: ops.random_normal(integers(3), (2,)), "`seed_tensor` must be"),
    ],
)
def test_what_cannot_be_drawn_builds_but_does_not_compile(build, message):
    assert_builds_but_does_not_compile(message, build)
