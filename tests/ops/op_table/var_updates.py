import numpy as np

from op_table.rows import FLOATS, NUMBERS, Row, case, fixed, given, positive, x
from xljax.ops import var_updates


def scalar(value):
    return fixed(value, "float32")


def with_factors(*factors):
    return [case(x(*shape), x(*shape), f) for f in factors for shape in ((2, 3), (), (0, 2))]


def row(op, reference, cases, dtypes=FLOATS):
    return Row(op, reference, cases, dtypes, "numpy", gradient=False)


def sparse_accumulate(t, X, indices, axis=0, f=1, W=None):
    result = np.moveaxis(t.copy(), axis, 0)
    slices = np.moveaxis(X.reshape(np.take(t, indices.ravel(), axis, mode="clip").shape), axis, 0)
    for index, piece in zip(indices.ravel(), slices):
        if 0 <= index < len(result):
            result[index] += f * piece
    return np.moveaxis(result, 0, axis)


def adam(m, v, weight=0, time_step=None, weight_decay=0, beta1=None, beta2=None, epsilon=1e-7):
    if time_step is not None:
        m, v = m / (1 - beta1 ** (time_step + 1)), v / (1 - beta2 ** (time_step + 1))
    return m / (np.sqrt(v) + epsilon) + weight_decay * weight


def adamax(m, v, weight=0, time_step=None, weight_decay=0, beta1=0.9, epsilon=1e-7):
    return m / (1 - beta1 ** (time_step + 1)) / (v + epsilon) + weight_decay * weight


def lamb_step(t, u, r1, r2, learning_rate, max_weight_norm=0):
    ratio = min(r1**0.5, max_weight_norm) / r2**0.5 if r1 and r2 and max_weight_norm else 1
    return t - learning_rate * ratio * u


SUMS = [*with_factors(3, 0, fixed(-2)), case(x(3), x(3))]
FRACTIONS = with_factors(0.9, 0, 1, scalar(0.25), given([0.5]))[:-2]
OTHER_DTYPES = [case(x(2), fixed([0.5, -3], dtype), 0.75) for dtype in FLOATS]
MOMENTS = x(2, 3), positive(2, 3)
ADAM = [
    case(*MOMENTS),
    case(x(), positive(), epsilon=0.5),
    case(x(0), positive(0)),
    case(*MOMENTS, beta1=0.9, beta2=0.99),
    case(*MOMENTS, x(2, 3), weight_decay=0.1),
    case(*MOMENTS, x(2, 3), scalar(0), 0, 0.9, 0.99),
    case(*MOMENTS, x(2, 3), fixed(4, "uint32"), *map(scalar, (0.1, 0.8, 0.9, 0.01))),
    case(x(2), fixed([1, 2], "float32"), time_step=fixed([2]), beta1=0.5, beta2=scalar(0.75)),
]

ROWS = [
    row(var_updates.accumulate_, lambda t, X, f=1: t + f * X, SUMS, NUMBERS),
    row(var_updates.accumulate_, lambda t, X, f: t + f * X, FRACTIONS + OTHER_DTYPES),
    row(var_updates.accumulate_square_, lambda t, X, f=1: t + f * X**2, SUMS + OTHER_DTYPES),
    row(
        var_updates.accumulate_mean_,
        lambda t, X, step: t + (X - t) / (step + 1),
        with_factors(0, 3, scalar(2), fixed(5, "uint32")),
    ),
    row(
        var_updates.accumulate_moving_average_,
        lambda t, X, f: f * t + (1 - f) * X,
        FRACTIONS + OTHER_DTYPES,
    ),
    row(
        var_updates.accumulate_moving_average_square_,
        lambda t, X, f: f * t + (1 - f) * X**2,
        FRACTIONS + OTHER_DTYPES,
    ),
    row(
        var_updates.accumulator_scale_,
        np.multiply,
        [case(x(2, 3), 0.5), case(x(), -2), case(x(0), 2), case(x(3), scalar(1.5))],
        NUMBERS,
    ),
    row(var_updates.accumulator_zero_, np.zeros_like, [case(x(2, 3)), case(x())], NUMBERS),
    row(
        var_updates.copy_var_update_,
        lambda t, X: X,
        [case(x(2, 3), x(2, 3)), case(x(), x()), case(x(0), x(0))],
        NUMBERS,
    ),
    row(
        var_updates.sparse_accumulate_,
        sparse_accumulate,
        [
            case(x(4, 3), x(5, 3), fixed([3, 0, 3, -1, 4])),
            case(x(2, 4, 3), x(2, 2, 2, 3), fixed([[1, 1], [0, 3]], "uint32"), 1, 2),
            case(x(3, 4), x(3), fixed(2), axis=-1, f=fixed(3), W=x(3, 4)),
            case(x(3, 2), x(0, 2), fixed([])),
        ],
        NUMBERS,
    ),
    row(var_updates.adam_updater, adam, ADAM),
    row(var_updates.lamb_updater, adam, ADAM),
    row(
        var_updates.adamax_updater,
        adamax,
        [
            case(*MOMENTS, time_step=scalar(1)),
            case(*MOMENTS, x(2, 3), fixed(3), 0.1, 0.5, 0.25),
            case(*MOMENTS, x(2, 3), fixed(3), *map(scalar, (0.1, 0.5, 0.25))),
        ],
    ),
    row(
        var_updates.adam_var_update,
        lamb_step,
        [
            case(x(2, 3), x(2, 3), scalar(r1), scalar(r2), *factors)
            for r1, r2 in ((9, 4), (0, 4), (9, 0))
            for factors in ((0.1,), (0.1, 0), (0.1, 2), (scalar(0.5), scalar(10)))
        ],
    ),
]
