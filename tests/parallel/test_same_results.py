"""Partitioning changes no result: random programs and the op table, under random specs."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xljax
from helpers import floats, gradients, on_purpose, store
from meshes import MESHES, check_partition, random_spec
from op_table import FAMILIES
from random_programs.build import Builder
from random_programs.evaluate import ramp
from random_programs.generate import pure_programs, stateful_programs
from test_table import Call, build_call
from xljax import ops, parallel, transforms

pytestmark = on_purpose


class Constraining(Builder):
    """Gives some values a spec too, so that small programs have many collectives."""

    def __init__(self, ir, dtype, chance, mesh):
        super().__init__(ir, dtype)
        self.chance, self.mesh = chance, mesh

    def statement(self, statement, ts, values):
        result = super().statement(statement, ts, values)
        if statement.kind in ("add", "mul", "identity") and self.chance.random() < 0.4:
            return parallel.constrain(result, random_spec(self.chance, result.shape, self.mesh))
        return result


def check_under_random_specs(ir, chance, mesh, feed, **options):
    keys = [*ir.main_graph.variables, *ir._streams.values(), *ir._buffers.values()]
    specs = {k: random_spec(chance, k.spec.shape, mesh) for k in keys if chance.random() < 0.7}
    check_partition(ir, mesh, specs, feed, **options)


@settings(max_examples=settings().max_examples // 4)
@given(stateful_programs, st.integers(0, 999))
def test_views_writes_control_flow_and_transfers(program, seed):
    ir, chance = xljax.Ir(), random.Random(seed)
    ir.num_host_transfers = 200
    builder = Constraining(ir, xljax.int32, chance, mesh := chance.choice(MESHES))
    with ir.main_graph, xljax.in_sequence():
        variables = [xljax.variable(ramp(s, 10 * i)) for i, s in enumerate(program.parameters)]
        for t in builder.function(program, variables):
            store(t)
    feed = {stream: ramp((200, *shape), 3) for shape, stream in builder.inputs.items()}
    check_under_random_specs(ir, chance, mesh, feed, runs=2)


@settings(max_examples=settings().max_examples // 8)
@given(pure_programs, st.integers(0, 999))
def test_gradient_graphs(program, seed):
    ir, chance = xljax.Ir(), random.Random(seed)
    builder = Constraining(ir, xljax.float32, chance, mesh := chance.choice(MESHES))
    transform = chance.choice([lambda info: info, transforms.recompute])
    with ir.main_graph, xljax.in_sequence():
        xs = [xljax.variable(floats(*s, seed=i)) for i, s in enumerate(program.parameters)]
        outputs, dxs = gradients(lambda *xs: builder.function(program, xs), xs, transform=transform)
        for t in (*outputs, *dxs):
            store(t)
    check_under_random_specs(ir, chance, mesh, {}, tolerance=1e-4)


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=[pytest.mark.real_compiler] * (f == "casts")) for f in FAMILIES],
)
def test_each_op_and_its_gradient(family):
    """A long search takes every case under every mesh. Otherwise one of each row has to do."""
    is_long = settings().max_examples > 1000
    chance, rng = random.Random(None if is_long else family), np.random.default_rng(0)
    for mesh in MESHES[1:] if is_long else MESHES[-1:]:
        ir, feed = xljax.Ir(), {}
        with ir.main_graph, xljax.in_sequence():
            for row in FAMILIES[family]:
                for case in row.cases if is_long else [chance.choice(row.cases)]:
                    call = Call(row, case, row.dtypes[0], rng)
                    call.dys = None
                    inputs = {xljax.h2d_stream(a.shape, a.dtype): a for a in call.arrays}
                    values, dxs = build_call(call, [*map(ops.host_load, inputs)])
                    feed |= inputs
                    for t in (*values, *dxs):
                        store(t, row.op.__name__)
        check_under_random_specs(ir, chance, mesh, feed, tolerance=2e-3)
