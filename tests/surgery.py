"""Graph transforms that use PopART's private objects alone, as popxl-addons' do."""

import contextlib
from collections import defaultdict

from popxl.context import get_current_context

import popart._internal.ir as _ir
import popxl
from popxl import ops

public = popxl.Tensor._from_pb_tensor


def reaches(outer, graph):
    return outer is graph or any(reaches(callee, graph) for callee in outer.getCalledGraphs())


def route(t, graph, regions):
    """Give every call and loop between `t` and `graph` an input for it. Return the innermost."""
    home, found = t._pb_tensor.getGraph(), t
    for op in home.getOps():
        if isinstance(op, _ir.op.CallOp | _ir.op.LoopOp) and reaches(
            op.getCalledGraph(), graph._pb_graph
        ):
            found = route(pass_in(t, op, regions), graph, regions)
    return found


def pass_in(t, op, regions):
    callee = popxl.Graph._from_pb(op.getCalledGraph())
    if not op.hasInputTensor(t._pb_tensor):
        if isinstance(op, _ir.op.LoopOp):
            op.addLoopInput(
                op.getNumExplicitInputs(), t.id, callee._create_tensor_id(t.name), False
            )
        else:
            index = len(op.getInputIndexMap())
            if index == len(callee.inputs):  # and otherwise another site has added it
                with callee:
                    popxl.graph_input(t.shape, t.dtype, t.name)
            op.connectInTensor(op.subgraphInToOpInIndex(index), t.id)
    index = op.inIndex(t._pb_tensor)
    op.addModified(index, regions)
    return public(op.getCalledGraph().getInputTensor(op.opInToSubgraphInIndex(index)))


def whole(t):
    return [_ir.view.Region.getFull(t.shape)]


def clone(op, graph, inner):
    """Clone an op. `inner` maps its inputs to tensors of `graph`, and gains its outputs."""
    new = op.cloneIntoGraph(graph._pb_graph)
    for index, t in op.getInputIndexMap().items():
        source = [op.getSourceIpu(t.id)] if isinstance(op, _ir.op.IpuCopyOp) else []
        new.connectInTensor(index, inner[public(t)].id, *source)
    for index, t in op.getOutputIndexMap().items():
        name = public(t).name
        new.createAndConnectOutTensor(
            index, graph._create_tensor_id(name) if graph.is_main else name
        )
    new.setup()
    inner |= {public(t): public(new.outTensor(i)) for i, t in op.getOutputIndexMap().items()}
    return new


def erase(graph, originals):
    for op in originals:
        op.disconnectAllInputs()
        op.disconnectAllOutputs()
        graph._pb_graph.eraseOp(op.id)


def move_into_loop(graph, count, in_creation_order=False):
    low_level = graph._pb_graph
    originals = low_level.getOps() if in_creation_order else low_level.getOpSchedule()
    body = graph.ir.create_empty_graph("body")
    with graph:
        loop = ops.repeat_with_info(body, count)._op
    inner, clones = {}, {}
    for op in originals:
        for t in op.getInputTensors():
            if public(t) not in inner:
                inner[public(t)] = route(public(t), body, t.modifiedRegionsByOps(originals))
        clones[op] = [clone(op, body, inner)]
    low_level.topoCons().transferToSubgraph(loop, clones, True)
    erase(graph, originals)


def zeros_beside(t):
    with popxl.ipu(t.ipu):
        return ops.init(t.shape, t.dtype)


class Pipeline:
    """Records the ops of each stage, and replaces them with calls of a graph for each."""

    def __init__(self):
        self.graph, self.stages = popxl.gcg(), defaultdict(list)

    @contextlib.contextmanager
    def stage(self, number):
        handle = self.graph.register_op_created_hook(self.stages[number].append)
        yield
        self.graph.remove_op_created_hook(handle)

    def run(self, steps):
        ir, count = self.graph.ir, len(self.stages)
        everything = [op for stage in self.stages.values() for op in stage]
        crossing = {
            public(t): zeros_beside(public(t))
            for stage in self.stages.values()
            for op in stage
            for t in op.getOutputTensors()
            if any(consumer not in stage for consumer in t.consumers.getOps())
        }
        graphs = [ir.create_empty_graph(f"stage{number}") for number in range(count)]

        def cycle(first, last):
            for graph in reversed(graphs[first:last]):  # each reads before the previous one writes
                ops.call(graph)

        for last in range(1, count):
            cycle(0, last)
        ops.repeat(ir.create_graph(cycle, 0, count), steps - count + 1)
        for first in range(1, count):
            cycle(first, count)

        for number, graph in enumerate(graphs):
            inner = {}
            for op in self.stages[number]:
                for t in map(public, op.getInputTensors()):
                    if t not in inner:
                        regions = t._pb_tensor.modifiedRegionsByOps(everything)
                        empty = [_ir.view.Region.getEmpty(t.rank)]
                        inner[t] = route(crossing.get(t, t), graph, regions or empty)
                get_current_context()._add_in_sequence_topocons(clone(op, graph, inner))
            made = [public(t) for op in self.stages[number] for t in op.getOutputTensors()]
            for t in filter(crossing.__contains__, made):
                buffer = route(crossing[t], graph, whole(t))
                with graph, popxl.ipu(inner[t].ipu):
                    ops.var_updates.copy_var_update_(buffer, inner[t])
        erase(self.graph, everything)
