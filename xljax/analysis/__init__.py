"""What can be told about a program before it runs.

There are two ways to walk a program, and neither recurses. An `Analysis` follows values in the
order of execution. `fold` and `Tally` summarise each graph once, from its callees' summaries.
"""

from xljax.analysis.folds import Tally, fold
from xljax.analysis.interpreter import Analysis

__all__ = ["Analysis", "Tally", "fold"]
