import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import compile_program, floats, gradients, op_names, run, run_gradients, store
from xljax import TensorByRef, TensorSpec, ops, transforms
from xljax.errors import ProgramError
from xljax.transforms import ExpectedConnectionType, GradGraphInfo, autodiff
from xljax.transforms.gradients.info import gradients_of, values_of

MATRIX = TensorSpec((2, 2), xljax.float32)
A, B, C = (floats(2, 2, seed=seed) for seed in range(3))


def graph_of(function, count=None):
    return xljax.gir().create_graph(function, *[MATRIX] * (count or function.__code__.co_argcount))


def names(tensors):
    return [t.name for t in tensors]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


class TestContract:
    def test_gradients_come_first_and_saved_values_follow_by_id(self, ir):
        forward = graph_of(lambda x, w, b: (x * w + b, ops.identity(b, "unused")))
        x, w, b = forward.inputs
        info = autodiff(forward, grads_required=[w, x])
        kinds = [connection.connection_type.name for connection in info.expected_inputs]
        assert (info.graph.id, info.forward_graph) == (f"{forward.id}_bwd", forward)
        assert kinds == ["FwdGrad", "FwdGrad", "Fwd", "Fwd", "Fwd"]
        assert names(info.inputs) == ["add_out", "unused", "mul_out", "w", "x"]
        assert names(forward.outputs) == ["add_out", "unused", "mul_out"]
        assert (info.outputs, names(info.graph.outputs)) == (
            (w, x),
            ["Gradient___w", "Gradient___x"],
        )
        assert {c.connection_type for c in info.expected_outputs} == {
            ExpectedConnectionType.FwdGrad
        }
        assert op_names(info.graph) == ["add_grad", "mul_grad", "mul_grad", "add_n", "add_n"]
        assert repr(info).startswith("GradGraphInfo[graph=")

        again = autodiff(forward, grads_required=[b])
        assert (again.graph.id, len(again.inputs)) == (f"{forward.id}_bwd_0", 3)

    @pytest.mark.parametrize(
        ("function", "added"),
        [
            (lambda x, w: x @ w + w, []),
            (lambda x, w: ops.sum(-ops.concat([x.T, w[:1]]).flatten()), []),
            (lambda x, w: ops.relu(x + w) + 1, ["relu_out"]),
            (lambda x, w: ops.gelu(x + w), ["add_out"]),
            (lambda x, w: (x + w) * xljax.constant(2.0, name="two"), ["add_out", "two"]),
            (lambda x, w: -(x - w), ["sub_out"]),
            (lambda x, w: ops.where(xljax.constant(True, name="cond"), -x, -w), ["cond"]),
        ],
    )
    def test_the_forward_graph_and_its_sites_gain_what_is_saved(self, ir, function, added):
        forward = graph_of(function)
        site = ops.call_with_info(forward, A, B)
        before = site.outputs
        autodiff(forward)
        assert names(forward.outputs[1:]) == names(site.outputs[1:]) == added
        assert (len(before), len(ops.call(forward, A, B))) == (1, 1 + len(added))

    def test_the_dicts_relate_gradients_to_either_side_of_the_forward_call(self, ir):
        forward = graph_of(lambda x, w: x @ w)
        x, w = xljax.variable(A), xljax.variable(B)
        site = ops.call_with_info(forward, x, w)
        info = autodiff(forward, grads_required=forward.inputs[::-1])
        assert list(info.inputs_dict(site).values()) == [w, x]
        back = ops.call_with_info(info.graph, C, inputs_dict=info.inputs_dict(site))
        assert info.fwd_parent_ins_to_grad_parent_outs(site, back) == dict(
            zip((w, x), back.outputs)
        )
        assert list(info.fwd_graph_ins_to_grad_parent_outs(back)) == [*forward.inputs[::-1]]
        with pytest.raises(TypeError, match="forward graph"):
            info.inputs_dict(back)

    def test_contributions_are_summed_and_broadcasts_undone(self):
        def function(x, row):
            y = x * row
            return y, y + x, y, x

        dx, drow = run_gradients(function, A, B[0])
        assert_close(dx, np.broadcast_to(3 * B[0] + 2, (2, 2)))
        assert_close(drow, 3 * A.sum(0))

    def test_integers_are_differentiated_exactly(self):
        big = np.int32([[2**24 + 1, 3]])
        dx, dw = run_gradients(lambda x, w: ops.sum(x.T @ w * 1 - w[0]), big, big)
        assert dx.tolist() == [[2**24 + 4] * 2]
        assert dw.tolist() == [[2**24 + 2] * 2]

    def test_a_gradient_graph_can_be_differentiated_again(self):
        def first(x):
            return gradients(lambda x: ops.tanh(x) * x, [x])[1]

        expected = jax.vmap(jax.grad(jax.grad(lambda x: jnp.tanh(x) * x)))(A[0])
        assert_close(run_gradients(first, A[0])[0], expected)

    def test_gradients_are_on_the_ipus_of_their_tensors(self, ir):
        def function(x, w):
            with xljax.ipu(1):
                y = ops.relu(x)
            with xljax.ipu(2):
                return y.copy_to_ipu(2) @ w

        assert [t.ipu for t in autodiff(graph_of(function)).graph.outputs] == [1, 2]


class TestErrors:
    def test_a_modifying_op_is_refused_even_off_the_path_or_in_a_callee(self, ir):
        def by_reference(x: TensorByRef):
            pass

        direct = graph_of(lambda x: (x, ops.relu_(ops.init(**MATRIX)))[0])
        passing = graph_of(lambda x: ops.call(graph_of(by_reference), x) or x)
        for graph, culprit in [
            (direct, direct),
            (passing, passing),
            (graph_of(lambda x: ops.call(direct, x)), direct),
        ]:
            with pytest.raises(ProgramError) as error:
                autodiff(graph)
            assert str(error.value).startswith(f"The graph {culprit.id} contains a modifying op")

    def test_zeros_are_not_invented_and_a_failure_changes_nothing(self, ir):
        inner = graph_of(lambda x: x * x + 1)
        outer = graph_of(lambda x, stopped: ops.call(inner, x)[0] + stopped.detach())
        before = str(ir)
        with pytest.raises(ProgramError, match="No gradient reaches `stopped`"):
            autodiff(outer)
        assert str(ir) == before
        assert len(outer.tensors) == 5

    def test_the_lists_must_name_tensors_of_the_graph(self, ir):
        graph, foreign = graph_of(lambda x: -x), xljax.variable(A)
        for options in (
            {"grads_required": []},
            {"grads_required": [foreign]},
            {"grads_provided": [foreign]},
        ):
            with pytest.raises(ProgramError):
                autodiff(graph, **options)

    def test_an_all_reduce_stops_the_gradient_and_warns(self):
        with pytest.warns(
            UserWarning, match="No gradient flows back through `replicated_all_reduce`"
        ):
            (dx,) = run_gradients(lambda x: x + ops.collectives.replicated_all_reduce(x), A)
        assert_close(dx, np.ones((2, 2)))


class TestCalledGraphs:
    def test_each_is_differentiated_once_for_all_inputs_that_have_a_gradient(self, ir):
        inner = graph_of(lambda x, w, unused: (x * w + w, w.detach()))
        outer = graph_of(lambda x, w: ops.call(inner, ops.call(inner, x, w, w)[0], w, w)[0])
        infos = autodiff(outer, grads_required=outer.inputs[:1], return_all_grad_graphs=True)
        assert set(infos) == {inner, outer}
        assert infos[inner].outputs == inner.inputs[:2]
        assert names(infos[inner].inputs) == ["add_out", "mul_out", "w", "x"]
        assert infos[outer].graph.called_graphs == (infos[inner].graph,)

    def test_an_output_without_a_gradient_gets_zeros(self):
        (dx,) = run_gradients(lambda x: ops.call(graph_of(lambda x: (x * x, x * 3)), x)[1], A)
        assert_close(dx, np.full((2, 2), 3))

    @pytest.mark.parametrize("loops", [False, True])
    def test_a_supplied_gradient_is_used_and_its_graph_left_alone(self, loops):
        def build(x):
            inner = graph_of(lambda x: ops.relu_(x * 2))
            inner.safe_to_differentiate = False
            custom = GradGraphInfo._create(
                graph_of(lambda dy, x: dy * x),
                inner,
                gradients_of(inner.outputs) + values_of(inner.inputs),
                gradients_of(inner.inputs),
            )
            outer = graph_of(lambda x: ops.repeat(inner, 1, x) if loops else ops.call(inner, x))
            with pytest.raises(ProgramError, match="has been marked as unsafe to autodiff"):
                autodiff(outer)
            infos = autodiff(
                outer, called_graphs_grad_info={inner: custom}, return_all_grad_graphs=True
            )
            assert (infos[inner], len(inner.outputs)) == (custom, 1)
            site = ops.call_with_info(outer, x)
            return ops.call(infos[outer].graph, B, inputs_dict=infos[outer].inputs_dict(site))

        assert_close(run(build, A)[0], A * B)


class TestControlFlow:
    def test_a_recurrent_network_matches_jax_without_loading_its_data_again(self):
        data = floats(5, 2, 2)
        ir = xljax.Ir()
        ir.num_host_transfers = 5
        with ir.main_graph:
            stream = xljax.h2d_stream((2, 2), xljax.float32)
            cell = graph_of(lambda h, w: ops.tanh(h @ w + ops.host_load(stream)))
            variables = [xljax.variable(A), xljax.variable(B)]
            _, grads = gradients(lambda h, w: ops.repeat(cell, 5, h, w), variables)
            streams = [store(t) for t in grads]
        with xljax.Session(ir) as session:
            outputs = session.run({stream: data})

        def reference(h, w):
            return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), h, data)[0].sum()

        for output, expected in zip(streams, jax.grad(reference, (0, 1))(A, B)):
            assert_close(outputs[output][0], expected)

    def test_the_gradient_of_a_loop_has_a_gradient(self):
        def power(x):
            return ops.repeat(graph_of(lambda y, x: y * x), 3, x, x)

        (second,) = run_gradients(lambda x: gradients(power, [x])[1], A)
        assert_close(second, 12 * A**2)

    def test_each_replica_gets_the_gradient_of_its_branch_which_gains_no_outputs(self):
        def build(cond, x):
            branches = graph_of(lambda x: ops.tanh(x * 2) * 3), graph_of(lambda x: x * x + 1)
            _, grads = gradients(
                lambda c, x: ops.conditional(c, *branches, [x], [x]), [cond, x], required=[1]
            )
            assert [len(branch.outputs) for branch in branches] == [1, 1]
            return grads

        (dx,) = run(build, np.array([True, False]), np.stack([A, B]), replicas=2)
        np.testing.assert_allclose(dx, [6 / np.cosh(2 * A) ** 2, 2 * B], atol=1e-5)


class TestRecompute:
    def test_only_forward_inputs_are_saved(self, ir):
        forward = graph_of(lambda x, w, b: ops.tanh(x @ w) * 2 + b.detach())
        info = transforms.recompute(autodiff(forward, grads_required=forward.inputs[:2]))
        assert names(info.inputs) == ["add_out", "w", "x"]
        assert (info.outputs, info.forward_graph) == (forward.inputs[:2], forward)

    def test_a_store_in_a_callee_is_not_repeated_and_a_load_cannot_be(self):
        def logged(x):
            store(x)
            return x * x

        def function(x):
            return ops.tanh(ops.call(graph_of(logged), x)[0])

        (dx,) = run_gradients(function, A, transform=transforms.recompute)
        np.testing.assert_allclose(dx, 2 * A / np.cosh(A * A) ** 2, atol=1e-6)
        with pytest.raises(ProgramError, match="would repeat `host_load`"):
            run_gradients(
                lambda x: x * ops.host_load(xljax.h2d_stream((), xljax.float32)),
                A,
                transform=transforms.recompute,
            )

    def test_inputs_added_to_the_gradient_graph_come_last(self):
        def build(x, total):
            forward = graph_of(lambda x: ops.tanh(x) * 2)
            info = autodiff(forward)
            with info.graph:
                ops.add_(xljax.graph_input(**MATRIX, by_ref=True), info.graph.outputs[0])
            info = transforms.recompute(info)
            extra = {info.graph.inputs[-1]: total}
            ops.call(
                info.graph, C, inputs_dict=info.inputs_dict(ops.call_with_info(forward, x)) | extra
            )
            return total

        assert_close(run(build, A, B), B + 2 * C / np.cosh(A) ** 2)

    @pytest.mark.real_compiler
    def test_it_lowers_the_peak_memory_of_a_deep_stack(self):
        def layer(x, w):
            for _ in range(6):
                x = ops.tanh(x @ w)
            return x

        def temporary_bytes(transform):
            def build(x, w):
                forward = xljax.gir().create_graph(layer, x, w)
                info = transform(autodiff(forward))
                sites = []
                for _ in range(12):
                    sites.append(ops.call_with_info(forward, x, w))
                    x = sites[-1].outputs[0]
                total = ops.init(**w.spec)
                for site in reversed(sites):
                    x, dw = ops.call(info.graph, x, inputs_dict=info.inputs_dict(site))
                    total += dw
                return total

            session, _, _ = compile_program(build, floats(2048, 32), floats(32, 32))
            compiled = session._engine.executable.phases[xljax.ExecutionContext.Normal].function
            return compiled.memory_analysis().temp_size_in_bytes

        assert temporary_bytes(transforms.recompute) < 0.4 * temporary_bytes(lambda info: info)


def test_decompose_sum_adds_the_earliest_terms_first(ir):
    forward = graph_of(lambda x, pair: (ops.relu(x), x, -x, pair + pair))
    graph = autodiff(forward).graph
    outputs, (old_sum,) = graph.outputs, [op for op in graph.ops if len(op.inputs) == 3]
    terms = old_sum.operands
    assert transforms.decompose_sum(graph) is graph
    assert (graph.outputs, op_names(graph).count("add_n")) == (outputs, 1)
    assert op_names(graph)[-4:] == ["init", "add", "add", "add"]
    assert [op.inputs[1] for op in graph.ops[-3:]] == terms
    assert terms[0] is graph.inputs[1]
    assert graph.ops[-1].outputs == [outputs[0]]


def test_a_supplied_gradient_of_another_graph_is_refused(ir):
    callee, other = graph_of(lambda x: -x), graph_of(lambda x: -x)
    caller = graph_of(lambda x: x + ops.call(callee, x)[0])
    with pytest.raises(ProgramError, match="not a GradGraphInfo of that graph"):
        autodiff(caller, called_graphs_grad_info={callee: autodiff(other)})


def test_a_supplied_gradient_that_has_lost_an_output_is_refused(ir):
    callee = graph_of(lambda x, w: x @ w)
    caller = graph_of(lambda x, w: x + w + ops.call(callee, x, w)[0])
    info = autodiff(callee)
    info.graph.remove_output(0)
    with pytest.raises(ProgramError, match="outputs that have been removed"):
        autodiff(caller, called_graphs_grad_info={callee: info})


def test_a_tensor_for_a_list_and_a_graph_for_an_info_are_refused(ir):
    graph = graph_of(lambda x: -x)
    with pytest.raises(TypeError, match=r"`grads_required` .* takes a list, but got just `x`"):
        autodiff(graph, grads_required=graph.inputs[0])
    with pytest.raises(TypeError, match="the result of `autodiff`"):
        transforms.recompute(graph)


def test_supplied_gradients_may_be_an_iterator_of_pairs(ir):
    info = autodiff(callee := graph_of(lambda x: -x))
    caller = graph_of(lambda x: ops.call(callee, x))
    infos = autodiff(
        caller, called_graphs_grad_info=zip([callee], [info]), return_all_grad_graphs=True
    )
    assert infos[callee] is info


def test_an_info_for_a_graph_or_for_a_dict_is_refused(ir):
    info = autodiff(graph_of(lambda x: -x))
    with pytest.raises(TypeError, match="takes a Graph"):
        transforms.decompose_sum(info)
    for supplied in (info, [info]):
        with pytest.raises(TypeError, match="takes a dict"):
            autodiff(info.forward_graph, called_graphs_grad_info=supplied)
