"""Optax's optimisers as updates of variables. Only their `init` and `update` are used."""

from __future__ import annotations

import functools
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from xljax.dataflow.custom_ops import trace_op
from xljax.dataflow.opening import runnable
from xljax.ir import dtypes
from xljax.ir.building import pytrees
from xljax.ir.building.builder import check_operand
from xljax.ir.building.context import get_current_context, in_sequence, in_transaction, ipu
from xljax.ir.building.pytrees import is_inexact_tensor
from xljax.ir.grouping import ReplicaGrouping
from xljax.ir.placement import placement_of
from xljax.ir.settings import Placement
from xljax.ir.spec import TensorSpec
from xljax.ir.storage.variables import Placeholder, Variable, variable
from xljax.ir.tensor import Tensor
from xljax.ops.arguments import require_choice
from xljax.trees.homes import Home, mesh_of
from xljax.trees.steps import add_divided, warn_of_drift
from xljax.trees.storage import Remote, assign_, counterparts, on_host, whole_variables

Reduction: TypeAlias = Literal["mean", "add"]


@dataclass(frozen=True)
class _Rule:
    """The static data of an Optimizer as a pytree, which graphs do not take as inputs."""

    transformation: Any
    reduction: Reduction | None
    homes: tuple[Home, ...] = field(compare=False)
    """The home of each parameter, and then of each tensor of the state.

    They are not compared, so that two optimisers can have the same structure as pytrees.
    """
    mesh: Mapping[str, int] = field(compare=False)


class _Operand(NamedTuple):
    """An operand of a step, with the home of the variable whose layout it has, if any."""

    tensor: Tensor
    home: Home | None
    placement: Placement | None

    def joined(self) -> Tensor:
        """Return a stand-in that has the shape of all replicas' parts together."""
        t, home = self.tensor, self.home
        if home is None or not home.is_part:
            return t
        return Tensor._create(t.graph, t.id, TensorSpec(home.held_shape, t.dtype), t.source)


@jax.tree_util.register_pytree_with_keys_class
class Optimizer:
    """An optax optimiser with the variables that it trains, and its state as further variables.

    Make it in the main graph. It is a pytree, so `trees.create_graph` passes it to a loop's body.

    The variables may be split, sharded or remote, and on any IPUs. A step is then still optax's on
    the whole model, with the collectives that its norms need. State that has the shape of its
    variable is split, sharded and stored in the same way.

    Args:
        transformation: Any `optax.GradientTransformation`.
        params: A pytree whose floating-point variables are trained. Optax sees None for all other
            leaves, such as random keys. For a `replica_sharded_variable`, give either the variable
            or its shard. A variable that has several replica groups and is not split has an
            independent value in each group, and each group then has its own state.
        name: The start of the names of the state's variables.
        reduction: How each gradient is first combined over the replicas that share its variable:
            `"mean"` or `"add"`. With None it is used as it is.

    Attributes:
        params: The pytree that was given.
        state: Optax's state, with a variable for each array.

    Raises:
        TypeError: If `transformation` lacks `init` or `update`, or `params` holds no
            floating-point variable, or a floating-point tensor that is not a variable.
        ValueError: If `reduction` is unknown, a variable occurs twice, or the groups over which
            the variables are split and sharded do not form one grid of replicas.

    Examples:
        >>> import optax
        >>> with xljax.Ir().main_graph as main, xljax.in_sequence():
        ...     params = trees.variables({"w": np.array([1.0, 2.0])}, "model")
        ...     optimizer = trees.Optimizer(optax.sgd(0.25), params)
        ...     loss, grads = trees.value_and_grad(lambda p: ops.sum(p["w"] * p["w"]))(params)
        ...     optimizer.update_(grads)
        >>> with xljax.Session(main.ir) as session:
        ...     _ = session.run()
        >>> trees.read(session, params)["w"].tolist()
        [0.5, 1.0]
    """

    params: Any
    state: Any

    @in_transaction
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
        homes = [*map(Home.of, _trained(params, where))]
        mesh = mesh_of(homes, where)
        self.params = params
        with on_host():
            self.state = self._initial_state(transformation, homes, name)
        homes += map(Home.of, pytrees.leaves_of(self.state))
        self._rule = _Rule(transformation, reduction, tuple(homes), mesh)

    @in_transaction
    def update_(self, grads: Any, /, **extra_args: Any) -> None:
        """Add one step to the current graph. It overwrites the parameters and the state.

        There is a warning if the update of a variable depends on a value that differs between the
        replicas which share it.

        Args:
            grads: Each parameter's gradient, in a pytree like `params`, a flat sequence, or a dict
                whose keys are the parameters. For `optax.lookahead`, it is like `params.fast`. The
                gradient of a sharded variable is either whole, or a shard of a gradient that has
                already been reduced over the shards' group.
            extra_args: Further arguments of the transformation's `update`: tensors or any others.
                They are not reduced over the replicas. The exception is a tensor that is also in
                `grads`, which arrives reduced and whole if any variable is split or sharded.

        Raises:
            ValueError: If a gradient is missing, is unexpected or has the wrong shape.
            ProgramError: If JAX cannot trace the transformation's `update`.
        """
        homes, context = self._rule.homes, get_current_context()
        trained = pytrees.leaves_of(self.params, is_inexact_tensor)
        held = [_on_device(t) for t in (*trained, *pytrees.leaves_of(self.state))]
        home_of = dict(zip(trained, homes))
        graded = [home_of[t] for t in pytrees.leaves_of(_varied(self.params), is_inexact_tensor)]
        shapes = {t: (h.variable.shape, h.variable._home.spec.shape) for t, h in home_of.items()}
        for t, home in zip(held, homes):
            if not home.is_remote:
                check_operand(context.graph, "The target", t)
        grads = [*counterparts(_varied(self.params), is_inexact_tensor, grads, "grads", shapes)]

        # A variable is updated on its own IPU, or else on that of its gradient or its parameter.
        known: dict[Tensor, Placement] = {}
        own = {h: p for h, t in zip(homes, held) if (p := placement_of(t, known))}
        own = {h: p for h, t in zip(graded, grads) if (p := placement_of(t, known))} | own
        own = {h: own[owner] for h, owner in self._owners(homes).items() if owner in own} | own
        used, here = {p.ipu for p in own.values()}, context.settings().placement.ipu
        here = next(iter(used)) if len(used) == 1 else here
        extras = [_Operand(t, None, placement_of(t, known)) for t in pytrees.leaves_of(extra_args)]
        is_spread = bool((used | {x.placement.ipu for x in extras if x.placement}) - {here})

        def ipu_of(home: Home) -> Any:
            return own[home].ipu if home in own else here

        reduced = []
        for home, grad in zip(graded, grads):
            with ipu(ipu_of(home)):
                if (placement := placement_of(grad, known)) and placement.ipu != ipu_of(home):
                    grad = grad.copy_to_ipu(ipu_of(home))
                reduced.append(
                    _Operand(home.reduced(grad, self._rule.reduction), home, own.get(home))
                )
        if any(home.is_part for home in homes):  # a line search needs whole gradients in `grad=`
            by_grad = dict(zip(grads, reduced))
            extras = [by_grad.get(extra.tensor, extra) for extra in extras]
        with in_sequence():
            for index, home in enumerate(homes):
                if home.is_remote:
                    with ipu(ipu_of(home)):
                        held[index] = home.load()
            operands = [_Operand(t, home, own.get(home)) for t, home in zip(held, homes)]
            with ipu(here):
                results = self._add_step([*operands, *reduced, *extras], extra_args, is_spread)
            by_ipu = defaultdict(list)
            for home, old, new in zip(homes, held, results):
                if home.is_remote:
                    with ipu(ipu_of(home)):
                        home.store(new)
                else:
                    placement = placement_of(new, known)
                    by_ipu[placement.ipu if placement else ipu_of(home)].append((old, new))
            for number, pairs in by_ipu.items():
                with ipu(number):
                    assign_(*zip(*pairs))

    def _add_step(
        self, operands: Sequence[_Operand], extra_args: Any, is_spread: bool
    ) -> Sequence[Tensor]:
        """Add the step's ops, and return the new parameters and state.

        The operands are the parameters, the state, the gradients and the extra tensors, in order.
        """
        context, rule, is_array = get_current_context(), self._rule, pytrees.is_array
        count, kept = len(pytrees.leaves_of(self.params, is_inexact_tensor)), len(rule.homes)
        end = len(operands) - len(pytrees.leaves_of(extra_args))
        like_state = pytrees.with_leaves(self.state, [np.zeros(())] * (kept - count))

        def optimizer_step(params: Any, state: Any, grads: Any, extras: Any) -> list[Any]:
            given = zip(operands, (*params, *state, *grads, *extras))
            whole = [operand.home.whole(x) if operand.home else x for operand, x in given]
            params = _for_optax(self.params, whole)
            state = pytrees.wrap_keys(pytrees.with_leaves(like_state, whole[count:], is_array))
            grads = _for_optax(_varied(self.params), whole[kept:])
            extras = pytrees.wrap_keys(
                pytrees.with_leaves(pytrees.for_jax(extra_args), whole[end:])
            )
            try:
                updates, new_state = rule.transformation.update(grads, state, params, **extras)
            except TypeError:  # wider gradients can give the branches of a `cond` unequal dtypes
                grads = jax.tree.map(_like, _varied(params), grads)
                updates, new_state = rule.transformation.update(grads, state, params, **extras)
            stepped = jax.tree.map(lambda p, u: p if u is None else p + u, params, updates)
            new = pytrees.unwrap_keys(jax.tree.map(_like, (params, state), (stepped, new_state)))
            return [home.held(x) for home, x in zip(rule.homes, pytrees.leaves_of(new, is_array))]

        joined = [operand.joined() for operand in operands]
        parts = joined[:count], joined[count:kept], joined[kept:end], joined[end:]
        step, _, _ = trace_op(optimizer_step, parts, {})
        variables = [x.home.variable if x.home else x.tensor for x in operands]
        warn_of_drift(step, variables, count)
        tensors = [operand.tensor for operand in operands]
        if not is_spread and not any(home.is_part for home in rule.homes):
            return runnable(step, context.graph.ir, context.settings()).emit(*tensors).results
        specs = [operand.home.spec(rule.mesh) if operand.home else () for operand in operands]
        placements = [operand.placement if is_spread else None for operand in operands]
        return add_divided(step, tensors, specs, placements, rule.mesh)

    def _owners(self, homes: Sequence[Home]) -> dict[Home, Home]:
        """Return the parameter that each tensor of the state belongs to, if it belongs to one."""
        places = pytrees.by_place(self.state)
        by_path = self._by_path(homes)
        found = zip(homes[len(homes) - len(places) :], (_owner(by_path, place) for place in places))
        return {home: owner for home, owner in found if owner and home.whole_shape}

    def _by_path(self, homes: Sequence[Home]) -> dict[tuple[Any, ...], Home]:
        home_of = dict(zip(pytrees.leaves_of(self.params, is_inexact_tensor), homes))
        places = pytrees.by_place(_varied(self.params), is_inexact_tensor)
        return {place.steps: home_of[t] for place, t in places.items()}

    def _initial_state(self, transformation: Any, homes: Sequence[Home], name: str) -> Any:
        """Return optax's initial state, with a new variable for each array."""

        def initial(values: Sequence[Any]) -> Any:
            state = transformation.init(_for_optax(self.params, values))
            return pytrees.unwrap_keys(
                jax.tree.map(
                    lambda x: jnp.asarray(x) if isinstance(x, numbers.Number) else x, state
                )
            )

        @functools.cache
        def on_replica(replica: int) -> tuple[Any, list[Any]]:
            values = [home.initial_value(replica) for home in homes]
            if any(isinstance(value, Placeholder) for value in values):
                like = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values]
                state = jax.tree.map(Placeholder.like, jax.eval_shape(initial, like))
            else:
                state = initial([*map(jnp.asarray, values)])
            return state, pytrees.leaves_of(state, pytrees.is_array)

        def by_group(index: int, grouping: ReplicaGrouping | None) -> Any:
            rows = [
                on_replica(group[0])[1][index] for group in (grouping.groups if grouping else [[0]])
            ]
            return np.stack(rows) if rows[1:] else rows[0]

        trained = [home.variable for home in homes]
        groupings = [t.replica_grouping for t in trained if t._values_on_host > 1]
        common = next(iter(groupings), None)
        if common and any(other != common for other in groupings):
            common = common.ir.replica_grouping(group_size=1)
        by_path, made = self._by_path(homes), []
        with jax.enable_x64(any(t.dtype in (dtypes.float64, dtypes.complex128) for t in trained)):
            state, _ = on_replica(0)
            for index, (place, array) in enumerate(
                pytrees.by_place(state, pytrees.is_array).items()
            ):
                owner, path = _owner(by_path, place), place.name(name)
                t: Any = owner and owner.variable
                if owner and array.shape == owner.whole_shape and (t._split or t.remote_slot):
                    made.append(
                        owner.companion(by_group(index, None if t._split else t._grouping), path)
                    )
                else:
                    data = by_group(index, common)
                    made.append(variable(data, name=path, downcast=False, replica_grouping=common))
        return pytrees.with_leaves(state, made, pytrees.is_array)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Rule]:
        """Return `params` and `state` as children, and the rest as static data. JAX calls this."""

        def passed(leaf: Any) -> Any:
            t = _on_device(leaf)
            return Remote(t) if isinstance(t, Variable) and t.remote_slot else t

        key, (params, state) = (
            jax.tree_util.GetAttrKey,
            jax.tree.map(passed, (self.params, self.state)),
        )
        return [(key("params"), params), (key("state"), state)], self._rule

    @classmethod
    def tree_unflatten(cls, rule: _Rule, children: Sequence[Any]) -> Self:
        """Rebuild an optimiser from its static `rule` and its `children`. JAX calls this."""
        self = object.__new__(cls)
        if any(home.is_remote for home in rule.homes):
            children = jax.tree.map(lambda x: x.variable if isinstance(x, Remote) else x, children)
        self._rule, (self.params, self.state) = rule, children
        return self


def _for_optax(params: Any, values: Sequence[Any]) -> Any:
    """Return `params` with `values` for its trained leaves, and None for any other, keys too."""
    return pytrees.wrap_keys(pytrees.only_leaves(params, values, is_inexact_tensor))


def _varied(params: Any) -> Any:
    """Return the part of the parameters that has gradients."""
    return params.fast if type(params).__name__ == "LookaheadParams" else params


def _owner(by_path: dict[tuple[Any, ...], Home], place: pytrees.Place) -> Home | None:
    """Return the parameter whose key path is the longest suffix of a state leaf's key path."""
    endings = (place.steps[start:] for start in range(len(place.steps) + 1))
    return next(filter(None, map(by_path.get, endings)), None)


def _on_device(leaf: Any) -> Any:
    """Return the shard of a `replica_sharded_variable`, and any other leaf as it is."""
    return leaf._shard if isinstance(leaf, Variable) and leaf._shard is not None else leaf


def _trained(params: Any, where: str) -> list[Variable]:
    trained, seen = whole_variables(pytrees.leaves_of(params, is_inexact_tensor)), set()
    if not trained:
        raise TypeError(
            f"{where} is given no floating-point variable. Make them with `trees.variables`."
        )
    for t in trained:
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


def _like(old: Any, new: Any) -> Any:
    """Return a new value in the dtype of the variable that is to hold it."""
    if not pytrees.is_array(old) or pytrees.is_key(old):
        return new
    return jnp.asarray(new).astype(old.dtype)
