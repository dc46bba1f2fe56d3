"""What a pipeline is made of, and what it refuses."""

import re

import numpy as np
import pytest

import xljax
from helpers import equations, op_names, store
from xljax import TensorByRef, ops
from xljax.errors import ProgramError
from xljax.report import estimate
from xljax.transforms import Stage, autodiff, pipeline

X = xljax.TensorSpec((2, 3), xljax.float32)
W = xljax.TensorSpec((3, 3), xljax.float32)


def graph(fn, *specs):
    return xljax.gir().create_graph(fn, *specs)


def layer(x, w):
    return ops.tanh(x @ (w * 2).T)


def block(x, w):
    shared = graph(layer, X, W)
    return ops.call(shared, *ops.call(shared, x, w), w)


def show(x, title="x"):
    return ops.print_tensor(x, title, print_gradient=True)


def printing_block(x, w):
    return show(*block(x, w))


def weight():
    return xljax.variable(np.eye(3), xljax.float32, "w")


def rows(count):
    return xljax.variable(np.ones((count, 2, 3)), xljax.float32, "xs")


def chain(ipus, count, train=True, frozen=0, recompute=False, block=block):
    """Return a program of one block on each of `ipus`, its pipeline's graph and the loop's body."""
    ir = xljax.Ir()
    with ir.main_graph:
        shared, weights = graph(block, X, W), [weight() for _ in ipus]
        stages = [
            Stage(shared, [rows(count)] * (w is weights[0]), w, ipu=ipu, recompute=recompute)
            for w, ipu in zip(weights, ipus)
        ]
        result = pipeline(stages, count, grads_required=weights[frozen:] if train else [])
        for t in (*result.outputs, *result.grads.values()):
            with xljax.ipu(t.ipu):
                store(t)
    (whole,) = ir.main_graph.called_graphs
    body = next((g for g in ir.graphs if re.fullmatch(r"pipeline_cycle\w+\(\d+\)", g.id)), None)
    return ir, whole, body


def stashes(whole):
    """Return the shapes of each stage's stashes."""
    found = {}
    for t in whole.tensors:
        if match := re.fullmatch(r"stage(\d)_stash\d+", t.name):
            assert t.ipu == int(match[1])
            found.setdefault(t.ipu, []).append(t.shape)
    return found


def test_in_each_cycle_each_pass_takes_another_micro_batch(capfd):
    ir = xljax.Ir()
    with ir.main_graph:
        scalar = xljax.TensorSpec((), xljax.float32)
        numbers = xljax.variable(np.arange(7), xljax.float32)
        # The loss is x * x / 2, so the gradients are the micro-batches' numbers too.
        stages = [
            Stage(graph(lambda x: show(x, "A"), scalar), numbers),
            Stage(graph(lambda x: show(x, "B"), scalar)),
            Stage(graph(lambda x: show(x, "C") ** 2 / 2, scalar)),
        ]
        store(pipeline(stages, 7, grads_required=[numbers]).grads[numbers])
    with xljax.Session(ir, "ipu_model") as session:
        session.run()
    printed = re.findall(r"([ABC])(_gradient)?\D+(\d)", "".join(capfd.readouterr()))
    passes = [(name.lower() if gradient else name) + number for name, gradient, number in printed]
    cycles = [
        "A0",
        "A1 B0",
        "A2 B1 C0 c0",
        "A3 B2 b0 C1 c1",
        "A4 a0 B3 b1 C2 c2",
        "A5 a1 B4 b2 C3 c3",
        "A6 a2 B5 b3 C4 c4",
        "a3 B6 b4 C5 c5",
        "a4 b5 C6 c6",
        "a5 b6",
        "a6",
    ]
    assert " ".join(passes) == " ".join(cycles)


@pytest.mark.parametrize(
    ("ipus", "train", "copies"),
    [
        ([0, 1, 2, 3], False, [(0, 1), (1, 2), (2, 3)]),
        ([0, 1, 2], True, [(0, 1), (1, 2), (2, 1), (1, 0)]),
        ([0, 0, 1, 0], False, [(0, 1), (1, 0)]),
    ],
)
def test_a_pass_ends_with_one_copy_for_each_link_between_ipus(ipus, train, copies):
    _, _, body = chain(ipus, 9, train)
    assert sum(op_names(g).count("ipu_copy") for g in body.called_graphs) == len(copies)
    moves = [g.ops[-1] for g in body.called_graphs if g.ops[-1].operator.name == "ipu_copy"]
    assert [(op.operator.source.ipu, op.results[0].ipu) for op in moves] == copies


@pytest.mark.parametrize(
    ("train", "block", "filling"),
    [(False, block, 0), (True, block, 0), (False, printing_block, 2), (True, printing_block, 4)],
)
def test_only_the_count_of_the_one_loop_depends_on_the_micro_batches(train, block, filling):
    sizes = []
    for count in (6, 1000):
        traced = list(equations(chain([0, 1, 2], count, train, block=block)[0].to_jaxpr()))
        loops = [e.params["length"] for e in traced if e.primitive.name == "scan"]
        assert loops == [count + filling]
        sizes.append(len(traced))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("block", [block, printing_block])
@pytest.mark.parametrize("train", [False, True])
def test_each_further_stage_adds_the_same_number_of_ops_and_equations(train, block):
    sizes = []
    for stages in (3, 4, 7):
        ir, _, _ = chain(range(stages), 20, train, block=block)
        sizes.append([sum(len(g.ops) for g in ir.graphs), len([*equations(ir.to_jaxpr())])])
    one, three = np.diff(sizes, axis=0)
    assert three.tolist() == (3 * one).tolist()


def test_an_estimate_counts_each_pass_once_for_each_micro_batch():
    one, two, five = (estimate(chain([0, 1, 2], count)[0]) for count in (1, 2, 5))
    copies = [(t.route, t.count) for t in five.traffic if t.kind == "copy"]
    assert copies == [(f"IPU {a} to IPU {b}", 5) for a, b in [(0, 1), (1, 2), (2, 1), (1, 0)]]
    assert five.flops - one.flops == 4 * (two.flops - one.flops) > 0


def test_stashes_have_the_least_depth_and_hold_nothing_that_follows_from_weights():
    assert stashes(chain([0, 1, 2, 3], 20)[1]) == {
        0: [(7, 2, 3)] * 2,  # its input is still in the stacked tensor
        1: [(5, 2, 3)] * 3,
        2: [(3, 2, 3)] * 3,
    }


def test_with_recomputation_only_received_inputs_are_stashed():
    assert stashes(chain([0, 1, 2, 3], 20, recompute=True)[1]) == {1: [(5, 2, 3)], 2: [(3, 2, 3)]}


@pytest.mark.parametrize("recompute", [False, True])
def test_recomputation_is_hidden_from_xla_in_a_branch(recompute):
    traced = equations(chain([0, 1], 3, recompute=recompute)[0].to_jaxpr())
    assert any(e.primitive.name == "cond" for e in traced) == recompute


def test_no_stash_is_deeper_than_the_number_of_micro_batches_or_serves_a_frozen_stage():
    assert stashes(chain([0, 1, 2, 3], 4, frozen=1)[1]) == {1: [(4, 2, 3)] * 3, 2: [(3, 2, 3)] * 3}


def test_gradients_accumulate_in_place_on_their_stages_ipus():
    _, _, body = chain([2, 0, 1], 9)
    sums = [op for g in body.called_graphs for op in g.ops if op.operator.name == "accumulate_"]
    assert [op.placement.ipu for op in sums] == [1, 0, 2]
    assert all(op.operand(0) in op.graph.inputs for op in sums)


def test_a_pipeline_adds_no_check_at_run_time():
    ir, _, _ = chain([0, 1], 5)
    assert [v.aval.shape for v in ir.to_jaxpr().jaxpr.outvars] == [
        (1, 5, 2, 3),
        (1, 3, 3),
        (1, 3, 3),
    ]


def test_one_graph_runs_on_each_stages_ipu_and_stays_as_it_was(ir):
    with xljax.ipu(5):
        shared = graph(block, X, W)
    before, weights = [str(g) for g in ir.graphs[1:]], [weight(), weight()]
    stages = [Stage(shared, rows(4), weights[0]), Stage(shared, weights[1])]
    store(pipeline(stages, 4, grads_required=weights).grads[weights[0]])
    assert [str(g) for g in ir.graphs[1:3]] == before
    assert [w.ipu for w in weights] == [0, 1]
    products = [e for e in equations(ir.to_jaxpr()) if e.primitive.name == "tanh"]
    assert {str(e.source_info.name_stack) for e in products} == {"ipu0", "ipu1"}


def count_up(x, steps: TensorByRef):
    steps += 1
    return x


def first(*more):
    return Stage(graph(layer, X, W), rows(4), *(more or [weight()]))


def second(fn, *specs_and_values, **options):
    half = len(specs_and_values) // 2
    return Stage(graph(fn, X, *specs_and_values[:half]), *specs_and_values[half:], **options)


def unfit_output():
    return [first(), Stage(graph(ops.relu, W))], []


def missing_weight():
    return [first(), Stage(graph(layer, X, W))], []


def differentiated_before():
    shared = graph(layer, X, W)
    autodiff(shared)
    return [Stage(shared, rows(4), weight()), Stage(shared, weight())], []


def wrong_row_count():
    return [Stage(graph(layer, X, W), rows(5), np.eye(3))], []


def weight_elsewhere():
    store(w := weight())
    return [first(), second(layer, W, w)], []


def two_ipus_in_a_stage():
    return [first(), second(lambda x: ops.relu(x).copy_to_ipu(1))], []


def shared_stream():
    stream = xljax.h2d_stream(X.shape, X.dtype, "noise")
    noisy = graph(lambda x: x + ops.host_load(stream), X)
    return [Stage(noisy, rows(4)), Stage(noisy)], []


def shared_state():
    steps = xljax.variable(0, name="steps")
    counting = graph(count_up, X, steps)
    return [Stage(counting, rows(4), steps), Stage(counting, steps)], []


def stacked_state():
    return [first(), second(count_up, X, rows(4))], []


def constant_state():
    return [first(), second(count_up, X, np.ones((2, 3)))], []


def trained_state():
    return [first(), second(count_up, W, w := weight())], [w]


def overwritten_activation():
    return [first(w := weight()), second(lambda x: ops.relu_(x * 2))], [w]


def viewed_state():
    def viewing(x, state: TensorByRef):
        view = state.T_
        state += 1
        return x @ view

    return [first(w := weight()), second(viewing, W, weight())], [w]


def detached():
    return [first(w := weight()), second(ops.detach)], [w]


def no_loss():
    return [first(w := weight()), second(lambda x: None)], [w]


def unused_weight():
    return [first()], [weight()]


def integer_gradient():
    ids = xljax.variable([0, 1], name="ids")
    return [first(), second(ops.gather, ids, ids)], [ids]


HERE = r"\(.*test_pipeline_structure.py:\d+\)"


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (unfit_output, ProgramError, rf"stage 1 {HERE}.*`t` {HERE}.*`tanh_out`.* of stage 0"),
        (missing_weight, ValueError, rf"stage 1 {HERE}.*Missing: `w` {HERE}"),
        (differentiated_before, ValueError, r"stage 1.*Too many.*the 4 outputs of stage 0"),
        (wrong_row_count, ProgramError, rf"stage 0.*`xs` {HERE}.*float32\[4, 2, 3\] with a row"),
        (weight_elsewhere, ValueError, rf"`w` {HERE} is on IPU 0, but stage 1 {HERE}.* IPU 1"),
        (two_ipus_in_a_stage, ProgramError, rf"stage 1.*`ipu_copy` {HERE} uses IPU 1"),
        (shared_stream, ProgramError, rf"noise.*stage 0.*`host_load` {HERE} in stage 1"),
        (shared_state, ProgramError, rf"`steps` {HERE} is updated by stage 0.* of stage 1"),
        (stacked_state, ProgramError, r"stage 1.*`steps`.* cannot take a row of `xs"),
        (constant_state, ProgramError, r"stage 1.*`steps`.* cannot take the constant"),
        (trained_state, ProgramError, rf"lists `w.*` {HERE}, which stage 1 {HERE} updates"),
        (overwritten_activation, ProgramError, rf"stage 1.*`relu_` {HERE} overwrites"),
        (viewed_state, ProgramError, rf"stage 1.*`add_` {HERE} overwrites `state`"),
        (detached, ProgramError, rf"No gradient reaches `w` {HERE}.*stage 1"),
        (no_loss, ProgramError, r"needs a loss, but stage 1"),
        (unused_weight, ProgramError, r"passed to no stage"),
        (integer_gradient, ProgramError, r"`ids`.* cannot be added up"),
        (lambda: ([], []), ValueError, rf"{HERE} needs at least one stage"),
        (lambda: ([graph(layer, X, W)], []), TypeError, r"Use `Stage\(graph"),
        (lambda: ([Stage(layer)], []), TypeError, r"stage 0.*Use `ir.create_graph`"),
        (lambda: ([first()], weight()), TypeError, r"takes a list"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_program_as_it_was(ir, mistake, error, message):
    stages, required = mistake()
    before = [(g, g.ops, g.tensors, g.outputs, dict(g.call_sites)) for g in ir.graphs]
    with pytest.raises(error, match=message):
        pipeline(stages, 4, grads_required=required)
    assert [(g, g.ops, g.tensors, g.outputs, g.call_sites) for g in ir.graphs] == before


@pytest.mark.parametrize("count", [0, 2.0, 2**31])
def test_the_number_of_micro_batches_is_a_positive_integer(ir, count):
    with pytest.raises(ValueError, match=rf"`micro_batches` {HERE} must be a positive integer"):
        pipeline([first()], count)


def test_options_are_checked(ir):
    with pytest.raises(ValueError, match="reduction"):
        pipeline([first()], 4, reduction="max")
    with pytest.raises(ValueError, match=rf"`ipu` {HERE} must be an integer"):
        Stage(graph(layer, X, W), ipu=-1)
