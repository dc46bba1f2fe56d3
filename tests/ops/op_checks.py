"""Operands of zeros, and what the tests of every family ask of a single op."""

from operator import attrgetter
from pathlib import Path

import jax
import numpy as np
import pytest

import popart._internal.ir as _ir
import popxl  # noqa: F401  (installs the low-level views)
import xljax
from helpers import run
from xljax import ops
from xljax.device import compile
from xljax.errors import ProgramError

FLOAT8 = xljax.float8_143


def zeros(*shape, dtype=xljax.float32):
    """Return a variable of zeros in the current graph."""
    dtype = xljax.dtype.as_dtype(dtype)
    return xljax.variable(np.zeros(shape, dtype.as_numpy()), dtype, "x")


def integers(*shape):
    return zeros(*shape, dtype=xljax.int32)


def size_of(graph):
    """Count the ops, and the tensors other than those that `zeros` made."""
    operands = [v for v in graph.variables if v.name.partition("__")[0] == "x"]
    return len(graph.ops), len(graph.tensors) - len(operands)


def compiled(build):
    """Return the compiled function of the program that `build` makes in a new Ir."""
    ir = xljax.Ir()
    with ir.main_graph:
        build()
    (phase,) = compile(ir).phases.values()
    return phase.function


def run_many(build, *arrays, replicas=1):
    """Do as `run`, for a `build` that returns many tensors, in lists and tuples of any depth.

    Those of one dtype leave the device joined, since XLA compiles a kernel for each output.
    """
    returned, groups = [], {}

    def joined(*inputs):
        returned.append(build(*inputs))
        for t in jax.tree.leaves(returned):
            groups.setdefault(t.dtype, []).append(t)
        return [ops.concat([t.flatten() for t in ts]) for ts in groups.values()]

    results = {}
    for array, ts in zip(run(joined, *arrays, replicas=replicas), groups.values(), strict=True):
        for t, part in zip(ts, np.split(array, np.cumsum([t.nelms for t in ts]), axis=-1)):
            results[t] = part.reshape(part.shape[:-1] + t.shape)
    return jax.tree.map(results.get, returned[0])


def class_named(path):
    """Return one of PopART's op classes, by its path within their module."""
    return attrgetter(path)(_ir.op)


def assert_adds_one_op(function, operands, op_type, op_class=None, tensors=1):
    graph = xljax.gcg()
    ops_before, tensors_before = len(graph.ops), len(graph.tensors)
    function(*operands)
    assert (len(graph.ops), len(graph.tensors)) == (ops_before + 1, tensors_before + tensors)
    assert graph.ops[-1].opType() == op_type
    assert isinstance(graph.ops[-1], class_named(op_class or f"{op_type}Op"))


def assert_refused(error, fragment, function, *operands, **options):
    """The error names the line that called the op, and nothing is added."""
    before = size_of(xljax.gcg())
    with pytest.raises(error, match=fragment) as raised:
        function(*operands, **options)
    caller = [entry for entry in raised.traceback if entry.path.parent == Path(__file__).parent][-1]
    assert f"{caller.path.name}:{caller.lineno + 1}" in str(raised.value)
    assert size_of(xljax.gcg()) == before


def assert_builds_but_does_not_compile(fragment, function, *arrays):
    """`function` takes a variable for each array."""
    ir = xljax.Ir()
    with ir.main_graph:
        function(*map(xljax.variable, arrays))
    with pytest.raises(ProgramError, match=fragment):
        xljax.Session(ir, "ipu_model")


def gradient_of(function, *operands, required=None):
    """Differentiate an op that lies between two negations, so that all it saves shows.

    Return the shapes of the outputs that this adds, and the types of the op's gradient ops.
    """

    def forward(*inputs):
        return -function(*(-t for t in inputs))

    graph = xljax.gir().create_graph(forward, *operands)
    wanted = [graph.inputs[index] for index in required or range(len(operands))]
    info = xljax.transforms.autodiff(graph, grads_required=wanted)
    types = {op.opType() for op in info.graph.ops} - {"NegGrad", "Sum"}
    return sorted(t.shape for t in graph.outputs[1:]), types
