"""Several replicas as one program for one device, through `jax.vmap`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from xljax.device.boundary import Boundary, Function
from xljax.device.rewrites.early_sums import EarlySums
from xljax.device.rewrites.interpreter import Flat, Rewrite, Step
from xljax.device.rewrites.matmuls import conv_p, dot_general, may_move_weights
from xljax.device.rewrites.transports import Packed
from xljax.ops.collectives.base import COLLECTIVES
from xljax.ops.collectives.transport import Groups
from xljax.primitives import DEFINITIONS, REPLICA_AXIS, assume_equal_p
from xljax.tracing import Program


def pack(program: Program, boundary: Boundary, devices: int) -> Function:
    """Return the function that runs all the replicas on one of `devices` devices."""

    def one_replica(*arguments: Array) -> list[Array]:
        results = _Expanding(boundary.replicas, devices).evaluate(program.jaxpr, *arguments)
        return [
            assume_equal_p.bind(result) if key in boundary.shared else result
            for key, result in zip(program.results, results)
        ]

    return jax.vmap(
        boundary.adapt(program, one_replica),
        in_axes=tuple(map(boundary.axis, program.arguments)),
        out_axes=[*map(boundary.axis, program.results)],
        axis_name=REPLICA_AXIS,
        axis_size=boundary.replicas,
    )


class _Expanding(Rewrite):
    """Replaces our primitives by plain JAX, so that `vmap` sees what depends on what."""

    def __init__(self, size: int, devices: int) -> None:
        super().__init__()
        self._size, self._devices = size, devices

    def changes(self, equation: JaxprEqn) -> bool:
        is_ours = equation.primitive in DEFINITIONS or equation.primitive is lax.axis_index_p
        is_convolution = equation.primitive is lax.conv_general_dilated_p
        return is_ours or is_convolution or may_move_weights(equation)

    def run_all(self, flat: Flat) -> None:
        sums = EarlySums(Groups(self._size * self._devices, 1, self._size), self.flatten)
        plan = sums.plan(flat)
        steps: list[Step] = []
        for step in flat.steps:
            steps += sums.averaged(step, plan[id(step)]) if id(step) in plan else [step]
        super().run_all(flat._replace(steps=steps))

    def run(self, step: Step) -> None:
        primitive, params = step.equation.primitive, step.equation.params
        operands = map(jnp.asarray, step.arrays)
        transport = Packed(self._size, self._devices, step.inputs)
        if primitive in COLLECTIVES:
            step.finish(COLLECTIVES[primitive](transport, *operands, **params))
        elif primitive in DEFINITIONS:
            step.finish(DEFINITIONS[primitive](*operands, **params))
        elif primitive is lax.axis_index_p:
            step.finish(transport.replica())
        elif may_move_weights(step.equation):
            step.finish(dot_general(*operands, **params))
        elif primitive is lax.conv_general_dilated_p:
            step.finish(conv_p.bind(*operands, **params))
        else:
            super().run(step)
