from op_table.rows import Row, case, positive, torch, x
from xljax import ops


def group_norm(t, weight, bias, num_groups=1, eps=1e-5):
    return torch.group_norm(t, num_groups, weight, bias, eps)


def batch_norm_inference(t, *parameters, epsilon=1e-5, momentum=None):
    scale, bias, mean, var = (p.reshape(-1, *[1] * (t.ndim - 2)) for p in parameters)
    return scale * (t - mean) / (var + epsilon).sqrt() + bias


ROWS = [
    Row(
        ops.group_norm,
        group_norm,
        [
            case(x(2, 6, 3, 2), x(6), x(6), 3),
            case(x(3, 8), x(8), x(8), 2, eps=0.1),
            case(x(1, 2, 5), x(2), x(2), 2),
        ],
    ),
    Row(
        ops.layer_norm,
        group_norm,
        [case(x(3, 5), x(5), x(5)), case(x(2, 3, 4), x(3), x(3), eps=0.5)],
    ),
    Row(ops.layer_norm, lambda t, w, b: t * w + b, [case(x(0, 3), x(3), x(3))], ["float32"]),
    Row(
        ops.batch_norm_inference,
        batch_norm_inference,
        [
            case(x(2, 3, 4), x(3), x(3), x(3), positive(3)),
            case(x(2, 3, 2, 3), x(3), x(3), x(3), positive(3), epsilon=0.5, momentum=0.1),
            case(x(0, 3, 2), x(3), x(3), x(3), positive(3)),
        ],
    ),
]
