"""How a user describes training: the plan, the result of a loss, and where to cut stages."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import jax
from jax.sharding import PartitionSpec

from xljax.ir import dtypes
from xljax.ir.building.pytrees import is_array
from xljax.ir.options import MAX_REPLICAS
from xljax.ir.source import user_source
from xljax.ops.marks import stage_boundary_p
from xljax.parallel.specs import checked_mesh

T = TypeVar("T")

DATA = "data"
"""The axis of the mesh that by default splits the batch, and along which weights are sharded."""


@dataclass(frozen=True)
class Plan:
    """How a `Trainer` spreads its work over replicas and IPUs. Any fields can be combined.

    A plan changes the cost of training, but not the results, apart from rounding and three
    exceptions. `dtype` changes the precision. Dynamic loss scaling may skip steps. And each
    micro-batch has its own batch statistics, its own random masks and, unless the `Loss` has a
    weight, an equal share in a masked mean.

    Attributes:
        mesh: The grid of replicas, as the size of each axis, such as `{"data": 2, "tensor": 2}`.
        split: How weights are split. Each key is an `fnmatch` pattern for dotted paths in the
            model, such as `layers.0.weight`. The first pattern that matches a weight applies to it.
        batch: How each array of the batch is split. By default its rows are split along `"data"`,
            if the mesh has that axis.
        shard: `"optimizer"` divides the gradients and the optimiser's state along `"data"`, as ZeRO
            does. `"parameters"` also divides the parameters, and gathers them for each use, as FSDP
            does.
        offload: Whether the parameters, gradients and optimiser's state are kept in remote buffers.
        stages: The number of IPUs in each replica, which work as a pipeline.
        micro_batches: The number of parts into which a batch's rows are cut. Their gradients are
            accumulated.
        recompute: Whether activations are computed again in the backward pass, instead of being
            kept.
        dtype: The type, such as bfloat16, that the model's and the batch's floats are cast to for
            the loss. The stored parameters and their updates keep their own types.
        loss_scale: A factor for the loss, so that small gradients survive in float16. With
            `"dynamic"`, a step that overflows is skipped and halves the factor, and 2,000 good
            steps in a row double it.

    Raises:
        TypeError: If `mesh` is not a dict of sizes by name.
        ValueError: If a field has no valid value, or does not fit the mesh. The message names it.

    Examples:
        >>> from jax.sharding import PartitionSpec as P
        >>> plan = parallel.Plan(
        ...     mesh={"data": 2, "tensor": 4},
        ...     split={"*.up": P(None, "tensor"), "*.down": P("tensor")},
        ...     stages=2,
        ...     micro_batches=8,
        ... )
        >>> plan.replicas
        8
    """

    mesh: Mapping[str, int] = field(default_factory=dict)
    split: Mapping[str, PartitionSpec] = field(default_factory=dict)
    batch: PartitionSpec | None = None
    shard: Literal["optimizer", "parameters"] | None = None
    offload: bool = False
    stages: int = 1
    micro_batches: int = 1
    recompute: bool = False
    dtype: Any = None
    loss_scale: float | Literal["dynamic"] | None = None

    def __post_init__(self) -> None:
        mesh = checked_mesh(self.mesh)
        self._set(mesh=mesh, dtype=self._dtype())
        if self.replicas > MAX_REPLICAS:
            raise misfit("mesh", f"has {self.replicas} replicas, but the most is {MAX_REPLICAS}")
        if not isinstance(self.split, Mapping):
            raise misfit("split", f"must be a dict of patterns and specs, not {self.split!r}")
        self._set(split=dict(self.split))
        for pattern, spec in self.split.items():
            self._check_spec("split", spec, f" for {pattern!r}")
        self._check_spec("batch", self._batch)
        if self.shard not in (None, "optimizer", "parameters"):
            raise misfit("shard", f'is None, "optimizer" or "parameters", not {self.shard!r}')
        if self.shard and DATA not in mesh:
            raise misfit(
                "shard", f'divides along "{DATA}". Add that axis to `mesh`, which is {mesh}'
            )
        for name in ("stages", "micro_batches"):
            count = getattr(self, name)
            if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
                raise misfit(name, f"must be a positive integer, not {count!r}")
            self._set(**{name: int(count)})
        for name in ("offload", "recompute"):
            if getattr(self, name) not in (False, True):
                raise misfit(name, f"must be True or False, not {getattr(self, name)!r}")
        scale = self.loss_scale
        is_number = isinstance(scale, numbers.Real) and not isinstance(scale, bool)
        if not (0 < float(scale or 0) < math.inf if is_number else scale in (None, "dynamic")):
            raise misfit("loss_scale", f'is None, a positive number or "dynamic", not {scale!r}')

    @property
    def replicas(self) -> int:
        """The number of replicas, which is the product of the sizes in `mesh`."""
        return math.prod(self.mesh.values())

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    @property
    def _batch(self) -> PartitionSpec:
        default = PartitionSpec(DATA) if DATA in self.mesh else PartitionSpec()
        return default if self.batch is None else self.batch

    def _dtype(self) -> dtypes.dtype | None:
        try:
            dtype = None if self.dtype is None else dtypes.dtype.as_dtype(self.dtype)
        except ValueError:
            dtype = dtypes.bool
        if dtype not in (None, dtypes.float16, dtypes.bfloat16, dtypes.float32):
            raise misfit("dtype", f"is None, float16, bfloat16 or float32, not {self.dtype!r}")
        return dtype

    def _check_spec(self, name: str, spec: Any, subject: str = "") -> None:
        if not isinstance(spec, PartitionSpec):
            raise misfit(name, f"needs a `jax.sharding.PartitionSpec`{subject}, not {spec!r}")
        for axis in jax.tree.leaves([*spec]):
            if axis not in self.mesh:
                raise misfit(name, f"uses the axis {axis!r}{subject}, but `mesh` is {self.mesh}")


def misfit(name: str, problem: str) -> ValueError:
    """Return the error for a field of a plan that has to change."""
    return ValueError(f"The plan's `{name}` ({user_source()}) {problem}.")


class Loss(NamedTuple):
    """What a `Trainer`'s loss function may return instead of a bare number.

    Attributes:
        value: The scalar to minimise, which is a mean over the batch.
        weight: The number of things that `value` is a mean of, such as the tokens that are not
            padding. Micro-batches are averaged with these weights, so a masked mean equals the
            whole batch's.
        state: The new state, with the structure of the old one. None leaves the state as it is.
        metrics: Any pytree of further means, which `Trainer.metrics` then gives.

    Examples:
        >>> def masked_loss(w, batch):
        ...     errors, count = (batch["x"] * w) ** 2, batch["mask"].sum()
        ...     return parallel.Loss((errors * batch["mask"]).sum() / count, weight=count)
        >>> import optax
        >>> batch = {"x": np.array([1.0, 1.0, 4.0, 9.0]), "mask": np.array([1, 1, 1, 0])}
        >>> plan = parallel.Plan(micro_batches=2)
        >>> trainer = parallel.Trainer(masked_loss, np.ones(()), optax.sgd(0.1), batch, plan)
        >>> round(float(trainer.step(batch)), 3)
        6.0
    """

    value: Any
    weight: Any = 1
    state: Any = None
    metrics: Any = None


def stage_boundary(x: T) -> T:
    """Mark a place in a model at which a pipeline may be cut. The value does not change.

    A model with such marks is cut only at them. If it has more than a plan needs, the Trainer
    chooses those that balance the stages best. A plan with one stage ignores the marks.

    A mark inside a function with `jax.checkpoint` or a custom derivative moves to the nearer end of
    that function. One inside a `scan`, `cond` or `while_loop` cannot be used.

    Args:
        x: The array, or pytree of arrays, that passes from one part of the model to the next.

    Returns:
        The same value, which is to be used in place of `x`.

    Examples:
        >>> def loss(model, x):
        ...     hidden = parallel.stage_boundary(jnp.tanh(x @ model["first"]))
        ...     return jnp.mean(hidden @ model["second"])
        >>> float(loss({"first": jnp.eye(2), "second": jnp.eye(2)}, jnp.zeros((4, 2))))
        0.0
    """
    leaves, structure = jax.tree.flatten(x)
    arrays = [index for index, leaf in enumerate(leaves) if is_array(leaf)]
    for index in arrays:
        leaves[index] = stage_boundary_p.bind(leaves[index], is_last=index == arrays[-1])
    return jax.tree.unflatten(structure, leaves)
