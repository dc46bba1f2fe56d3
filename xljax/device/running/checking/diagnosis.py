"""Examining a run that failed `check_replicas`, to find what differed at its start and end."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xljax.analysis.assumptions import Holding, holdings
from xljax.analysis.equality import Labels, labels_of
from xljax.analysis.origins import Observed, Origins
from xljax.device.distributed import exchange
from xljax.device.replicas import Replicas
from xljax.device.running.checking import differences, messages
from xljax.device.running.checking.trust import unaligned_streams
from xljax.errors import RunError
from xljax.ir.storage.streams import Stream
from xljax.ir.storage.variables import Variable
from xljax.ir.tensor import Tensor
from xljax.tracing import Signature
from xljax.tracing.faults import Unequal
from xljax.tracing.state import Key


def diagnose(
    failure: Unequal,
    program: Signature,
    replicas: Replicas,
    before: Mapping[Key, Any],
    results: Mapping[Key, Any],
) -> RunError:
    """Return the error for a failed comparison, with a message that explains it.

    `before` holds the inputs and the state with which the run began. All instances must call this.
    """
    usage = program.usage
    assert usage.equality is not None
    held, count = holdings(usage.equality, usage.layouts), len(usage.equality.fixed.labels)

    def read(arrays: Mapping[Key, Any], variable: Variable, which: Sequence[int]) -> np.ndarray:
        holder, offset, _ = held[variable]
        rows = replicas.get(holder, arrays[holder], which, ... if offset is None else offset)
        return rows.view(variable.dtype.as_jax())

    def seen_in(variable: Variable, holding: Holding) -> Labels:
        if holding.holder not in before or holding.holder in replicas.shared:
            return (0,) * count
        return labels_of(_digest(read(before, variable, [r])) for r in range(count))

    with replicas.in_step("explains a run of"):
        streams = (key for key in program.arguments if isinstance(key, Stream))
        observed = Observed(
            {stream: _stream_labels(stream, before[stream], replicas) for stream in streams},
            unaligned_streams(usage),
            {variable: seen_in(variable, holding) for variable, holding in held.items()},
        )
        drifted, after = {}, {**before, **results}
        for variable, holding in usage.assumptions.variables.items() if failure.at_end else ():
            if found := differences.find(functools.partial(read, after, variable), holding.labels):
                drifted[variable] = found

    declared = {variable: holding.labels for variable, holding in held.items()}
    shards = {v: h.holder for v, h in held.items() if isinstance(h.holder, Tensor)}
    analyse = functools.partial(Origins, usage.schedules, declared, shards, observed)
    if failure.at_end:
        return RunError(messages.of_variables(drifted, declared, analyse))
    op, groups = next(
        each for each in usage.assumptions.operands.items() if each[0].id == failure.op
    )
    first = failure.replica - groups.rank_of(failure.replica) * groups.stride
    dtype = np.dtype(op.operand(0).dtype.as_jax())
    difference = differences.by_distance((first, failure.replica), failure.distance, dtype)
    return RunError(messages.of_operand(op, groups, difference, program.phase, analyse))


def _stream_labels(stream: Stream, data: np.ndarray, replicas: Replicas) -> Labels:
    rows = data.reshape(-1, replicas.count, stream.spec.nelms)
    digests = [_digest(rows[:, replica]) for replica in range(replicas.count)]
    if replicas.spans_instances:
        digests = b" ".join(exchange.all_gather(b" ".join(digests))).split()
    return labels_of(digests)


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).hexdigest()[:32].encode()
