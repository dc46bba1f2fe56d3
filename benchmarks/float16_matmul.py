"""How much a float16 matrix product costs, relative to a float32 one.

The operands and the result are variables, so a run moves no data to or from the host. The two
sessions take turns, so that a change in the machine's load affects both alike.
"""

import argparse
import statistics
import time

import numpy as np

import xljax
from xljax import ops

WARM_UP_RUNS = 3


def matmul_session(size: int, dtype: xljax.dtype) -> xljax.Session:
    rng = np.random.default_rng(0)
    ir = xljax.Ir()
    with ir.main_graph:
        lhs, rhs, result = (xljax.variable(rng.normal(size=(size, size)), dtype) for _ in range(3))
        ops.var_updates.copy_var_update_(result, lhs @ rhs)
    return xljax.Session(ir, "ipu_model")


def seconds_of_run(session: xljax.Session) -> float:
    start = time.perf_counter()
    session.run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="the side of the square matrices")
    parser.add_argument("--runs", type=int, default=50, help="the timed runs of each session")
    args = parser.parse_args()

    half, single = (matmul_session(args.size, dtype) for dtype in (xljax.float16, xljax.float32))
    with half, single:
        pairs = [
            (seconds_of_run(half), seconds_of_run(single)) for _ in range(WARM_UP_RUNS + args.runs)
        ][WARM_UP_RUNS:]
    for name, seconds in zip(("float16", "float32"), zip(*pairs)):
        print(f"{name}: {statistics.median(seconds) * 1e3:.2f} ms")
    ratio = statistics.median(half_time / single_time for half_time, single_time in pairs)
    print(f"float16 / float32: {ratio:.2f} (median of {args.runs} pairs, {args.size}-square)")


if __name__ == "__main__":
    main()
