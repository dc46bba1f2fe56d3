import sys

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

import xljax
from helpers import equations, store
from xljax import ops, transforms
from xljax.ir.schedule import schedule


def annotated_program():
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        w = xljax.variable([1.0, 2.0])
        x = ops.host_load(xljax.h2d_stream((2,), xljax.float32, "features"))
        with xljax.ipu(1), xljax.name_scope("head"):
            y = ops.tanh(x.copy_to_ipu(1))
            w += ops.collectives.replicated_all_reduce(y)
            ops.remote_store(xljax.remote_buffer((2,), xljax.float32), 0, y)
            store(w, "weights")
    return ir


def test_the_jaxpr_shows_streams_buffers_and_ipus_and_has_no_callbacks():
    jaxpr = annotated_program().to_jaxpr()
    text = " ".join(str(jaxpr).split())
    for expected in (
        "host_load[ipu=0 stream=features tile_set=compute]",
        "ipu_copy[ipu=1 source=0]",
        "remote_store[buffer=1 ipu=1 tile_set=compute]",
        "stream=head/weights",
        "replicated_all_reduce[",
    ):
        assert expected in text
    assert "callback" not in text
    assert "ipu1/head" in jaxpr.pretty_print(name_stack=True)


def test_the_jaxpr_is_a_pure_function_from_state_and_inputs_to_state_and_outputs():
    function = jaxpr_as_fun(annotated_program().to_jaxpr())
    w, x = np.float32([[1, 2], [1, 2]]), np.float32([[[0, 1]], [[2, 3]]])
    devices = xljax.device.replicas.cpu_devices(2)
    new_w, buffer, stored = jax.pmap(function, "replica", devices=devices)(w, np.zeros_like(x), x)
    np.testing.assert_allclose(new_w, w + np.tanh(x).sum(0), rtol=1e-6)
    np.testing.assert_allclose(buffer, np.tanh(x), rtol=1e-6)
    np.testing.assert_array_equal(np.asarray(stored)[:, 0], new_w)


def test_a_session_runs_that_very_jaxpr():
    ir = annotated_program()
    phase = xljax.Session(ir, "ipu_model")._engine.executable.phases[xljax.ExecutionContext.Normal]
    assert str(phase.program.jaxpr) == str(ir.to_jaxpr())


def test_a_loop_carries_only_the_state_that_it_changes(ir):
    def body(x: xljax.TensorByRef, scale):
        x += scale

    x, scale, _ = (xljax.variable(np.ones(size, np.float32)) for size in (5, 1, 7))
    store(xljax.constant(1))
    ops.repeat(ir.create_graph(body, x, scale), 3, x, scale)
    jaxpr = ir.to_jaxpr()
    (loop,) = [equation for equation in equations(jaxpr) if equation.primitive.name == "scan"]
    assert [variable.aval.shape for variable in loop.outvars] == [(5,)]
    assert [aval.shape for aval in jaxpr.in_avals] == [(5,), (1,)]


def test_a_chain_of_20000_ops_builds_differentiates_and_schedules(ir):
    assert sys.getrecursionlimit() < 20_000

    def chain(x):
        for _ in range(20_000):
            x = ops.tanh(x)
        return x

    forward = ir.create_graph(chain, xljax.TensorSpec((2,), xljax.float32))
    site = ops.call_with_info(forward, np.ones(2))
    info = transforms.autodiff(forward)
    ops.call(info.graph, np.ones(2), inputs_dict=info.inputs_dict(site))
    assert schedule(forward) == list(forward.ops)
    assert len(schedule(info.graph)) == 20_001
    assert len(transforms.recompute(info).inputs) == 2
    assert forward in xljax.analysis.checks.validation.validate(ir)


def test_long_chains_of_views_and_writes_trace(ir):
    w = view = xljax.variable([1.0])
    for _ in range(2000):
        view = view.detach_()
    one = xljax.constant(1.0)
    for _ in range(2000):
        w = ops.add_(w, one)
    ir.options.check_inplace_ambiguity = False
    ops.add_(view, one)
    assert [equation.primitive.name for equation in ir.to_jaxpr().eqns].count("add") == 2001
