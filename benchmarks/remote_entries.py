"""Print how the time of a run grows with the number of entries in its remote buffer.

Each program touches the same few entries, so the ratio should be close to 1.
"""

import time

import numpy as np

import xljax
from xljax import ops

WIDTH = 1024
SIZES = (8, 8192)


def load(buffer, offset, x):
    return ops.remote_load(buffer, offset)


def store(buffer, offset, x):
    ops.remote_store(buffer, offset, x)
    return x


def load_then_store(buffer, offset, x):
    old = ops.remote_load(buffer, offset)
    ops.remote_store(buffer, 5, x)
    return old


def as_graph(body, buffer, offset, x):
    def function(x, offset):
        with xljax.in_sequence():
            return body(buffer, offset, x)

    return xljax.gir().create_graph(function, x, offset)


def loop(buffer, offset, x):
    return ops.repeat(as_graph(load_then_store, buffer, offset, x), 20, x, offset)[0]


def branch(buffer, offset, x):
    graphs = [as_graph(body, buffer, offset, x) for body in (load_then_store, load)]
    return ops.conditional(xljax.variable(True), *graphs, [x, offset], [x, offset])[0]


def session_for(pattern, dtype, entries):
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((WIDTH,), dtype, entries)
        x = xljax.variable(np.ones(WIDTH, np.float32), dtype)
        ops.host_store(xljax.d2h_stream(x.shape, dtype), pattern(buffer, xljax.variable(3), x))
    return xljax.Session(ir)


def microseconds(session, runs=50):
    start = time.perf_counter()
    for _ in range(runs):
        session.run()
    return (time.perf_counter() - start) / runs * 1e6


def main():
    print(f"{'':28}{SIZES[0]:>6} entries{SIZES[1]:>6} entries  ratio")
    for dtype in (xljax.float32, xljax.float8_143):
        for pattern in (load, store, load_then_store, loop, branch):
            first, second = (session_for(pattern, dtype, entries) for entries in SIZES)
            with first, second:
                # Taking turns spreads any other load on the machine over both.
                rounds = [(microseconds(first), microseconds(second)) for _ in range(7)]
            small, large = np.min(rounds, axis=0)
            name = f"{dtype.name} {pattern.__name__}"
            print(f"{name:28}{small:11.0f} us{large:11.0f} us{large / small:7.2f}")


if __name__ == "__main__":
    main()
