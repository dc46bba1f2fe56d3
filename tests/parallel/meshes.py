"""Random meshes and specs, and the comparison of a program with its partitioned self."""

import math
from collections import Counter

import numpy as np
from jax.sharding import PartitionSpec as P

import xljax
from xljax import parallel

MESHES = [{"a": 2}, {"a": 2}, {"a": 3}, {"a": 2, "b": 2}, {"a": 2, "b": 3}]


def random_spec(random, shape, mesh):
    """Split along most axes of the mesh, wherever they fit."""
    dims = [[] for _ in shape]
    for name in random.sample(list(mesh), len(mesh)):
        fitting = [
            names
            for names, size in zip(dims, shape)
            if size % math.prod(mesh[n] for n in [*names, name]) == 0
        ]
        if fitting and random.random() < 0.8:
            random.choice(fitting).append(name)
    return P(*(tuple(names) or None for names in dims))


def outcomes(ir, original, feed, runs):
    """Return the outputs of some runs, and then the variables."""
    with xljax.Session(ir, "ipu_model") as session:
        results = [session.run(feed) for _ in range(runs)]
        weights = session.get_tensors_data(original.main_graph.variables)
        return [*results, {v: array.copy() for v, array in weights.items()}]


def check_partition(ir, mesh, specs, feed=None, runs=1, tolerance=1e-5):
    """Check that the partitioned program gives the original's results, and return it."""
    wide = parallel.partition(ir, mesh, specs)
    for actual, expected in zip(outcomes(wide, ir, feed, runs), outcomes(ir, ir, feed, runs)):
        assert actual.keys() == expected.keys()
        for key, array in expected.items():
            assert (actual[key].shape, actual[key].dtype) == (array.shape, array.dtype), key
            if key.dtype.is_float8 or not key.dtype.is_floating_point:
                np.testing.assert_array_equal(actual[key], array, repr(key))
            else:
                pair = np.float64(actual[key]), np.float64(array)
                np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=repr(key))
    return wide


def exchanged(ir):
    """Return the bytes of each kind of collective in one run."""
    totals = Counter()
    for row in xljax.report.estimate(ir).traffic:
        if row.kind == "collective":
            totals[row.name.removeprefix("replicated_")] += row.bytes
    return totals
