"""`help(f)` is enough to use `f`: it mentions each parameter, and its examples run."""

import doctest
import inspect
import re
from enum import Enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xljax

NAMESPACE = {"jax": jax, "jnp": jnp, "np": np, "xljax": xljax}
NAMESPACE |= {name: getattr(xljax, name) for name in ("ops", "parallel", "transforms", "trees")}


def exported(value, path):
    """Yield the public functions, classes and methods."""
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from exported(getattr(value, name), f"{path}.{name}")
    elif (inspect.isfunction(value) or inspect.isclass(value)) and "xljax" in value.__module__:
        yield value, path
        for name, method in inspect.getmembers(value, inspect.isfunction):
            if inspect.isclass(value) and not name.startswith("_"):
                yield from exported(method, f"{path}.{name}")


PATHS = dict(reversed([*exported(xljax, "xljax")]))
WITH_EXAMPLES = [value for value in PATHS if ">>>" in (value.__doc__ or "")]


@pytest.mark.parametrize("value", WITH_EXAMPLES, ids=PATHS.get)
def test_an_example_gives_what_it_shows(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        value.__doc__, dict(NAMESPACE), PATHS[value], None, None
    )
    doctest.DebugRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)


def unmentioned(function):
    """Return the parameters that a docstring leaves out. An in-place form may name its twin."""
    constructor = vars(function).get("__init__")
    text = (inspect.getdoc(function) or "") + ((constructor and constructor.__doc__) or "")
    words = set(re.findall(r"\w+", text))
    if function.__name__.endswith("_") and function.__name__[:-1] in words:
        return []
    names = inspect.signature(function).parameters
    return [name for name in names if name not in {"self", *words} and not name.startswith("_")]


def is_called_by_users(value):
    made_by_xljax = xljax.device.Executable, xljax.ops.CallSiteInfo, xljax.parallel.Comparison
    return inspect.isfunction(value) or not issubclass(value, (Enum, Exception, *made_by_xljax))


def test_each_function_and_class_mentions_all_its_parameters():
    missing = {path: unmentioned(f) for f, path in PATHS.items() if is_called_by_users(f)}
    assert {path: names for path, names in missing.items() if names} == {}


def test_a_parameter_that_is_left_out_is_noticed():
    def scale(t, factor):
        """Return a multiple of `t`."""

    assert unmentioned(scale) == ["factor"]


def test_much_of_the_api_has_examples():
    assert len(WITH_EXAMPLES) >= 60
