"""PopXL's names for xljax. The objects are the same: `popxl.Tensor is xljax.Tensor`."""

import xljax
from popxl import _modules, _private
from xljax import *  # noqa: F403

__version__ = xljax.__version__
__all__ = xljax.__all__

_private.install()
_modules.install()
