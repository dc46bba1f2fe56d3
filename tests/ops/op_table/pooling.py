import functools
import math

from op_table.convolution import pad, padded_by
from op_table.rows import NUMBERS, Row, case, given, torch, x
from xljax import ops


def windows(t, filler, kernel_size, stride=(), padding=(), dilation=()):
    """Return the padded image's windows, with the elements of each along the last axis."""
    t, ones = pad(t, padding, filler), [1] * len(kernel_size)
    for axis, (k, s, d) in enumerate(zip(kernel_size, [*stride, *ones], [*dilation, *ones]), 2):
        t = t.unfold(axis, d * (k - 1) + 1, s)[..., ::d]
    return t.flatten(-len(kernel_size))


def average_pool(t, *args, **options):
    counts = windows(torch.ones_like(t), 0, *args, **options).sum(-1)
    return (windows(t, 0, *args, **options).sum(-1) / counts).to(t.dtype)


def max_pool(t, *args, **options):
    elements = windows(t.double(), -math.inf, *args, **options)
    maxima = elements.detach().amax(-1, keepdim=True)
    # This is zero, but passes the whole gradient to each tied element.
    ties = torch.where(elements == maxima, elements - maxima, 0).sum(-1)
    return maxima[..., 0] + ties


def in_torch(name, **fixed_options):
    def pool(t, kernel_size, stride, padding, **options):
        function = getattr(torch.nn.functional, name)
        return function(t, kernel_size, stride, padding[:2], **options, **fixed_options)

    return pool


CASES = [
    case(x(2, 2, 4, 5), (2, 3)),
    case(x(1, 2, 4, 6), (2, 2), (2, 2)),
    case(x(1, 2, 7, 6), (3, 2), (2, 3), (1, 0, 2, 1)),
    case(x(1, 1, 7, 8), (2, 3), (2,), (1, 1, 0, 1), dilation=(3, 2)),
    case(x(1, 2, 4, 5), (4, 4), (1, 3)),
    case(x(2, 1, 6), (3,), (2,)),
    case(x(1, 1, 3, 3, 4), (2, 1, 2)),
    case(given([[[[0, 0, -1], [0, -1, -1]]]]), (2, 2), padding=(0, 1, 1, 1)),
    case(given([[[5, 5, 5, 5]]]), (2,), (3,)),
    case(x(0, 2, 3, 3), (2, 2)),
]

ROWS = [
    Row(ops.average_pool, average_pool, CASES, NUMBERS),
    Row(ops.max_pool, max_pool, CASES, NUMBERS),
]
for op, reference, native in [
    (ops.average_pool, average_pool, in_torch("avg_pool2d", count_include_pad=False)),
    (ops.max_pool, max_pool, in_torch("max_pool2d")),
]:
    row = functools.partial(Row, op, dtypes=["float32"])
    ROWS += [
        row(native, [case(x(1, 2, 6, 7), (3, 2), (2, 2), (1, 0, 1, 0), ceil_mode=True)]),
        *(
            row(
                padded_by(padding, reference, "auto_pad", "ceil_mode"),
                [case(x(1, 1, 5, 6), (2, 3), (2, 2), auto_pad=auto_pad, ceil_mode=True)],
                gradient=False,
            )
            for auto_pad, padding in [
                ("same_upper", (0, 0, 1, 1)),
                ("same_lower", (1, 1, 0, 0)),
                ("valid", (0, 0, 1, 1)),
            ]
        ),
    ]
