"""Annotations may name what is imported only for a type checker."""

import sys

import pytest

import xljax
from xljax import trees

FUNCTIONS = """
def step(a: Missing, b: {by_ref}, c: Sequence[Missing]) -> Missing:
    pass

class Layer(xljax.Module):
    def build(self, a: Missing, b: {by_ref}, c: Missing):
        pass

def double(x: jaxtyping.Float[Array, "n"]) -> Missing:
    return x + x
"""


@pytest.mark.parametrize(
    "by_ref",
    [
        "xljax.TensorByRef",
        "TensorByRef",
        "Alias",
        "Missing | xljax.TensorByRef",
        "xljax.TensorByRef | Missing",
        "list[TensorByRef]",
        "Sequence[xljax.TensorByRef]",
        "Sequence[Alias]",
    ],
)
def test_undefined_names_in_annotations_do_no_harm(ir, by_ref):
    is_lazy = sys.version_info >= (3, 14)
    if "Alias" in by_ref and not is_lazy:
        pytest.skip("Annotations are only strings here")
    names = {"xljax": xljax, "Alias": xljax.TensorByRef}
    exec(
        "from __future__ import annotations" * (not is_lazy) + FUNCTIONS.format(by_ref=by_ref),
        names,
    )
    x = xljax.variable(1.0)
    for function in (names["step"], names["Layer"]()):
        assert [t.name for t in ir.create_graph(function, x, x, x)._by_ref_inputs] == ["b"]
    assert trees.create_graph(names["double"], x).inputs[0].name == "x"
    assert xljax.custom_op(names["double"])(x).producer.operator.operand_name(0) == "x"
    assert trees.value_and_grad(names["double"])(x)[1].shape == ()
