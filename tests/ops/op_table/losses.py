import numpy as np

from op_table.rows import Row, case, fixed, given, torch, x
from xljax import ops


def probabilities(*shape):
    weights = np.random.default_rng(0).uniform(1, 4, shape)
    return given(weights / weights.sum(-1, keepdims=True))


def nll_loss(probs, labels, ignore_index=-100, reduction="mean", log_prob=False):
    logs = (probs if log_prob else probs.log()).reshape(-1, probs.shape[-1])
    loss = torch.nn.functional.nll_loss(
        logs, labels.flatten(), ignore_index=ignore_index, reduction=reduction
    )
    return loss.reshape(labels.shape) if reduction == "none" else loss


def nll_loss_with_softmax_grad(probs, labels, loss_grad=1, **options):
    logits = probs.log().requires_grad_()
    loss = nll_loss(logits.softmax(-1), labels, **options)
    return loss.detach(), *torch.autograd.grad((loss * loss_grad).sum(), logits)


CASES = [
    *(
        case(probabilities(2, 3, 4), fixed([[0, 3, 1], [1, 2, 2]]), reduction=reduction, **ignored)
        for reduction in ("mean", "sum", "none")
        for ignored in ({}, {"ignore_index": 1})
    ),
    case(probabilities(3, 4), fixed([2, -1, 0]), ignore_index=-1),
    case(probabilities(3, 4), fixed([2, 9, 0], "uint32"), ignore_index=9),
    case(probabilities(4), fixed(2)),
    case(probabilities(0, 4), fixed([]), reduction="sum"),
]

ROWS = [
    Row(
        ops.nll_loss,
        nll_loss,
        [
            *CASES,
            case(x(3, 4), fixed([2, 3, 0]), log_prob=True),
            case(x(3, 4), fixed([2, 3, 0]), 3, "none", True),
        ],
    ),
    Row(
        ops.nll_loss_with_softmax_grad,
        nll_loss_with_softmax_grad,
        [
            *CASES,
            case(probabilities(3, 4), fixed([2, 3, 0]), 2.5),
            case(probabilities(3, 4), fixed([2, 3, 0]), fixed(4, "float32")),
            case(probabilities(3, 4), fixed([2, 3, 0]), x(3), reduction="none"),
        ],
        gradient=False,
    ),
]
