"""Short ways to build an op on tensors of zeros, and to look at what that made."""

import numpy as np

import popxl  # noqa: F401  (installs the `_pb_*` properties)
import xljax
from popart._internal.ir.op_base import class_of
from xljax.device.executable import compile


def zeros(*shape, dtype="float32"):
    return xljax.variable(np.zeros(shape, dtype))


def ints(*shape):
    return zeros(*shape, dtype="int32")


def built(build):
    """Return the main graph of a program that is built but not compiled."""
    ir = xljax.Ir()
    with ir.main_graph:
        build()
    return ir.main_graph


def compiled(graph):
    """Return a main graph's compiled function."""
    (phase,) = compile(graph.ir).phases.values()
    return phase.function


def popart_names(graph):
    """Return the `opType()` and the class name of each op."""
    return [(op.opType(), class_of(op).__name__) for op in graph._pb_graph.getOps()]


def saved_count(function, make_arguments):
    """Return how many outputs autodiff adds for argument 0, if the op's operands are no inputs."""

    def forward(*inputs):
        return function(*(t.reshape(t.shape) for t in inputs)).flatten()

    ir = xljax.Ir()
    with ir.main_graph:
        graph = ir.create_graph(forward, *make_arguments())
        xljax.transforms.autodiff(graph, grads_required=graph.inputs[:1])
    return len(graph.outputs) - 1
