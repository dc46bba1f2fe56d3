"""Timings of xljax against hand-written JAX and PyTorch. Run `python -m benchmarks --help`."""
