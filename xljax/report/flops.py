"""The FLOPs of one op. A multiply-add counts as two, and any function of an element as one."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import jax

from xljax.dataflow.parts import Part
from xljax.errors import ProgramError
from xljax.ir.building.inference import describe_use
from xljax.ir.op import Op
from xljax.ir.operator import Operator, View
from xljax.ir.spec import TensorSpec
from xljax.jax_config import neutral_config
from xljax.ops.assembly import Pad, Split, Stack
from xljax.ops.bases import Elementwise
from xljax.ops.casts import Cast
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.collectives.base import ReplicaCollective
from xljax.ops.convolution import Conv, ConvTranspose
from xljax.ops.copies import Init, Move
from xljax.ops.custom import Custom
from xljax.ops.dynamic import Windowed
from xljax.ops.exchange import Exchange
from xljax.ops.indexing import Gather, Onehot
from xljax.ops.linalg import Matmul
from xljax.ops.printing import PrintTensor
from xljax.ops.random import CreateRandomSeed, Seeded
from xljax.ops.reductions import Reduction
from xljax.ops.shapes import BroadcastTo
from xljax.ops.slicing import Subsample
from xljax.ops.var_updates.copy import CopyVarUpdate
from xljax.ops.var_updates.sparse import SparseAccumulate
from xljax.primitives import REPLICA_AXIS
from xljax.report.jaxpr_flops import count_flops
from xljax.report.pairing import custom_of
from xljax.transforms.gradients.operators import AddN, Grad, Unstack

_ARRANGING = (View, Init, Pad, Split, Stack, Subsample, BroadcastTo, Windowed, Gather, Unstack)
_SENDING = (Exchange, Move, ReplicaCollective, AllReduce, PrintTensor)
_WITHOUT_ARITHMETIC = (*_ARRANGING, *_SENDING, Cast, CopyVarUpdate, Onehot, CreateRandomSeed)


class FlopCounter:
    """Counts by rule or, for an operator without one, on the jaxpr of its `apply`."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, int] = {}

    def count(self, op: Op) -> int:
        """Return the operations of an op that calls no graph."""
        part = op.operator
        key: Hashable
        if isinstance(part, Part) and part.original and not part.has_product:
            return round(self.count(part.original) * part.share)
        if isinstance(part, Custom):
            if (key := id(part.jaxpr)) not in self._traced:
                self._traced[key] = count_flops(part.jaxpr.jaxpr)
            return self._traced[key]
        inputs = tuple(None if t is None else t.spec for t in op.inputs)
        flops = _by_rule(op.operator, inputs, [t.spec for t in op.results])
        if flops is not None:
            return flops
        try:
            hash(key := (op.operator, inputs))
        except TypeError:  # a user's operator may hold anything
            return _by_tracing(op)
        if key not in self._traced:
            self._traced[key] = _by_tracing(op)
        return self._traced[key]

    def repeated(self, op: Op) -> int:
        """Return how many operations of a custom op's gradient only repeat the forward op's."""
        custom = custom_of(op)
        assert custom is not None and custom.repeated is not None
        if custom not in self._traced:
            own, forward = custom.jaxpr.jaxpr, custom.repeated.jaxpr
            both = own.replace(outvars=[*own.outvars, *forward.outvars])
            self._traced[custom] = count_flops(own) + count_flops(forward) - count_flops(both)
        return self._traced[custom]


def _by_rule(
    operator: Operator, inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec]
) -> int | None:
    given = [spec for spec in inputs if spec is not None]
    match operator:
        case Grad(forward=Gather() | BroadcastTo()):  # these sum the gradient that they are given
            return given[0].nelms
        case Grad():
            forward = _by_rule(operator.forward, operator.input_specs, operator.output_specs)
            return None if forward is None else forward * len(operator.wrt)
        case _ if isinstance(operator, _WITHOUT_ARITHMETIC):
            return 0
        case Matmul():
            return 2 * outputs[0].nelms * given[0].shape[-1]
        case Conv():
            return 2 * outputs[0].nelms * math.prod(given[1].shape[1:])
        case ConvTranspose():
            return 2 * given[0].nelms * math.prod(given[1].shape[1:])
        case AddN():
            return (len(given) - 1) * outputs[0].nelms
        case SparseAccumulate():
            return given[1].nelms
        case Elementwise() | Seeded():
            return outputs[0].nelms
        case Reduction():
            return given[0].nelms
    return None


def _by_tracing(op: Op) -> int:
    like = [None if t is None else t.spec.as_jax() for t in op.inputs]
    widths = (t.dtype.as_jax().name for t in (*op.operands, *op.results))
    float64 = op.operator.needs_float64 or not {"float64", "complex128"}.isdisjoint(widths)
    replicas = [(REPLICA_AXIS, op.graph.ir.replication_factor)]
    try:
        with neutral_config(float64):
            traced = jax.make_jaxpr(lambda *xs: op.operator.apply(*xs), axis_env=replicas)(*like)
    except Exception as error:
        use = describe_use(op.operator, op.inputs, op.source)
        reason = str(error).partition("\n")[0]
        raise ProgramError(f"An op cannot be traced to count its FLOPs. {use} {reason}") from error
    return count_flops(traced.jaxpr)
