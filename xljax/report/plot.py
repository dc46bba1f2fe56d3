"""The plots of reports. Importing this module imports Matplotlib, but never pyplot."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xljax.device.memory_limit import format_bytes
from xljax.report.palette import NEUTRAL, colour_of, round_of
from xljax.report.results import Estimate

_DASHES = ("-", "--", "-.", ":")
_LEGEND_ROWS = 12


class NotebookFigure(Figure):
    """A figure that shows in a notebook although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def plot_memory(report: Estimate) -> NotebookFigure:
    """Plot a line for each IPU, and one for the capacity if that is less than twice the peak."""
    figure = NotebookFigure(figsize=(7.5, 3), layout="constrained", facecolor="none")
    axes = figure.add_subplot(facecolor="none")
    peak, capacity = max(usage.peak_bytes for usage in report.ipus), report.target.bytes_per_ipu
    top = max(peak, capacity) if capacity < 2 * peak else max(peak, 1)
    unit = format_bytes(top).split()[1]
    scale = 1024 ** "BKMGT".index(unit[0])

    edges = [0.0, *map(float, report.steps or (1,))]
    for usage in report.ipus:
        axes.stairs(
            [size / scale for size in usage.live_bytes or (usage.peak_bytes,)],
            edges,
            baseline=None,
            label=f"IPU {usage.ipu}",
            color=colour_of(usage.ipu),
            linestyle=_DASHES[round_of(usage.ipu) % len(_DASHES)],
            linewidth=1.6,
        )
    if capacity <= top:
        axes.axhline(capacity / scale, color=NEUTRAL, linestyle="--", label="capacity")

    axes.set(xlim=(0, edges[-1]), ylim=(0, 1.06 * top / scale))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("ops along the schedule, with each loop's body once", color=NEUTRAL)
    axes.set_ylabel(f"estimated live memory ({unit})", color=NEUTRAL)
    axes.tick_params(colors=NEUTRAL)
    axes.spines[:].set_color(NEUTRAL)
    axes.spines[["top", "right"]].set_visible(False)
    columns = len(report.ipus) // _LEGEND_ROWS + 1
    figure.set_figwidth(6.4 + 1.1 * columns)
    figure.legend(
        loc="outside right upper", frameon=False, labelcolor=NEUTRAL, ncols=columns, fontsize=9
    )
    return figure


def plot_bars(
    names: Sequence[str], panels: Mapping[str, Sequence[int]], capacity: int
) -> NotebookFigure:
    """Plot a panel of bars for each list of sizes. The first shows the capacity if it is near."""
    size = (7.5, 0.9 + 0.32 * len(names))
    figure = NotebookFigure(figsize=size, layout="constrained", facecolor="none")
    for index, (title, sizes) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), index + 1, facecolor="none")
        bars = axes.barh(range(len(names)), [*map(float, sizes)], 0.65, color=colour_of(index))
        axes.bar_label(bars, [*map(format_bytes, sizes)], padding=3, color=NEUTRAL, fontsize=9)
        if not index and capacity < 1.3 * max(sizes):
            axes.axvline(capacity, color=NEUTRAL, linestyle="--")
            title += " (dashed: capacity)"
        axes.set(xlim=(0, 1.35 * max(*sizes, 1)), ylim=(len(names) - 0.4, -0.6), xticks=[])
        axes.set_yticks(range(len(names)), [""] * len(names) if index else names, parse_math=False)
        axes.set_title(title, color=NEUTRAL, fontsize=10, loc="left")
        axes.tick_params(colors=NEUTRAL, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_color(NEUTRAL)
    return figure
