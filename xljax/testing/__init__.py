"""Checks for the tests of your own programs."""

from xljax.testing.gradients import check_gradients

__all__ = ["check_gradients"]
