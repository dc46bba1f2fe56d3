"""The patterns by name, and the loop that applies them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeAlias, get_args

from xljax.ir.graph import Graph
from xljax.ir.op import Op
from xljax.transforms.patterns import copies, folding, fusions, losses, substitutions
from xljax.transforms.patterns.editor import Editor

Level: TypeAlias = Literal["minimal", "default"]


class Pattern(NamedTuple):
    """A function that rewrites an op if it matches, and returns whether it did."""

    rewrite: Callable[[Editor, Op], bool]
    level: Level = "default"


_PATTERNS = {
    pattern.rewrite.__name__: pattern
    for pattern in (
        Pattern(folding.fold_constants, "minimal"),
        Pattern(fusions.cast_before_broadcast),
        Pattern(copies.drop_copy_into_producer),
        Pattern(copies.drop_copy),
        Pattern(losses.fuse_softmax_grad),
        Pattern(losses.fuse_loss_with_softmax_grad),
        Pattern(copies.no_op_to_identity),
        Pattern(substitutions.minus_one_to_negate),
        Pattern(fusions.padded_sum_to_concat),
        Pattern(substitutions.sum_to_add),
        Pattern(substitutions.split_grad_to_concat),
        Pattern(substitutions.split_to_slices),
        Pattern(copies.all_reduce_to_identity, "minimal"),
        Pattern(losses.skip_loss_grad_cast),
        Pattern(fusions.transposes_to_reshape),
    )
}


def pattern_names(level: str = "default") -> list[str]:
    """Return the names of a level's patterns, in the order in which they are tried on each op.

    Args:
        level: `"default"` for all the patterns of `apply_patterns`, or `"minimal"` for a few.

    Raises:
        ValueError: If `level` is neither.

    Examples:
        >>> transforms.pattern_names("minimal")
        ['fold_constants', 'all_reduce_to_identity']
    """
    if level not in get_args(Level):
        raise ValueError(
            f"The level is one of {get_args(Level)}, not {level!r}. Give pattern names in a list."
        )
    return [name for name, pattern in _PATTERNS.items() if level in ("default", pattern.level)]


def apply_patterns(graph: Graph, patterns: str | Iterable[str] = "default") -> Counter[str]:
    """Simplify a graph with local rewrites, until none of them matches any more.

    The graph keeps its inputs, outputs and variables, and computes what it did. Other tensors may
    be removed, so finish building it first.

    Args:
        graph: The graph to edit. Graphs that it calls are left alone.
        patterns: The level `"minimal"` or `"default"`, or a list of some of the `pattern_names`.

    Returns:
        How often each pattern matched, by name.

    Raises:
        TypeError: If `graph` is not a Graph.
        ValueError: If the level or the name of a pattern is unknown.

    Examples:
        >>> spec = xljax.TensorSpec((4,), xljax.float32)
        >>> graph = xljax.Ir().create_graph(lambda x: x * -1.0, spec)
        >>> transforms.apply_patterns(graph)
        Counter({'minus_one_to_negate': 1})
    """
    names = set(pattern_names(patterns) if isinstance(patterns, str) else patterns)
    if unknown := names - _PATTERNS.keys():
        raise ValueError(f"Unknown patterns {sorted(unknown)}. There are {pattern_names()}.")
    rewrites = {name: pattern.rewrite for name, pattern in _PATTERNS.items() if name in names}
    counts: Counter[str] = Counter()
    while fired := _sweep(Editor(graph), rewrites):
        counts += fired
    return counts


def _sweep(editor: Editor, rewrites: dict[str, Callable[[Editor, Op], bool]]) -> Counter[str]:
    """Try each op in order, and its replacements straight away, so that few sweeps are needed."""
    fired: Counter[str] = Counter()
    graph, pending = editor.graph, editor.ops[::-1]
    while pending:
        if editor.may_edit(op := pending.pop()):
            newest = graph.ir._last_op_id
            if name := next((n for n, rewrite in rewrites.items() if rewrite(editor, op)), None):
                fired[name] += 1
                pending += reversed(graph.ops_after(newest))
    return fired
