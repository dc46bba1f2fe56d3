"""What the tests of products, pools, normalisation and losses ask of a single op."""

import numpy as np
import pytest

import popart._internal.ir as _ir
import popxl  # noqa: F401  (installs the low-level views)
import xljax
from helpers import compile_program
from xljax.errors import ProgramError

FLOAT8 = xljax.float8_143


def zeros(*shape, dtype=xljax.float32):
    """Return a variable of zeros in the current graph."""
    return xljax.variable(np.zeros(shape, dtype.as_numpy()), dtype)


def integers(*shape):
    return zeros(*shape, dtype=xljax.int32)


def size_of(graph):
    return len(graph.ops), len(graph.tensors)


def assert_adds_one_op(function, operands, op_type, op_class=None, tensors=1):
    graph = xljax.gcg()
    ops_before, tensors_before = size_of(graph)
    function(*operands)
    assert size_of(graph) == (ops_before + 1, tensors_before + tensors)
    assert graph.ops[-1].opType() == op_type
    assert isinstance(graph.ops[-1], getattr(_ir.op, op_class or f"{op_type}Op"))


def assert_refused(error, fragment, function, *operands, **options):
    """The error names the caller's line, and nothing is added."""
    before = size_of(xljax.gcg())
    with pytest.raises(error, match=fragment) as raised:
        function(*operands, **options)
    assert "layer_checks.py" in str(raised.value)
    assert size_of(xljax.gcg()) == before


def assert_builds_but_does_not_compile(fragment, function, *arrays):
    with xljax.Ir().main_graph:
        function(*map(xljax.variable, arrays))
    with pytest.raises(ProgramError, match=fragment):
        compile_program(function, *arrays)


def gradient_of(function, *operands, required=None):
    """Differentiate an op that lies between two negations, so that all it saves shows.

    Return the shapes of the outputs that this adds, and the types of the op's gradient ops.
    """

    def forward(*inputs):
        return -function(*(t if t.dtype.is_int else -t for t in inputs))

    graph = xljax.gir().create_graph(forward, *operands)
    wanted = [graph.inputs[index] for index in required or range(len(operands))]
    info = xljax.transforms.autodiff(graph, grads_required=wanted)
    types = {op.opType() for op in info.graph.ops} - {"NegGrad", "Sum"}
    return sorted(t.shape for t in graph.outputs[1:]), types
