"""Pictures of programs, for notebooks and files."""

from __future__ import annotations

import numbers
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from xljax.ir.graph import Graph
from xljax.ir.ir import Ir
from xljax.ir.schedule import reachable_despite_cycles
from xljax.ir.source import user_source
from xljax.ops.arguments import require_choice
from xljax.report.opened import OpenedOps
from xljax.report.outline import Outline

Direction: TypeAlias = Literal["down", "right"]

_FORMATS = ("svg", "png", "pdf", "dot")
_MOST_LINES = 100
_INSTALL = (
    "Drawing needs Graphviz's `dot` program on the PATH. Install it with `apt install graphviz`, "
    "`brew install graphviz`, `conda install graphviz` or `winget install graphviz`."
)


@dataclass(frozen=True)
class Picture:
    """A picture that shows in a notebook, and can be saved. `draw` makes it.

    Attributes:
        dot: The source, in Graphviz's DOT language.
    """

    dot: str = field(repr=False)
    _program: Graph | Ir

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a file.

        Args:
            path: The file. Its suffix chooses the format: `.svg`, `.png`, `.pdf` or `.dot`.

        Raises:
            ValueError: If the suffix is none of those.
            RuntimeError: If Graphviz's `dot` program is missing. A `.dot` file does not need it.
        """
        path = Path(path)
        if (kind := path.suffix[1:].lower()) not in _FORMATS:
            raise ValueError(
                f"The file's name ({user_source()}) must end in one of "
                f".{', .'.join(_FORMATS)}, but is {path.name!r}."
            )
        if (content := self._render(kind)) is None:
            raise RuntimeError(f"{_INSTALL} A .dot file can be saved without it.")
        path.write_bytes(content)

    def _render(self, kind: str) -> bytes | None:
        """Return a file's content, or None if that needs `dot` and it is missing."""
        import graphviz

        source = self.dot.encode()
        try:
            return source if kind == "dot" else graphviz.pipe("dot", kind, source, quiet=True)
        except graphviz.ExecutableNotFound:
            return None

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        import graphviz

        try:
            if (svg := self._render("svg")) is not None:
                return {"image/svg+xml": svg.decode()}
            reason = _INSTALL
        except graphviz.CalledProcessError as error:
            reason = f"Graphviz failed to draw this: {error}"
        lines = str(self._program).splitlines()
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"# and {len(lines) - _MOST_LINES:,} more lines"]
        return {"text/plain": "\n".join([*lines, "", reason])}

    def __repr__(self) -> str:
        return f"Picture[{self._program!r}]"


def draw(
    program: Graph | Ir, *, max_nodes: int | None = 60, direction: Direction = "down"
) -> Picture:
    """Return a `Picture` of a graph, or of an Ir's main graph, with the graphs that it calls.

    Args:
        program: What to draw, as it is now.
        max_nodes: The most nodes to draw. Calls, custom ops, name scopes and stretches of ops are
            folded into one node each, as far as is needed. None folds nothing, and Graphviz can
            then take minutes for thousands of ops.
        direction: Whether the data flows `"down"` or `"right"`.

    Raises:
        TypeError: If `program` is neither a Graph nor an Ir.
        ValueError: If `max_nodes` is not a positive integer or None, or `direction` is unknown.

    Examples:
        >>> graph = xljax.Ir().create_graph(ops.relu, xljax.TensorSpec((4,), xljax.float32))
        >>> picture = xljax.report.draw(graph, direction="right")
        >>> "relu" in picture.dot
        True
        >>> picture.save("graph.dot")
    """
    from xljax.report.dot import as_dot

    if not isinstance(program, Graph | Ir):
        raise TypeError(f"`draw` ({user_source()}) takes a Graph or an Ir, but got {program!r}.")
    if max_nodes is not None and (not isinstance(max_nodes, numbers.Integral) or max_nodes < 1):
        raise ValueError(
            f"`max_nodes` ({user_source()}) must be a positive integer or None, not {max_nodes!r}."
        )
    require_choice("direction", direction, Direction)
    graph = program.main_graph if isinstance(program, Ir) else program
    outline = Outline(graph, (), max_nodes, OpenedOps(graph.ir.replication_factor))
    return Picture(as_dot(outline, direction == "right").source, program)


def write_checkpoint(ir: Ir, name: str, folder: str | os.PathLike[str] | None) -> None:
    """Write `<name>_r0.dot`, with every op of every graph."""
    from xljax.report.dot import as_dot

    reached, uncalled = set(reachable_despite_cycles(ir.main_graph)), []
    for graph in sorted(ir.graphs, key=lambda graph: bool(graph.call_sites)):
        if graph not in reached:
            reached.update(reachable_despite_cycles(graph))
            uncalled.append(graph)
    path = Path(folder or ".", f"{name}_r0.dot")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(as_dot(Outline(ir.main_graph, uncalled, None)).source, encoding="utf-8")
