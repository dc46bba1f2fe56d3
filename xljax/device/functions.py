"""The compiled function of each phase: loaded from the cache, or traced, lowered and compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from xljax import tracing
from xljax.device import size
from xljax.device.backend.store import Entry, Store, contents_of
from xljax.device.fingerprint import fingerprint
from xljax.device.progress import Progress
from xljax.device.replicas import Replicas
from xljax.ir.ir import Ir
from xljax.ir.settings import ExecutionContext
from xljax.tracing.state import Key, Signal
from xljax.tracing.usage import Probes


class Functions:
    """Makes the functions of one program, and traces it only if the cache lacks one of them."""

    def __init__(
        self,
        ir: Ir,
        signatures: Mapping[ExecutionContext, tracing.Signature],
        probes: Probes,
        replicas: Replicas,
        precision: str | None,
        progress: Progress,
    ) -> None:
        self._ir, self._signatures, self._replicas = ir, signatures, replicas
        self._precision, self._progress = precision, progress
        self._usage = signatures[ExecutionContext.Normal].usage
        is_cached = ir.options.cache_executables and not replicas.spans_instances
        self._directory = ir.options.cache_path if is_cached else None
        self._programs: Mapping[ExecutionContext, tracing.Program] = {}
        self._ops, self._fingerprint = 0, None
        if is_cached and not any(Signal.TURN in each.results for each in signatures.values()):
            inputs = ir, probes, replicas.per_device, precision
            self._fingerprint = fingerprint(replicas.devices, *inputs)

    def get(
        self, phase: ExecutionContext, donated: Collection[Key]
    ) -> tuple[tracing.Signature, Entry]:
        """Return a phase's signature, with its `faults` filled in, and its compiled function."""
        replicas, progress = self._replicas, self._progress
        store = None
        if self._directory is not None and self._fingerprint is not None:
            store = Store(self._directory, f"{self._fingerprint}.{phase.value}", replicas.devices)
            progress.stage = "loading from the cache"
            if (entry := store.load()) is not None:
                return dataclasses.replace(self._signatures[phase], faults=entry.faults), entry

        if not self._programs:
            progress.stage, self._ops = "tracing", size.count_ops(self._usage)
            self._programs = tracing.trace_phases(self._ir, self._signatures, self._precision)
        program = self._programs[phase]
        progress.stage = "packing replicas" if replicas.per_device > 1 else "lowering"
        lowered = replicas.lower(program, donated)
        progress.stage = f"XLA is compiling {self._ops:,} ops"
        if store is None:
            return program, Entry.of(replicas.compile(lowered, self._directory), program.faults)
        contents = contents_of(lowered) or [self._fingerprint, phase]
        module = fingerprint(replicas.devices, contents)
        assert module is not None  # as the program has a fingerprint
        return program, store.compile(lowered, module, program.faults)
