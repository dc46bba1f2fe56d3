"""Ways to measure that hold up on a busy machine."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor


def seconds(function, calls=1):
    """Return the mean time of a call."""
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def interleaved(functions, rounds, burst):
    """Return each named function's median time, over rounds of bursts of about `burst` seconds.

    The functions take turns, so that a change in the machine's load affects all alike.
    """
    calls = {name: max(1, round(burst / seconds(f, 2))) for name, f in functions.items()}
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            # Untimed: the caches are cold, and the previous function's threads may still spin.
            seconds(function, max(1, calls[name] // 4))
            times[name].append(seconds(function, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def in_fresh_process(function, *arguments):
    """Return what a function returns in a new interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
