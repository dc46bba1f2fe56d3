"""Small programs, built and run through the public API."""

import os
import shutil

import jax.extend.core
import numpy as np
import pytest

import xljax
from xljax import ops

try:
    import torch
except ImportError:
    if os.environ.get("XLJAX_REQUIRE_TORCH"):
        raise
    torch = None

on_purpose = pytest.mark.filterwarnings("ignore::xljax.errors.ProgramWarning")
"""Marks a test whose program makes a legal mistake, to show what comes of it."""


def need_torch():
    if torch is None:
        pytest.skip("PyTorch is not installed")


def need_dot():
    if shutil.which("dot") is None and not os.environ.get("XLJAX_REQUIRE_DOT"):
        pytest.skip("Graphviz's dot is not installed")


def store(t, name="result"):
    """Send a tensor to the host, and return its stream."""
    stream = xljax.d2h_stream(t.shape, t.dtype, name)
    ops.host_store(stream, t)
    return stream


def compile_program(build, *arrays, replicas=1):
    """Return a session for `build`, its feed and its output streams.

    `build` takes a loaded tensor for each array and returns one tensor or several. With several
    replicas, the arrays have a leading axis for them.
    """
    ir = xljax.Ir(replication=replicas)
    arrays = [np.asarray(array) for array in arrays]
    with ir.main_graph, xljax.in_sequence():
        shapes = [array.shape[replicas > 1 :] for array in arrays]
        inputs = [xljax.h2d_stream(s, a.dtype, "input") for s, a in zip(shapes, arrays)]
        returned = build(*map(ops.host_load, inputs))
        single = isinstance(returned, xljax.Tensor)
        outputs = store(returned) if single else [store(t) for t in returned]
    return xljax.Session(ir, "ipu_model"), dict(zip(inputs, arrays)), outputs


def run(build, *arrays, replicas=1):
    """Run `build` once, as `compile_program` describes, and return its array or list of arrays."""
    session, feed, outputs = compile_program(build, *arrays, replicas=replicas)
    with session:
        results = session.run(feed)
    return [results[s] for s in outputs] if isinstance(outputs, list) else results[outputs]


def gradients(function, arguments, dys=None, required=None, transform=lambda info: info):
    """Call `function` as a graph and then its gradient graph. Return outputs and gradients.

    `required` holds the indices of the arguments to differentiate. `dys` defaults to ones.
    """
    graph = xljax.gir().create_graph(function, *arguments)
    count = len(graph.outputs)
    wanted = None if required is None else [graph.inputs[index] for index in required]
    info = transform(xljax.transforms.autodiff(graph, grads_required=wanted))
    site = ops.call_with_info(graph, *arguments)
    outputs = site.outputs[:count]
    if dys is None:
        dys = [np.ones(t.shape, t.dtype.as_numpy()) for t in outputs]
    return outputs, ops.call(info.graph, *dys, inputs_dict=info.inputs_dict(site))


def run_gradients(function, *arrays, **options):
    """Return the gradients of the sum of `function`'s outputs, as arrays."""
    return run(lambda *ts: gradients(function, ts, **options)[1], *arrays)


def floats(*shape, seed=0):
    """Return normally distributed float32 values."""
    return np.asarray(np.random.default_rng(seed).normal(size=shape), np.float32)


def op_names(graph):
    return [op.operator.name for op in graph.ops]


def equations(jaxpr):
    """Yield the equations of a jaxpr, and those of the jaxprs inside it."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)
