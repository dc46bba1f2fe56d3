"""The gradient of one op, as ops of the gradient graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from xljax.dataflow.opening import runnable
from xljax.errors import ProgramError
from xljax.ir import dtypes
from xljax.ir.building.pytrees import is_inexact_tensor
from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.ir.operator import Callee, Saves, SavesOnly
from xljax.ir.tensor import Tensor
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.reducing import ReplicatedAllReduce
from xljax.ops.collectives.scattering import ReduceScatter
from xljax.ops.control_flow.loops import add_loop_header
from xljax.ops.control_flow.operators import LOOP_HEADER, Call, Conditional, Repeat
from xljax.ops.custom import Custom, OpenedCall
from xljax.transforms.gradients import reductions
from xljax.transforms.gradients.info import GradGraphInfo
from xljax.transforms.gradients.operators import Grad, Unstack
from xljax.transforms.gradients.writer import Writer


class Request(NamedTuple):
    """A forward op whose gradient is to be written."""

    op: Op
    wanted: Collection[int]
    """The inputs whose gradients are needed."""
    dys: Mapping[int, Tensor]
    """The gradients of those outputs that have one."""
    writer: Writer
    saved: Callable[[Tensor], Tensor]
    """Gives a forward tensor's value in the gradient graph."""
    info_of: Callable[[Graph], GradGraphInfo]
    """Gives the gradient of a called graph."""


def differentiable_inputs(op: Op) -> list[int]:
    """Return the inputs of an op that can get a gradient."""
    return [
        index
        for index, t in enumerate(op.inputs)
        if t is not None and t.dtype is not dtypes.bool and op.operator.has_gradient(index, t.spec)
    ]


def pull_back(request: Request) -> dict[int, Tensor]:
    """Write an op's gradient, and return it for each input that gets one."""
    match request.op.operator:
        case OpenedCall(custom=custom):
            return _custom(request, custom)
        case Call():
            return _call(request, request.op.operator.callees[0], request.writer, lambda t: t)
        case Conditional():
            return _conditional(request)
        case Repeat() as loop:
            return _repeat(request, loop)
        case Custom() as custom:
            return _custom(request, custom)
    op, writer = request.op, request.writer
    match op.operator:
        case ReplicatedAllReduce(exact=True, shared=None) | ReduceScatter(exact=True):
            return {0: reductions.across_replicas(op, _all_dys(request)[0], writer, request.saved)}
        case AllReduce(exact=True):
            dxs = reductions.across_ipus(op, _all_dys(request), writer, request.saved)
            return dict(enumerate(dxs))
    if adjoint := op.operator.adjoint(op):
        return dict(enumerate(writer.append(adjoint, _all_dys(request))))
    if isinstance(op.operator.saves, tuple):
        return {i: _grad(request, [i])[0] for i in request.wanted}
    wrt = differentiable_inputs(op)
    return dict(zip(wrt, _grad(request, wrt)))


def _all_dys(request: Request) -> list[Tensor]:
    """Return a gradient for each output, with zeros where there is none."""
    results = enumerate(request.op.results)
    return [request.writer.total(_at(request.dys, index), t.spec) for index, t in results]


def _by_index(op: Op, wrt: list[int], saves: Saves) -> SavesOnly:
    """Return the indices of the inputs and outputs that the flags in `saves` stand for."""
    roles = dict.fromkeys(differentiable_inputs(op), Saves.SIBLINGS)
    roles |= dict.fromkeys(wrt, Saves.OPERAND)
    present = (index for index, t in enumerate(op.inputs) if t is not None)
    inputs = tuple(index for index in present if roles.get(index, Saves.CONTROLS) in saves)
    return SavesOnly(inputs, tuple(range(len(op.outputs))) if Saves.RESULT in saves else ())


def gradient_operator(op: Op, wrt: list[int], given: Iterable[int]) -> tuple[Grad, SavesOnly]:
    """Return the operator for some inputs' gradients, and the forward values that it takes."""
    saves = op.operator.saves
    if isinstance(saves, tuple):
        saves = saves[wrt[0]]
    saved = saves if isinstance(saves, SavesOnly) else _by_index(op, wrt, saves)
    operator = Grad(
        op.operator,
        tuple(None if t is None else t.spec for t in op.inputs),
        tuple(t.spec for t in op.results),
        tuple(wrt),
        tuple(given),
        saved.inputs,
    )
    return operator, saved


def _grad(request: Request, wrt: list[int]) -> list[Tensor]:
    op = request.op
    operator, saved = gradient_operator(op, wrt, request.dys)
    values = [*map(op.operand, saved.inputs), *(op.results[index] for index in saved.outputs)]
    inputs = [*request.dys.values(), *map(request.saved, values)]
    return request.writer.append(operator, inputs, [f"{op.operand(i).name}_grad" for i in wrt])


def _custom(request: Request, custom: Custom) -> dict[int, Tensor]:
    """Write a custom op's gradient for only the wanted inputs, as JAX may fail on the others."""
    op, wrt = request.op, list(request.wanted)
    dys = {i: dy for i, dy in request.dys.items() if is_inexact_tensor(op.results[i])}
    if not dys:
        return {}
    operator = runnable(custom.gradient(op, wrt, list(dys)), op.graph.ir, request.writer.settings)
    terms = [request.writer.total([dy], op.results[i].spec) for i, dy in dys.items()]
    inputs = [*terms, *map(request.saved, op.operands)]
    names = [f"{op.operand(i).name}_grad" for i in wrt]
    return dict(zip(wrt, request.writer.append(operator, inputs, names)))


def _call(
    request: Request, callee: Callee, writer: Writer, inside: Callable[[Tensor], Tensor]
) -> dict[int, Tensor]:
    """Add a call of a callee's gradient. `inside` maps our tensors into the graph of `writer`."""
    op, graph = request.op, callee.graph
    info = request.info_of(graph)
    indices = {t: callee.first_input + index for index, t in enumerate(graph.inputs)}
    taken = {c.fwd_tensor for c in info.expected_inputs if c.is_gradient}
    dys = [
        (t, request.dys[i]) for i, t in enumerate(graph.outputs) if t in taken and i in request.dys
    ]
    if not dys or not any(indices.get(t) in request.wanted for t in info.outputs):
        return {}
    outer = dict(zip(graph.outputs, op.results)) | {t: op.operand(i) for t, i in indices.items()}

    def saved(t: Tensor) -> Tensor:
        if t not in outer:
            raise ProgramError(
                f"The gradient of {op.describe()} needs {t.describe()}, "
                f"which is no input or output of {graph.describe()}."
            )
        return inside(request.saved(outer[t]))

    dxs = _call_gradient(writer, info, ((t, inside(dy)) for t, dy in dys), saved)
    return {indices[t]: dx for t, dx in dxs.items() if indices.get(t) in request.wanted}


def _call_gradient(
    writer: Writer,
    info: GradGraphInfo,
    dys: Iterable[tuple[Tensor, Tensor]],
    saved: Callable[[Tensor], Tensor],
) -> dict[Tensor, Tensor]:
    """Call a gradient graph with zeros for missing gradients. All keys are forward tensors."""
    terms = defaultdict(list)  # a tensor can be several outputs at once
    for t, dy in dys:
        terms[t].append(dy)
    arguments = [
        writer.total(terms.pop(c.fwd_tensor, []), parameter.spec)
        if c.is_gradient
        else saved(c.fwd_tensor)
        for c, parameter in zip(info.expected_inputs, info.graph.inputs)
    ]
    return dict(zip(info.outputs, writer.append(Call(info.graph), arguments)))


def _conditional(request: Request) -> dict[int, Tensor]:
    """Write a conditional on the same condition, whose branches are the branches' gradients."""
    op, writer = request.op, request.writer
    branches, results = [], []
    for callee in op.operator.callees:
        branch = Writer(
            op.graph.ir.add_derived_graph(callee.graph, "branch_bwd", glue=True), op.settings
        )
        branches.append(branch)
        results.append(_call(request, callee, branch, branch.capture))
    if not (wrt := [index for dxs in results for index in dxs]):
        for branch in branches:
            op.graph.ir.remove_graph(branch.graph)
        return {}
    for branch, dxs in zip(branches, results):
        for index in wrt:
            branch.graph.add_output(branch.total(_at(dxs, index), op.operand(index).spec))
    first, second = branches
    operator = Conditional(first.graph, second.graph, len(first.captured))
    inputs = [request.saved(op.operand(0)), *first.captured, *second.captured]
    return dict(zip(wrt, writer.append(operator, inputs)))


def _repeat(request: Request, loop: Repeat) -> dict[int, Tensor]:
    """Write a loop's gradient as a second loop, which takes the iterations in reverse.

    The forward loop stacks what each iteration saves, and the second loop unstacks it. The second
    loop carries the gradients of the carried values, and running sums for the other inputs.
    """
    op, writer, graph = request.op, request.writer, loop.graph
    parameters = graph.inputs
    carried = dict.fromkeys(filter(loop.feeds_back, differentiable_inputs(op)))
    initial = {i: _at(request.dys, i - LOOP_HEADER) for i in carried}
    if not loop.count:
        return {i: writer.total(initial.get(i, []), op.operand(i).spec) for i in request.wanted}

    info = request.info_of(graph)
    returned = set(info.outputs)
    reached = [i for i in request.wanted if parameters[i] in returned]
    if not reached:
        return {}
    initial |= {i: [] for i in reached if i not in initial}

    body = Writer(op.graph.ir.add_derived_graph(graph, "reversed", glue=True), op.settings)
    iteration = add_loop_header(body.graph, op.source)
    state = {i: body.graph.add_input("gradient", op.operand(i).spec, op.source) for i in initial}
    results = graph.outputs[1:]
    stacks = {t: k for k, t in enumerate(results) if k >= loop.carried}
    invariants = {t: i for i, t in enumerate(parameters) if i >= LOOP_HEADER + loop.carried}

    def unstack(stack: Tensor, like: Tensor) -> Tensor:
        return body.append(Unstack(like.spec), [body.capture(stack), iteration], [like.name])[0]

    def saved(t: Tensor) -> Tensor:
        if t in invariants:
            return body.capture(request.saved(op.operand(invariants[t])))
        if t not in stacks:
            stacks[t] = len(op.outputs)
            graph.add_output(t)
        return unstack(request.saved(op.results[stacks[t]]), t)

    dys = [(results[i - LOOP_HEADER], state[i]) for i in carried]
    dys += [
        (results[k], unstack(dy, results[k])) for k, dy in request.dys.items() if k >= loop.carried
    ]
    dxs = _call_gradient(body, info, dys, saved)
    for i, so_far in state.items():
        terms = [so_far] * (i not in carried) + _at(dxs, parameters[i])
        body.graph.add_output(body.total(terms, so_far.spec))

    starts = [writer.total(terms, op.operand(i).spec) for i, terms in initial.items()]
    inputs = [*[None] * LOOP_HEADER, *starts, *body.captured]
    totals = dict(zip(initial, writer.append(Repeat(body.graph, loop.count, len(state)), inputs)))
    return {i: totals[i] for i in reached}


def _at(gradients: Mapping, key: object) -> list[Tensor]:
    """Return a gradient as a list of terms, which is empty if there is none."""
    return [gradients[key]] if key in gradients else []
