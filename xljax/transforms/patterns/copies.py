"""Patterns that find ops which only copy, and remove them."""

from __future__ import annotations

from xljax.errors import ProgramError
from xljax.ir.aliasing import viewed
from xljax.ir.op import Op
from xljax.ir.operator import Operator
from xljax.ir.storage.variables import Constant
from xljax.ops.arithmetic import Add, Sub
from xljax.ops.assembly import Concat, Pad, Split
from xljax.ops.casts import Cast
from xljax.ops.collectives.across_ipus import AllReduce
from xljax.ops.copies import Identity
from xljax.ops.reductions import Max, Mean, Min, Prod, Sum
from xljax.ops.shapes import BroadcastTo, Reshape, Transpose
from xljax.ops.slicing import Slice, Subsample
from xljax.transforms.gradients.operators import AddN, Grad
from xljax.transforms.patterns.editor import Editor, Step, successors

# Each of these copies its one input whenever the output has that input's spec.
_COPIES = (Identity, AddN, Pad)
_NO_OPS = (Reshape, Concat, Split, Subsample, BroadcastTo, Cast, Sum, Mean, Prod, Max, Min)
_PASS_GRADIENTS = (Identity, Add, Reshape, BroadcastTo, Cast)


def _keeps_spec(op: Op) -> bool:
    return len(op.inputs) == len(op.outputs) == 1 and op.operand(0).spec == op.results[0].spec


def _is_copy(op: Op) -> bool:
    return type(op.operator) in _COPIES and _keeps_spec(op)


def drop_copy(editor: Editor, op: Op) -> bool:
    """Let the consumers of an identity, a sum of one term or an empty pad read its input."""
    if not _is_copy(op):
        return False
    (source,), (result,) = op.operands, op.results
    if (
        result in editor.outputs
        or not (editor.is_transparent(op) and editor.is_local(source, op) and editor.may_remove(op))
        or (isinstance(source, Constant) and not editor.may_be_constant(result))
    ):
        return False
    editor.remove(op, source)
    return True


def drop_copy_into_producer(editor: Editor, op: Op) -> bool:
    """Remove a copy that is its input's only use, and let the input's producer give its result."""
    if not _is_copy(op) or op.operator.in_place:
        return False
    (source,), (result,) = op.operands, op.results
    if (
        source.producer is None
        or source.producer.phase is not op.phase
        or viewed(source)
        or not (editor.is_private(source) and editor.is_local(source, op) and editor.may_remove(op))
    ):
        return False
    earlier, later = list(op.after), successors(op)
    producer = source.producer
    op.graph.erase(op)
    op.graph.replace_result(source, result)
    op.graph.remove_tensor(source)
    for other in later:
        editor.order([producer, *earlier], other)
    return True


def no_op_to_identity(editor: Editor, op: Op) -> bool:
    """Replace an op that changes nothing, such as a cast to the same dtype, with an identity."""
    if not _keeps_spec(op) or not _changes_nothing(op):
        return False
    source = op.operand(0)
    if not (op.graph.is_main or op.operator.has_gradient(0, source.spec)):
        return False  # an identity would let a gradient through
    return editor.rewrite(op, Identity(in_place=op.operator.in_place), source)


def _changes_nothing(op: Op) -> bool:
    operator, shape = op.operator, op.operand(0).shape
    if type(operator) is Transpose:
        return keeps_order(operator.axes(len(shape)), shape)
    if type(operator) is Slice:
        return operator.ranges(shape) == [range(size) for size in shape]
    if type(operator) is Grad:
        forward = type(operator.forward)
        return forward in _PASS_GRADIENTS or (forward is Sub and operator.wrt == (0,))
    return type(operator) in (*_NO_OPS, AddN, Pad)


def keeps_order(axes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Return whether a permutation moves only axes of size 1."""
    others = [axis for axis in axes if shape[axis] != 1]
    return others == sorted(others)


class FinalIdentity(Identity):
    """A copy that replaces an all-reduce. Its gradient would be wrong, so it refuses autodiff."""

    @property
    def name(self) -> str:
        return "identity" + "_" * self.in_place

    def adjoint(self, op: Op) -> Operator:
        raise ProgramError(
            f"A pattern made {op.describe()} from an all-reduce, whose gradient it lacks. "
            "Call `autodiff` before `apply_patterns`."
        )


def all_reduce_to_identity(editor: Editor, op: Op) -> bool:
    """Replace an all-reduce of identical inputs with a copy on each IPU."""
    operator = op.operator
    if not (isinstance(operator, AllReduce) and operator.identical_inputs):
        return False
    copy = Identity() if op.graph.is_main else FinalIdentity()
    pairs = enumerate(zip(op.operands, op.results))
    steps = [Step(copy, [t], [y], operator.output_placement(op, i)) for i, (t, y) in pairs]
    return editor.replace(op, *steps)
