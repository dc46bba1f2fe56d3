import functools
import gc
import typing
import weakref

import numpy as np
import pytest

import xljax
from helpers import op_names
from xljax import Tensor, TensorByRef, TensorSpec, ops
from xljax.errors import ProgramError

SCALAR = TensorSpec((), xljax.float32)


def names(tensors):
    return [t.name for t in tensors]


def test_an_ir_has_an_identity_and_can_be_collected():
    first, second = xljax.Ir(), xljax.Ir()
    assert first != second
    assert first != "ir"
    assert repr(first) == f"Ir[id={first.id}]"
    with first.main_graph:
        xljax.variable(1.0) + 1
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        (xljax.Graph, TypeError),
        (xljax.Tensor, RuntimeError),
        (xljax.HostToDeviceStream, NotImplementedError),
        (xljax.transforms.GradGraphInfo, TypeError),
    ],
)
def test_what_only_the_library_makes_cannot_be_constructed(kind, error):
    with pytest.raises(error):
        kind()


def test_graphs_are_named_after_their_functions_and_numbered():
    class Layer(xljax.Module):
        def build(self):
            pass

    ir = xljax.Ir()
    test = "test_graphs_are_named_after_their_functions_and_numbered"
    assert (ir.main_graph.id, ir.main_graph.name) == ("", "")
    assert ir.create_graph(lambda: None).id == f"{test}.<lambda>_subgraph(0)"
    assert ir.create_graph(Layer()).name == f"{test}.Layer_subgraph(1)"
    assert ir.create_empty_graph().id == "graph_subgraph(2)"
    assert repr(ir.create_empty_graph("g")) == "Graph[id=g_subgraph(3) name=g_subgraph(3)]"


def test_tensor_ids_hold_the_graph_and_scopes_and_are_made_unique(ir):
    first, second = xljax.variable(1, name="a"), xljax.variable(1, name="a")
    with ir.create_empty_graph("g"), xljax.name_scope("x"), xljax.name_scope("y") as scopes:
        inner = [xljax.constant(1), xljax.constant(1)]
    assert scopes == ["x", "y"]
    assert (first.id, second.id, second.name, second.scope) == ("a", "a__t0", "a__t0", "")
    assert [t.id for t in inner] == ["g_subgraph(0)/x/y/t", "g_subgraph(0)/x/y/t__t1"]
    assert (inner[1].name, inner[1].scope) == ("x/y/t__t1", "g_subgraph(0)")


def test_a_graph_lists_its_tensors_by_id(ir):
    b, a, c = xljax.variable(1, name="b"), xljax.variable(1, name="a"), xljax.constant(1, name="c")
    stream = xljax.h2d_stream((), xljax.int32, "d")
    main = ir.main_graph
    assert names(main.tensors) == ["a", "b", "c", "d"]
    assert (main.variables, main.constants) == ((a, b), (c,))
    assert main.get_tensor("a") is a
    assert main.get_tensor(stream.tensor_id) in main
    assert a not in ir.create_empty_graph()
    with pytest.raises(ProgramError):
        main.get_tensor("e")
    with pytest.raises(TypeError):
        assert "a" in main


def test_inputs_follow_the_signature_and_then_their_creation():
    def function(a, many, option, *rest, last=SCALAR, **named):
        assert isinstance(many, list)
        assert option == {"kept": SCALAR}
        xljax.graph_input(**SCALAR, name="late")

    ir = xljax.Ir()
    graph = ir.create_graph(
        function, SCALAR, (SCALAR,) * 2, {"kept": SCALAR}, SCALAR, z=SCALAR, y=SCALAR
    )
    assert names(graph.inputs) == ["a", "many_0", "many_1", "rest_0", "last", "z", "y", "late"]
    assert list(graph.inputs_by_name) == names(graph.inputs)
    assert names(ir.create_graph(lambda p, q: None, q=SCALAR, p=SCALAR).inputs) == ["p", "q"]


def test_an_input_takes_only_the_spec_of_its_argument(ir):
    shard = ops.init((2,), xljax.float16, meta_shape=(2, 3))
    (parameter,) = ir.create_graph(lambda x: None, shard).inputs
    assert type(parameter) is Tensor
    assert parameter.spec.to_tuple() == ((2,), xljax.float16, (2, 3))


@pytest.mark.parametrize(
    "annotation",
    [
        TensorByRef,
        "TensorByRef",
        "list[xljax.TensorByRef]",
        list[TensorByRef],
        tuple[TensorByRef, ...],
        typing.List["TensorByRef"],  # noqa: UP006
        TensorByRef | None,
    ],
)
def test_any_spelling_of_the_annotation_passes_by_reference(annotation):
    def function(a, b: Tensor, *rest, **named):
        pass

    function.__annotations__ |= dict.fromkeys(("a", "rest", "named"), annotation)
    wrapped = functools.wraps(function)(lambda *args, **kwargs: None)
    graph = xljax.Ir().create_graph(wrapped, [SCALAR], SCALAR, SCALAR, key=SCALAR)
    assert set(names(graph._by_ref_inputs)) == {"a_0", "rest_0", "key"}


def test_returned_tensors_become_outputs_after_the_marked_ones():
    def function(x):
        xljax.graph_output(xljax.constant(1, name="marked"))
        yield from (x, x)

    assert names(xljax.Ir().create_graph(function, SCALAR).outputs) == ["marked", "x", "x"]


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (lambda xs: None, [[SCALAR, 1]], TypeError, "`xs`"),
        (lambda *xs: None, [SCALAR, 1], TypeError, "`xs`"),
        (lambda x: None, [], ValueError, "do not fit"),
        (lambda x: 1, [SCALAR], ValueError, "int"),
        (lambda x: [[x]], [SCALAR], ValueError, "list"),
        (functools.partial(print), [], TypeError, "Module"),
        (xljax.Module(), [], NotImplementedError, "build"),
    ],
)
def test_a_function_that_cannot_be_a_graph_leaves_none_behind(function, arguments, error, message):
    ir = xljax.Ir()
    with pytest.raises(error, match=message):
        ir.create_graph(function, *arguments)
    assert ir.graphs == (ir.main_graph,)


def test_a_graph_cannot_capture_a_tensor_or_hold_a_variable(ir):
    w = xljax.variable(1.0, name="w")
    for function in (lambda x: x + w, lambda x: w, lambda x: xljax.graph_output(w)):
        with pytest.raises(ValueError, match="`w`.* is not in the current Graph"):
            ir.create_graph(function, w)
    with pytest.raises(ValueError, match="main graph"):
        ir.create_graph(lambda: xljax.variable(1))


def test_called_graphs_are_the_direct_callees(ir):
    inner = ir.create_graph(lambda: None)
    outer = ir.create_graph(lambda: ops.call(inner) + ops.call(inner))
    ops.call(outer)
    assert (ir.main_graph.called_graphs, outer.called_graphs) == ((outer,), (inner,))


def test_hooks_see_the_ops_that_functions_add_to_their_graph(ir):
    seen = []
    first = ir.main_graph.register_op_created_hook(lambda op: seen.append((1, op.operator.name)))
    ir.main_graph.register_op_created_hook(lambda op: seen.append((2, op.operator.name)))
    x = xljax.variable(1.0) + 1
    xljax.transforms.autodiff(ir.create_graph(lambda x: x * x, x))
    ir.main_graph.remove_op_created_hook(first)
    ops.relu(x)
    assert seen == [(1, "add"), (2, "add"), (2, "relu")]
    with pytest.raises(ValueError, match="no hook"):
        ir.main_graph.remove_op_created_hook(first)


def test_a_spec_is_a_hashable_mapping():
    spec = TensorSpec([np.int64(2)], xljax.int32, meta_shape=[4])
    assert dict(spec) == spec.to_dict() == {"shape": (2,), "dtype": xljax.int32, "meta_shape": (4,)}
    assert {spec: 1}[TensorSpec((2,), xljax.int32, (4,))] == 1
    assert spec != TensorSpec((2,), xljax.int32)


def test_only_streams_that_are_used_are_listed_and_after_compiling_only_reachable_ones(ir):
    _, dead, live = (xljax.h2d_stream((), xljax.float32) for _ in range(3))
    ir.create_graph(lambda: ops.host_load(dead))
    ops.host_load(live)
    assert ir.get_all_h2d_streams() == {dead, live}
    xljax.Session(ir)
    assert (ir.get_all_h2d_streams(), ir.get_all_d2h_streams()) == ({live}, set())
    with pytest.raises(RuntimeError, match="already prepared"):
        ir.replication_factor = 2


def test_the_schedule_moves_a_late_producer_up_and_keeps_the_rest_in_order(ir):
    main, x = ir.main_graph, xljax.variable(1.0)
    reader = ops.relu(x).producer
    ops.tanh(x)
    late = -x
    main.disconnect(reader, 0)
    main.connect(reader, 0, late)
    assert op_names(main) == ["relu", "tanh", "negate"]
    order = [op.operator.name for op in xljax.ir.schedule.schedule(main)]
    assert order == ["negate", "relu", "tanh"]
    main.order(reader, late.producer)
    with pytest.raises(ProgramError, match="cycle"):
        xljax.Session(ir)


def test_seeds_are_the_halves_of_numpys_64_bit_draws():
    drawn = np.random.default_rng(12).integers(0, 2**64 - 1, 6, np.uint64, endpoint=True)
    seeds = xljax.create_seeds(10, offset=2, batches_per_step=3, replicas=2)
    assert (seeds.shape, seeds.dtype, xljax.create_seeds(0).shape) == ((3, 2, 2), np.uint32, (2,))
    assert [divmod(int(n), 2**32) for n in drawn] == [tuple(pair) for pair in seeds.reshape(6, 2)]
    words = xljax.ir.host.seeds.uint64_to_two_uint32(drawn[0])
    assert words == tuple(seeds[0, 0])
    assert xljax.ir.host.seeds.two_uint32_to_uint64(*words) == drawn[0]
    with pytest.raises(ValueError, match="between"):
        xljax.ir.host.seeds.uint64_to_two_uint32(2**64)


def test_a_misspelt_option_is_refused(ir):
    with pytest.raises(AttributeError, match="replica_layout"):
        ir.options.replica_layouts = "spread"


def test_a_remote_buffer_can_be_redefined_but_not_emptied(ir):
    buffer = xljax.remote_buffer((2,), xljax.float32)
    buffer.set_remote_buffer_info(xljax.int32, (3, 4), 5)
    with pytest.raises(ValueError, match="^Entries must be a non-zero, positive integer"):
        buffer.set_remote_buffer_info(xljax.bool, (), 0)
    assert (buffer.tensor_dtype, buffer.tensor_shape, buffer.entries) == (xljax.int32, (3, 4), 5)


def test_only_the_hosts_shape_of_a_variable_has_the_axis_of_groups(ir):
    ir.replication_factor = 4
    w = xljax.variable(np.zeros((2, 3)), replica_grouping=ir.replica_grouping(group_size=2))
    assert (w.shape, w.shape_on_replica, w.shape_on_host) == ((3,), (3,), (2, 3))


@pytest.mark.parametrize("as_output", [False, True])
def test_an_edit_that_uses_a_tensor_of_another_graph_does_not_compile(ir, as_output):
    x = xljax.variable(3.0)
    square = ir.create_graph(lambda t: t * t, x)
    if as_output:
        square.add_output(x + 1.0)
    else:
        square.replace_uses(square.inputs[0], x)
    ops.call(square, x)
    with pytest.raises(ProgramError, match="is in `main`, and not in"):
        xljax.Session(ir)


def test_a_negative_index_cannot_be_connected(ir):
    x = xljax.variable(3.0)
    op = (x + x).producer
    ir.main_graph.disconnect(op, 1)
    with pytest.raises(xljax.errors.InternalError, match="no index -1"):
        ir.main_graph.connect(op, -1, x)


def test_the_error_for_a_returned_dict_names_the_dict(ir):
    with pytest.raises(ValueError, match="gave a str in a dict.*trees.create_graph"):
        ir.create_graph(lambda x: {"y": x}, SCALAR)


def test_a_remote_variable_needs_a_buffer_of_its_own_ir():
    with xljax.Ir().main_graph:
        buffer = xljax.remote_buffer((), xljax.float32)
    with xljax.Ir().main_graph as graph:
        xljax.remote_variable(1.0, buffer)
    with pytest.raises(ProgramError, match="another Ir"):
        graph.ir.to_jaxpr()
