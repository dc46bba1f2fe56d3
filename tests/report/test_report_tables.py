import subprocess
import sys
from html.parser import HTMLParser

import numpy as np

import xljax
from xljax import ops
from xljax.device import Target
from xljax.report import estimate


def test_a_report_prints_as_tables(ir):
    x = ops.host_load(xljax.h2d_stream((32, 32), xljax.float32, "two\nlines"))
    ops.remote_store(xljax.remote_buffer(x.shape, x.dtype, entries=512), 0, y := x @ x)
    assert str(estimate(ir, Target(tiles_per_ipu=1))).splitlines() == [
        "One run on one replica, with 624.0 KiB on each ipu2",
        "An estimate from the graph: it knows nothing of tiles, code or exchange buffers.",
        "",
        "IPUs: 65.5 k FLOPs",
        "  IPU  variables  constants     peak  of capacity   FLOPs  peak at",
        f"    0        0 B        4 B  8.0 KiB         1.3%  65.5 k  matmul ({y.source})",
        "",
        "Remote memory: 2.0 MiB",
        "  buffer    entries     size  variables",
        "  buffer_1      512  2.0 MiB",
        "",
        "Traffic: 8.0 KiB",
        "  kind    name        route            transfers    moved",
        "  stream  two\\nlines  host to IPU 0            1  4.0 KiB",
        "  remote  buffer_1    IPU 0 to buffer          1  4.0 KiB",
    ]


def test_names_stay_text_in_html_and_long_tables_are_cut(ir):
    name = '</td><script>"&amp;\\:\n'
    for stream in [name, *["x"] * 99]:
        ops.host_load(xljax.h2d_stream((), xljax.float32, stream))
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(estimate(ir)._repr_html_())
    assert name in texts and "36 more" in texts
    assert (tags.count("script"), tags.count("table"), tags.count("img")) == (0, 2, 1)
    assert any("knows nothing of tiles" in text for text in texts)


def test_the_plot_has_a_line_for_each_ipu_and_the_capacity_when_it_is_near(ir):
    x = ops.exp(xljax.variable(np.zeros(2**16, np.float32)))
    with xljax.ipu(1):
        ops.relu(x.copy_to_ipu(1))
    (axes,) = estimate(ir, Target(tiles_per_ipu=1)).plot().axes
    lines = {line.get_label(): line.get_data().values.tolist() for line in axes.patches}
    assert lines == {"IPU 0": [512, 512, 256], "IPU 1": [0, 256, 512]}
    assert "KiB" in axes.get_ylabel()
    assert [line.get_ydata()[0] for line in axes.lines] == [624]
    assert not estimate(ir).plot().axes[0].lines


def test_looking_starts_no_backend_and_leaves_pyplot_alone():
    code = """if True:
        import sys, jax, xljax
        assert not {"matplotlib", "graphviz"} & set(sys.modules)
        jax.config.update("jax_platforms", "absent")
        empty = xljax.report.estimate(ir := xljax.Ir())._repr_html_()
        with ir.main_graph:
            xljax.ops.softmax(xljax.ops.init((2**20, 2**20), xljax.float32), 1)
        assert xljax.report.estimate(ir).flops > 2**40
        assert "matplotlib.pyplot" not in sys.modules
    """
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)
