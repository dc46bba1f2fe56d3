"""The in-place updates that optimisers are made of."""

from xljax.ops.var_updates.copy import copy_var_update_

__all__ = ["copy_var_update_"]
