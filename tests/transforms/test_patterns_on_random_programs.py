"""No pass changes what a random program computes, or loses an ordering between its ops."""

import contextlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import popart
import xljax
from helpers import floats, gradients, on_purpose
from random_programs.build import Builder, check_against_jax, check_against_numpy
from random_programs.evaluate import ramp
from random_programs.generate import redundant_pure_programs, redundant_stateful_programs
from xljax import transforms
from xljax.analysis.checks.ambiguity import check_unambiguous
from xljax.errors import ProgramError
from xljax.ir.schedule import schedule
from xljax.transforms.merging import merge_exchanges

EXAMPLES = settings().max_examples
COMMON = {"fold_constants", "drop_copy", "no_op_to_identity", "split_to_slices"}

pytestmark = on_purpose


def level(name):
    rewrites = popart.Patterns(popart.PatternsLevel[name]).enableRuntimeAsserts(False).rewrites()
    return lambda graph: transforms.apply_patterns(graph, rewrites)


def in_place(graph):
    return {"in_place": transforms.apply_in_place(graph)}


def merge(graph):
    before = len(graph.ops)
    merge_exchanges(graph.ops)
    return {"merge": before - len(graph.ops)}


def apply(passes, ir, fired):
    for graph in ir.graphs:
        for one in passes:
            fired.update(one(graph))


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        pytest.param([level("NoPatterns"), merge], {"fold_constants", "merge"}, id="none, merge"),
        pytest.param([in_place, level("Minimal")], {"fold_constants", "in_place"}, id="in place"),
        pytest.param([level("Default")], COMMON, id="default"),
        pytest.param([level("All"), in_place, merge, level("All")], COMMON, id="everything"),
    ],
)
def test_stateful_programs_still_match_numpy(passes, expected):
    fired = Counter()

    @settings(max_examples=EXAMPLES // 4)
    @given(redundant_stateful_programs)
    def check(program):
        check_against_numpy(program, lambda ir: apply(passes, ir, fired))

    check()
    assert expected <= set(+fired)


def test_gradients_still_match_jax_grad():
    fired = Counter()

    @settings(max_examples=EXAMPLES // 4)
    @given(redundant_pure_programs, st.booleans())
    def check(program, before_the_calls):
        arrays = [floats(*shape, seed=i) for i, shape in enumerate(program.parameters)]
        dys = [floats(*shape, seed=10 + i) for i, shape in enumerate(program.output_shapes)]

        def rewrite(info):
            for graph in xljax.gir().graphs[1:]:
                fired.update(level("All")(graph) + Counter(in_place(graph)))
            return info

        def build(*tensors):
            builder = Builder(xljax.gir(), xljax.float32)
            outputs, grads = gradients(
                lambda *xs: [*builder.function(program, xs), *xs],
                tensors,
                dys + [np.zeros_like(array) for array in arrays],
                transform=rewrite if before_the_calls else lambda info: info,
            )
            rewrite(None)
            return [*outputs[: len(dys)], *grads]

        check_against_jax(program, build, arrays, dys)

    check()
    assert {"sum_to_add", "split_grad_to_concat", "drop_copy_into_producer"} <= set(+fired)


def ancestors(graph):
    found = {}
    for op in schedule(graph):
        found[op] = set().union(*({other, *found[other]} for other in op.predecessors()))
    return found


def test_ops_keep_their_order_and_every_path_between_them():
    fired = Counter()

    @settings(max_examples=EXAMPLES * 2)
    @given(redundant_stateful_programs, st.randoms(use_true_random=True))
    def check(program, random):
        ir = xljax.Ir()
        with ir.main_graph, xljax.in_sequence():
            variables = [xljax.variable(ramp(shape, 0)) for shape in program.parameters]
            Builder(ir, xljax.int32).function(program, variables)
        for graph in ir.graphs:
            # With fewer edges, more of the order rests on the tensors that patterns remove.
            for op in graph.ops:
                for earlier in [earlier for earlier in op.after if random.random() < 0.3]:
                    del op.after[earlier], earlier.before[op]
            was_unambiguous = False
            with contextlib.suppress(ProgramError):
                check_unambiguous(schedule(graph))
                was_unambiguous = True

            before = ancestors(graph)
            fired.update(transforms.apply_patterns(graph) + Counter(in_place(graph)))
            after = ancestors(graph)

            assert [op for op in after if op in before] == [op for op in before if op in after]
            assert all(before[op] & after.keys() <= after[op] for op in after if op in before)
            if was_unambiguous:
                check_unambiguous(schedule(graph))

    check()
    assert {"padded_sum_to_concat", "transposes_to_reshape", "in_place"} | COMMON <= set(+fired)
