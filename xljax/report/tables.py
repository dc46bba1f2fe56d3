"""A report as tables, in text and in HTML."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from xljax.device.memory_limit import format_bytes
from xljax.report.results import Estimate, IpuUsage
from xljax.report.words import listed, one_line

_CAVEAT = "An estimate from the graph: it knows nothing of tiles, code or exchange buffers."
_MOST_ROWS = 64


class Table(NamedTuple):
    """A table with a title, column headings and rows of text."""

    title: str
    columns: Sequence[str]
    """The headings. Each starts with `<` or `>`, which gives its column's alignment."""
    rows: Sequence[Sequence[str]]


def as_text(report: Estimate) -> str:
    """Return the tables with their columns lined up."""
    return "\n\n".join([f"{_heading(report)}\n{_CAVEAT}", *map(table_as_text, _tables(report))])


def table_as_text(table: Table) -> str:
    """Return one table below its title."""
    title, columns, rows = table
    cells = [[column[1:] for column in columns], *([*map(one_line, row)] for row in rows)]
    formats = [f"{c[0]}{max(map(len, each))}" for c, each in zip(columns, zip(*cells))]
    lines = ("  " + "  ".join(map(format, row, formats)).rstrip() for row in cells)
    return "\n".join([title, *lines])


def as_html(report: Estimate, figure: Any) -> str:
    """Return the tables and a Matplotlib figure. They set no colours, and so take the page's."""
    ipus, *others = map(table_as_html, _tables(report))
    heading = f"<p><b>{_heading(report)}</b><br>{_CAVEAT}</p>"
    return as_section(
        heading, ipus, figure_as_html(figure, "Live memory along the schedule"), *others
    )


def as_section(*parts: str) -> str:
    """Join pieces of HTML. The classes keep MathJax from reading a name as a formula."""
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def figure_as_html(figure: Any, description: str) -> str:
    """Return an image of a Matplotlib figure."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=192)
    return (
        f'<img alt="{description}" width="{figure.get_figwidth() * 96:.0f}" '
        f'style="max-width:100%" src="data:image/png;base64,'
        f'{base64.b64encode(file.getvalue()).decode()}">'
    )


def table_as_html(table: Table) -> str:
    """Return one table below its title."""
    sides = ["left" if column[0] == "<" else "right" for column in table.columns]

    def row(tag: str, cells: Sequence[str]) -> str:
        styled = (
            f'<{tag} style="text-align:{side};padding:.25em .7em">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells)
        )
        return f"<tr>{''.join(styled)}</tr>"

    head = row("th", [column[1:] for column in table.columns])
    body = "\n".join(row("td", cells) for cells in table.rows)
    return (
        f'<p style="margin:1em 0 .3em"><b>{table.title}</b></p>'
        f'<table style="margin:0 0 .8em;color:inherit">'
        f"<thead>{head}</thead><tbody>{body}</tbody></table>"
    )


def _heading(report: Estimate) -> str:
    capacity = format_bytes(report.target.bytes_per_ipu)
    replicas = f"each of {report.replicas} replicas" if report.replicas > 1 else "one replica"
    return f"One run on {replicas}, with {capacity} on each {report.target.architecture}"


def _tables(report: Estimate) -> Iterator[Table]:
    for title, columns, rows in _full_tables(report):
        if len(rows) > _MOST_ROWS:
            more = [f"{len(rows) - _MOST_ROWS:,} more", *[""] * (len(columns) - 1)]
            rows = [*rows[:_MOST_ROWS], more]
        if rows:
            yield Table(title, columns, rows)


def _full_tables(report: Estimate) -> Iterator[Table]:
    yield Table(
        f"IPUs: {_format_count(report.flops)} FLOPs",
        (">IPU", ">variables", ">constants", ">peak", ">of capacity", ">FLOPs", "<peak at"),
        [*map(_ipu_row, report.ipus)],
    )
    yield Table(
        f"Remote memory: {format_bytes(report.remote_bytes)}",
        ("<buffer", ">entries", ">size", "<variables"),
        [
            (r.name, f"{r.entries:,}", format_bytes(r.bytes), listed(r.variables))
            for r in report.remote
        ],
    )
    explained = any(t.reason for t in report.traffic)
    yield Table(
        f"Traffic: {format_bytes(sum(t.bytes for t in report.traffic))}",
        ("<kind", "<name", "<route", ">transfers", ">moved", *["<reason"] * explained),
        [
            (
                t.kind,
                t.name,
                t.route,
                f"{t.count:,}",
                format_bytes(t.bytes),
                *[t.reason] * explained,
            )
            for t in report.traffic
        ],
    )
    yield Table(
        "Sharding groups",
        ("<whole", "<shard", ">tensors", "<variables", "<collectives"),
        [
            (
                str(list(group.meta_shape)),
                str(list(group.shape)),
                f"{len(group.shards):,}",
                listed(group.variables),
                listed([*dict.fromkeys(group.collectives)]),
            )
            for group in report.sharding
        ],
    )


def _ipu_row(usage: IpuUsage) -> list[str]:
    sizes = map(format_bytes, (usage.variable_bytes, usage.constant_bytes, usage.peak_bytes))
    share = "too large: " * (not usage.fits) + f"{usage.peak_bytes / usage.capacity_bytes:,.1%}"
    return [str(usage.ipu), *sizes, share, _format_count(usage.flops), usage.peak_op or ""]


def _format_count(count: int) -> str:
    power = (len(str(count)) - 1) // 3
    if power > 6:
        return f"{Decimal(count):.1e}"
    return f"{count / 1000**power:.1f} {' kMGTPE'[power]}" if power else str(count)
