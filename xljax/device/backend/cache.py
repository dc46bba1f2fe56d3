"""Keeping compiled programs for later processes, in JAX's persistent cache."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.mlir import ir as mlir

from xljax.device.backend.compiler import compile_plainly, module_text

_lock = threading.Lock()


def compile_cached(
    lowered: jax.stages.Lowered, platform: str, directory: str
) -> jax.stages.Compiled:
    """Compile a function, or load it from the cache. If the cache fails, compile without it."""
    name = _rename(lowered)
    with _lock:
        # JAX never replaces a damaged file, so remove it for the second attempt to write anew.
        for _ in range(2):
            try:
                with _cache_in(directory):
                    return compile_plainly(lowered, platform)
            except Exception as error:
                problem = error
                with contextlib.suppress(OSError):
                    for file in Path(directory).glob(f"{name}-*"):
                        file.unlink()
    compiled = compile_plainly(lowered, platform)
    warn_of_failure(directory, problem)
    return compiled


def warn_of_failure(directory: str | Path, problem: Exception) -> None:
    """Log that a function could not be cached."""
    logging.getLogger("xljax").warning("The cache in %s cannot be used: %s", directory, problem)


def compile_afresh(lowered: jax.stages.Lowered, platform: str) -> jax.stages.Compiled:
    """Compile a function without JAX's cache, even if the user has turned that on.

    A function that spans processes needs this. Only the first process would find it in the cache,
    and what that one loads can deadlock with what the others compile.
    """
    with _lock, _configured({"jax_enable_compilation_cache": False}):
        return compile_plainly(lowered, platform)


def _rename(lowered: jax.stages.Lowered) -> str:
    """Name the module after its contents. JAX starts the name of its cache file with that name."""
    module: Any = lowered.compiler_ir()
    name = f"xljax_{zlib.crc32(module_text(lowered).encode()):08x}"
    symbol = mlir.StringAttr.get(name, module.context)  # type: ignore[attr-defined]
    module.operation.attributes["sym_name"] = symbol
    return name


def _cache_in(directory: str) -> contextlib.AbstractContextManager[None]:
    """Point JAX's one persistent cache at a directory for the length of a block."""
    ours = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": os.fspath(directory),
        "jax_compilation_cache_max_size": -1,
        "jax_persistent_cache_min_compile_time_secs": 0.0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
        "jax_raise_persistent_cache_errors": True,
    }
    return _configured(ours)


@contextlib.contextmanager
def _configured(ours: dict[str, object]) -> Iterator[None]:
    theirs = {option: jax.config.values[option] for option in ours}
    try:
        _configure(ours)
        yield
    finally:
        _configure(theirs)


def _configure(options: dict[str, object]) -> None:
    for option, value in options.items():
        jax.config.update(option, value)
    compilation_cache.reset_cache()
