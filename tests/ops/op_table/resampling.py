import math
from fractions import Fraction

import numpy as np

from op_table.rows import NUMBERS, Row, case, fixed, torch, x
from xljax import ops

HALF = Fraction(1, 2)
COORDINATES = {
    "half_pixel": lambda i, n, s: (i + HALF) / s - HALF,
    "pytorch_half_pixel": lambda i, n, s: (i + HALF) / s - HALF if n * s > 1 else 0,
    "asymmetric": lambda i, n, s: i / s,
    "align_corners": lambda i, n, s: i * (n - 1) / (n * s - 1) if n * s != 1 else 0,
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda c: math.floor(c) + (c % 1 > HALF),
    "round_prefer_ceil": lambda c: math.floor(c) + (c % 1 >= HALF),
}


def nearest(t, scales, mode="nearest", rounding="round_prefer_floor", coordinates="half_pixel"):
    """In exact fractions, so that ties are ties."""
    for axis, (n, scale) in enumerate(zip(t.shape, scales)):
        s = Fraction(str(scale))
        taps = [ROUNDINGS[rounding](COORDINATES[coordinates](i, n, s)) for i in range(int(n * s))]
        t = t.take(np.clip(taps, 0, n - 1).astype(int), axis)
    return t


def blended(t, scales, mode, coordinate_transformation_mode="half_pixel"):
    return torch.nn.functional.interpolate(
        t,
        scale_factor=scales[2:],
        mode=f"bi{mode}",
        align_corners=coordinate_transformation_mode == "align_corners",
    )


def roi_align(t, rois, batch_index, output_size, spatial_scale, sampling_ratio):
    """Sample by PyTorch's bilinear `grid_sample`, then average."""

    def samples(start, end, bins, size):
        count = bins * sampling_ratio
        at = start + max(end - start, 1) * (torch.arange(count, dtype=t.dtype) + 0.5) / count
        return 2 * at / (size - 1) - 1, (at >= -1) & (at <= size)

    regions = [t[:0, :, : output_size[0], : output_size[1]]]
    for (x1, y1, x2, y2), image in zip((rois * spatial_scale).tolist(), batch_index):
        ys, rows_inside = samples(y1, y2, output_size[0], t.shape[2])
        xs, columns_inside = samples(x1, x2, output_size[1], t.shape[3])
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None]
        sampled = torch.nn.functional.grid_sample(t[image, None], grid, "bilinear", "border", True)
        sampled = sampled * rows_inside[:, None] * columns_inside
        regions.append(torch.nn.functional.avg_pool2d(sampled, sampling_ratio))
    return torch.cat(regions)


BOXES = fixed([[0, 1, 4, 3], [1.5, 2, 1.75, 2], [-4, -3, 9, 8.5], [3, 0.5, 5.5, 4.75]], "float32")

ROWS = [
    Row(
        ops.interpolate,
        nearest,
        [
            case(x(1, 2, 2, 3), (1, 1, 2, 3)),
            case(x(2, 2, 4), (1.5, 1, 0.5)),
            case(x(0, 3), (2, 2)),
            case(x(), ()),
        ],
        NUMBERS,
        "numpy",
    ),
    Row(
        ops.interpolate,
        nearest,
        [
            case(x(4, 10, 3), (0.25, 0.6, 2.5), "nearest", rounding, coordinates)
            for rounding in ROUNDINGS
            for coordinates in COORDINATES
        ],
        ["float32"],
        "numpy",
        gradient=False,
    ),
    Row(
        ops.interpolate,
        blended,
        [
            case(x(1, 2, 4, 5), scales, mode, coordinate_transformation_mode=coordinates)
            for mode in ("linear", "cubic")
            for scales, coordinates in [
                ((1, 1, 1.7, 0.7), "half_pixel"),
                ((1, 1, 0.5, 2), "align_corners"),
            ]
        ],
    ),
    Row(
        ops.roi_align,
        roi_align,
        [
            case(x(2, 3, 5, 6), BOXES, fixed([1, 0, 1, 0]), (2, 3), 1.0, 2),
            case(x(2, 1, 4, 3), BOXES, fixed([0, 0, 1, 1], "uint32"), (3, 1), 0.5, 1),
            case(x(1, 2, 3, 3), fixed(np.zeros((0, 4)), "float32"), fixed([]), (2, 2), 1.0, 2),
        ],
    ),
]
