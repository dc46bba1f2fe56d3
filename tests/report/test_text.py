import re

import xljax
from xljax import ops, transforms


def test_a_program_prints_as_it_was_written(ir):
    def step(w: xljax.TensorByRef):
        with transforms.merge_exchange():
            x = ops.host_load(stream, "x")
            ops.remote_store(buffer, 1, w)
        with xljax.ipu(1):
            y = ops.softmax(x.copy_to_ipu(1), axis=0)
        ops.scaled_add_(w, y.copy_to_ipu(0), b=-0.5)

    stream = xljax.h2d_stream((3,), xljax.float32, "data")
    buffer = xljax.remote_buffer((3,), xljax.float32, entries=2)
    w = xljax.variable([1.0, 2.0, 3.0], name="w")
    step.__qualname__ = "step"
    ops.call(ir.create_graph(step, w), w)
    assert re.sub(r"  # test_text.py:\d+", "", str(ir)).splitlines() == [
        "# replicas: 1, host transfers: 1",
        "",
        "def step_subgraph(0)(w: float32[3] by ref):",
        "    with merge_exchange():",
        "        x_hostload: float32[3] = host_load(data)",
        "        remote_store(buffer_1, 1, w)",
        "    with ipu(1):",
        "        x_hostload_c1: float32[3] = ipu_copy(x_hostload, ipu=1)",
        "        softmax_out: float32[3] = softmax(x_hostload_c1, axis=0)",
        "    softmax_out_c0: float32[3] = ipu_copy(softmax_out, ipu=0)",
        "    scaled_add__w: float32[3] = scaled_add_(w, softmax_out_c0, a=1.0, b=-0.5)",
        "",
        "def main():",
        "    w: float32[3] = variable(...)",
        "    call(step_subgraph(0), by_ref(w))",
    ]
    assert str(ir).endswith(str(ir.main_graph))


def test_a_folded_constant_prints_as_a_constant(ir):
    ops.print_tensor(xljax.constant([1.0, 2.0]) * 2)
    transforms.apply_patterns(ir.main_graph)
    assert "mul_out_folded: float32[2] = constant(...)" in str(ir)
