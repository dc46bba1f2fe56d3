"""The cross entropy of logits whose classes are spread over replicas, or over IPUs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from popxl._addons.bases import check_floats
from popxl._addons.collectives import AcrossGroup
from xljax.errors import ProgramError
from xljax.ir.op import Op
from xljax.ir.operator import Operator, SavesOnly
from xljax.ir.settings import Placement
from xljax.ir.spec import TensorSpec
from xljax.ops.precision import widened


class CrossEntropySharded(AcrossGroup):
    """The cross entropy of logits of which each member of a group holds some classes.

    It gives the loss of each row, and the negated log-softmax, which only the gradient uses. Labels
    count from the member's first class. A label that no member holds gives a loss of 0.
    """

    operands = ("logits", "labels")
    differentiable = (0,)
    saves = SavesOnly(inputs=(1,), outputs=(1,))
    shared = "result"

    def infer(self, logits: TensorSpec, labels: TensorSpec) -> list[TensorSpec]:
        return [_loss_spec(logits, labels), logits]

    def apply(self, logits: Array, labels: Array) -> list[Array]:
        logits = widened(logits)
        shifted = logits - self.reduced(logits.max(1, keepdims=True), "max")
        total = self.reduced(jnp.exp(shifted).sum(1, keepdims=True), "add")
        surprisals = jnp.log(total) - shifted
        return [self.reduced(_picked(surprisals, labels), "add"), surprisals]

    def grad(self, dy: Array, _: Array, labels: Array, surprisals: Array) -> Array:
        return _logit_gradient(dy, labels, surprisals)


@dataclass(frozen=True)
class CrossEntropyAcrossIpus(Operator):
    """The cross entropy over one replica's IPUs. It takes each IPU's logits, then their labels."""

    ipus: tuple[int, ...]
    operands = unplaced = ("input",)

    @property
    def saves(self) -> SavesOnly:
        count = len(self.ipus)
        return SavesOnly(tuple(range(count, 2 * count)), tuple(range(1, 1 + count)))

    def has_gradient(self, index: int, spec: TensorSpec) -> bool:
        return index < len(self.ipus)

    def infer(self, *inputs: TensorSpec) -> list[TensorSpec]:
        count = len(self.ipus)
        if not count or len(inputs) != 2 * count:
            raise ProgramError(f"Each of the IPUs {self.ipus} needs its logits and its labels.")
        losses = set(map(_loss_spec, inputs[:count], inputs[count:]))
        if len(losses) > 1:
            raise ProgramError("All logits must have one dtype and one number of rows.")
        return [losses.pop(), *inputs[:count]]

    def apply(self, *values: Array) -> list[Array]:
        shards, labels = [*map(widened, values[: len(self.ipus)])], values[len(self.ipus) :]
        whole = -jax.nn.log_softmax(jnp.concatenate(shards, axis=1))
        starts = _starts(shards)
        surprisals = jnp.split(whole, starts[1:], axis=1)
        return [sum(map(_picked, surprisals, labels, starts)), *surprisals]  # type: ignore[list-item]

    def grad(self, dy: Array, *others: Array) -> list[Array]:
        count = len(self.ipus)
        labels, surprisals = others[count : 2 * count], others[2 * count :]
        return [_logit_gradient(dy, *own) for own in zip(labels, surprisals, _starts(surprisals))]

    def input_placement(self, op: Op, index: int) -> Placement:
        return op.placement._replace(ipu=self.ipus[index % len(self.ipus)])

    def output_placement(self, op: Op, index: int) -> Placement:
        return self.input_placement(op, max(index - 1, 0))


def _loss_spec(logits: TensorSpec, labels: TensorSpec) -> TensorSpec:
    check_floats(logits)
    if logits.rank != 2 or labels.shape != logits.shape[:1] or not labels.dtype.is_int:
        raise ProgramError("The logits must be a matrix, with one integer label for each row.")
    return TensorSpec(labels.shape, logits.dtype)


def _starts(shards: Sequence[Array]) -> list[int]:
    return [0, *itertools.accumulate(shard.shape[1] for shard in shards[:-1])]


def _is_label(like: Array, labels: Array, start: int) -> Array:
    return labels.astype(jnp.int32)[:, None] == start + jnp.arange(like.shape[1], dtype=jnp.int32)


def _picked(surprisals: Array, labels: Array, start: int = 0) -> Array:
    return jnp.where(_is_label(surprisals, labels, start), surprisals, 0).sum(1)


def _logit_gradient(dy: Array, labels: Array, surprisals: Array, start: int = 0) -> Array:
    probabilities = jnp.exp(-widened(surprisals))
    return widened(dy)[:, None] * (probabilities - _is_label(surprisals, labels, start))
