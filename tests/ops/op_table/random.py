"""The references take their bits from JAX's own Threefry. test_random.py has the distributions."""

import math
from statistics import NormalDist

import numpy as np
from jax.extend.random import threefry_2x32

import xljax
from op_table.rows import FLOATS, Row, case, fixed, x
from xljax import ops

SEED = fixed([2**32 - 5, 7], "uint32")
SHAPES = [(4, 5), (), (0, 2)]


def threefry(seed, first_words, second_word):
    counters = np.uint32([first_words, [second_word] * len(first_words)])
    return np.asarray(threefry_2x32(seed.astype(np.uint32), counters))


def fractions(seed, shape):
    words = threefry(seed, range(math.prod(shape)), 0)[0]
    return (words.reshape(shape) // 2**9 + 0.5) / 2**23


def uniform(seed, shape, low=0, high=1, dtype=None):
    return low + (high - low) * fractions(seed, shape)


def normal(seed, shape, mean=0, std=1, dtype=None):
    return np.vectorize(NormalDist(mean, std).inv_cdf, [float])(fractions(seed, shape))


def shaped_dropout(t, seed, shape, ratio):
    return t * (fractions(seed, shape) >= ratio) / (1 - ratio or 1)


def dropout(t, seed, p):
    return shaped_dropout(t, seed, t.shape, p)


def child(seed, modifier):
    return threefry(seed, [modifier], 1).ravel()


def split(seed, n=2):
    return [child(seed, i) for i in range(n)]


def draws(op, reference, dtype):
    options = {"dtype": xljax.dtype.from_name(dtype)}
    cases = [case(SEED, shape, -2, 3, **options) for shape in SHAPES] + [case(SEED, [3], **options)]
    return Row(op, reference, cases, [dtype], "numpy", gradient=False)


ROWS = [
    *(draws(ops.random_uniform, uniform, dtype) for dtype in FLOATS),
    *(draws(ops.random_normal, normal, dtype) for dtype in FLOATS),
    Row(
        ops.dropout,
        dropout,
        [case(x(*shape), SEED, 0.4) for shape in SHAPES] + [case(x(3), SEED, p) for p in (0, 1)],
        library="numpy",
    ),
    Row(
        ops.shaped_dropout,
        shaped_dropout,
        [case(x(4, 5), SEED, shape, 0.5) for shape in ((4, 1), [5], ())],
        library="numpy",
    ),
    Row(ops.create_random_seed, child, [case(SEED, fixed(9, "uint32"))], ["uint32"], "numpy"),
    Row(ops.split_random_seed, split, [case(SEED), case(SEED, 3)], ["uint32"], "numpy"),
]
