"""What a user says about training: the plan, the result of a loss, and where to cut stages."""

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
    """How a `Trainer` spreads its work. It changes the cost of training, and not the results.

    The exceptions are rounding, `dtype`, steps that dynamic loss scaling skips, and the meaning of
    micro-batches for batch statistics, random masks and a masked mean without a weight.

    Raises:
        ValueError: If a field has no valid value, or does not fit the mesh. The message names it.
    """

    mesh: Mapping[str, int] = field(default_factory=dict)
    """The size of each axis of the replicas, such as `{"data": 2, "tensor": 2}`."""
    split: Mapping[str, PartitionSpec] = field(default_factory=dict)
    """For `fnmatch` patterns of the model's dotted key paths, how those leaves are split. The first
    pattern that matches wins."""
    batch: PartitionSpec | None = None
    """How each array of the batch is split. By default its rows are, along any axis `"data"`."""
    shard: Literal["optimizer", "parameters"] | None = None
    """What is also divided along `"data"`: the optimiser's state with the gradients, or those and
    the parameters, which are then gathered for each use."""
    offload: bool = False
    """Whether parameters, gradients and the optimiser's state wait in remote buffers."""
    stages: int = 1
    """The number of IPUs in each replica, which work as a pipeline."""
    micro_batches: int = 1
    """The number of parts, each of consecutive rows, in which a batch goes through the model."""
    recompute: bool = False
    """Whether activations are computed again for the gradient, and not kept."""
    dtype: Any = None
    """The type, such as bfloat16, that the model's and the batch's floats are cast to for the loss.
    The parameters and their updates keep their own."""
    loss_scale: float | Literal["dynamic"] | None = None
    """What the loss is multiplied by, so that small gradients survive in float16. With `"dynamic"`,
    a step that overflows is skipped and halves the scale, and many good ones double it."""

    def __post_init__(self) -> None:
        mesh = checked_mesh(self.mesh)
        self._set(mesh=mesh, dtype=self._dtype())
        if self.replicas > MAX_REPLICAS:
            raise misfit("mesh", f"has {self.replicas} places, but the most is {MAX_REPLICAS}")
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
        """The number of places in the mesh."""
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
    """What a loss function may return instead of a bare number."""

    value: Any
    """The scalar to minimise, which is a mean over the batch."""
    weight: Any = 1
    """What it is a mean of, such as the number of tokens that are not padding. Micro-batches are
    averaged by this, so that a masked mean is the whole batch's."""
    state: Any = None
    """The new state, with the structure of the old. None leaves that as it is."""
    metrics: Any = None
    """Any pytree of further means, which `Trainer.metrics` then gives."""


def stage_boundary(x: T) -> T:
    """Mark a place in a model at which a pipeline may be cut. The value does not change.

    A model with marks is cut only there. If it has more than a plan needs, those are chosen that
    balance the stages best. A plan with one stage ignores them.

    Args:
        x: An array, or a pytree of them, that the rest of the model goes on from.

    Returns:
        The same value, which is to be used in place of `x`.
    """
    leaves, structure = jax.tree.flatten(x)
    arrays = [index for index, leaf in enumerate(leaves) if is_array(leaf)]
    for index in arrays:
        leaves[index] = stage_boundary_p.bind(leaves[index], is_last=index == arrays[-1])
    return jax.tree.unflatten(structure, leaves)
