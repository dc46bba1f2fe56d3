"""Which remote offsets are left without a check."""

import pytest

import xljax
from helpers import run
from xljax import ops
from xljax.analysis import interpreter
from xljax.analysis.checks.validation import validate
from xljax.analysis.offsets import doubtful_offsets
from xljax.errors import RunError


def test_a_write_to_counters_that_a_call_has_joined_is_noticed():
    def build():
        def zeros():
            return ops.concat_([ops.init((1,), xljax.int32) for _ in range(2)])

        (pair,) = ops.call(xljax.gir().create_graph(zeros))
        ops.add_(pair, xljax.constant(100))
        return ops.remote_load(xljax.remote_buffer((), xljax.int32, 2), ops.slice_(pair, 0, 1))

    with pytest.raises(RunError, match="offset 100"):
        run(build)


@pytest.mark.parametrize(("depth", "is_doubtful"), [(5, False), (40, True)])
def test_calls_that_double_at_each_level_are_not_all_followed(ir, monkeypatch, depth, is_doubtful):
    monkeypatch.setattr(interpreter, "_BUDGET", 1000)
    zero = xljax.constant(0)
    graph = ir.create_graph(lambda n: n + 1, zero)
    for _ in range(depth):
        graph = ir.create_graph(lambda n, inner: ops.call(inner, *ops.call(inner, n)), zero, graph)
    ops.remote_load(xljax.remote_buffer((), xljax.int32, 33), *ops.call(graph, zero))
    assert bool(doubtful_offsets(validate(ir))) == is_doubtful
