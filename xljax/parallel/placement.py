"""The specs that a plan gives to the model, its gradients, the optimiser's state and the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.sharding import PartitionSpec

from xljax import trees
from xljax.ir.building import pytrees
from xljax.ir.spec import Shape
from xljax.ir.tensor import Tensor
from xljax.ops.marks import Spec
from xljax.parallel.objective import Objective
from xljax.parallel.plan import DATA, Plan, misfit
from xljax.parallel.specs import check_fit, parsed
from xljax.trees.storage import first_matches


class Placement:
    """The specs that a plan gives to a model, in lists with an entry for each of its arrays."""

    def __init__(self, objective: Objective, plan: Plan) -> None:
        arrays = pytrees.by_place(objective.model, pytrees.is_array)
        paths = [place.name() for place in arrays]
        split, sharded = [], []
        for path, array, pattern in zip(
            paths, arrays.values(), first_matches(plan.split, paths, "split")
        ):
            given = PartitionSpec() if pattern is None else plan.split[pattern]
            split.append(
                _fitted(given, array.shape, plan, f"`{path}`", "split", f" for {pattern!r}")
            )
            sharded.append(_sharded(split[-1], array.shape, plan) if plan.shard else split[-1])
        self.stored = [*map(_as_given, sharded if plan.shard == "parameters" else split)]
        """The spec of the parameter's variable."""
        self.sharded = [*map(_as_given, sharded)]
        """The spec of its gradient, and of the optimiser's state for it."""
        self.of_gradients = [
            tuple(names if DATA in (names or ()) else None for names in spec)
            if is_trained and spec != other
            else None
            for spec, other, is_trained in zip(sharded, split, objective.is_trained)
        ]
        """The constraint that shards its gradient along `"data"`, or None if none is needed."""

    def of_state(
        self, optimizer: trees.Optimizer, model: Sequence[Tensor]
    ) -> dict[Tensor, PartitionSpec]:
        """Return the specs of the optimiser's variables that have the shape of their parameter."""
        specs, owners = dict(zip(model, self.sharded)), optimizer._owners(optimizer._rule.homes)
        pairs = ((home.variable, owner.variable) for home, owner in owners.items())
        return {t: specs[owner] for t, owner in pairs if t.shape == owner.shape}


def batch_spec(plan: Plan, shape: Shape, name: str) -> PartitionSpec:
    """Return the spec of the stream for an array of the batch, given its shape in a micro-batch.

    The stream's first dimension counts the micro-batches, and is never split.
    """
    given = PartitionSpec(*[*plan._batch][: len(shape)])
    several = plan.micro_batches > 1
    what = f"Each of the {plan.micro_batches} `micro_batches` of " * several + f"`{name}`"
    field = "micro_batches" if several and plan.batch is None else "batch"
    return PartitionSpec(None, *_as_given(_fitted(given, shape, plan, what, field)))


def _fitted(
    given: PartitionSpec, shape: Shape, plan: Plan, what: str, name: str, entry: str = ""
) -> Spec:
    """Parse a spec and check it against a shape. An error blames the plan's field `name`."""
    try:
        spec = parsed(given, shape, what)
        check_fit(spec, shape, plan.mesh, what)
    except ValueError as error:
        raise misfit(name, f"does not fit{entry}, so change it or `mesh`. {error}"[:-1]) from None
    return spec


def _sharded(spec: Spec, shape: Shape, plan: Plan) -> Spec:
    """Return `spec` with one dimension also split along `"data"`, if any divides evenly.

    A dimension that is not split yet is preferred, and then the longest.
    """
    lengths = [
        size // math.prod(plan.mesh[n] for n in names or ()) for size, names in zip(shape, spec)
    ]
    fitting = [dim for dim, length in enumerate(lengths) if length % plan.mesh[DATA] == 0]
    if not fitting or any(DATA in (names or ()) for names in spec):
        return spec
    dim = max(fitting, key=lambda dim: (not spec[dim], lengths[dim]))
    return (*spec[:dim], (*(spec[dim] or ()), DATA), *spec[dim + 1 :])


def _as_given(spec: Spec) -> PartitionSpec:
    """Return a parsed spec as a `PartitionSpec`."""
    return PartitionSpec(*(names or None for names in spec))
