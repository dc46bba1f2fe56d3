import numpy as np
import pytest

import xljax
from helpers import gradients, store
from programs import assert_same
from xljax import ops


def debug(build, data, replicas=1):
    """Run `build` on one loaded array with the switch on, and return its result."""
    ir, data = xljax.Ir(replication=replicas), np.asarray(data)
    with ir.main_graph, xljax.in_sequence():
        stream = xljax.h2d_stream(data.shape[replicas > 1 :], data.dtype, "x")
        result = store(build(ops.host_load(stream)))
    with xljax.Session(ir, "ipu_model", debug_nans=True) as session:
        return session.run({stream: data})[result]


def call(function, x):
    return ops.call(xljax.gir().create_graph(function, x), x)[0]


def test_the_first_op_is_named_with_its_line_and_replica(each_layout):
    def build(x):
        y = ops.log(x - 1.0)
        return ops.sqrt(-y) + 1.0

    line = build.__code__.co_firstlineno + 1
    message = rf"gave NaN. In `log` \(test_debug_nans.py:{line}\).* on replica 2"
    with pytest.raises(FloatingPointError, match=message):
        debug(build, np.float32([9, 1.5, 0, 1.5]), replicas=4)


def test_the_cause_is_named_rather_than_the_collective_that_spreads_it(each_layout):
    def build(x):
        total = xljax.gir().create_graph(ops.collectives.replicated_all_reduce, x)
        ops.call(total, x)
        return ops.call(total, ops.sqrt(x))[0]

    with pytest.raises(FloatingPointError, match="In `sqrt` .* on replica 1"):
        debug(build, np.float32([1, -1]), replicas=2)


def in_loop(x):
    return ops.repeat(xljax.gir().create_graph(ops.log, x), 4, x)[0]


@pytest.mark.parametrize(
    ("build", "data", "message"),
    [
        (in_loop, np.float32(3), "gave NaN. In `log` .* in the graph `log"),
        (lambda x: 1.0 / x, np.float32(0), "gave infinity. In `div`"),
        (lambda x: ops.mul_(x, x), np.float32(1e30), "gave infinity. In `mul_`"),
        (lambda x: ops.cast(x * x, xljax.float32), np.float16(300), "gave infinity. In `mul`"),
        (lambda x: gradients(ops.sqrt, [x])[1][0], np.float32(0), "gave infinity. In `sqrt_grad"),
        (lambda x: x + 1.0, np.float32("nan"), "gave NaN. In `host_load`"),
        (lambda x: x + xljax.variable(np.nan, name="w"), np.float32(1), "passed on a NaN.* `w`"),
        (lambda x: x * xljax.constant(np.inf), np.float32(0), "gave NaN. In `mul`"),
    ],
)
def test_each_source_of_a_value_that_is_not_finite_is_found(build, data, message):
    with pytest.raises(FloatingPointError, match=message):
        debug(build, data)


def test_a_mask_of_infinities_may_be_passed_on_and_parked():
    def build(x):
        buffer = xljax.remote_buffer((2,), xljax.float32)
        ops.remote_store(buffer, 0, call(lambda x: x + xljax.constant([0.0, -np.inf]), x))
        return ops.softmax(ops.remote_load(buffer, 0), 0)

    assert_same(debug(build, np.float32([1, 2])), np.float32([1, 0]))


def test_a_nan_that_an_op_ignores_does_not_excuse_an_infinity():
    def build(x):
        return xljax.custom_op(lambda x, v: v[0] / x)(x, xljax.variable([1, np.nan]))

    with pytest.raises(FloatingPointError, match="gave infinity. In `lambda`"):
        debug(build, np.float32([0, 1]))


def test_a_branch_that_is_not_taken_is_not_reported(each_layout):
    def build(x):
        log, negate = (xljax.gir().create_graph(f, x) for f in (ops.log, ops.negate))
        return ops.conditional(ops.greater(x, xljax.constant(0.0)), log, negate, [x], [x])[0]

    assert_same(debug(build, np.float32([1, -2]), replicas=2), np.float32([0, 2]))


def test_the_failed_run_is_undone_and_its_watched_values_remain(ir):
    with xljax.in_sequence():
        w = xljax.variable(2.0)
        lowered = ops.add_(w, xljax.constant(-1.0))
        ops.log(lowered)
    with xljax.Session(ir, watch=[lowered], debug_nans=True) as session:
        session.run()
        with pytest.raises(FloatingPointError):
            session.run()
        assert (session.watched[lowered], session.get_tensor_data(w)) == (0, 1)
