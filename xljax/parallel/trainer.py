"""Training a JAX model under a plan."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from xljax import trees
from xljax.ir.building import pytrees
from xljax.ir.ir import Ir
from xljax.ir.source import user_source
from xljax.parallel import scaling
from xljax.parallel.objective import Objective, arrays_of, on_host, with_arrays
from xljax.parallel.plan import Plan
from xljax.parallel.step import Program, build
from xljax.runtime.checkpoints.format import by_name
from xljax.runtime.session import Session


class Trainer:
    """Trains any JAX model with any optax optimiser, spread over replicas and IPUs as a plan says.

    The Trainer builds an ordinary program, `ir`, and compiles it at the first step. It never
    changes the arrays that it is given.

    Args:
        loss: A JAX function `loss(model, batch)` that returns a mean over the batch, or a `Loss`.
            If the Trainer has a `state` or a `key`, the loss gets it as a keyword argument.
        model: Any pytree, such as an Equinox or Flax model. To tie weights, use one leaf twice in
            the loss. An array that stands at two leaves counts as two parameters.
        optimizer: Any `optax.GradientTransformation`.
        batch: An example of a whole batch, as any pytree. Only its shapes and dtypes are used.
        plan: How the work is spread. By default there is one replica.
        state: Any pytree that the loss updates without a gradient, such as batch statistics. It
            passes from one micro-batch to the next.
        key: A random key, from which each micro-batch of each step gets its own.
        trainable: Which floating-point arrays of the model are trained: a function of a leaf, a
            class of nodes such as `nnx.Param`, or booleans in the model's structure. By default
            all are.
        session_options: Further arguments of `Session`, such as `debug_nans` or `platform`.

    Raises:
        TypeError: If an argument is of the wrong kind, or the loss does not return a scalar.
        ValueError: If the plan cannot work for this model or batch. The message names its field.

    Examples:
        >>> import optax
        >>> def loss(model, x):
        ...     return jnp.mean((x - model["centre"]) ** 2)
        >>> batch, plan = np.array([1.0, 2.0, 3.0, 6.0]), parallel.Plan({"data": 2})
        >>> trainer = parallel.Trainer(loss, {"centre": 0.0}, optax.sgd(0.5), batch, plan)
        >>> float(trainer.step(batch))
        12.5
        >>> float(trainer.model["centre"])
        3.0
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        model: Any,
        optimizer: Any,
        batch: Any,
        plan: Plan | None = None,
        state: Any = None,
        key: Any = None,
        trainable: Any = None,
        **session_options: Any,
    ) -> None:
        self._plan, self._options = checked_plan(Plan() if plan is None else plan), session_options
        for name in sorted(session_options.keys() - inspect.signature(Session).parameters.keys()):
            is_field = name in inspect.signature(Plan).parameters
            cure = f" It is a field of the plan: `parallel.Plan({name}=...)`." * is_field
            raise TypeError(f"A Trainer ({user_source()}) takes no argument `{name}`.{cure}")
        self._objective = Objective.of(loss, model, batch, state, key, trainable, is_abstract=False)
        self._program = build(self._objective, self._plan, checked_optimizer(optimizer))
        # An evaluation gets its values from the step's variables, so none is kept twice.
        self._objective.forget_values()
        self._session: Session | None = None
        self._metrics: Any = None
        self._evaluated: dict[Any, int] = {}
        """For each variable, the version that was last copied to the evaluation's program."""

    @property
    def plan(self) -> Plan:
        """How the work is spread."""
        return self._plan

    @property
    def ir(self) -> Ir:
        """The program of one step. It can be printed, drawn and estimated without compiling."""
        return self._program.ir

    @property
    def session(self) -> Session:
        """The session that runs the steps. It is compiled when it is first needed."""
        if self._session is None:
            self._session = Session(self.ir, "ipu_model", **self._options).__enter__()
        return self._session

    @property
    def model(self) -> Any:
        """The model as it is now, with whole JAX arrays in the user's own classes."""
        return trees.read(self.session, self._program.model)

    @property
    def state(self) -> Any:
        """The state after the last step, or None if there is none."""
        return trees.read(self.session, self._program.state)

    @property
    def optimizer_state(self) -> Any:
        """Optax's state after the last step, with whole arrays."""
        return trees.read(self.session, self._program.optimizer_state)

    @property
    def metrics(self) -> Any:
        """The `metrics` of the last step or evaluation, averaged over its micro-batches."""
        return self._metrics

    @property
    def loss_scale(self) -> float | None:
        """What the next step multiplies the loss by, or None without loss scaling."""
        scale: Any = self._plan.loss_scale
        if scale == "dynamic":
            scale = self.session.get_tensor_data(self._program.scale[0])
        return None if scale is None else float(scale)

    def step(self, batch: Any) -> np.floating:
        """Update the model once, and return the loss that it had before.

        Args:
            batch: The whole batch, with the structure, shapes and dtypes of the first.

        Raises:
            ValueError: If the batch is of another shape, as a short last one is. Nothing changes.
        """
        inputs = self.inputs(batch)
        return self._results(self._program, self.session.run(inputs))

    def evaluate(self, batch: Any) -> np.floating:
        """Return the loss on a batch, without updating anything.

        The loss gets the state and the keys that the next step would. This runs a second program,
        into which the weights are copied whenever they have changed.

        Args:
            batch: A whole batch, with the same structure, shapes and dtypes as for `step`.
        """
        arrays = self._arrays(batch)
        program, session = self._evaluation
        theirs, versions = by_name(self.ir), self.ir._host_copies.versions
        copies = {theirs[name]: own for name, own in by_name(program.ir).items()}
        values = self.session.get_tensors_data(copies)
        if stale := [t for t in copies if self._evaluated.get(t) != versions[t]]:
            session.write_variables_data({copies[t]: values[t] for t in stale})
            self._evaluated = dict(versions)
        return self._results(program, session.run(dict(zip(program.batch, arrays))))

    def inputs(self, batch: Any) -> dict[Any, np.ndarray]:
        """Return the data for each input stream of `ir`, to run `batch` in a Session yourself."""
        return dict(zip(self._program.batch, self._arrays(batch)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save all that is needed to resume training, in a file that any plan can load.

        The arrays are whole, and named by their key paths after `model`, `optimizer` or `state`.

        Args:
            path: The safetensors file to write.
        """
        self.session.save(path)

    def load(self, path: str | os.PathLike[str], *, strict: bool = True) -> None:
        """Resume training from a file that `save` has written, under this plan or any other.

        A dynamic loss scale continues from the file's, or starts afresh if the file has none.

        Args:
            path: The safetensors file to read.
            strict: If false, arrays that only the file or only this Trainer has are left alone, as
                when the optimiser has changed.

        Raises:
            CheckpointError: If the file is damaged or does not fit. Nothing is changed then.
        """
        first = dict(zip(scaling.NAMES, scaling.FIRST))
        self.session._load(path, first, strict)

    @functools.cached_property
    def _evaluation(self) -> tuple[Program, Session]:
        program = build(self._objective, self._plan, None)
        for t in program.ir.main_graph.variables:
            t.host_data = np.zeros(t.host_data.shape, t.host_data.dtype)
        options = {k: v for k, v in self._options.items() if k in ("debug_nans", "platform")}
        return program, Session(program.ir, "ipu_model", **options).__enter__()

    def _results(self, program: Program, outputs: dict[Any, Any]) -> np.floating:
        value, *metrics = (outputs[stream][()] for stream in program.results)
        self._metrics = pytrees.with_leaves(program.metrics, metrics, pytrees.is_array)
        return value

    def _arrays(self, batch: Any) -> list[np.ndarray]:
        """Return each array of a batch with a row for each micro-batch."""
        first, given = self._objective.batch, on_host(with_arrays(batch), False)
        leaves, structure = jax.tree.flatten(given)
        expected: Any = jax.tree.structure(first)
        if expected != structure:
            raise ValueError(
                f"The batch ({user_source()}) must have the structure of the Trainer's first, "
                f"{expected}, but has {structure}."
            )
        for (place, like), x in zip(pytrees.by_place(first, lambda _: True).items(), leaves):
            if (problem := _difference(like, x)) is not None:
                raise ValueError(f"`{place.name('batch')}` ({user_source()}) {problem}")
        each = zip(arrays_of(given), self._program.batch, self._objective.batch_ranks)
        return [
            (np.reshape if rank else np.broadcast_to)(x, stream._split.whole(stream.shape))
            for x, stream, rank in each
        ]


def _difference(like: Any, x: Any) -> str | None:
    if not (pytrees.is_array(like) and pytrees.is_array(x)):
        is_same = not pytrees.is_array(like) and not pytrees.is_array(x) and like == x
        return None if is_same else f"is {x!r:.60}, but the program was built for {like!r:.60}."
    if x.dtype != like.dtype:
        return f"is of type {x.dtype}, but the program was built for {like.dtype}."
    if x.shape == like.shape:
        return None
    is_short = x.ndim == like.ndim and x.shape[1:] == like.shape[1:] and len(x) < len(like)
    cure = (
        " Drop a short last batch, or pad it and give its padding no weight in a `parallel.Loss`."
    )
    return f"has the shape {x.shape}, but the program was built for {like.shape}.{cure * is_short}"


def checked_plan(plan: Any) -> Plan:
    """Return `plan`, or raise TypeError if it is not a Plan."""
    if not isinstance(plan, Plan):
        raise TypeError(f"A plan ({user_source()}) is a `parallel.Plan`, not {plan!r:.60}.")
    return plan


def checked_optimizer(optimizer: Any) -> scaling.Guarded:
    """Wrap an optax optimiser for loss scaling, or raise TypeError for anything else."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` ({user_source()}) must be a transformation such as `optax.adam(1e-3)`, "
            f"not {optimizer!r:.60}."
        )
    return scaling.Guarded(optimizer)
