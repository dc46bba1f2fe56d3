"""Optax's optimisers as updates of variables. Only their `init` and `update` are used."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from xljax import ops
from xljax.ir import dtypes
from xljax.ir.building import pytrees
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context
from xljax.ir.building.pytrees import is_inexact_tensor
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.storage.variables import Variable
from xljax.ops.arguments import require_choice
from xljax.ops.custom import custom_op
from xljax.trees.storage import assign_, counterparts, on_host, variables

Reduction: TypeAlias = Literal["mean", "add"]


class _Rule(NamedTuple):
    """What stays the same when an optimiser is passed to a graph."""

    transformation: Any
    reduction: Reduction | None
    groupings: tuple[ReplicaGrouping | None, ...]
    """For each parameter. None stands for all replicas, however many there will be."""


@jax.tree_util.register_pytree_with_keys_class
class Optimizer:
    """An optax optimiser with the variables that it trains, and its state as further variables.

    Make it in the main graph. It is a pytree, so `trees.create_graph` passes it to a loop's body.

    Args:
        transformation: Any `optax.GradientTransformation`.
        params: A pytree whose floating-point variables are trained. Optax sees None for all other
            leaves. If some variables have several replica groups, each group has its own state.
            Remote and sharded variables are refused.
        name: The start of the names of the state's variables.
        reduction: How each gradient is first combined over the replicas that share its variable.
            With None it is used as it is.
    """

    params: Any
    """The pytree that was given."""
    state: Any
    """Optax's state, with a variable for each array."""

    def __init__(
        self,
        transformation: Any,
        params: Any,
        name: str = "optimizer",
        reduction: Reduction | None = "mean",
    ) -> None:
        where = f"An Optimizer ({get_current_context().source()})"
        if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
            raise TypeError(
                f"{where} takes a transformation such as `optax.adam(1e-3)`, "
                f"but got {transformation!r:.60}."
            )
        if reduction is not None:
            require_choice("reduction", reduction, Reduction)
        trained = _trained(params, where)
        self.params = params
        with on_host():
            state, grouping = self._initial_state(transformation, trained)
        self._rule = _Rule(transformation, reduction, tuple(t._grouping for t in trained))
        self.state = variables(state, name, downcast=False, replica_grouping=grouping)

    def update_(self, grads: Any, /, **extra_args: Any) -> None:
        """Add one step to the current graph. It overwrites the parameters and the state.

        Args:
            grads: A pytree like `params`, or a flat sequence, with each parameter's gradient.
                For `optax.lookahead`, it is like `params.fast`.
            extra_args: Further arguments of the transformation's `update`: tensors or any others.
        """
        transformation, reduction, groupings = self._rule
        params = self._as_params(pytrees.leaves_of(self.params, is_inexact_tensor))
        is_lookahead = type(params).__name__ == "LookaheadParams"
        varied = self.params.fast if is_lookahead else self.params
        grads = counterparts(varied, is_inexact_tensor, grads, "grads")
        graph = get_current_context().graph

        @custom_op
        def optimizer_step(params: Any, state: Any, grads: Any, extra_args: Any) -> Any:
            updates, new_state = transformation.update(grads, state, params, **extra_args)
            stepped = jax.tree.map(lambda p, u: p if u is None else p + u, params, updates)
            return jax.tree.map(_like, (params, state), (stepped, new_state))

        with graph.ir.transaction():
            if reduction is not None and graph.ir.replication_factor > 1:
                grads = [
                    ops.collectives.replicated_all_reduce(grad, reduction, grouping)
                    for grad, grouping in zip(grads, groupings)
                ]
            grads = pytrees.only_leaves(varied, grads, is_inexact_tensor)
            assign_((params, self.state), optimizer_step(params, self.state, grads, extra_args))

    def _as_params(self, leaves: Sequence[Any]) -> Any:
        return pytrees.only_leaves(self.params, leaves, is_inexact_tensor)

    def _initial_state(
        self, transformation: Any, trained: Sequence[Variable]
    ) -> tuple[Any, ReplicaGrouping | None]:
        """Return the state's arrays and, if they have an axis for groups, the grouping."""

        def on_replica(replica: int) -> Any:
            values = [jnp.asarray(_initial_value(t, replica)) for t in trained]
            state = transformation.init(self._as_params(values))
            state = jax.tree.map(
                lambda x: jnp.asarray(x) if isinstance(x, numbers.Number) else x, state
            )
            return pytrees.unwrap_keys(state)

        groupings = [t.replica_grouping for t in trained if t.replica_grouping.num_groups > 1]
        with jax.enable_x64(any(t.dtype in (dtypes.float64, dtypes.complex128) for t in trained)):
            if not groupings:
                return on_replica(0), None
            grouping = groupings[0]
            if any(other != grouping for other in groupings):
                grouping = grouping.ir.replica_grouping(group_size=1)
            states = [on_replica(grouping.assignment.index(g)) for g in range(grouping.num_groups)]
        return jax.tree.map(lambda *xs: np.stack(xs), *states), grouping

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Rule]:
        """Return the children and the static data, for JAX."""
        key = jax.tree_util.GetAttrKey
        return [(key("params"), self.params), (key("state"), self.state)], self._rule

    @classmethod
    def tree_unflatten(cls, rule: _Rule, children: Sequence[Any]) -> Self:
        """Undo `tree_flatten_with_keys`, for JAX."""
        self = object.__new__(cls)
        self._rule, (self.params, self.state) = rule, children
        return self


def _trained(params: Any, where: str) -> list[Variable]:
    trained, seen = pytrees.leaves_of(params, is_inexact_tensor), set()
    if not trained:
        raise TypeError(
            f"{where} is given no floating-point variable. Make them with `trees.variables`."
        )
    for t in trained:
        if t.meta_shape or getattr(t, "remote_slot", None) is not None:
            raise ValueError(
                f"{where} cannot train {t.describe()}, which is remote or a shard: optax's norms "
                "and factors need whole tensors. Load it and its state, and update them with "
                "`ops.var_updates` or a `custom_op`."
            )
        if not isinstance(t, Variable):
            raise TypeError(
                f"{where} trains variables, which {t.describe()} is not. Make the Optimizer in "
                "the main graph, and pass it to other graphs with `trees.create_graph`."
            )
        if t in seen:
            raise ValueError(f"{where} is given {t.describe()} twice, so a step would be lost.")
        check_operand(get_current_context().graph, "The parameter", t)
        seen.add(t)
    return trained


def _initial_value(t: Variable, replica: int) -> np.ndarray:
    grouping = t.replica_grouping
    return t.host_data[grouping.assignment[replica]] if grouping.num_groups > 1 else t.host_data


def _like(old: Any, new: Any) -> Any:
    """Return a new value in the dtype of the variable that is to hold it."""
    if not pytrees.is_array(old) or pytrees.is_key(old):
        return new
    return jnp.asarray(new).astype(old.dtype)
