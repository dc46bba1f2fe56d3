"""Pytrees of tensors: Equinox and Flax models as variables, in graphs, and trained by optax."""

from xljax.trees.graphs import create_graph, value_and_grad
from xljax.trees.optimizer import Optimizer
from xljax.trees.storage import assign_, read, variables

__all__ = ["Optimizer", "assign_", "create_graph", "read", "value_and_grad", "variables"]
