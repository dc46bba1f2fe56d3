"""What `print_tensor` prints, and when."""

import sys
import threading

import numpy as np
import pytest

import xljax
from helpers import compile_program, run, run_gradients
from xljax import ops


def test_a_print_is_titled_and_returns_a_copy(capsys):
    result = run(lambda t: ops.print_tensor(ops.rename(t, "h")), np.int32([1, 2]))
    assert capsys.readouterr().out == "print_h: [1 2]\n"
    assert result.tolist() == [1, 2]


def test_a_program_that_only_prints_has_printed_when_each_run_returns(capsys):
    ir = xljax.Ir()
    with ir.main_graph:
        ops.print_tensor(xljax.constant(7), "seven")
        ops.print_tensor(xljax.constant(8), print_self=False)
    with xljax.Session(ir, "ipu_model") as session:
        for _ in range(2):
            session.run()
            assert capsys.readouterr().out == "seven: 7\n"


def test_prints_come_by_replica_and_in_program_order_through_control_flow(capsys):
    def build(t):
        ir = xljax.gir()
        step = ir.create_graph(lambda t: ops.print_tensor(t, "loop") + 1, t)
        odd = ir.create_graph(lambda t: ops.print_tensor(t, "odd"), t)
        even = ir.create_graph(lambda t: ops.print_tensor(t, "even"), t)
        (end,) = ops.repeat(step, 2, t)
        ops.conditional(ops.cast(end % 2, xljax.bool), odd, even, [end], [end])
        ops.call(step, end)
        return ops.print_tensor(t, "last")

    run(build, np.int32([0, 11]), replicas=2)
    assert capsys.readouterr().out.splitlines() == [
        f"{title} (replica {replica}): {start + offset}"
        for replica, (start, parity) in enumerate([(0, "even"), (11, "odd")])
        for title, offset in [("loop", 0), ("loop", 1), (parity, 2), ("loop", 2), ("last", 0)]
    ]


@pytest.mark.parametrize(
    ("print_self", "print_gradient", "expected"),
    [(True, False, "y: 2\n"), (False, True, "y_gradient: 3\n")],
)
def test_gradients_are_printed_on_request(capsys, print_self, print_gradient, expected):
    (dx,) = run_gradients(
        lambda t: 3 * ops.print_tensor(t, "y", print_self, print_gradient), np.int32(2)
    )
    assert (capsys.readouterr().out, dx) == (expected, 3)


def test_options_and_dtypes_decide_the_text(capsys):
    cases = [
        ([0.5, 1 / 3], {"digits": 3}, " [0.5   0.333]"),
        ([0.5, 100], {"digits": 2, "float_format": "fixed"}, " [0.50 100.00]"),
        ([150.0], {"digits": 1, "float_format": "scientific"}, " [1.5e+02]"),
        ([0.5, 10.25], {"float_format": "none"}, " [0.5 10.25]"),
        ([[1, 2]], {"separator": ",", "open_bracket": "(", "close_bracket": ")"}, " ((1,2))"),
        (range(9), {"summarise_threshold": 8, "edge_items": 2}, " [0 1 ... 7 8]"),
        (range(4), {"max_line_width": 6}, "\n[0 1\n 2 3]"),
        ([0] * 1001, {"summarise_threshold": 0, "max_line_width": 0}, f" [{'0 ' * 1000}0]"),
        ([], {}, " []"),
        ([True], {}, " [ True]"),
        (np.float16([1.5]), {}, " [1.5]"),
        (np.float64(1 + 1e-12), {"digits": 12}, " 1.000000000001"),
        (xljax.fp8_utils.host_pow2scale_cast_to_fp8([0.75], xljax.float8_152), {}, " [0.75]"),
    ]

    def build():
        for data, options, _ in cases:
            t = xljax.constant(data, getattr(data, "dtype", None))
            ops.print_tensor(t, "t", **options)
        return []

    run(build)
    assert capsys.readouterr().out == "".join(f"t:{text}\n" for *_, text in cases)


def test_each_thread_writes_the_prints_of_its_own_session(monkeypatch):
    written = {"a": "", "b": ""}

    class ByThread:
        def write(self, text):
            written[threading.current_thread().name] += text

        def flush(self):
            pass

    def work(session, feed, _):
        with session:
            for _ in range(20):
                session.run(feed)

    threads = [
        threading.Thread(
            target=work,
            name=name,
            args=compile_program(lambda t, name=name: ops.print_tensor(t, name), np.int32(1)),
        )
        for name in written
    ]
    monkeypatch.setattr(sys, "stdout", ByThread())
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert written == {"a": "a: 1\n" * 20, "b": "b: 1\n" * 20}
