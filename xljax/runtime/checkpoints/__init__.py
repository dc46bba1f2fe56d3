"""The variables' host copies in safetensors files. docs/checkpoints.md gives the format."""

from xljax.runtime.checkpoints.loading import read
from xljax.runtime.checkpoints.matching import LoadResult, Names
from xljax.runtime.checkpoints.saving import write

__all__ = ["LoadResult", "Names", "read", "write"]
