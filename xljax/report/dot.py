"""Programs in Graphviz's DOT language."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from xljax.ir.graph import Graph
from xljax.ir.ir import Ir


def write_dot(ir: Ir, name: str, folder: str | os.PathLike[str] | None) -> None:
    """Write `<name>_r0.dot`, with one cluster for each graph."""
    lines = (line for number, graph in enumerate(ir.graphs) for line in _cluster(number, graph))
    path = Path(folder or ".", f"{name}_r0.dot")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["digraph program {", *lines, "}\n"]), encoding="utf-8")


def _cluster(number: int, graph: Graph) -> Iterator[str]:
    nodes = {t: f"t{number}_{index}" for index, t in enumerate(graph.tensors)}
    yield f"  subgraph cluster_{number} {{"
    yield f"    label={_label(graph.id or 'main')};"
    for t, node in nodes.items():
        yield f"    {node} [shape=plaintext, label={_label(t.name, str(t.spec))}];"
    for op in graph.ops:
        label = _label(op.operator.name, f"IPU {op.placement.ipu}")
        yield f"    op{op.id} [shape=box, label={label}];"
        yield from (f"    {nodes[t]} -> op{op.id};" for t in op.inputs if t is not None)
        yield from (f"    op{op.id} -> {nodes[t]};" for t in op.outputs if t is not None)
    yield "  }"


_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


def _label(*lines: str) -> str:
    return '"' + "\n".join(lines).translate(_ESCAPES) + '"'
