from unittest import mock

import jax
import numpy as np
import pytest

import xljax
from helpers import compile_program, equations, floats
from xljax import ops
from xljax.tracing import outlining

pytestmark = pytest.mark.skipif(not hasattr(jax, "Inline"), reason="needs JAX 0.11")


@pytest.mark.usefixtures("each_layout")
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("calls", "outlined"), [(2, 0), (8, 9)])
def test_a_big_program_keeps_as_calls_the_reused_graphs_that_update_nothing(
    monkeypatch, replicas, calls, outlined
):
    monkeypatch.setattr(outlining, "BIG_PROGRAM", 100)

    def build(x):
        buffer = xljax.remote_buffer(x.shape, x.dtype)

        def layer(x):
            for _ in range(10):
                x = ops.sin(x)
            return x, ops.collectives.replicated_all_reduce(x)

        def storing(x):
            own, reduced = ops.call(inner, x)
            ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + own)
            return reduced

        inner = xljax.gir().create_graph(layer, x)
        outer = xljax.gir().create_graph(storing, x)
        ops.call(inner, x)
        for _ in range(calls):
            (x,) = ops.call(outer, x)
        return ops.remote_load(buffer, 0)

    x = floats(replicas, 3)
    session, feed, output = compile_program(build, x if replicas > 1 else x[0], replicas=replicas)
    jits = [e for e in equations(session.ir.to_jaxpr()) if e.primitive.name == "jit"]
    assert sum(map(outlining.is_outlined, jits)) == outlined
    total = np.zeros_like(x)
    for _ in range(calls):
        for _ in range(10):
            x = np.sin(x)
        total, x = total + x, np.broadcast_to(x.sum(0), x.shape)
    with session:
        np.testing.assert_allclose(session.run(feed)[output], total.squeeze(), rtol=1e-4)


def test_a_graph_with_a_watched_tensor_stays_a_call(ir, monkeypatch):
    monkeypatch.setattr(outlining, "BIG_PROGRAM", 10)
    monkeypatch.setattr(outlining, "_SMALLEST_OUTLINED", 1)
    monkeypatch.setattr(outlining, "jit", jit := mock.Mock(wraps=outlining.jit))
    x = xljax.variable(0.0)
    graph = ir.create_graph(lambda h: h + 1.0, x)
    for _ in range(5):
        (x,) = ops.call(graph, x)
    with xljax.Session(ir, watch=["h"]) as session:
        session.run()
    assert session.watched["h"].tolist() == [0, 1, 2, 3, 4]
    assert jit.call_args.kwargs == {"outlined": True}
