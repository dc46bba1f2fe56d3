"""The negative log-likelihood losses."""

import numpy as np
import pytest

import xljax
from helpers import gradients, run
from op_checks import assert_adds_one_op, assert_refused, gradient_of, integers, zeros
from xljax import ops
from xljax.errors import ProgramError

FUSED = "NlllWithSoftmaxGradDirect"


def test_each_loss_is_one_op_and_a_number_as_loss_grad_adds_a_constant(ir):
    probs, labels = zeros(2, 3), integers(2)
    assert_adds_one_op(ops.nll_loss, [probs, labels], "Nll")
    assert_adds_one_op(ops.nll_loss_with_softmax_grad, [probs, labels, zeros()], FUSED, tensors=2)
    assert_adds_one_op(ops.nll_loss_with_softmax_grad, [probs, labels], FUSED, tensors=3)


def test_the_outputs_are_named_loss_and_dx(ir):
    loss, dx = ops.nll_loss_with_softmax_grad(zeros(2, 3), integers(2))
    assert (loss.name, dx.name) == ("loss", "dx")


@pytest.mark.parametrize("op", [ops.nll_loss, ops.nll_loss_with_softmax_grad])
def test_an_unknown_reduction_or_host_labels_are_refused(ir, op):
    assert_refused(ValueError, "'mean', 'sum', 'none'", op, zeros(2, 3), integers(2), reduction="x")
    assert_refused(TypeError, "labels", op, zeros(2, 3), [0, 1])


def test_only_the_plain_loss_checks_its_labels(ir):
    probs = zeros(2, 3)
    assert_refused(ProgramError, "integers", ops.nll_loss, probs, zeros(2))
    assert_refused(ProgramError, "shape", ops.nll_loss, probs, integers(3))
    assert_refused(ProgramError, "shape", ops.nll_loss, zeros(), integers())
    loss, dx = ops.nll_loss_with_softmax_grad(probs, zeros(5), reduction="none")
    assert (loss.shape, dx.shape) == ((5,), (2, 3))


@pytest.mark.parametrize(
    ("dtype", "least", "least_for_gradient"),
    [(np.float32, 1e-7, 1e-10), (np.float16, 6.104e-5, 6.104e-5)],
)
def test_a_probability_of_zero_is_clamped(dtype, least, least_for_gradient):
    def build(probs, labels):
        (loss,), (dprobs,) = gradients(lambda p, t: ops.nll_loss(p, t), [probs, labels], None, [0])
        return loss, dprobs, ops.nll_loss_with_softmax_grad(probs, labels)[0]

    loss, dprobs, fused = run(build, dtype([[1, 0]]), np.int32([1]))
    np.testing.assert_allclose([loss, fused], -np.log([least, 1e-7]), 1e-3)
    np.testing.assert_allclose(dprobs, [[0, -1 / least_for_gradient]], 1e-3)


def test_ignored_items_give_zeros_even_if_all_are_ignored_or_not_finite():
    def plain(probs, labels):
        return ops.nll_loss(probs, labels, ignore_index=-1)

    def build(probs, labels):
        (loss,), (dprobs,) = gradients(plain, [probs, labels], required=[0])
        return loss, dprobs, *ops.nll_loss_with_softmax_grad(probs, labels, ignore_index=-1)

    for result in run(
        build, np.float32([[0.5, 0.5], [np.nan, np.inf]]), np.uint32([2**32 - 1] * 2)
    ):
        np.testing.assert_array_equal(result, 0)


def test_a_negative_label_does_not_wrap():
    loss = run(ops.nll_loss, np.float32([[0.5, 0.5]]), np.int32([-1]))
    np.testing.assert_allclose(loss, -np.log(1e-7), 1e-6)


def test_a_float16_mean_stays_finite_where_the_sum_overflows():
    probs, labels = np.full((70_000, 2), 0.25, np.float16), np.zeros(70_000, np.int32)
    np.testing.assert_allclose(run(ops.nll_loss, probs, labels), np.log(4), 1e-3)


def test_a_float64_loss_keeps_its_precision():
    probs = np.array([[0.3, 0.7], [0.1, 0.9], [0.6, 0.4]])

    def build(p, labels):
        return ops.nll_loss(p, labels), ops.nll_loss_with_softmax_grad(p, labels)[1]

    loss, dx = run(build, probs, np.int32([0, 0, 0]))
    np.testing.assert_allclose(loss, -np.log(probs[:, 0]).mean(), 1e-14)
    np.testing.assert_allclose(dx, (probs - [1, 0]) / 3, 1e-14)


def test_the_plain_loss_saves_its_input_and_the_fused_one_has_no_gradient(ir):
    probs, labels = zeros(2, 3), integers(2)
    assert gradient_of(ops.nll_loss, probs, labels, required=[0]) == ([(2,), (2, 3)], {"NllGrad"})
    graph = ir.create_graph(lambda p, t: ops.nll_loss_with_softmax_grad(p, t), probs, labels)
    with pytest.raises(ProgramError):
        xljax.transforms.autodiff(graph, grads_required=graph.inputs[:1])
