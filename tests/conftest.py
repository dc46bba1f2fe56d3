import contextlib
import functools
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import xljax
from libraries import LIBRARIES, replace_broken
from quick_compiles import compile_quickly, real_compiler
from xljax.ir.options import Options

compile_quickly()
# By default, Python spends a tenth of its time here on looking for cycles among JAX's objects.
gc.set_threshold(50_000, 10, 10)

if os.environ.get("XLJAX_SKIP_BROKEN_LIBRARIES"):
    replace_broken(LIBRARIES)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=2000
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=80)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Obey the mark `real_compiler`, also in the fixtures that the test is the first to use."""
    with real_compiler() if item.get_closest_marker("real_compiler") else contextlib.nullcontext():
        return (yield)


@pytest.fixture(params=["spread", "packed"])
def each_layout(request, monkeypatch):
    """Run the test with each layout of replicas as the default."""
    options = functools.partial(Options, replica_layout=request.param)
    monkeypatch.setattr("xljax.ir.ir.Options", options)


@pytest.fixture
def ir():
    """A new Ir whose main graph is entered."""
    program = xljax.Ir()
    with program.main_graph:
        yield program
