"""Plans side by side, from their estimates alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xljax.device.memory_limit import format_bytes
from xljax.device.targets import Target
from xljax.ir.source import user_source
from xljax.parallel.objective import Objective
from xljax.parallel.partitioning import without_collecting
from xljax.parallel.plan import Plan
from xljax.parallel.step import build
from xljax.parallel.trainer import checked_optimizer, checked_plan
from xljax.report import Report, estimate, tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Cost:
    """The estimated cost of one training step under a plan. All bytes are for one replica.

    Attributes:
        plan: The plan.
        report: The full estimate of the plan's program.
    """

    plan: Plan
    report: Report

    @property
    def ipus(self) -> int:
        """The number of IPUs in all replicas."""
        return self.plan.replicas * self.plan.stages

    @property
    def peak_bytes(self) -> int:
        """The peak memory of the fullest IPU."""
        return max(usage.peak_bytes for usage in self.report.ipus)

    @property
    def fits(self) -> bool:
        """Whether each IPU has room for its peak."""
        return all(usage.fits for usage in self.report.ipus)

    @property
    def remote_bytes(self) -> int:
        """The size of the remote buffers."""
        return self.report.remote_bytes

    @property
    def exchanged_bytes(self) -> int:
        """The bytes that the collectives move. An all-reduce counts its tensor twice."""
        rows = (row for row in self.report.traffic if row.kind == "collective")
        return sum(row.bytes * (1 + ("all_reduce" in row.name)) for row in rows)

    @property
    def idle(self) -> float:
        """The share of its cycles in which a stage waits for the pipeline to fill or drain."""
        waiting = 2 * (self.plan.stages - 1)
        return waiting / (self.plan.micro_batches + waiting)


class Comparison(Mapping[str, Cost]):
    """The cost of each plan, by its name. It prints as a table, and a notebook adds a plot."""

    def __init__(self, costs: Mapping[str, Cost]) -> None:
        self._costs = dict(costs)

    def __getitem__(self, name: str) -> Cost:
        return self._costs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._costs)

    def __len__(self) -> int:
        return len(self._costs)

    def plot(self) -> Figure:
        """Return a Matplotlib figure with each plan's peak memory and exchanged bytes as bars."""
        from xljax.report.plot import plot_bars

        panels = {
            "peak on the fullest IPU": [cost.peak_bytes for cost in self.values()],
            "exchanged in a step": [cost.exchanged_bytes for cost in self.values()],
        }
        return plot_bars([*map(str, self)], panels, self._target.bytes_per_ipu)

    def __repr__(self) -> str:
        return tables.table_as_text(self._table())

    def _repr_html_(self) -> str:
        plot = tables.figure_as_html(self.plot(), "Memory and traffic of each plan")
        return tables.as_section(tables.table_as_html(self._table()), plot)

    @property
    def _target(self) -> Target:
        return next(iter(self.values())).report.target

    def _table(self) -> tables.Table:
        capacity = f"{format_bytes(self._target.bytes_per_ipu)} on each {self._target.architecture}"
        columns = ("<plan", ">IPUs", ">peak", "<fits", ">remote", ">exchanged", ">idle")
        rows = [
            (
                str(name),
                f"{cost.ipus:,}",
                format_bytes(cost.peak_bytes),
                "yes" if cost.fits else "no",
                format_bytes(cost.remote_bytes),
                format_bytes(cost.exchanged_bytes),
                f"{cost.idle:.0%}",
            )
            for name, cost in self.items()
        ]
        return tables.Table(
            f"One step, as estimated for one replica, with {capacity}", columns, rows
        )


def compare(
    loss: Callable[..., Any],
    model: Any,
    optimizer: Any,
    batch: Any,
    plans: Mapping[str, Plan],
    state: Any = None,
    key: Any = None,
    trainable: Any = None,
    target: Target | str | None = None,
) -> Comparison:
    """Estimate what a training step takes under each of some plans, without compiling or running.

    Only shapes and dtypes are used, so any array may be a `jax.ShapeDtypeStruct`, and the model may
    be far too large for this machine.

    Args:
        loss: A JAX function `loss(model, batch)`, as for `Trainer`.
        model: Any pytree of weights.
        optimizer: Any `optax.GradientTransformation`.
        batch: Any pytree with the shapes and dtypes of a whole batch.
        plans: The plans, by the names that the table is to show.
        state: What the loss updates without a gradient, as for `Trainer`.
        key: A random key, if the loss takes one.
        trainable: Which arrays of the model are trained, as for `Trainer`.
        target: The kind of IPU, which sets the memory available, as for `report.estimate`.

    Returns:
        A mapping from each name to its `Cost`, which prints as a table.

    Raises:
        TypeError: If `plans` is empty, or is not a dict of plans.
        ValueError: If a plan cannot work. The message names the plan and its field.

    Examples:
        >>> import optax
        >>> def loss(w, x):
        ...     return jnp.mean((x @ w) ** 2)
        >>> w = jax.ShapeDtypeStruct((16_384, 16_384), jnp.float32)  # 1 GiB
        >>> x = jax.ShapeDtypeStruct((8, 16_384), jnp.float32)
        >>> plans = {"data": parallel.Plan({"data": 8})}
        >>> cost = parallel.compare(loss, w, optax.adam(1e-3), x, plans)["data"]
        >>> cost.fits, cost.exchanged_bytes // 2**30
        (False, 2)
    """
    if not isinstance(plans, Mapping) or not plans:
        raise TypeError(
            f"`plans` ({user_source()}) must be a dict of plans by name, not {plans!r:.60}."
        )
    objective = Objective.of(loss, model, batch, state, key, trainable, is_abstract=True)
    costs, transformation = {}, checked_optimizer(optimizer)
    for name, plan in plans.items():
        try:
            with without_collecting():
                program = build(objective, checked_plan(plan), transformation)
                costs[name] = Cost(plan, estimate(program.ir, target))
        except ValueError as error:
            raise ValueError(f"The plan {name!r} cannot be used. {error}") from error
    return Comparison(costs)
