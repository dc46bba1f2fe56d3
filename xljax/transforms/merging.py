"""Merging neighbouring host and remote transfers into one op."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from xljax.ir.aliasing import Aliases
from xljax.ir.building.context import get_current_context, get_current_graph, in_sequence, io_tiles
from xljax.ir.op import Op
from xljax.ir.tensor import Tensor
from xljax.ops.copies import Init
from xljax.ops.exchange import Exchange, MultiExchange, Transfer, transfers_of


@contextlib.contextmanager
def merge_exchange() -> Iterator[None]:
    """Return a context manager that merges consecutive host and remote transfers into one op.

    The transfers of the block are merged when it ends. A run of transfers ends at any other op
    except `init`, and at a transfer that needs what an earlier one in the run loads. Results never
    change: merged transfers act as if they ran one by one.

    Examples:
        >>> with xljax.Ir().main_graph as main, transforms.merge_exchange():
        ...     x = ops.host_load(xljax.h2d_stream((4,), xljax.float32))
        ...     y = ops.host_load(xljax.h2d_stream((4,), xljax.float32))
        >>> x.producer is y.producer
        True
    """
    graph = get_current_graph()
    last_before = graph.ir._last_op_id
    yield
    merge_exchanges(graph.ops_after(last_before))


@contextlib.contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Return a context manager that puts its transfers on the IO tiles and merges them.

    It combines `io_tiles`, `merge_exchange` and `in_sequence(False)`, so the block counts as one
    step of any sequence around it.

    Args:
        verify_overlap: Whether to check that the block has become a single op, apart from `init`
            ops. On an IPU, only then can the transfers overlap with computation.

    Raises:
        RuntimeError: At the end of the block, if that check fails.
    """
    graph = get_current_graph()
    last_before = graph.ir._last_op_id
    with io_tiles(), merge_exchange(), in_sequence(False):
        yield
    remaining = [op for op in graph.ops_after(last_before) if not isinstance(op.operator, Init)]
    if verify_overlap and len(remaining) > 1:
        raise RuntimeError(
            f"More than one Op remained after `io_tile_exchange`. They are "
            f"{', '.join(op.describe() for op in remaining)}. Keep only transfers in the block, "
            "and none that needs the result of another."
        )


def merge_exchanges(ops: Iterable[Op]) -> None:
    """Merge the runs of transfers among ops that are neighbours in one graph's program order."""
    for members, inits in list(_runs(sorted(ops, key=lambda op: op.position))):
        # The merged op runs where its last member did, so after the `Init`s among them.
        if len(members) > 1 and {op for init in inits for op in init.after}.isdisjoint(members):
            _merge(members)


def _runs(ops: Sequence[Op]) -> Iterator[tuple[list[Op], list[Op]]]:
    """Yield each run of transfers that can be merged, with the `Init` ops between them."""
    aliases = Aliases()
    members: list[Op] = []
    inits: list[Op] = []
    loaded: set[Tensor] = set()
    overwritten: dict[Tensor, list[Tensor]] = defaultdict(list)  # by the owner of the storage

    def joins(op: Op) -> bool:
        if not isinstance(op.operator, Exchange) or op.phase is not members[0].phase:
            return False
        reads = [t for index, t in enumerate(op.operands) if index not in op.operator.writes]
        return loaded.isdisjoint(op.operands) and not any(
            aliases.overlap(t, target)
            for t in reads
            for root in aliases.roots(t)
            for target in overwritten[root]
        )

    def run() -> tuple[list[Op], list[Op]]:
        return members, [init for init in inits if init.position < members[-1].position]

    for op in ops:
        if isinstance(op.operator, Init):
            inits += [op] * bool(members)
            continue
        if members and not joins(op):
            yield run()
            members, inits, loaded, overwritten = [], [], set(), defaultdict(list)
        if isinstance(op.operator, Exchange):
            members.append(op)
            loaded.update(op.results)
            for target in map(op.operand, op.operator.writes):
                for root in aliases.roots(target):
                    overwritten[root].append(target)
    if members:
        yield run()


def _merge(members: Sequence[Op]) -> None:
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    transfers: list[Transfer] = []
    for op in members:
        transfers += (
            transfer._replace(
                first_input=len(inputs) + transfer.first_input,
                first_output=len(outputs) + transfer.first_output,
            )
            for transfer in transfers_of(op)
        )
        inputs += op.operands
        outputs += op.results

    last, graph = members[-1], members[-1].graph
    merged = graph.add_op(MultiExchange(tuple(transfers)), last.settings, inputs)
    merged.position = last.position
    for op in members:
        graph.erase(op, successor=merged)
    for index, tensor in enumerate(outputs):
        graph.connect_output(merged, index, tensor)

    context = get_current_context()
    if chain := context.chains.get((graph, merged.phase)):
        chain.replace(set(members), merged, ordered=context.sequence_mode is True)
    graph.run_op_created_hooks(merged)
