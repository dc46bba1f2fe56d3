"""Pictures, read back from what Graphviz renders."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import graphviz
import numpy as np
import pytest

import xljax
from helpers import need_dot
from xljax import ops, transforms
from xljax.report import draw


class Rendered(NamedTuple):
    nodes: list  # of (title, details, fill)
    frames: list
    edges: set  # of pairs of titles
    text: str
    width: float

    @property
    def titles(self):
        return [title for title, _, _ in self.nodes]


def render(source):
    need_dot()
    svg = ElementTree.fromstring(graphviz.pipe("dot", "svg", source.encode()))

    def groups(kind):
        for group in svg.findall(f".//{{*}}g[@class='{kind}']"):
            yield group, group.findtext("{*}title"), [t.text for t in group.findall("{*}text")]

    nodes = {
        name: (lines[0], "".join(lines[1:]), group[1].get("fill"))
        for group, name, lines in groups("node")
    }
    edges = {tuple(nodes[end][0] for end in name.split("->")) for _, name, _ in groups("edge")}
    in_order = [nodes[f"n{number}"] for number in range(len(nodes))]
    frames = [re.sub(r"\S*?(\w+)_subgraph\(\d+\)", r"\1", t[0]) for _, _, t in groups("cluster")]
    text = "\n".join(t.text for t in svg.findall(".//{*}text"))
    return Rendered(in_order, frames, edges, text, float(svg.get("width")[:-2]))


def vector(name="w"):
    return xljax.variable(np.zeros(3), name=name)


def ops_shown(picture):
    """Count a folded node's ops, and one for each op that is drawn itself."""
    folded = (re.match(r"([\d,]+) ops?\b", details) for _, details, _ in picture.nodes)
    return sum(
        int(match[1].replace(",", "")) if match else "variable" not in details
        for match, (_, details, _) in zip(folded, picture.nodes)
    )


def test_ops_show_their_ipu_and_their_kind():
    with (ir := xljax.Ir(replication=2)).main_graph:
        x = ops.host_load(xljax.h2d_stream((3,), xljax.float32, "x"))
        w = ops.add_(vector(), ops.collectives.replicated_all_reduce(x))
        with xljax.ipu(1):
            ops.remote_store(xljax.remote_buffer((3,), xljax.float32), 0, w.copy_to_ipu(1) * 2)
    picture = render(draw(ir).dot)
    assert [node[:2] for node in picture.nodes] == [
        ("host_load x", "float32[3] · IPU 0"),
        ("replicated_all_reduce", "float32[3] · 2 replicas · IPU 0"),
        ("w", "variable float32[3] · IPU 0"),
        ("add_", "float32[3] · in place · IPU 0"),
        ("ipu_copy from IPU 0", "float32[3] · IPU 1"),
        ("mul (2.0)", "float32[3] · IPU 1"),
        ("remote_store buffer_1", "float32[3] · IPU 1"),
    ]
    fills = [fill for _, _, fill in picture.nodes]
    assert fills == [fills[0]] * 4 + [fills[-1]] * 3 and fills[0] != fills[-1]
    shapes = " ".join(re.findall(r"shape=(\w+)", draw(ir).dot))
    assert shapes == "cds octagon ellipse box cds box cylinder"
    assert len(picture.edges) == 6


def test_edges_pass_into_and_out_of_calls_loops_and_branches(ir):
    def body(x, flag):
        branches = ir.create_graph(ops.sin, x), ir.create_graph(ops.cos, x)
        return ops.conditional(flag, *branches, [ops.exp(x)], [x])

    w, flag = vector(), xljax.variable(True, name="flag")
    ops.relu(*ops.repeat(ir.create_graph(body, w, flag), 1000, w, flag))
    picture = render(draw(ir).dot)
    assert picture.frames == ["repeat 1,000 x body", "then sin", "else cos"]
    assert picture.edges == {
        ("w", "exp"),
        ("exp", "sin"),
        ("w", "cos"),
        ("sin", "conditional"),
        ("cos", "conditional"),
        ("flag", "conditional"),
        ("conditional", "relu"),
    }


def test_a_graph_is_opened_at_one_call_and_alone_shows_its_inputs_and_outputs(ir):
    graph = ir.create_graph(ops.exp, w := vector())
    ops.call(graph, *ops.call(graph, w))
    assert render(draw(ir).dot).edges == {("w", "exp"), ("exp", "call exp_subgraph(0)")}
    assert render(draw(graph).dot).edges == {("t", "exp"), ("exp", "output")}


@pytest.mark.parametrize("max_nodes", [1, 7, 60])
def test_a_thousand_tangled_ops_fold_without_losing_one(ir, max_nodes):
    rng, tensors = np.random.default_rng(0), [vector()]
    for _ in range(1000):
        function = rng.choice([ops.add, ops.mul, ops.sub])
        tensors.append(function(tensors[-1], tensors[rng.integers(len(tensors))]))
    picture = render(draw(ir, max_nodes=max_nodes).dot)
    assert max_nodes // 3 <= len(picture.nodes) <= max_nodes
    assert ops_shown(picture) == 1000
    assert picture.width < 1000
    assert ("Long edges left out" in picture.text) == (max_nodes == 60)


def test_of_many_layers_one_is_opened(ir):
    x = vector()
    for layer in range(200):
        with xljax.name_scope(f"layer{layer}"):
            x = ops.relu(ops.exp(x * vector()))
    picture = render(draw(ir, max_nodes=12).dot)
    assert re.fullmatch(r"layer\d+ to layer199", picture.titles[-1])
    assert "layer0" in picture.frames
    assert ops_shown(picture) == 600


def test_independent_ops_do_not_make_a_wide_picture(ir):
    for _ in range(25):
        ops.relu_(vector())
    picture = render(draw(ir).dot)
    assert len(picture.nodes) == 50
    assert picture.width < 1000


def test_calls_nested_to_an_astronomical_length_make_a_small_picture(ir):
    graph = ir.create_graph(ops.exp, w := vector())
    for _ in range(300):
        graph = ir.create_graph(lambda x, g: ops.call(g, *ops.call(g, x)), w, graph)
    ops.call(graph, w)
    picture = render(draw(ir).dot)
    assert 10 < len(picture.nodes) + len(picture.frames) <= 60


@pytest.mark.parametrize("name", ['a"]; b', "<b>&amp;&x;]]>", "\\N\\", "a:b\n\0é"])
def test_names_stay_text(ir, name, tmp_path):
    graph = ir.create_empty_graph(name)
    with graph, xljax.name_scope(name):
        ops.exp(ops.exp(xljax.graph_input((3,), xljax.float32, name)))
    stream = xljax.h2d_stream((3,), xljax.float32, name + "s")
    with transforms.merge_exchange():
        ops.host_load(stream), ops.host_load(stream)
    w = vector(name)
    with xljax.name_scope(name):
        ops.call(graph, ops.relu(w) + ops.host_load(stream))
    shown = name.replace("\n", "\\n").replace("\0", "\\x00")
    ir.dot_checkpoint("check", tmp_path)
    for source in (draw(ir).dot, (tmp_path / "check_r0.dot").read_text(encoding="utf-8")):
        lines = render(source).text.splitlines()
        assert lines.count(shown) == 2  # the variable and the scope
        assert {f"host_load {shown}s", f"call {shown}_subgraph(0)"} <= set(lines)


def test_a_picture_can_flow_to_the_right(ir):
    ops.sin(ops.exp(ops.relu(vector())))
    down, right = (render(draw(ir, direction=way).dot) for way in ("down", "right"))
    assert right.edges == down.edges
    assert right.width > 2 * down.width


def test_the_picture_in_the_manual_is_what_its_code_draws():
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "reports.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], names := {})
    stored = ElementTree.parse(docs / "images" / "graph.svg").findall(".//{*}text")
    drawn = render(draw(names["ir"], direction="right").dot).text.splitlines()
    assert sorted(text.text for text in stored) == sorted(drawn)


def test_each_kind_of_file(ir, tmp_path):
    need_dot()
    ops.relu(vector())
    starts = {"svg": b"<?xml", "PNG": b"\x89PNG", "pdf": b"%PDF", "dot": b"digraph"}
    for suffix, start in starts.items():
        draw(ir).save(path := tmp_path / f"graph.{suffix}")
        assert path.read_bytes().startswith(start)
    assert len([*tmp_path.iterdir()]) == 4
    assert "relu" in ir.main_graph._repr_mimebundle_()["image/svg+xml"]


def test_without_dot_there_is_text_a_hint_and_a_whole_checkpoint(ir, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    x = vector()
    ir.create_graph(ops.sin, x)  # which nothing calls
    for _ in range(200):
        x = ops.relu(x)
    for shown in (ir, ir.main_graph, draw(ir)):
        (text,) = shown._repr_mimebundle_().values()
        assert "relu(w)" in text and "more lines" in text and "apt install graphviz" in text
    with pytest.raises(RuntimeError, match="apt install graphviz"):
        draw(ir).save(tmp_path / "graph.svg")
    assert not [*tmp_path.iterdir()]
    draw(ir).save(tmp_path / "graph.dot")
    ir.dot_checkpoint("check", tmp_path / "new")
    source = (tmp_path / "new" / "check_r0.dot").read_text(encoding="utf-8")
    assert (source.count(">relu<"), source.count(">sin<"), source.count(" -> ")) == (200, 1, 202)


def test_recursive_and_half_edited_graphs_are_drawn(ir, tmp_path):
    x = vector()
    called, uncalled = (ir.create_graph(f, x) for f in (ops.sin, ops.cos))
    (y,) = ops.call(called, x)
    for graph in (called, uncalled):
        graph.add_op(replace(y.producer.operator, graph=graph), y.producer.settings)
    (z,) = ops.call(ir.create_graph(lambda x: x, x), y)
    ops.exp(z)
    ir.main_graph.disconnect(z.producer, 0)
    ir.main_graph.connect(z.producer, 0, z)
    ir.dot_checkpoint("check", tmp_path)
    source = (tmp_path / "check_r0.dot").read_text(encoding="utf-8")
    assert [source.count(f">{name}<") for name in ("sin", "cos", "exp")] == [1, 1, 1]
    assert "sin" in str(called._repr_mimebundle_())


def test_an_empty_graph_says_so(ir):
    assert render(draw(ir).dot).text == "The graph is empty."


def test_mistakes_are_named(ir):
    with pytest.raises(TypeError, match="takes a Graph or an Ir"):
        draw(vector())
    with pytest.raises(ValueError, match="positive integer or None"):
        draw(ir, max_nodes=0)
    with pytest.raises(ValueError, match="direction"):
        draw(ir, direction="up")
    with pytest.raises(ValueError, match=".svg, .png, .pdf, .dot, but is 'graph'"):
        draw(ir).save("graph")
