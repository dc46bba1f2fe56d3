import numpy as np
import pytest

import xljax
from helpers import equations, op_names, run, store
from xljax import ops, transforms


def load(name="x"):
    return ops.host_load(xljax.h2d_stream((), xljax.float32, name))


def store_one():
    store(xljax.constant(1.0))


@pytest.mark.parametrize(
    ("steps", "ordered", "expected"),
    [
        ([load, store_one], False, "init multi_exchange"),
        ([load, load, store_one], False, "init init multi_exchange"),
        ([load], False, "init host_load"),
        ([], False, ""),
        ([load, store_one], True, "init multi_exchange"),
        ([store_one, store_one], True, "multi_exchange"),
        ([load, load], True, "init host_load init host_load"),
        ([store_one, load], True, "host_store init host_load"),
        ([store_one, lambda: -load(), store_one], False, "init negate host_store multi_exchange"),
        ([lambda: store(load()), store_one], False, "init host_load multi_exchange"),
    ],
)
def test_runs_of_independent_transfers_are_merged(ir, steps, ordered, expected):
    store_one()
    store_one()
    with xljax.in_sequence(ordered), transforms.merge_exchange():
        for step in steps:
            step()
    assert op_names(ir.main_graph) == ["host_store", "host_store", *expected.split()]


def test_a_merged_exchange_is_one_equation_that_shows_its_members(ir):
    buffer = xljax.remote_buffer((), xljax.float32)
    with transforms.merge_exchange():
        with xljax.ipu(1), xljax.io_tiles():
            x = load("features")
        with transforms.merge_exchange():
            ops.remote_store(buffer, 0, xljax.constant(2.0))
            ops.remote_code_load(ir.create_empty_graph(), "executable")
            y = ops.remote_load(buffer, 0)
    assert op_names(ir.main_graph) == ["init", "init", "multi_exchange"]
    assert (x.ipu, x.tile_set, y.ipu, y.tile_set) == (1, "io", 0, "compute")
    names = [equation.primitive.name for equation in equations(ir.to_jaxpr())]
    assert [name for name in names if "load" in name or "store" in name or "exch" in name] == [
        "multi_exchange"
    ]
    assert "load[stream=features ipu=1 tile_set=io], store[buffer=1 ipu=0" in str(ir.to_jaxpr())


def test_members_act_one_by_one():
    def build(x):
        buffer = xljax.remote_buffer((), xljax.float32)
        with transforms.io_tile_exchange():
            before = ops.remote_load(buffer, 0)
            ops.remote_store(buffer, 0, x)
            after = ops.remote_load(buffer, 0)
        return before, after

    assert run(build, np.float32(5)) == [0, 5]


def test_a_store_of_what_was_just_loaded_in_place_is_not_merged_with_that_load():
    def build(x):
        source, target = (xljax.remote_buffer((1,), xljax.float32) for _ in range(2))
        ops.remote_store(source, 0, xljax.constant([7.0]))
        first, second, again = ops.slice_(x, 0, 1), ops.slice_(x, 1, 2), ops.slice_(x, 0, 1)
        with transforms.merge_exchange():
            ops.remote_load_(source, 0, first)
            ops.remote_store(source, 0, second)
            ops.remote_store(target, 0, again)
        assert op_names(xljax.gcg())[-2:] == ["remote_store", "multi_exchange"]
        return ops.remote_load(source, 0), ops.remote_load(target, 0)

    assert run(build, np.float32([1, 2])) == [2, 7]


def test_the_merged_op_takes_its_members_place_in_a_sequence(ir):
    w = xljax.variable(1.0)
    with xljax.in_sequence():
        w += 1
        with transforms.merge_exchange():
            streams = [store(w), store(w)]
            w += 1
        with transforms.io_tile_exchange():
            streams += [store(w), store(w)]
        w += 1
    with xljax.Session(ir) as session:
        outputs = session.run()
    assert [outputs[stream] for stream in streams] == [2, 2, 3, 3]


def test_two_io_tile_exchanges_in_a_sequence_are_ordered(ir):
    w, buffer = xljax.variable(1.0), xljax.remote_buffer((), xljax.float32)
    with xljax.in_sequence():
        with transforms.io_tile_exchange():
            ops.remote_load_(buffer, 0, w)
            store_one()
        with transforms.io_tile_exchange():
            stream = store(w)
            store_one()
    with xljax.Session(ir) as session:
        assert session.run()[stream] == 0


def test_phases_are_not_merged_with_each_other(ir):
    buffer, one = xljax.remote_buffer((), xljax.float32), xljax.constant(1.0)
    with transforms.merge_exchange():
        ops.remote_store(buffer, 0, one)
        with xljax.execution_context(xljax.ExecutionContext.WeightsToHostFragment):
            ops.remote_store(buffer, 0, one)
    assert op_names(ir.main_graph) == ["remote_store"] * 2


def test_hooks_see_the_merged_op(ir):
    seen = []
    ir.main_graph.register_op_created_hook(seen.append)
    with transforms.merge_exchange():
        store_one()
        store_one()
    assert seen[2:] == list(ir.main_graph.ops)


def test_io_tile_exchange_verifies_that_one_op_remains(ir):
    with transforms.io_tile_exchange(verify_overlap=False):
        store(load())
    message = "^More than one Op remained after `io_tile_exchange`. .*`host_load`.*`host_store`"
    with pytest.raises(RuntimeError, match=message), transforms.io_tile_exchange():
        store(load())
    assert {op.placement.tile_set for op in ir.main_graph.ops} == {"io"}


def test_each_member_keeps_its_placement_among_stores_and_code_loads(ir):
    code, values = ir.create_empty_graph(), [xljax.constant(1.0) for _ in range(2)]
    with transforms.merge_exchange():
        with xljax.ipu(1):
            store(values[0])
        with xljax.ipu(2):
            first = load()
        ops.remote_code_load(code, "executable")
        with xljax.ipu(3):
            store(values[1])
        with xljax.ipu(4):
            second = load()
        ops.remote_code_load(code, "executable")
    assert op_names(ir.main_graph) == ["init", "init", "multi_exchange"]
    assert [t.ipu for t in (values[0], first, values[1], second)] == [1, 2, 3, 4]
