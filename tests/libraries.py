"""Libraries that build on JAX's internals, and so can lag behind its newest release.

With the pinned versions, a library that fails to import is an error like any other. With
`XLJAX_SKIP_BROKEN_LIBRARIES=1`, conftest.py replaces it with a stand-in that skips the tests and
pages that use it. So tests import these libraries in the ordinary way.
"""

import importlib.util
import sys
import types
import warnings

import pytest

LIBRARIES = ["chex", "equinox", "optax", "flax", "flax.linen", "flax.nnx"]


class BrokenLibrary(types.ModuleType):
    """Stands for a module that failed to import, and skips whatever test uses a name of it."""

    def __init__(self, name, error):
        super().__init__(name)
        self._reason = f"{name} fails to import: {type(error).__name__}: {error}"

    def __getattr__(self, name):
        __tracebackhide__ = True
        if name.startswith("_"):  # pytest and inspect look for such names in every module
            raise AttributeError(name)
        pytest.skip(self._reason, allow_module_level=True)


def replace_broken(names):
    """Put a `BrokenLibrary` in the place of each module that is installed but fails to import."""
    errors = {name: _import_error(name) for name in names}
    for name, error in errors.items():
        if error is not None:
            sys.modules[name] = BrokenLibrary(name, error)
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, sys.modules[name])


def need_libraries_of(source):
    """Skip the test if `source`, which another process will run, imports a broken library."""
    for line in source.splitlines():
        words = line.replace(",", " ").split()
        if words[:1] in (["import"], ["from"]):
            for name in [*words, *(f"{words[1]}.{word}" for word in words)]:
                if isinstance(module := sys.modules.get(name), BrokenLibrary):
                    pytest.skip(module._reason)


def _import_error(name):
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"{package} is not installed.")
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)
    except Exception as error:
        return error
    return None
