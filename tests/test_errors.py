"""A mistake gets a message that names the user's tensor and line, and a short traceback."""

import numpy as np
import pytest

import xljax
from helpers import store
from xljax import ops
from xljax.errors import ProgramError


def on_ipu_1():
    with xljax.ipu(1):
        return ops.init((2, 3), xljax.float32)


MISTAKES = {
    "shape": (ProgramError, lambda h: h @ h),
    "broadcast": (ProgramError, lambda h: h + np.ones(2)),
    "dtype": (ProgramError, lambda h: h * xljax.constant(1)),
    "graph": (ValueError, lambda h: xljax.gir().create_graph(lambda: -h)),
    "ipu": (ValueError, lambda h: h - on_ipu_1()),
    "stream": (ValueError, lambda h: ops.host_store(xljax.d2h_stream((2,), h.dtype), h)),
    "buffer": (ValueError, lambda h: ops.remote_store(xljax.remote_buffer((), h.dtype), 0, h)),
    "call": (ProgramError, lambda h: ops.call(xljax.gir().create_graph(ops.relu, h.T), h)),
    "reshape": (ProgramError, lambda h: h.reshape((4,))),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_building(ir, name):
    kind, mistake = MISTAKES[name]
    h = ops.init((2, 3), xljax.float32, "hidden")
    with pytest.raises(kind) as error:
        mistake(h)
    assert f"`hidden` (float32[2, 3], {h.source})" in str(error.value)
    assert f"test_errors.py:{mistake.__code__.co_firstlineno}" in str(error.value)
    assert len(error.traceback) <= 10


def test_a_failure_while_tracing_names_the_op_and_hides_jaxs_frames(ir):
    flag = ops.init((2,), xljax.bool, "flag")
    graph = ir.create_graph(lambda flag: -flag, flag)
    ops.repeat(graph, 2, flag)
    with pytest.raises(
        ProgramError, match=r"`negate` \(test_errors.py:\d+\), with t `flag`"
    ) as error:
        xljax.Session(ir)
    assert len(error.traceback) <= 10


def test_a_run_without_its_stream_names_it_and_leaves_the_weights(ir):
    stream = xljax.h2d_stream((), xljax.float32, "features")
    w = xljax.variable(1.0)
    store(ops.add_(w, ops.host_load(stream)))
    with xljax.Session(ir) as session:
        for feed in ({}, {stream: [1.0, 2.0]}, {stream: 1}):
            with pytest.raises(
                (ValueError, ProgramError), match=f"`features`.*{stream.tensor.source}"
            ):
                session.run(feed)
        assert session.get_tensor_data(w) == 1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda h, _: h * [1, 2],
        lambda h, _: np.ones((5, 5)) @ h,
        lambda h, _: h[[True, False]],
        lambda _, graph: ops.call(graph, 1.0, 2.0),
        lambda _, graph: ops.call(graph, np.ones((2, 3)), "a"),
        lambda _, graph: ops.repeat(graph, 2, 1.0, 2.0),
        lambda h, graph: ops.conditional(h, graph, graph, [1.0, h], [h]),
    ],
)
def test_a_mistake_leaves_no_constants_or_graphs_behind(ir, mistake):
    h = xljax.constant(np.ones((2, 3)))
    graph = ir.create_graph(lambda a, b: a + b, h, h)
    with pytest.raises((ProgramError, TypeError, ValueError)):
        mistake(h, graph)
    assert (ir.main_graph.tensors, ir.graphs) == ((h,), (ir.main_graph, graph))


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        (ValueError, lambda: xljax.h2d_stream((-1, 3), xljax.float32)),
        (TypeError, lambda: xljax.d2h_stream(3, xljax.float32)),
        (ValueError, lambda: xljax.remote_buffer((3,), "real")),
        (ValueError, lambda: xljax.graph_input((2,), xljax.float32, meta_shape=(-1,))),
        (ValueError, lambda: xljax.gir().create_graph(lambda: np.ones(()))),
        (TypeError, lambda: xljax.variable([1.0], replica_grouping=2)),
        (TypeError, lambda: ops.remote_code_load("graph", "executable")),
    ],
)
def test_a_bad_declaration_is_refused_on_its_line(ir, kind, mistake):
    with pytest.raises(kind, match=f"test_errors.py:{mistake.__code__.co_firstlineno}"):
        mistake()
    assert (ir.main_graph.tensors, ir.main_graph.ops) == ((), ())


def test_a_number_is_no_mode_of_a_sequence(ir):
    with pytest.raises(ValueError, match="not 1"), xljax.in_sequence(1):
        ops.init((), xljax.int32)


def test_a_program_that_is_all_on_a_negative_ipu_is_not_taken_for_an_empty_one():
    with xljax.Ir().main_graph as graph, xljax.ipu(-1):
        ops.relu(xljax.variable(1.0))
    with pytest.raises(xljax.errors.ProgramError, match="numbered from 0"):
        xljax.Session(graph.ir)
