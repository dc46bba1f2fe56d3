"""A tensor's IPU follows the edits of the calls that it passes through."""

import pytest

import xljax
from xljax import ops
from xljax.errors import UndefinedValue


def made_on(ipu):
    with xljax.ipu(ipu):
        return ops.init((), xljax.float32)


@pytest.fixture
def passed(ir):
    """A variable that no op places, after two calls that hand it straight back."""
    x = xljax.variable(1.0)
    graph = ir.create_graph(lambda x: x, x)
    (y,) = ops.call(graph, *ops.call(graph, x))
    with pytest.raises(UndefinedValue):
        _ = y.ipu
    return y


def test_a_later_call_places_what_a_graph_passes_through(passed):
    ops.call(passed.producer.operator.graph, made_on(3))
    assert passed.ipu == 3


def test_a_new_argument_replaces_the_placement_of_the_old(ir, passed):
    site = passed.producer
    for ipu in (2, 1):
        ir.main_graph.disconnect(site, 0)
        with pytest.raises(UndefinedValue):
            _ = passed.ipu
        ir.main_graph.connect(site, 0, made_on(ipu))
        assert passed.ipu == ipu
