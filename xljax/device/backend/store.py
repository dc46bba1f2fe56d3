"""Files of compiled functions, which a later process finds without tracing their program."""

from __future__ import annotations

import contextlib
import os
import pickle
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from xljax.device.backend.cache import compile_afresh, warn_of_failure


class Store:
    """The place of one function in a directory. A cache that fails costs only time.

    A file's name has two keys. That of the program saves all the work. That of the lowered module
    still saves XLA's after an edit that changes nothing in the module, such as moving a line.
    """

    def __init__(self, directory: str, program: str, devices: Sequence[Any]) -> None:
        self._directory, self._program, self._devices = Path(directory), program, devices

    def load(self) -> tuple[jax.stages.Compiled, Any] | None:
        """Return the program's function and its notes, if they are there."""
        for _, function, _, notes in self._read(f"xljax-{self._program}-*"):
            return function, notes
        return None

    def compile(self, lowered: jax.stages.Lowered, module: str, notes: Any) -> jax.stages.Compiled:
        """Compile a function unless its module is there, and keep it with some notes."""
        found = next(self._read(f"xljax-*-{module}"), None)
        # XLA cannot serialise again what it has loaded, as it might from the user's own cache.
        old, function, serialized, _ = found or (None, compile_afresh(lowered), None, None)
        file = self._directory / f"xljax-{self._program}-{module}"
        try:
            _write(file, (serialized or serialize_executable.serialize(function), notes))
            if old is not None and old != file:
                old.unlink(missing_ok=True)
        except Exception as problem:
            warn_of_failure(self._directory, problem)
        return function

    def _read(self, pattern: str) -> Iterator[tuple[Path, jax.stages.Compiled, Any, Any]]:
        """Yield the files that load. Any other is damaged, which zlib's checksum makes certain."""
        where: Any = {"backend": self._devices[0].client, "execution_devices": self._devices}
        with contextlib.suppress(OSError):
            for file in self._directory.glob(pattern):
                try:
                    serialized, notes = pickle.loads(zlib.decompress(file.read_bytes()))
                    function = serialize_executable.deserialize_and_load(*serialized, **where)
                except Exception:
                    continue
                jax.monitoring.record_event("/xljax/engine_cache/cache_hits")
                yield file, function, serialized, notes


def _write(file: Path, contents: Any) -> None:
    """Write a file so that other processes see all of it or nothing."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(zlib.compress(pickle.dumps(contents), level=1))
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
