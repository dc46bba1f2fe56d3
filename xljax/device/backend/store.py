"""Files of compiled functions, which a later process finds without tracing their program."""

from __future__ import annotations

import contextlib
import os
import pickle
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable

from xljax.device.backend.cache import compile_afresh, warn_of_failure


class Entry(NamedTuple):
    """A compiled function, with the facts about it that would be slow to compute again."""

    function: jax.stages.Compiled
    temporaries: int
    """The bytes that it needs on one device beside its arguments and results."""
    faults: Sequence[Any]

    @classmethod
    def of(cls, function: jax.stages.Compiled, faults: Sequence[Any]) -> Entry:
        """Return the entry of a function that has just been compiled."""
        return cls(function, getattr(function.memory_analysis(), "temp_size_in_bytes", 0), faults)


class Store:
    """The cache file of one compiled function. If the cache fails, the function is compiled anew.

    A file's name has two keys. A match of the program's key skips tracing and compiling. A match of
    the lowered module's key still skips XLA, after a harmless edit such as moving a line.
    """

    def __init__(self, directory: str, program: str, devices: Sequence[Any]) -> None:
        self._directory, self._program, self._devices = Path(directory), program, devices

    def load(self) -> Entry | None:
        """Return the program's cached function, or None if there is none."""
        return next((entry for entry, *_ in self._read(f"xljax-{self._program}-*")), None)

    def compile(self, lowered: jax.stages.Lowered, module: str, faults: Sequence[Any]) -> Entry:
        """Compile a function unless its module is cached, and store it under the program's key."""
        entry, serialized, old = next(self._read(f"xljax-*-{module}"), (None, None, None))
        if entry is None:
            # XLA cannot serialise again what it has loaded, as it might from the user's own cache.
            entry = Entry.of(compile_afresh(lowered, self._devices[0].platform), faults)
        file = self._directory / f"xljax-{self._program}-{module}"
        try:
            serialized = serialized or serialize_executable.serialize(entry.function)
            _write(file, (serialized, entry.temporaries, faults))
            if old is not None and old != file:
                old.unlink(missing_ok=True)
        except Exception as problem:
            warn_of_failure(self._directory, problem)
        return entry._replace(faults=faults)

    def _read(self, pattern: str) -> Iterator[tuple[Entry, Any, Path]]:
        """Yield the matching files that load. Damaged ones fail zlib's checksum and are skipped."""
        where: Any = {"backend": self._devices[0].client, "execution_devices": self._devices}
        with contextlib.suppress(OSError):
            for file in self._directory.glob(pattern):
                try:
                    serialized, *rest = pickle.loads(zlib.decompress(file.read_bytes()))
                    function = serialize_executable.deserialize_and_load(*serialized, **where)
                except Exception:
                    continue
                jax.monitoring.record_event("/xljax/engine_cache/cache_hits")
                yield Entry(function, *rest), serialized, file


def contents_of(lowered: jax.stages.Lowered) -> list[Any] | None:
    """Return the values that identify a lowered function, or None if JAX hides some of them.

    The module's text omits unused arguments, so the locations of the others are included to tell
    which. An argument without a location is a large constant, whose value a newer JAX hides.
    """
    module: Any = lowered.compiler_ir()
    (main,) = (op for op in module.body if op.attributes["sym_name"].value == "main")
    kept = [str(argument.location) for argument in main.arguments]
    if "loc(unknown)" in kept:
        return None
    return [lowered.as_text(), repr(lowered.args_info), repr(lowered.out_info), kept]


def _write(file: Path, contents: Any) -> None:
    """Write a file so that other processes see all of it or nothing."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(zlib.compress(pickle.dumps(contents), level=1))
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
