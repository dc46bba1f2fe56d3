"""What those who write their own ops build on."""

import pytest

import xljax
from op_checks import assert_refused, integers, zeros
from xljax import ops
from xljax.analysis.shard_groups import elementwise_operands
from xljax.ops import utils
from xljax.ops.bases import Unary


def test_a_tensor_of_another_graph_is_named_by_its_keyword(ir):
    with ir.create_empty_graph():
        stranger = xljax.constant(0)
    check = utils.check_in_graph
    assert_refused(
        ValueError, "b .* not in the current", check, ir.main_graph, a=zeros(), b=stranger
    )


def test_tensors_in_different_places_are_named_by_their_keywords(ir):
    t, check = -zeros(), utils.check_tensor_ipu_and_tile_set
    assert_refused(ValueError, "IPUs: a .* c ", check, a=t, unplaced=zeros(), c=t.copy_to_ipu(1))
    assert_refused(ValueError, "tile sets: a .* b ", check, a=t, b=ops.io_tile_copy(t))


def test_the_checks_refuse_positional_tensors(ir):
    with pytest.raises(TypeError, match="by keyword"):
        utils.check_in_graph(ir.main_graph, zeros())
    with pytest.raises(TypeError, match="by keyword"):
        utils.check_tensor_ipu_and_tile_set(zeros())


def test_a_cast_is_added_only_if_needed(ir):
    t = zeros()
    assert utils.cast_if_needed(t, xljax.float32) is t
    assert utils.cast_if_needed(t, xljax.int32).dtype is xljax.int32


def test_an_axis_is_counted_from_the_front(ir):
    assert [utils.handle_negative_axis(zeros(1, 1, 1), axis) for axis in (-1, 1)] == [2, 1]


def test_operators_declare_which_operands_line_up_with_their_result(ir):
    class Custom(Unary):
        pass

    t, u, i = zeros(2), zeros(2), integers(2)
    for result, aligned in [
        (Custom()(t), [t]),
        (ops.scaled_add(t, u, zeros(2)), [t, u]),
        (ops.dropout(t, i, 0.5), [t]),
        (ops.var_updates.sparse_accumulate_(t, u, i), [t]),
        (ops.softmax(t, 0), []),
        (ops.cumsum(t), []),
        (ops.gather(t, i), []),
    ]:
        assert [x.id for x in elementwise_operands(result.producer)] == [x.id for x in aligned]
