"""What a program can do. Each function adds ops to the current graph.

A name that ends in `_` is in place: it overwrites its first operand, or returns a view of it.

Operands are tensors of that graph, on one IPU and tile set. Those of elementwise ops broadcast as
in NumPy, but dtypes are never promoted. Images have the shape `(N, C, *spatial)`. Random ops are
pure functions of a seed, a uint32 tensor of shape `(2,)`, which none of them advances.
"""

from xljax.ops import (
    activations,
    arithmetic,
    assembly,
    casts,
    collectives,
    control_flow,
    convolution,
    copies,
    dynamic,
    elementary,
    exchange,
    extrema,
    float8,
    indexing,
    linalg,
    logic,
    losses,
    normalisation,
    ordering,
    pooling,
    printing,
    random,
    reductions,
    resampling,
    scattering,
    shapes,
    slicing,
    subscripts,  # noqa: F401  (Tensor's indexing)
    utils,
    var_updates,
)
from xljax.ops.activations import *
from xljax.ops.arithmetic import *
from xljax.ops.assembly import *
from xljax.ops.casts import *
from xljax.ops.control_flow import *
from xljax.ops.convolution import *
from xljax.ops.copies import *
from xljax.ops.dynamic import *
from xljax.ops.elementary import *
from xljax.ops.exchange import *
from xljax.ops.extrema import *
from xljax.ops.float8 import *
from xljax.ops.indexing import *
from xljax.ops.linalg import *
from xljax.ops.logic import *
from xljax.ops.losses import *
from xljax.ops.normalisation import *
from xljax.ops.ordering import *
from xljax.ops.pooling import *
from xljax.ops.printing import *
from xljax.ops.random import *
from xljax.ops.reductions import *
from xljax.ops.resampling import *
from xljax.ops.scattering import *
from xljax.ops.shapes import *
from xljax.ops.slicing import *

__all__ = ["collectives", "utils", "var_updates"]
__all__ += activations.__all__
__all__ += arithmetic.__all__
__all__ += assembly.__all__
__all__ += casts.__all__
__all__ += control_flow.__all__
__all__ += convolution.__all__
__all__ += copies.__all__
__all__ += dynamic.__all__
__all__ += elementary.__all__
__all__ += exchange.__all__
__all__ += extrema.__all__
__all__ += float8.__all__
__all__ += indexing.__all__
__all__ += linalg.__all__
__all__ += logic.__all__
__all__ += losses.__all__
__all__ += normalisation.__all__
__all__ += ordering.__all__
__all__ += pooling.__all__
__all__ += printing.__all__
__all__ += random.__all__
__all__ += reductions.__all__
__all__ += resampling.__all__
__all__ += scattering.__all__
__all__ += shapes.__all__
__all__ += slicing.__all__
