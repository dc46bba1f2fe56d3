"""Arithmetic, traffic and sharding groups, against sums worked out by hand."""

from dataclasses import astuple, dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xljax
from helpers import op_names
from xljax import ops, transforms
from xljax.errors import ProgramError
from xljax.ir.operator import Operator
from xljax.ops import collectives
from xljax.report import estimate


def zeros(*shape):
    return ops.init(shape, xljax.float32)


def flops(function, *shapes, gradient=False):
    with (ir := xljax.Ir()).main_graph:
        graph = ir.create_graph(function, *(zeros(*shape) for shape in shapes))
        graph = transforms.autodiff(graph).graph if gradient else graph
        ops.call(graph, *(ops.init(t.shape, t.dtype) for t in graph.inputs))
    return estimate(ir).flops


@dataclass(frozen=True)
class Unknown(Operator):
    """An operator for which the report has no rule."""

    function: object
    anything: object = None

    def infer(self, *specs):
        result = jax.eval_shape(self.function, *(spec.as_jax() for spec in specs))
        return xljax.TensorSpec(result.shape, result.dtype)

    def apply(self, *values):
        return self.function(*values)


@pytest.mark.parametrize(
    ("function", "shapes", "forward", "backward"),
    [
        (ops.matmul, [(5, 2, 3), (3, 4)], 2 * 5 * 2 * 3 * 4, 4 * 5 * 2 * 3 * 4),
        (ops.matmul, [(3,), (3,)], 6, 12),
        (lambda a, b: ops.einsum("ij,jk->ik", a, b), [(2, 3), (3, 4)], 48, 96),
        (lambda a, b: ops.conv(a, b, groups=2), [(1, 4, 5, 5), (6, 2, 3, 3)], 1944, 2 * 1944),
        (lambda a, b: ops.conv_transpose(a, b, (2, 2)), [(1, 2, 3, 3), (2, 4, 2, 2)], 576, 1152),
        (ops.mul, [(2, 3), (3,)], 6, 12),
        (lambda x: ops.exp(x) + x, [(6,)], 12, 12 + 6 + 6),
        (lambda x: ops.sum(x, 1), [(2, 3)], 6, 6),
        (lambda x: ops.concat([x.T, x.T])[1:].reshape((-1,)), [(2, 3)], 0, 6),
        (Unknown(lambda a, b: a @ b), [(2, 3), (3, 4)], 48, 96),
    ],
)
def test_flops_of_ops_and_their_gradients(function, shapes, forward, backward):
    assert flops(lambda *ts: function(*ts), *shapes) == forward
    assert flops(lambda *ts: function(*ts), *shapes, gradient=True) == backward


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x @ x, jnp.tanh(x).sum())[1], 16 + 16),
        (lambda x: jax.jit(lambda a, b: (a @ a, -b))(jnp.exp(x), x)[1], 16),
        (lambda x: lax.scan(lambda c, _: (c @ x, None), x, length=7)[0], 7 * 128),
        (lambda x: lax.cond(True, jnp.exp, lambda x: x @ x, x), 128),
        (lambda x: lax.conv(x[None, None], x[None, None, :2, :2], (1, 1), "VALID"), 2 * 9 * 4),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 2), "VALID"), 16),
    ],
)
def test_an_unknown_operator_counts_the_equations_that_its_result_needs(function, expected):
    assert flops(lambda x: Unknown(function, anything=[])(x), (4, 4)) == expected


def test_a_custom_op_and_its_gradient_count_their_equations():
    layer = xljax.custom_op(lambda x, w: jnp.sin(x @ w))
    assert flops(lambda x, w: layer(x, w), (2, 3), (3, 4)) == 48 + 8
    # The product again, its cosine, that times the gradient, and a product for each operand.
    backward = flops(lambda x, w: layer(x, w), (2, 3), (3, 4), gradient=True)
    assert backward == 48 + 8 + 8 + 2 * 48


def test_a_copy_in_a_custom_op_is_no_arithmetic():
    layer = xljax.custom_op(lambda x: jax.device_put(jnp.sin(x)))
    assert flops(lambda x: layer(x), (2, 3)) == 6


def test_an_operator_that_cannot_be_traced_is_named(ir):
    class Broken(Unknown):
        def apply(self, x):
            raise ValueError("No good.")

    Broken(jnp.exp)(zeros(2))
    with pytest.raises(ProgramError, match=r"cannot be traced.*broken.*No good"):
        estimate(ir)


def test_loops_multiply_and_conditionals_take_the_dearer_branch(ir):
    def cheap(x):
        ops.host_store(stream, x)
        return ops.exp(x)

    def body(x, flag):
        return ops.conditional(flag, *branches, [x], [x])

    x, flag = zeros(4, 4), xljax.variable(True)
    stream = xljax.d2h_stream((4, 4), xljax.float32, "out")
    branches = ir.create_graph(cheap, x), ir.create_graph(lambda x: x @ x, x)
    ir.create_graph(ops.sin, x)  # which nothing calls
    (y,) = ops.repeat(ir.create_graph(body, x, flag), 10, x, flag)
    with xljax.ipu(1):
        ops.relu(y.copy_to_ipu(1))
    report = estimate(ir)
    assert [usage.flops for usage in report.ipus] == [1280, 16]
    assert report.flops == 1296
    assert astuple(report.traffic[0]) == ("stream", "out", "IPU 0 to host", 10, 640)


def test_traffic_by_stream_buffer_copy_and_collective():
    def step():
        with transforms.merge_exchange():
            x = ops.host_load(stream)
            with xljax.ipu(1):
                y = ops.remote_load(buffer, 0)
        collectives.replicated_all_reduce(x, group=ir.replica_grouping(stride=2))
        collectives.replicated_all_reduce(x, group=ir.replica_grouping(group_size=1))
        collectives.replicated_all_gather(collectives.replicated_slice(x))
        collectives.all_reduce_identical_inputs([x, y])
        collectives.all_reduce([x, y])
        with xljax.ipu(1):
            ops.remote_store(buffer, 1, x.copy_to_ipu(1))
            ops.remote_store(buffer, 0, collectives.replicated_all_reduce_(y))

    with (ir := xljax.Ir(replication=4)).main_graph:
        stream = xljax.h2d_stream((8,), xljax.float16, "x")
        buffer = xljax.remote_buffer((8,), xljax.float16, entries=2)
        xljax.replica_sharded_variable(np.zeros(8))  # which moves only with the weights
        ops.repeat(graph := ir.create_graph(step), 3)
    assert "multi_exchange" in op_names(graph)
    assert [astuple(row) for row in estimate(ir).traffic] == [
        ("stream", "x", "host to IPU 0", 3, 48),
        ("remote", "buffer_1", "buffer to IPU 1", 3, 48),
        ("remote", "buffer_1", "IPU 1 to buffer", 6, 96),
        ("copy", "ipu_copy", "IPU 0 to IPU 1", 3, 48),
        ("collective", "replicated_all_reduce", "2 replicas 2 apart, IPU 0", 3, 48),
        ("collective", "replicated_all_gather", "4 replicas, IPU 0", 3, 48),
        ("collective", "all_reduce", "IPUs 0, 1", 3, 48),
        ("collective", "replicated_all_reduce_", "4 replicas, IPU 1", 3, 48),
    ]


def test_shards_that_meet_are_one_group():
    with (ir := xljax.Ir(replication=2)).main_graph, xljax.in_sequence():
        _, w = xljax.replica_sharded_variable(np.zeros((2, 3)), name="w")
        _, m = xljax.replica_sharded_variable(np.zeros((2, 3)), name="m")
        xljax.replica_sharded_variable(np.zeros(8), name="alone")
        whole = collectives.replicated_all_gather(w)
        m += collectives.replicated_reduce_scatter(
            whole, configure_output_for_replicated_tensor_sharding=True
        )
        w -= m
    first, second = estimate(ir).sharding
    assert (first.shape, first.meta_shape, set(first.variables)) == ((3,), (2, 3), {"w", "m"})
    assert set(first.collectives) == {"replicated_all_gather", "replicated_reduce_scatter"}
    assert len(first.shards) == 5
    assert astuple(second) == ((4,), (8,), ("alone_shard_remote_loaded",), ("alone",), ())


def test_an_operand_on_another_ipu_is_traffic_each_time_that_it_is_read_or_written():
    def body(x: xljax.TensorByRef):
        with xljax.ipu(2):
            ops.add_(x, x)

    with (ir := xljax.Ir()).main_graph, xljax.in_sequence():
        x = zeros(5)
        with xljax.ipu(1):
            ops.relu(x * x)
        ops.repeat(ir.create_graph(body, x), 3, x)
    assert [astuple(row)[1:] for row in estimate(ir).traffic] == [
        ("operand of mul", "IPU 0 to IPU 1", 1, 20),
        ("operand of add_", "IPU 0 to IPU 2", 3, 60),
        ("operand of add_", "IPU 2 to IPU 0", 3, 60),
    ]
