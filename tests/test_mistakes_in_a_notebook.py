"""Ordinary mistakes, each a cell of one real kernel. The message names the cause and the line."""

import re

import nbformat
from nbclient import NotebookClient

SETUP = """
import numpy as np, xljax
from xljax import ops, transforms
def fresh(replicas=1):
    global ir, w, xs, ys, square
    ir = xljax.Ir(replication=replicas)
    with ir.main_graph:
        w = xljax.variable(np.ones(3), name="w")
        xs, ys = xljax.h2d_stream((3,), xljax.float32, "x"), xljax.d2h_stream((3,), xljax.float32)
        square = ir.create_graph(lambda x: x * x, w)
    return ir.main_graph
def echo(replicas=1):
    with fresh(replicas):
        ops.host_store(ys, ops.host_load(xs))
    return xljax.Session(ir, "ipu_model")
"""
TWICE = "with ir.main_graph: ops.relu(w)"
MISTAKES = [
    ("with fresh(): ops.relu(np.ones(3))", "Wrap host data with `constant`"),
    ("with fresh(): 1 if w else 2", "ProgramWarning.*use `ops.conditional`"),
    ("with fresh(): 1 if ops.sum(w) else 2", "not true or false"),
    ("with fresh(): w > 0", "Use `ops.greater`"),
    ("with fresh(): w == 0", "ProgramWarning.*use `ops.equal`"),
    ("with fresh(): float(w)", "`w` .* has no value"),
    ("with fresh(): f'{w:.3f}'", "`w` .* has no value"),
    ("with fresh(): w[0] = 1", "cannot be assigned to"),
    ("with fresh(): w -= 1", "ProgramWarning.*makes a new tensor"),
    ("with fresh(): w + xs", "Read a stream with `ops.host_load`"),
    ("with fresh(): w + ops.call(square, w)", "returns a tuple"),
    ("with fresh(): w + square.outputs[0]", "Return it from that graph"),
    ("with fresh(): ir.create_graph(lambda x: x + w, w)", "Pass it in as an input"),
    ("with fresh(): ops.call(lambda x: x, w)", "Use `ir.create_graph`"),
    ("with fresh(): w + xljax.constant([1, 2, 3])", "Convert one with `ops.cast`"),
    ("with fresh(): transforms.autodiff(square, grads_required=[w])", "the graph's own tensors"),
    ("w + 1", "No graph is entered"),
    ("with xljax.Ir().main_graph: -w", "belongs to another Ir"),
    ("with fresh(): -w; w += 1; xljax.Session(ir)", "in_sequence"),
    (
        "def f(w): w += 1\nwith fresh(): ops.call(ir.create_graph(f, w), w); ir.to_jaxpr()",
        "ProgramWarning.*TensorByRef",
    ),
    ("with echo(2) as s: s.run({xs: np.ones(3)})", "a row for each of 2 replicas"),
    ("with echo() as s: s.run({'x': np.ones(3)})", "keys are the streams themselves"),
    ("with s: fresh(); s.run({xs: np.ones(3)})", "belong to another Ir"),
    ("echo().run({xs: np.ones(3)})", "inside `with session:`"),
    (TWICE, None),
    (TWICE, "ProgramWarning: This code has run before"),
]


def test_each_message_names_its_cause_and_its_cell():
    sources = [SETUP, *(code for code, _ in MISTAKES)]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
    NotebookClient(notebook, allow_errors=True, startup_timeout=300).execute()
    for cell, (code, expected) in zip(notebook.cells[1:], MISTAKES):
        said = "".join(output.get("evalue") or output.get("text", "") for output in cell.outputs)
        if expected is None:
            assert not said, code
            continue
        assert re.search(expected, said, re.S), (code, said)
        # Python shows the line under a warning.
        assert f"In[{cell.execution_count}]:1" in said or code.splitlines()[0] in said, (code, said)
