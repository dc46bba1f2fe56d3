"""Opening custom ops, which means replacing them with the ordinary ops that they consist of."""

from __future__ import annotations

from xljax.dataflow.building import Builder, Reader, by_line
from xljax.dataflow.collectives import uses_replicas
from xljax.dataflow.lines import Line
from xljax.dataflow.nodes import Block, Step, Value, nodes_in
from xljax.dataflow.parts import Part
from xljax.dataflow.reading import type_of_tensor
from xljax.dataflow.writing import GraphWriter, ProgramWriter
from xljax.errors import ProgramError
from xljax.ir.building.context import get_current_context
from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.schedule import reachable_graphs
from xljax.ir.settings import Settings
from xljax.ir.source import user_source
from xljax.jaxprs import equations_in
from xljax.ops.custom import Custom, OpenedCall


def block_of(custom: Custom, settings: Settings, reader: Reader, merges: bool = True) -> Block:
    """Return a custom op's function as a block, with an origin for each of the user's lines.

    If `merges` is true, a step that is repeated on the same operands is computed only once.
    """
    builder, specs = Builder(reader), custom.input_specs
    builder.merges = merges
    inputs = [Value(type_of_tensor(s), name) for s, name in zip(specs, custom.parameters)]
    outputs = builder.read(custom.jaxpr, inputs, by_line(custom.title, settings), Line())
    return Block(custom.title, inputs, builder.nodes, outputs)


def runnable(custom: Custom, ir: Ir, settings: Settings) -> Operator:
    """Return the operator to add to a graph for a custom op.

    That is `custom` itself, unless it has collectives or values named with `checkpoint_name`. Those
    have to be ops and tensors of the program, so the result is then a call of a new graph.
    """
    is_named = not custom.forward and any(
        equation.primitive.name == "name" for equation in equations_in(custom.jaxpr)
    )
    if not (uses_replicas(custom.jaxpr) or (is_named and custom.can_be_opened)):
        return custom
    if not custom.can_be_opened:
        raise ProgramError(
            f"`{custom.title}` ({settings.source}) has both collectives and values that are not "
            "arrays. Make it several ops."
        )
    reader = Reader(ir.replication_factor, keeps_names=is_named)
    block = block_of(custom, settings._replace(scope=()), reader)
    for node in nodes_in([block]):
        if isinstance(step := node.action, Step) and step.uses_replicas:
            raise ProgramError(
                f"{node.origin.describe()} uses the replicas in a `{step.name}`, which no op of "
                "xljax's can stand for. For a loop, use `jax.lax.scan`."
            )
    writer = ProgramWriter(ir)
    graph = writer.graph_of(block, settings, specs=(custom.input_specs, custom.output_specs))
    return OpenedCall(graph, custom=custom)


def open_custom_ops(root: Graph | Ir) -> None:
    """Replace each custom op with ordinary ops, which compute the same and have the same gradient.

    Each of the user's lines becomes an op, with its `jax.named_scope`s as its name scopes, and so
    does each matrix product or convolution. `scan` becomes a loop and `cond` a conditional. A
    function with a custom gradient or under `jax.checkpoint` stays whole, as does `while_loop`.
    The new ops can be printed, drawn and watched, and `autodiff` saves their operands. A custom op
    that has values other than arrays inside, such as a `jax.new_ref`, is left as it is.

    Args:
        root: The graph to edit, with all graphs that it calls. An Ir stands for all its graphs.

    Raises:
        TypeError: If `root` is neither a Graph nor an Ir.

    Examples:
        >>> @xljax.custom_op
        ... def layer(x, w):
        ...     return jnp.tanh(x @ w)
        >>> ir, spec = xljax.Ir(), xljax.TensorSpec((4, 4), xljax.float32)
        >>> graph = ir.create_graph(lambda x, w: layer(x, w), spec, spec)
        >>> len(graph.ops)
        1
        >>> transforms.open_custom_ops(graph)
        >>> len(graph.ops)
        2
    """
    if not isinstance(root, Graph | Ir):
        raise TypeError(
            f"Custom ops are opened in a Graph or an Ir ({user_source()}), not {root!r}."
        )
    ir, graphs = (root, root.graphs) if isinstance(root, Ir) else (root.ir, reachable_graphs(root))
    reader, writer = Reader(ir.replication_factor, keeps_rules=True), ProgramWriter(ir)
    with ir.transaction():
        for op in [op for graph in graphs for op in graph.ops]:
            custom = op.operator
            if isinstance(custom, Custom) and not isinstance(custom, Part) and custom.can_be_opened:
                replace(op, block_of(custom, op.settings, reader), writer)


def replace(op: Op, block: Block, program: ProgramWriter) -> None:
    """Replace an op with the ops of a block, which take over its results and its ordering."""
    graph, operands, results = op.graph, op.operands, op.results
    earlier, later = [*op.after], [*op.before, *(user for t in results for user in t.consumers)]
    graph.erase(op)
    writer = GraphWriter(
        program,
        graph,
        op.settings,
        dict(zip(block.inputs, operands)),
        dict(zip(block.outputs, results)),
    )
    writer.write(block)
    for v, t in zip(block.outputs, results):
        if t.producer is None:
            writer.copy(v, t.spec, into=t)
    for index, new in enumerate(writer.ops):
        graph.amend(new, position=(*op.position, index), is_clone=op.is_clone)
    for other in earlier if writer.ops else ():
        graph.order(other, writer.ops[0])
    for other in later if writer.ops else ():
        graph.order(writer.ops[-1], other)
    for chain in get_current_context().chains.values() if writer.ops else ():
        if op in chain.ends:
            chain.replace([op], writer.ops[-1], ordered=False)
