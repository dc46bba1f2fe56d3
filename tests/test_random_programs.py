"""Random programs against evaluators that share no code with the tracer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xljax
from helpers import floats, gradients, on_purpose
from random_programs.build import Builder, check_against_jax, check_against_numpy
from random_programs.generate import pure_programs, stateful_programs
from xljax import transforms

pytestmark = on_purpose


@settings(max_examples=settings().max_examples // 2)
@given(stateful_programs)
def test_views_writes_control_flow_and_transfers_match_numpy(program):
    check_against_numpy(program)


@pytest.mark.usefixtures("each_layout")
@settings(max_examples=settings().max_examples // 4)
@given(stateful_programs)
def test_replicas_that_are_fed_different_data_each_match_numpy(program):
    check_against_numpy(program, replicas=3)


def _decomposed(info):
    transforms.decompose_sum(info.graph)
    return info


@settings(max_examples=settings().max_examples // 2)
@given(pure_programs, st.sampled_from([lambda info: info, transforms.recompute, _decomposed]))
def test_gradients_match_jax_grad(program, transform):
    arrays = [floats(*shape, seed=i) for i, shape in enumerate(program.parameters)]
    dys = [floats(*shape, seed=10 + i) for i, shape in enumerate(program.output_shapes)]

    def build(*tensors):
        builder = Builder(xljax.gir(), xljax.float32)
        outputs, grads = gradients(
            lambda *xs: builder.function(program, xs), tensors, dys, transform=transform
        )
        return [*outputs, *grads]

    check_against_jax(program, build, arrays, dys)
