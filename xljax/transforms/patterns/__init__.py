"""Rewrites that simplify a graph, and the pass that makes ops work in place."""

from xljax.transforms.patterns.in_place import apply_in_place
from xljax.transforms.patterns.table import apply_patterns, pattern_names

__all__ = ["apply_in_place", "apply_patterns", "pattern_names"]
