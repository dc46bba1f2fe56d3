from dataclasses import dataclass

import chex
import numpy as np
import pytest

import xljax
from helpers import equations, on_purpose, run, store
from xljax import TensorByRef, TensorSpec, ops
from xljax.errors import ProgramError
from xljax.ops.bases import Unary

INT = TensorSpec((), xljax.int32)


def graph_of(function, *arguments):
    return xljax.gir().create_graph(function, *arguments)


def bump(x):
    x += 1
    return x


def bump_reference(x: TensorByRef):
    return bump(x)


def numbers(build, *values):
    return [int(result) for result in run(build, *map(np.int32, values))]


class TestCall:
    def test_inputs_are_private_and_outputs_are_fresh(self):
        def twice(a, b):
            return bump(a), a, b

        def build(x):
            first, second, third = ops.call(graph_of(twice, x, x), x, x)
            first += 10
            return x, first, second, third

        assert numbers(build, 1) == [1, 12, 2, 1]

    @on_purpose
    def test_a_reference_gets_the_inputs_final_value_through_each_marked_level(self):
        def marked(x: TensorByRef):
            ops.repeat(graph_of(bump_reference, x), 3, x.reshape_(()))
            return x * 100

        def unmarked(x):
            ops.call(graph_of(marked, x), x)

        def build(a, b):
            ops.call(graph_of(marked, a), a)
            ops.call(graph_of(unmarked, b), b)
            return a, b

        assert numbers(build, 1, 1) == [4, 1]

    def test_one_site_can_be_marked_afterwards(self):
        def build(a, b):
            graph = graph_of(bump, a)
            ops.call_with_info(graph, a).set_parent_input_modified(a)
            ops.call(graph, b)
            return a, b

        assert numbers(build, 1, 1) == [2, 1]

    def test_inferred_marks_follow_the_writes(self, ir):
        a, b = xljax.variable(1), xljax.variable(1)
        site = ops.call_with_info(graph_of(lambda a, b: (bump(a.T_), b), a, b), a, b)
        for t in (a, b):
            site.set_parent_input_modified(t, infer_modified_regions=True)
        assert site._op.operator.writes == (0,)

    def test_a_tensor_cannot_be_written_back_twice(self, ir):
        def both(a: TensorByRef, b: TensorByRef):
            pass

        x = xljax.variable(1)
        with pytest.raises(ProgramError, match="twice"):
            ops.call(graph_of(both, x, x), x, x)
        site = ops.call_with_info(graph_of(lambda a, b: None, x, x), x, x)
        with pytest.raises(ProgramError, match="twice"):
            site.set_parent_input_modified(x)

    def test_arguments_may_come_from_an_iterator_or_the_values_of_a_dict(self, ir):
        x, y = xljax.variable(1.0), xljax.variable(2.0)
        graph = ir.create_graph(lambda x, y: x + y, x, y)
        assert ops.call_with_info(graph, iter([x]), {"y": y}.values()).inputs == (x, y)

    def test_arguments_may_be_lists_host_data_and_a_dict(self):
        def build(x):
            graph = graph_of(
                lambda a, b, v, c: a + b * ops.sum(v) + c, x, x, xljax.constant([1, 1]), x
            )
            return ops.call(
                graph, [x, 10], np.array([1.0, 2.0]), inputs_dict={graph.inputs[3]: 100}
            )

        assert numbers(build, 1) == [131]

    def test_a_graph_can_grow_after_it_is_called(self):
        def build(x):
            graph = graph_of(lambda x: x + 1, x)
            site = ops.call_with_info(graph, x)
            with graph:
                xljax.graph_output(graph.outputs[0] * 10)
            return site.outputs

        assert numbers(build, 1) == [2, 20]

    def test_a_late_input_that_a_site_lacks_is_found_at_compile(self, ir):
        ops.call(graph := ir.create_empty_graph())
        with graph:
            xljax.graph_input(**INT, name="late")
        with pytest.raises(ProgramError, match="`late`.* is given nothing"):
            xljax.Session(ir)

    def test_the_site_relates_both_sides(self, ir):
        a, b = xljax.variable(1), xljax.variable(2)
        graph = graph_of(lambda x, y, z: (ops.identity(y, "sum"), x), a, b, a)
        site = ops.call_with_info(graph, a, b, a)
        assert (site.called_graph, site.inputs, site.parent_input(1)) == (graph, (a, b, a), b)
        assert [t.name for t in site.outputs] == ["sum", "x"]
        assert [site.graph_to_parent(t) for t in graph.outputs] == [site.parent_output(0), a]
        assert site.parent_to_graph(a) is graph.inputs[0]
        assert site.graph_to_parent_output_index(1) == site.parent_to_graph_input_index(1) == 1
        for misuse in (lambda: site.parent_input(3), lambda: site.parent_output(-1)):
            with pytest.raises(IndexError):
                misuse()
        for misuse in (
            lambda: site.graph_to_parent(a),
            lambda: site.parent_to_graph(site.outputs[0]),
        ):
            with pytest.raises(ValueError, match="is not"):
                misuse()

    def test_a_graph_called_24_times_is_traced_once(self):
        chex.clear_trace_counter()

        @dataclass(frozen=True)
        class Double(Unary):
            apply = staticmethod(chex.assert_max_traces(lambda x: x * 2, n=1))

        def build(x):
            graph = graph_of(lambda x: Double()(x), x)
            for _ in range(21):
                (x,) = ops.call(graph, x)
            (x,) = ops.repeat(graph, 2, x)
            return ops.conditional(xljax.constant(True), graph, graph, [x], [x])

        assert numbers(build, 1) == [2**24]

    def test_graphs_that_call_each_other_are_refused(self, ir):
        first, second = ir.create_empty_graph("first"), ir.create_empty_graph("second")
        for caller, callee in ((first, second), (second, first)):
            with caller:
                x = xljax.graph_input(**INT) if not caller.inputs else caller.inputs[0]
                with callee:
                    if not callee.inputs:
                        xljax.graph_output(xljax.graph_input(**INT))
                xljax.graph_output(*ops.call(callee, x)[:1])
        with xljax.ipu(1):
            (y, *_) = ops.call(first, ops.init(**INT))
        assert y.ipu == 1
        assert "first" in str(ir)
        for action in (lambda: xljax.Session(ir), lambda: xljax.transforms.autodiff(first)):
            with pytest.raises(ProgramError, match="cycle: `first.*` -> `second.*` -> `first"):
                action()


CALLERS = {
    "call": lambda graph, inputs, named: ops.call(graph, *inputs, inputs_dict=named),
    "unchecked": lambda graph, inputs, named: ops.call_with_info(
        graph, *inputs, inputs_dict=named, check_inputs=False
    ),
    "repeat": lambda graph, inputs, named: ops.repeat(graph, 2, *inputs, inputs_dict=named),
    "conditional": lambda graph, inputs, named: ops.conditional(
        xljax.constant(True), graph, graph, inputs, [1, 2], named
    ),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_arguments_that_do_not_fit_are_refused(ir, caller):
    x = xljax.variable(1)
    graph = graph_of(lambda a, b: None, x, x)
    a, _ = graph.inputs
    for inputs, named, error, message in [
        ([x, x, x], None, ValueError, "^Too many inputs have been provided"),
        ([x], None, ValueError, "^Not enough inputs have been provided.*`b`"),
        ([x, x], {a: x}, ValueError, "^Graph input tensor is specified twice"),
        ([x], {x: x}, ValueError, "not in the called graph"),
        ([x, a], None, ValueError, "not in the current Graph"),
        ([x, "a"], None, TypeError, "str"),
        ([x, None], None, TypeError, "None"),
        ([x, np.ones(2)], None, ProgramError, r"int32\[\].*int32\[2\]"),
        ([x, xljax.variable(1.0)], None, ProgramError, "int32.*float32"),
        ([x, ops.init((), xljax.int32, meta_shape=(4,))], None, ProgramError, r"sharding \[4\]"),
    ]:
        with pytest.raises(error, match=message):
            CALLERS[caller](graph, inputs, named)
    assert not graph.call_sites


class TestRepeat:
    def test_outputs_feed_the_first_inputs_all_at_once(self):
        def build(a, b):
            graph = graph_of(lambda a, b: (b, a + b), a, b)
            return ops.repeat(graph, 10, inputs_dict=dict(zip(graph.inputs[::-1], (b, a))))

        assert numbers(build, 0, 1) == [55, 89]

    @pytest.mark.parametrize(
        ("count", "expected"), [(0, [0, 0, 0, 0, 0, 0, 0]), (3, [9, 3, 3, 3, 2, 0, 3])]
    )
    def test_each_kind_of_input(self, count, expected):
        def body(total, ahead: TensorByRef, behind: TensorByRef, dropped, kept: TensorByRef):
            return total + bump(dropped) + bump(kept), bump(ahead), behind + 1

        def build(*ts):
            return *ops.repeat(graph_of(body, *ts), count, *ts), *ts[1:]

        assert numbers(build, 0, 0, 0, 0, 0) == expected

    def test_a_tensor_can_be_passed_twice(self):
        assert numbers(lambda x: ops.repeat(graph_of(ops.mul, x, x), 3, x, x), 2) == [16]

    def test_the_site_describes_a_wrapper_but_knows_the_body(self, ir):
        x, y = xljax.variable(1), xljax.variable(1)
        body = graph_of(lambda x, y: x + bump(y), x, y)
        site = ops.repeat_with_info(body, 3, x, y)
        wrapper = site.called_graph
        assert wrapper.id == f"{body.id}__loop_wrapper_subgraph(1)"
        assert (len(wrapper.inputs), len(wrapper.outputs)) == (4, 2)
        assert (site.inputs, site.parent_input(3), site.parent_to_graph(y)) == (
            (x, y),
            y,
            wrapper.inputs[3],
        )
        assert [site.graph_to_parent(t) for t in (*body.inputs, *body.outputs)] == [
            x,
            y,
            *site.outputs,
        ]
        assert (site.parent_to_graph_output_index(0), site.graph_to_parent_output_index(1)) == (
            1,
            0,
        )

    def test_marking_the_site_reaches_the_body(self):
        def build(x, y):
            site = ops.repeat_with_info(graph_of(lambda x, y: x + bump(y), x, y), 3, x, y)
            site.set_parent_input_modified(y, infer_modified_regions=True)
            return *site.outputs, y

        assert numbers(build, 0, 0) == [1 + 2 + 3, 3]

    def test_a_loop_that_cannot_work_is_refused(self, ir):
        x = xljax.variable(1)
        for body, count, error, message in [
            (bump, -1, ValueError, "^Repeat count must be >= 0"),
            (bump, x, TypeError, "Python int"),
            (lambda x: (x, x), 1, ValueError, "^To repeat the subgraph"),
            (lambda x: x.reshape((1,)), 1, ProgramError, "must match"),
        ]:
            with pytest.raises(error, match=message):
                ops.repeat(graph_of(body, x), count, x)

    def test_the_jaxpr_is_the_same_size_for_2_iterations_as_for_2000(self):
        def size(count):
            with xljax.Ir().main_graph as main:
                x = xljax.variable(1)
                store(*ops.repeat(graph_of(bump, x), count, x))
            return len(list(equations(main.ir.to_jaxpr())))

        assert size(2) == size(2000)


class TestConditional:
    def test_each_replica_runs_only_its_own_branch(self):
        def build(cond, x):
            buffer = xljax.remote_buffer((), xljax.int32)

            def then(x):
                ops.remote_store(buffer, 0, x)
                return bump(x)

            branches = graph_of(then, x), graph_of(ops.mul, x, x)
            return *ops.conditional(cond, *branches, [x], [x, 3]), ops.remote_load(buffer, 0), x

        results = run(build, np.array([[True], [False]]), np.int32([5, 7]), replicas=2)
        assert [r.tolist() for r in results] == [[6, 21], [5, 0], [5, 7]]

    def test_the_site_lays_out_the_condition_and_both_branches(self, ir):
        cond, a, b = xljax.constant(True), xljax.variable(1), xljax.variable(2)
        then, other = graph_of(lambda p: p, a), graph_of(lambda q, r: r, a, a)
        site = ops.conditional_with_info(cond, then, other, [a], [b, a])
        assert (site.called_graph, site.inputs) == ((then, other), (cond, a, b, a))
        assert [t.name for t in site.outputs] == ["p_or_r"]
        assert [site.is_parent_index_in_then_branch(i) for i in (1, 2, 3)] == [True, False, False]
        assert [site.parent_to_graph_input_index(i) for i in (1, 2, 3)] == [0, 0, 1]
        assert site.graph_to_parent_input_index(1, then_branch=False) == 3
        assert (site.graph_to_parent(other.inputs[0]), site.parent_to_graph(b)) == (
            b,
            other.inputs[0],
        )
        for method, index in [
            (site.is_parent_index_in_then_branch, 0),
            (site.parent_to_graph_input_index, 4),
            (site.graph_to_parent_input_index, 1),
            (site.graph_to_parent_output_index, 1),
            (site.parent_to_graph_output_index, -1),
        ]:
            with pytest.raises(IndexError):
                method(index)

    def test_branches_that_do_not_agree_are_refused(self, ir):
        x, true = xljax.variable(1), xljax.constant(True)
        for cond, other, error in [
            (true, lambda x: None, ValueError),
            (true, lambda x: ops.cast(x, xljax.float32), ProgramError),
            (xljax.constant([True, False]), bump, ProgramError),
            (True, bump, TypeError),
        ]:
            with pytest.raises(error):
                ops.conditional(cond, graph_of(bump, x), graph_of(other, x), [x], [x])


@pytest.mark.parametrize("index", [0, -2])
def test_an_output_removed_from_both_branches_leaves_the_others(index):
    def build(flag, x):
        first, second = graph_of(lambda x: (x, x + 1), x), graph_of(lambda x: (x, x + 2), x)
        site = ops.conditional_with_info(flag, first, second, [x], [x])
        first.remove_output(index)
        second.remove_output(index)
        return site.outputs

    assert run(build, False, np.int32(10)) == [12]


def test_branches_with_unequal_output_counts_are_refused_before_their_arguments(ir):
    x = xljax.constant(1.0)
    first, second = graph_of(lambda x: x, INT), graph_of(lambda x: (x, x), INT)
    with pytest.raises(ValueError, match="same number of outputs"):
        ops.conditional(xljax.constant(True), first, second, [x], [x])


def test_a_called_graph_cannot_use_a_stream_outside_a_run(ir):
    with ir.create_empty_graph() as inner:
        store(xljax.constant(1))
    with xljax.execution_context(xljax.ExecutionContext.WeightsFromHostFragment):
        ops.repeat(inner, 1)
    with pytest.raises(ProgramError, match=r"only during a run, but `host_store`"):
        xljax.Session(ir)


def test_a_small_loop_does_not_see_what_a_later_op_writes_to_a_copy_of_its_input():
    def build(t, w):
        looped = ops.repeat(t.ir.create_graph(ops.add, w, t), 2, w, t)
        return [*looped, ops.scatter(t, xljax.constant([[0, 0], [1, 1]]), w)]

    t, w = np.full((2, 2), 10, np.float32), np.ones((2, 2), np.float32)
    np.testing.assert_array_equal(run(build, t, w), [w + 2 * t, w])
