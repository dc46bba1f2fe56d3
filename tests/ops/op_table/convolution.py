from op_table.linalg import exact_in_float8, through_float8
from op_table.rows import NUMBERS, Row, case, fixed, torch, x
from xljax import ops


def pad(t, padding, value=0):
    """Pad by all the starts, then all the ends. PyTorch takes pairs, from the last axis."""
    pairs = list(zip(padding, padding[len(padding) // 2 :]))
    return torch.nn.functional.pad(t, [n for pair in pairs[::-1] for n in pair], value=value)


def conv(t, weight, stride=1, padding=(), dilation=1, groups=1):
    function = getattr(torch, f"conv{t.ndim - 2}d")
    return function(pad(t, padding), weight, None, stride, 0, dilation, groups)


def conv_transpose(t, weight, stride=1, padding=(), dilation=1, groups=1, output_padding=()):
    function = getattr(torch, f"conv_transpose{t.ndim - 2}d")
    full = function(t, weight, stride=stride, groups=groups, dilation=dilation)
    return pad(pad(full, [0] * len(output_padding) + [*output_padding]), [-n for n in padding])


def padded_by(padding, reference, *replaced):
    """Return a reference that uses this padding, worked out by hand, in place of some options."""

    def with_padding(*args, **options):
        kept = {name: value for name, value in options.items() if name not in replaced}
        return reference(*args, **kept | {"padding": padding})

    return with_padding


def scaled(reference):
    return lambda t, weight, scale, **options: reference(t, weight, **options) * 2.0**scale


ROWS = [
    Row(
        ops.conv,
        conv,
        [
            case(x(2, 3, 5, 6), x(4, 3, 3, 2)),
            case(x(1, 2, 6, 7), x(3, 2, 3, 2), (2, 3), (1, 0, 2, 3), (1, 2)),
            case(x(2, 4, 4, 4), x(6, 2, 2, 2), groups=2),
            case(x(2, 2, 7), x(3, 2, 3)),
            case(x(1, 2, 7), x(3, 2, 3), (2,), (1, 2), (2,)),
            case(x(1, 2, 3, 4, 3), x(2, 2, 2, 2, 2), padding=(1, 0, 0, 0, 0, 1)),
            case(x(0, 2, 3, 3), x(1, 2, 2, 2)),
        ],
        NUMBERS,
    ),
    # Rows need 3 units of padding, columns 1 (dilated to 3 wide), and the third axis none.
    *(
        Row(
            ops.conv,
            padded_by(padding, conv, "pad_type"),
            [
                case(
                    x(1, 1, 4, 6, 6),
                    x(2, 1, 4, 2, 1),
                    stride=(1, 2, 3),
                    dilation=(1, 2, 1),
                    padding=(5,) * 6,
                    pad_type=pad_type,
                )
            ],
            ["float32"],
            gradient=False,
        )
        for pad_type, padding in {
            "same_upper": (1, 0, 0, 2, 1, 0),
            "same_lower": (2, 1, 0, 1, 0, 0),
            "valid": (),
        }.items()
    ),
    Row(
        ops.conv_transpose,
        conv_transpose,
        [
            case(x(2, 3, 3, 4), x(3, 2, 3, 2)),
            case(x(1, 2, 3, 4), x(2, 3, 3, 2), (2, 3), (1, 0, 2, 3), output_padding=(1, 2)),
            case(x(1, 4, 3, 3), x(4, 3, 2, 2), (2, 1), dilation=(2, 1), groups=2),
            case(x(2, 2, 5), x(2, 3, 2), (2,), (3, 2)),
            case(x(1, 2, 2, 2, 2), x(2, 1, 2, 2, 2)),
            case(x(0, 2, 3), x(2, 1, 2)),
        ],
    ),
    # With the output padding, the full result is 8 by 7: 3 rows too many and 3 columns too few.
    *(
        Row(
            ops.conv_transpose,
            padded_by(padding, conv_transpose, "pad_type", "output_shape"),
            [
                case(
                    x(1, 2, 3, 3),
                    x(2, 1, 3, 3),
                    (2, 2),
                    padding=(1, 1, 1, 1),
                    pad_type=pad_type,
                    output_padding=(1, 0),
                    output_shape=output_shape,
                )
            ],
            ["float32"],
            gradient=False,
        )
        for pad_type, output_shape, padding in [
            ("same_upper", (5, 10), (2, 0, 1, -3)),
            ("same_lower", (5, 10), (1, 0, 2, -3)),
            ("not_set", (5, 10), (1, 0, 2, -3)),
            ("valid", (1, 1, 6, 5), (1, 1, 1, 1)),
            ("same_upper", (), (1, 1, 1, 1)),
        ]
    ),
    *(
        Row(
            through_float8(op),
            scaled(reference),
            [case(exact_in_float8(1, 2, 4, 5), exact_in_float8(2, 2, 2, 3), fixed(-2), **options)],
            ["float16"],
            gradient=False,
        )
        for op, reference, options in [
            (ops.conv_pow2scaled, conv, {"stride": (2, 1), "padding": (1, 0, 0, 2)}),
            (ops.conv_transpose_pow2scaled, conv_transpose, {"output_padding": (1, 0)}),
        ]
    ),
]
