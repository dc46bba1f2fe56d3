"""`check_gradients` on graphs with collectives, in both modes."""

import numpy as np
import pytest

import xljax
from helpers import floats, on_purpose
from popxl._addons.layers import LayerNormDistributed
from popxl._addons.losses import CrossEntropySharded
from xljax import TensorSpec, ops, transforms
from xljax.ops import collectives as cc
from xljax.ops.collectives.transport import Groups
from xljax.testing import check_gradients

SQUARE = TensorSpec((2, 2), xljax.float32)
f, g = cc.replicated_all_reduce_identical_inputs, cc.replicated_all_reduce_identical_grad_inputs


def graph_of(function, replicas=2):
    return xljax.Ir(replicas).create_graph(function, *[SQUARE] * function.__code__.co_argcount)


def rank():
    return ops.cast(cc.replica_index(), xljax.float32)


def test_exact_gradients_are_those_of_the_sum_of_all_losses():
    def function(x, w):
        far = xljax.gir().replica_grouping(stride=2)
        y = cc.replicated_all_gather(x * rank(), 1, far) @ cc.replicated_all_gather(w, 0, far)
        y = cc.replicated_all_to_all(ops.tanh(y), 0, 1, far)
        y = cc.replicated_permute(y, [(0, 1)], far.transpose()) * cc.replicated_all_reduce(y, "max")
        return cc.replicated_reduce_scatter(y, "mean", far), cc.replicated_all_reduce(x, "add", far)

    graph = graph_of(function, 4)
    check_gradients(transforms.recompute(transforms.autodiff(graph, collectives="exact")))


def test_a_loss_that_a_group_shares_counts_once():
    def block(x, up, down, bias):
        pairs = xljax.gir().replica_grouping(stride=2)
        return x + g(ops.tanh(f(x, group=pairs) @ up) @ down, group=pairs) + bias

    def model(x, up, down, bias):
        body = xljax.gir().create_graph(block, x, up, down, bias)
        return ops.sin(*ops.repeat(body, 2, x, up, down, bias)), ops.cos(x)

    check_gradients(graph_of(model, 4), collectives="exact")


def test_popxls_gather_and_slice_pass_where_the_members_go_on_alike():
    def function(x, w, bias):
        shard = cc.replicated_all_gather(w, output_shape="meta_shape")
        return ops.tanh(
            cc.replicated_all_gather(cc.replicated_slice(x, 1) @ w)
        ) * bias.flatten(), shard

    check_gradients(graph_of(function))


def test_popxls_gather_fails_where_the_members_losses_differ():
    graph = graph_of(lambda x, w: cc.replicated_all_gather(x) @ w)
    check_gradients(graph, floats(2, 2, 2), floats(2, 2))
    with pytest.raises(AssertionError, match=r'(?s)`x`.* on replica \d.*collectives="exact"'):
        check_gradients(graph, floats(2, 2, 2), floats(2, 2, 2))
    with pytest.raises(AssertionError, match="`x`"):
        check_gradients(graph_of(lambda x: cc.replicated_all_gather(x) * rank()))
    with pytest.raises(AssertionError, match="sum of all replicas' losses"):
        check_gradients(transforms.autodiff(graph), collectives="exact")
    with pytest.raises(TypeError, match=r"`x`.* not float32\[3, 2, 2\]"):
        check_gradients(graph, np.ones((3, 2, 2), np.float32), floats(2, 2))


def test_a_missing_all_reduce_of_a_shared_inputs_gradient_is_found():
    with pytest.raises(AssertionError, match=r"(?s)`x`.*taken to share .*`x`") as caught:
        check_gradients(graph_of(lambda x, w: x + g(x @ w)))
    assert "`w`" not in str(caught.value)


def test_the_distributed_layers_of_the_addons_pass():
    def function(x, weight, bias):
        y = LayerNormDistributed(Groups.whole(2), 1e-5)(x, weight[0], bias[0])
        return CrossEntropySharded(Groups.whole(2))(y, cc.replica_index() * -2 + np.int32([0, 3]))

    check_gradients(graph_of(function))


@on_purpose
def test_mixing_the_modes_is_found():
    graph = graph_of(lambda x: cc.replicated_all_reduce(g(x)))
    with pytest.raises(AssertionError, match="`x`"):
        check_gradients(graph, collectives="exact")
