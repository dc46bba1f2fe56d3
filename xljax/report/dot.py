"""An outline in Graphviz's DOT language. Its background is transparent, to suit any page."""

from __future__ import annotations

import html

from graphviz import Digraph

from xljax.report.labels import ipu_names, label_of, title_of
from xljax.report.outline import Outline
from xljax.report.palette import NEUTRAL, tint_of
from xljax.report.parts import Part
from xljax.report.words import one_line

_FONT = "Helvetica"
_NO_SINGLE_IPU = "#e4e6ea"
_LONGEST_TEXT = 80
_MARGINS = {"ellipse": "0.02,0", "octagon": "0.02,0", "cds": "0.18,0.12", "cylinder": "0.1,0.02"}


def as_dot(outline: Outline, sideways: bool = False) -> Digraph:
    """Return the nodes in frames for the opened calls and scopes, and the edges."""
    dot = Digraph("program")
    dot.attr(bgcolor="transparent", fontname=_FONT, fontsize="12", fontcolor=NEUTRAL)
    dot.attr(rankdir="LR" if sideways else "TB")
    # Without `newrank`, Graphviz fails on some nested frames. The limits bound its time.
    dot.attr(ranksep="0.25", nodesep="0.25", newrank="true", nslimit="20", mclimit="0.5")
    dot.attr("node", fontname=_FONT, fontsize="12", fontcolor="black", color=NEUTRAL, height="0.3")
    dot.attr("edge", color=NEUTRAL, arrowsize="0.6")
    _add_inside(dot, outline, outline.root, sideways)
    dot.edges((f"n{tail}", f"n{head}") for tail, head in outline.edges)
    for tail, head in outline.struts:
        dot.edge(f"n{tail}", f"n{head}", style="invis", weight="0")
    if outline.edges_left_out:
        dot.attr(label=f"Long edges left out: {outline.edges_left_out:,}", labelloc="t")
    elif not outline.nodes:
        dot.attr(label="The graph is empty.")
    return dot


def _add_inside(dot: Digraph, outline: Outline, parent: Part, sideways: bool) -> None:
    for part in outline.opened.get(parent, ()):
        if part in outline.nodes:
            _add_node(dot, f"n{outline.nodes[part]}", part, outline.root.ipus != {0}, sideways)
        elif title := title_of(part):
            frame = Digraph(f"cluster_{outline.frames[part]}")
            style = "rounded,filled" if part.item is not None else "rounded,dashed"
            label = _table([_text(title)], f'bgcolor="{_NO_SINGLE_IPU}"')
            frame.attr(label=label, labeljust="l", fontsize="10", fontcolor="black", margin="10")
            frame.attr(style=style, color=NEUTRAL, fillcolor=f"{NEUTRAL}14")
            _add_inside(frame, outline, part, sideways)
            dot.subgraph(frame)
        else:
            _add_inside(dot, outline, part, sideways)


def _add_node(dot: Digraph, name: str, part: Part, names_ipus: bool, sideways: bool) -> None:
    shape, title, details, overwrites = label_of(part)
    small = [_text(d) for d in (*details, ipu_names(part.ipus) * names_ipus) if d]
    lines = small if sideways or not small else [" · ".join(small)]  # to keep the flow short
    rows = [_text(title), *(f'<font point-size="9">{line}</font>' for line in lines)]
    ipu = next(iter(part.ipus)) if len(part.ipus) == 1 else None
    dot.node(
        name,
        _table(rows),
        shape="box" if shape == "plain" else shape,
        style="filled,rounded" if shape == "box" else "filled",
        fillcolor=_NO_SINGLE_IPU if ipu is None else tint_of(ipu),
        margin=_MARGINS.get(shape, "0.1,0.04"),
        penwidth="3" if overwrites else "1",
    )


def _table(rows: list[str], attributes: str = "") -> str:
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    return f'<<table border="0" cellspacing="0" cellpadding="1" {attributes}>{cells}</table>>'


def _text(text: str) -> str:
    """Escape for an HTML-like label, in which Graphviz still expands the likes of `\\N`."""
    if len(text := one_line(text)) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}…{text[-_LONGEST_TEXT // 2 :]}"
    return html.escape(text).replace("\\", "\\\\") or " "
