"""What popxl-addons does to train a model, done through the same private attributes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from popxl.context import _execution_context
from popxl.transforms.autodiff import ExpectedConnection, GradGraphInfo, autodiff

import popart
import popart._internal.ir as _ir
import popxl
from helpers import floats, run, store
from popxl import ops
from surgery import public

FWD, FWD_GRAD = _ir.ExpectedConnectionType.Fwd, _ir.ExpectedConnectionType.FwdGrad
XS, W, B = floats(3, 2, 4), floats(4, 4, seed=1), floats(4, seed=2)


def layer(x, w, b):
    return ops.tanh(x @ w + b)


def true_gradients():
    """Return the gradient of the sum of the outputs for each batch, and its mean for `W`, `B`."""
    dxs, dw, db = jax.grad(lambda *a: jnp.tanh(a[0] @ a[1] + a[2]).sum(), (0, 1, 2))(XS, W, B)
    return dxs, dw / len(XS), db / len(XS)


def assert_close(actual, expected):
    for values, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(values, wanted, rtol=1e-4, atol=1e-5)


def differentiated(graph):
    """Differentiate, and then apply the default patterns."""
    infos = autodiff(graph, return_all_grad_graphs=True)
    low_level = graph._ir._pb_ir
    low_level.setPatterns(_ir.patterns.Patterns(_ir.patterns.PatternsLevel.Default))
    low_level.applyPreAliasPatterns(infos[graph].graph._pb_graph)
    low_level.applyInplacePattern(infos[graph].graph._pb_graph)
    return infos[graph]


def accumulate(info, weights):
    """Replace the weights' gradients with inputs for a counter and for their running means."""
    low_level, indices = info.graph._pb_graph, [info.outputs.index(w) for w in weights]
    with info.graph, popxl.in_sequence():
        counter = popxl.graph_input((), popxl.float32, "counter", by_ref=True)
        for w, index in zip(weights, indices):
            mean = popxl.graph_input(**w.spec, name="mean", by_ref=True)
            ops.var_updates.accumulate_mean_(
                mean, public(low_level.getOutputTensor(index)), counter
            )
        counter += 1
    for index in indices:
        low_level.removeOutput(index)


def accumulators():
    return [popxl.variable(np.zeros(shape, np.float32)) for shape in ((), W.shape, B.shape)]


def hand_built(forward, graph, inputs, outputs):
    def connections(pairs):
        low_level = (_ir.ExpectedConnection(t.id, kind) for t, kind in pairs)
        return [ExpectedConnection._from_pb(forward._pb_graph, c)._pb_ec for c in low_level]

    low_level = _ir.BwdGraphInfo(graph._pb_graph.id, connections(inputs), connections(outputs))
    return GradGraphInfo._from_pb(forward.ir._pb_ir, forward._pb_graph, low_level)


def recomputed(info):
    """Return the info of a graph that calls the forward graph, and then the gradient's."""
    forward, graph = info.forward_graph, info.graph.ir.create_empty_graph("recomputed")
    given = [(c.fwd_tensor, FWD_GRAD) for c in info._expected_inputs if c._pb_ec.type == FWD_GRAD]
    with graph, popxl.in_sequence():
        arguments = [popxl.graph_input(**t.spec) for t in forward.inputs]
        dys = [popxl.graph_input(**t.spec) for t, _ in given]
        inputs = info.inputs_dict(ops.call_with_info(forward, *arguments))
        for t in info.graph.inputs[len(info.expected_inputs) :]:
            inputs[t] = popxl.graph_input(**t.spec, by_ref=t in info.graph._by_ref_inputs)
        for dx in ops.call(info.graph, *dys, inputs_dict=inputs):
            popxl.graph_output(dx)
    values = [(t, FWD) for t in forward.inputs]
    return hand_built(forward, graph, values + given, [(t, FWD_GRAD) for t in info.outputs])


@pytest.mark.parametrize("transform", [lambda info: info, recomputed])
def test_gradients_accumulate_in_a_reopened_graph(transform):
    def build(xs, w, b):
        forward = popxl.gir().create_graph(layer, xs[0], w, b)
        info = differentiated(forward)
        accumulate(info, forward.inputs[1:])
        info, state, dxs = transform(info), accumulators(), []
        for index in range(len(xs)):
            inputs = info.inputs_dict(ops.call_with_info(forward, xs[index], w, b))
            rest = [t for t in info.graph.inputs if t not in inputs]
            inputs |= zip(rest, [np.ones(XS.shape[1:]), *state], strict=True)
            (dx,) = ops.call(info.graph, inputs_dict=inputs)
            dxs.append(dx)
        return ops.stack(dxs), *state[1:]

    assert_close(run(build, XS, W, B), true_gradients())


def test_a_hand_built_gradient_is_used_for_each_call_of_its_graph():
    def build(x):
        ir = popxl.gir()
        square = ir.create_graph(lambda t: t * t, x)
        square._pb_graph.setCanBeRecursivelyAutodiffed(False)
        (t,), (y,) = square.inputs, square.outputs
        surrogate = ir.create_graph(lambda y, dy: dy * (y + 1), x, x)
        info = hand_built(square, surrogate, [(y, FWD), (y, FWD_GRAD)], [(t, FWD_GRAD)])
        assert (info.graph, info.inputs, info.outputs) == (surrogate, (y, y), (t,))

        assert info._pb_bwd_info.expectedOutputs == [_ir.ExpectedConnection(t.id, FWD_GRAD)]
        outer = ir.create_graph(lambda t: ops.call(square, *ops.call(square, t)), x)
        with pytest.raises(popart.popart_exception, match="unsafe to autodiff"):
            autodiff(outer)
        info = autodiff(outer, called_graphs_grad_info={square: info})
        return ops.call(info.graph, 1, inputs_dict=info.inputs_dict(ops.call_with_info(outer, x)))

    assert run(build, np.float32(2)) == [(16 + 1) * (4 + 1)]


def test_recomputed_dropout_drops_the_same_elements():
    def build(x, seed):
        def function(x, seed):
            return ops.dropout(x, seed, 0.5)

        graph = popxl.gir().create_graph(function, x, seed)
        info = recomputed(autodiff(graph, grads_required=graph.inputs[:1]))
        return *ops.call(graph, x, seed), *ops.call(info.graph, x, seed, x)

    y, dx = run(build, np.ones(64, np.float32), popxl.create_seeds(1))
    assert set(y) == {0, 2}
    np.testing.assert_array_equal(dx, y)


def test_a_batch_is_serialised_through_remote_buffers():
    ir = popxl.Ir()
    ir.num_host_transfers, steps = len(XS), len(XS)
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    with ir.main_graph, popxl.in_sequence():
        inputs = popxl.h2d_stream(XS.shape[1:], popxl.float32)
        outputs = popxl.d2h_stream(XS.shape[1:], popxl.float32)
        w, b, state = popxl.variable(W), popxl.variable(B), accumulators()
        forward = ir.create_graph(layer, inputs.spec, w, b)
        info = differentiated(forward)
        accumulate(info, forward.inputs[1:])
        saved = [c.fwd_tensor for c in info.expected_inputs[1:]]
        parked = {t: popxl.remote_buffer(t.shape, t.dtype) for t in saved if t.shape != W.shape}

        def forward_step(index, w, b):
            with popxl.transforms.io_tile_exchange():
                x = ops.host_load(inputs)
            site = ops.call_with_info(forward, ops.io_tile_copy(x), w, b)
            with popxl.transforms.merge_exchange(), popxl.in_sequence(False):
                for t, buffer in parked.items():
                    ops.remote_store(buffer, index, site.graph_to_parent(t))
            return index + 1

        def backward_step(index, w, *state: popxl.TensorByRef):
            row = index / steps * steps + index % steps
            values = [ops.remote_load(parked[t], row) if t in parked else w for t in saved]
            ops.host_store(outputs, *ops.call(info.graph, np.ones(XS.shape[1:]), values, state))
            return index + 1

        second_row = popxl.constant(steps, popxl.uint32)
        for step, arguments in [(forward_step, [w, b]), (backward_step, [w, *state])]:
            graph = ir.create_graph(step, second_row, *arguments)
            ops.remote_code_load(graph, "executable")
            ops.repeat(graph, steps, second_row, *arguments)
        for buffer in parked.values():
            buffer.entries = 2 * steps

    with popxl.Session(ir, "ipu_hw") as session:
        dxs = session.run({inputs: XS})[outputs]
    assert_close([dxs, *map(session.get_tensor_data, state[1:])], true_gradients())


def test_a_seed_that_is_loaded_with_the_weights_advances_as_a_variable_does(each_layout):
    seeds = popxl.create_seeds(7, replicas=2)

    def in_phases(grouping):
        buffer = popxl.remote_buffer((2,), popxl.uint32)
        variable = popxl.remote_variable(seeds, buffer, replica_grouping=grouping)
        with _execution_context(_ir.ExecutionContext.WeightsFromHostFragment):
            seed = ops.remote_load(buffer, 0)
        with _execution_context(_ir.ExecutionContext.WeightsToHostFragment):
            ops.remote_store(buffer, 0, seed)
        return variable, seed

    ir = popxl.Ir(replication=2)
    with ir.main_graph, popxl.in_sequence():
        grouping = ir.replica_grouping(group_size=1)
        plain = popxl.variable(seeds, replica_grouping=grouping)
        (variable, seed), streams = in_phases(grouping), []
        for t in (plain, seed):
            following, own = ops.split_random_seed(t)
            ops.var_updates.copy_var_update_(t, following)
            streams.append(store(ops.random_uniform(own, ())))

    session, draws = popxl.Session(ir, "ipu_hw"), []
    for _ in range(2):
        with session:
            draws += [
                [results[s].tolist() for s in streams] for results in (session.run(), session.run())
            ]
        np.testing.assert_array_equal(*map(session.get_tensor_data, (variable, plain)))
    expected, actual = zip(*draws)
    assert actual == expected
    assert len(np.unique(actual)) == 8
