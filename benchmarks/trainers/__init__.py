"""Training in each framework.

A trainer is a context manager that yields a function of no arguments. Each call takes the
workload's NumPy batch from the host, trains on it, and returns the losses as a NumPy array.
"""
