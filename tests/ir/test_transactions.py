"""A failed edit leaves nothing behind."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings

import xljax
from helpers import on_purpose, run, store
from random_programs.build import Builder
from random_programs.generate import redundant_stateful_programs
from xljax import ops, transforms
from xljax.ir.building.context import get_current_context
from xljax.ir.editing.copying import copy_graph


class Abandoned(Exception):
    pass


@contextlib.contextmanager
def abandoned(ir):
    with pytest.raises(Abandoned), ir.transaction():
        yield
        raise Abandoned


def everything(ir):
    """Return all that makes up a program, in order, down to the links between its parts."""

    def frozen(value):
        if isinstance(value, dict):
            return [(key, frozen(item)) for key, item in value.items() if item != {}]
        return type(value)(value) if isinstance(value, list | set) else value

    parts = [part for g in ir.graphs for part in (g, *g.ops, *g._tensors.values())]
    ignored = {"_uses", "_indices", "host_data"}
    found = [{k: frozen(v) for k, v in vars(part).items() if k not in ignored} for part in parts]
    indices = [op.indices_of(t) for g in ir.graphs for op in g.ops for t in op.operands]
    return str(ir), found, indices, frozen(ir._streams), frozen(ir._buffers)


@on_purpose
@settings(max_examples=settings().max_examples // 2)
@given(redundant_stateful_programs, redundant_stateful_programs)
def test_building_and_rewriting_are_undone(first, second):
    def build(program):
        parameters = [xljax.variable(np.zeros(shape, np.int32)) for shape in program.parameters]
        for t in Builder(ir, xljax.int32).function(program, parameters)[::3]:
            store(t)

    with (ir := xljax.Ir()).main_graph, xljax.in_sequence():
        build(first)
        before = everything(ir)
        with abandoned(ir):
            build(second)
            for graph in ir.graphs:
                transforms.apply_patterns(graph)
                transforms.apply_in_place(graph)
        assert everything(ir) == before


def test_a_failed_function_takes_its_nested_graphs_and_its_changes_to_others_with_it(ir):
    x = xljax.variable(2.0)
    square = ir.create_graph(lambda x: ops.exp(x) * x, x)
    site, made = ops.call_with_info(square, x), []
    before = everything(ir)

    def failing(x):
        made.append(ir.create_graph(ops.relu, x))
        made.extend([xljax.h2d_stream((), xljax.float32), xljax.remote_buffer((), xljax.float32)])
        transforms.autodiff(square)
        site.set_parent_input_modified(site.inputs[0])
        with ir.main_graph:
            made.append(xljax.variable(1.0))
        raise Abandoned

    for create in (ir.create_graph, xljax.trees.create_graph):
        with pytest.raises(Abandoned):
            create(failing, x)
        assert everything(ir) == before
    uses = lambda g: ops.call(g, x), ops.host_load, lambda b: ops.remote_load(b, 0), ops.relu
    for use, leftover in zip(uses, made):
        with pytest.raises(ValueError, match="no longer in the program .test_transactions.py"):
            use(leftover)


def test_an_inner_failure_keeps_the_outer_edits_and_the_sequence():
    def build(x):
        with x.ir.transaction():
            ops.add_(x, xljax.constant(1.0))
            with abandoned(x.ir):
                ops.add_(x, xljax.constant(100.0))
            before = ops.identity(x)
        return before, ops.add_(x, x)

    assert run(build, np.float32(1)) == [2, 4]


def test_transforms_that_add_and_remove_graphs_or_merge_ops_are_undone(ir):
    with xljax.in_sequence():
        w, stream = xljax.variable(1.0), xljax.h2d_stream((), xljax.float32)
        square = ir.create_graph(lambda x: x * x, w)
        looped = ir.create_graph(lambda x: ops.repeat(square, 2, x), w)
        ops.call(looped, w)
        with xljax.in_sequence(False):
            ops.host_load(stream)
        before, ends = everything(ir), chain_ends()
        with abandoned(ir):
            with transforms.io_tile_exchange():
                ops.host_load(stream), ops.host_load(stream)
            transforms.pipeline([transforms.Stage(looped, w)], 2, grads_required=[w])
            transforms.decompose_sum(transforms.recompute(transforms.autodiff(looped)).graph)
            looped.remove_output(0)
        assert (everything(ir), chain_ends()) == (before, ends)


def chain_ends():
    return [chain.ends for chain in get_current_context().chains.values() if chain.ends]


def test_the_journal_of_unordered_ops_is_linear_in_size(ir):
    def peak(count):
        tracemalloc.start()
        with ir.transaction(), xljax.in_sequence(False):
            x = xljax.constant(0.0)
            for _ in range(count):
                x = x + 1.0  # each is a transaction, because of its constant
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size / count

    assert peak(1500) < 1.3 * peak(100)


def test_a_copy_of_a_graph_is_independent_of_it_and_of_its_callees():
    def build(x):
        inner = x.ir.create_graph(lambda x: x * 2, x)
        outer = x.ir.create_graph(lambda x: ops.repeat(inner, 3, x), x)
        copy = copy_graph(outer)
        inner.constants[0].host_data = np.float32(10)
        return *ops.call(outer, x), *ops.call(copy, x)

    assert run(build, np.float32(1)) == [1000, 8]
