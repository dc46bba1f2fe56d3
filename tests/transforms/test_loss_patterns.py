"""The fusions of a loss's gradient with that of a softmax."""

import numpy as np
import pytest

import xljax
from helpers import floats, gradients, op_names, run
from xljax import ops, transforms

# The third item's label is so unlikely that the clamp binds, and the last label is no class.
LOGITS = np.concatenate([floats(2, 4), [[0, 0, -24, 1]], floats(2, 4, seed=1)], dtype=np.float32)
LABELS = np.array([0, 1, 2, 3, 7], np.int32)


def softmax(logits):
    powers = np.exp(logits.astype(np.float64))
    return powers / powers.sum(-1, keepdims=True)


def expected_gradient(probs, shares, clamp=1e-10):
    """Return the gradient for the logits, by the chain rule."""
    dprobs = -(np.arange(4) == LABELS[:, None]).astype(float) * shares[:, None]
    dprobs /= np.maximum(probs, clamp)
    return probs * (dprobs - (dprobs * probs).sum(-1, keepdims=True))


def simplified_gradient(function, *arrays, dys=None):
    """Return the ops of all gradient graphs after patterns, and the first argument's gradient."""
    names = []

    def transform(info):
        for graph in xljax.gir().graphs:
            if "bwd" in graph.id:
                transforms.apply_patterns(graph)
                names.extend(op_names(graph))
        return info

    (dx,) = run(lambda *ts: gradients(function, ts, dys, [0], transform)[1], *arrays)
    return names, dx


@pytest.mark.parametrize(("dtype", "clamp"), [(np.float32, 1e-10), (np.float16, 6.104e-5)])
@pytest.mark.parametrize(
    ("reduction", "ignore_index", "shares"),
    [
        ("mean", None, [0.2] * 5),
        ("mean", 1, [0.25, 0, 0.25, 0.25, 0.25]),
        ("sum", 3, [1, 1, 1, 0, 1]),
        ("none", 0, [0, 1, 1, 1, 1]),
    ],
)
def test_the_fused_gradient_keeps_ignore_index_the_reduction_and_the_clamp(
    dtype, clamp, reduction, ignore_index, shares
):
    def function(logits, labels):
        return ops.nll_loss(ops.softmax(logits, -1), labels, ignore_index, reduction)

    logits = LOGITS.astype(dtype)
    dy = np.arange(1, 6, dtype=dtype) if reduction == "none" else dtype(2)
    names, dx = simplified_gradient(function, logits, LABELS, dys=[dy])
    assert names == ["softmax_grad_direct"]
    expected = expected_gradient(softmax(logits), np.array(shares) * dy, clamp)
    np.testing.assert_allclose(dx, expected, atol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("axis", "log_prob"), [(0, False), (1, True)])
def test_a_softmax_over_more_than_the_classes_or_taken_as_logarithms_is_not_fused(axis, log_prob):
    def function(logits, labels):
        return ops.nll_loss(ops.softmax(logits, axis), labels, log_prob=log_prob)

    names, _ = simplified_gradient(function, LOGITS, LABELS)
    assert sorted(names) == ["nll_loss_grad", "softmax_grad"]


def test_a_loss_that_a_gradient_graph_computes_again_joins_the_fusion():
    def branch(logits, labels, scale):
        losses = ops.nll_loss(ops.softmax(logits, 1), labels, reduction="none")
        return ops.scaled_add(losses, xljax.constant([0.0] * 5), a=scale)

    def function(*ts):
        graph = xljax.gir().create_graph(branch, *ts)
        return ops.conditional(xljax.constant(True), graph, graph, list(ts), list(ts))

    names = []

    def transform(info):
        for graph in xljax.gir().graphs[1:]:
            transforms.apply_patterns(graph)
            names.extend(op_names(graph))
        return info

    def build(*ts):
        return gradients(function, ts, required=[0, 2], transform=transform)[1]

    probs = softmax(LOGITS)
    dx, dscale = run(build, LOGITS, LABELS, np.float32(3))
    assert "loss_with_softmax_grad_direct" in names
    np.testing.assert_allclose(dx, expected_gradient(probs, np.full(5, 3)), atol=1e-6)
    picked = [*probs[range(4), LABELS[:4]], 0]
    np.testing.assert_allclose(dscale, -np.log(np.maximum(picked, 1e-7)).sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("given", "cast_to", "is_skipped"),
    [(np.float16, xljax.float32, True), (np.float32, xljax.float16, False)],
)
def test_only_a_cast_that_widens_the_loss_scale_is_skipped(given, cast_to, is_skipped):
    def function(probs, labels, scale):
        return ops.nll_loss_with_softmax_grad(probs, labels, ops.cast(scale, cast_to))[1]

    def build(*ts):
        graph = xljax.gir().create_graph(function, *ts)
        transforms.apply_patterns(graph)
        assert ("cast" not in op_names(graph)) == is_skipped
        return ops.call(graph, *ts)

    probs, labels = softmax(LOGITS[:2]).astype(np.float32), LABELS[:2]
    (dx,) = run(build, probs, labels, given(0.1))
    np.testing.assert_allclose(dx, (probs - np.eye(4)[labels]) * np.float16(0.1) / 2, rtol=1e-6)
