"""Time xljax against hand-written JAX and PyTorch, and print Markdown tables."""

import argparse
import os
import shlex
import sys
from fnmatch import fnmatch

from benchmarks import (
    building,
    checking,
    collectives,
    compiling,
    first_result,
    float16_matmul,
    importing,
    memory,
    partitioning,
    pipelines,
    plans,
    processes,
    remote_entries,
    reuse,
    training,
    undoing,
)
from benchmarks.reporting import machine, print_table

TABLES = (
    training,
    plans,
    partitioning,
    processes,
    collectives,
    float16_matmul,
    remote_entries,
    undoing,
    checking,
    importing,
    building,
    first_result,
    compiling,
    pipelines,
    reuse,
    memory,
)
NAMES = [name for table in TABLES for name in table.NAMES]
CACHE_VARIABLES = ("POPXL_CACHE_DIR", "POPART_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")


def matching(pattern):
    if pattern in NAMES:
        return [pattern]
    if pattern == "training":
        return training.NAMES
    if names := [name for name in NAMES if fnmatch(name, f"{pattern}*")]:
        return names
    raise argparse.ArgumentTypeError(f"no row's name starts with {pattern!r}")


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Rows: {', '.join(NAMES)}."
    )
    parser.add_argument(
        "rows",
        nargs="*",
        type=matching,
        help="a row's name, the start of some names, a glob, or `training`; by default all rows",
    )
    parser.add_argument(
        "--layout",
        choices=("auto", "spread", "packed"),
        default="auto",
        help="how xljax places replicas on devices",
    )
    parser.add_argument("--quick", action="store_true", help="few repetitions: rough times only")
    args = parser.parse_args()
    chosen = {name for names in args.rows for name in names} or NAMES

    os.environ["JAX_PLATFORMS"] = "cpu"
    for variable in CACHE_VARIABLES:
        os.environ.pop(variable, None)
    print(f"`{parser.prog} {shlex.join(sys.argv[1:])}".strip() + f"` on {machine()}")
    for table in TABLES:
        rows = (table.row(name, args.layout, args.quick) for name in table.NAMES if name in chosen)
        print_table(table.TITLE, rows)


if __name__ == "__main__":
    main()
