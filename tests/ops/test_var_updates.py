"""The in-place updates that optimisers are made of."""

import numpy as np
import pytest

import xljax
from helpers import floats, need_torch, run, torch
from op_checks import (
    assert_adds_one_op,
    assert_builds_but_does_not_compile,
    assert_refused,
    compiled,
    integers,
    zeros,
)
from xljax import ops
from xljax.errors import ProgramError
from xljax.ops import var_updates as updates

ACCUMULATE = ("Accumulate", "AccumulateOp")
SCALE = ("AccumulatorScale", "AccumulatorScaleOp")
UPDATER = ("AdamUpdater", "AdamUpdaterOp")

# Each takes a target and another tensor like it. Then come its names and the tensors that it adds.
IN_PLACE = [
    (updates.accumulate_, ACCUMULATE, 1),
    (lambda t, x: updates.accumulate_square_(t, x, 0.5), ACCUMULATE, 1),
    (lambda t, x: updates.accumulate_mean_(t, x, 1), ACCUMULATE, 2),
    (lambda t, x: updates.accumulate_moving_average_(t, x, 0.5), ACCUMULATE, 1),
    (lambda t, x: updates.accumulate_moving_average_square_(t, x, zeros()), ACCUMULATE, 2),
    (lambda t, x: updates.accumulator_scale_(t, 0.5), SCALE, 1),
    (lambda t, x: updates.accumulator_zero_(t), SCALE, 1),
    (updates.copy_var_update_, ("CopyVarUpdate", "CopyVarUpdateOp"), 1),
    (
        lambda t, x: updates.sparse_accumulate_(t, x, integers(2), f=0.5),
        ("PopartSparseAccumulate", "SparseAccumulateOp"),
        2,
    ),
    (
        lambda t, x: updates.adam_var_update(t, x, zeros(), zeros(), 0.5),
        ("AdamVarUpdate", "AdamVarUpdateOp"),
        3,
    ),
]
UPDATERS = [
    (updates.adam_updater, UPDATER, 1),
    (lambda m, v: updates.lamb_updater(m, v, m, weight_decay=0.1), UPDATER, 1),
    (lambda m, v: updates.adamax_updater(m, v, time_step=integers()), UPDATER, 2),
]


@pytest.mark.parametrize(("update", "names", "added"), IN_PLACE + UPDATERS)
def test_each_update_is_one_op_and_builds_on_integers(ir, update, names, added):
    assert_adds_one_op(update, [integers(2), integers(2)], *names, tensors=added)


def test_updates_keep_the_meta_shape_of_a_shard(ir):
    for update, _, _ in IN_PLACE + UPDATERS:
        shard = ops.init((2,), xljax.float32, meta_shape=(2, 2))
        assert update(shard, zeros(2)).meta_shape == (2, 2)


def test_updates_overwrite_their_target():
    def build(t, x):
        for update, _, _ in IN_PLACE:
            target = t + 0
            yield update(target, x)
            yield target

    t = floats(2)
    results = run(build, t, floats(2, seed=1))
    np.testing.assert_array_equal(results[0::2], results[1::2])
    assert all((target != t).any() for target in results[1::2])


def test_adam_follows_pytorch_from_run_to_run():
    need_torch()
    start, gradients = floats(3, 2), floats(4, 3, 2, seed=1)
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        stream = xljax.h2d_stream((3, 2), xljax.float32)
        g, w = ops.host_load(stream), xljax.variable(start)
        m, v, step = zeros(3, 2), zeros(3, 2), integers()
        updates.accumulate_moving_average_(m, g, 0.9)
        updates.accumulate_moving_average_square_(v, g, 0.99)
        updates.accumulate_(w, updates.adam_updater(m, v, w, step, 0.2, 0.9, 0.99, 1e-3), -0.1)
    expected = torch.tensor(start)
    optimiser = torch.optim.AdamW([expected], 0.1, (0.9, 0.99), 1e-3, 0.2)
    with xljax.Session(ir, "ipu_model") as session:
        for gradient in gradients:
            session.run({stream: gradient})
            expected.grad = torch.tensor(gradient)
            optimiser.step()
    np.testing.assert_allclose(session.get_tensor_data(w), expected, 1e-5, 1e-6)
    assert session.get_tensor_data(step) == 4


def test_updaters_increment_the_time_step_and_change_nothing_else():
    def build(m, v, w, step):
        updates.adam_updater(m, v, w, step, 0.1, 0.9, 0.9)
        updates.adamax_updater(m, v, w, step, 0.1)
        return m, v, w, step

    np.testing.assert_array_equal(run(build, *np.float32([1, 2, 3, 4])), [1, 2, 3, 6])


def test_an_updater_takes_after_the_weight_only_with_decay(ir):
    m, v, w = zeros(2), zeros(2), zeros(2, 1, dtype="float16")
    for decay, like in ((None, m), (0, m), (0.1, w), (zeros(), w)):
        u = updates.adam_updater(m, v, w, weight_decay=decay)
        assert u.spec == like.spec
        assert (w in set(u.producer.operands)) == (like is w)


def test_only_the_number_zero_clears_nan_and_infinity():
    def build(t, zero):
        return [updates.accumulator_scale_(t + 0, f) for f in (0, zero)]

    cleared, multiplied = run(build, np.float32([np.nan, np.inf]), np.float32(0))
    np.testing.assert_array_equal(cleared, [0, 0])
    assert np.isnan(multiplied).all()


def test_a_mean_at_step_zero_forgets_the_old_one():
    result = run(lambda t, x: updates.accumulate_mean_(t, x, 0), *np.float32([1e9, 0.25]))
    assert result == 0.25


def test_integer_counters_stay_exact():
    assert run(updates.accumulate_, np.int32(2**30 + 1), np.int32(2)) == 2**30 + 3


def test_a_factor_may_be_a_numpy_scalar_or_an_array_of_rank_zero():
    def build(t):
        return [
            updates.accumulate_(t + 0, t, np.array(2)),
            updates.accumulate_mean_(t + 2, t, np.array(1)),
            ops.scaled_add(t, t, np.float16(2), np.array(3.0)),
        ]

    np.testing.assert_array_equal(run(build, np.float32(1)), [3, 2, 5])


def test_a_copy_reads_all_before_it_writes():
    def build(t):
        updates.copy_var_update_(ops.slice_(t, 1, 4), ops.slice_(t, 0, 3))
        return t

    np.testing.assert_array_equal(run(build, np.float32([1, 2, 3, 4])), [1, 1, 2, 3])


def test_float16_stays_finite_where_only_an_intermediate_would_not():
    def build(zero, large, step):
        return [
            updates.accumulate_moving_average_square_(zero + 0, large, 0.999),
            updates.adam_updater(large, large, None, step, None, 0.999, 0.999),
            updates.adam_updater(zero, zero, epsilon=1e-12),
        ]

    np.testing.assert_allclose(run(build, *np.float16([0, 1000, 0])), [1000, 1000, 0], 1e-3)


def test_float64_is_updated_in_64_bits():
    def build(t, x):
        return updates.accumulate_(t, x, 0.1), updates.adam_updater(x, x, epsilon=0.1)

    np.testing.assert_allclose(
        run(build, *np.float64([1, 1e-10])), [1 + 1e-11, 1e-10 / 0.10001], 1e-14
    )


def test_repeated_float16_indices_add_up_in_float32():
    indices = np.int32([1, 0, 7] * 3000)
    t = run(updates.sparse_accumulate_, np.float16([0, 2, 5]), np.ones(9000, np.float16), indices)
    np.testing.assert_array_equal(t, [3000, 3002, 5])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("axis", "shape"), [(0, (3, 512)), (1, (512, 3))])
@pytest.mark.real_compiler
def test_sparse_accumulation_does_not_copy_its_target(dtype, axis, shape):
    def build():
        t, x = zeros(512, 512, dtype=dtype), zeros(*shape, dtype=dtype)
        updates.sparse_accumulate_(t, x, integers(3), axis)

    assert compiled(build).memory_analysis().temp_size_in_bytes < 512 * 512


def test_only_an_update_target_needs_ordering():
    ir = xljax.Ir()
    with ir.main_graph:
        t, x = xljax.variable(1.0), xljax.variable(2.0)
        updates.accumulate_(t, x)
        updates.accumulator_zero_(x)
    with xljax.Session(ir, "ipu_model") as session:
        session.run()
    assert [session.get_tensor_data(v) for v in (t, x)] == [3, 0]


def test_adam_var_update_takes_operands_from_any_ipu(ir):
    with xljax.ipu(1):
        norm = zeros() + 1
    t = zeros(2) + 1
    assert updates.adam_var_update(t, t, norm, norm, 0.1).ipu == 0
    with pytest.raises(ValueError, match="different IPUs"):
        updates.accumulate_(t, t, norm)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda t: updates.adamax_updater(t, t, weight_decay=0.1),
            ValueError,
            "Weight decay requires weight to not be None.",
        ),
        (
            lambda t: updates.adam_updater(t, t, time_step=t, weight_decay=t),
            ValueError,
            "Weight decay requires weight to not be None.",
        ),
        (
            lambda t: updates.lamb_updater(t, t, time_step=t, beta1=t),
            ValueError,
            "Bias correction requires both beta1 and beta2 to not be None.",
        ),
        (
            lambda t: updates.adamax_updater(t, t),
            ValueError,
            "AdaMax requires time_step to not be None.",
        ),
        (lambda t: updates.adam_updater(t, t, epsilon=None), TypeError, "`epsilon`"),
        (lambda t: updates.accumulate_moving_average_(t, t, None), TypeError, "`f`"),
        (lambda t: updates.accumulator_scale_(t, "0"), TypeError, "`f`"),
        (lambda t: updates.accumulate_mean_(t, t, None), TypeError, "`step`"),
        (lambda t: updates.accumulate_mean_(t, 1, 0), TypeError, "`X`"),
    ],
)
def test_bad_arguments_are_refused_and_add_nothing(ir, build, error, message):
    assert_refused(error, message, build, zeros())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: updates.accumulate_(zeros(2), zeros()), "not broadcast"),
        (
            lambda: updates.adam_updater(zeros(2), zeros(3)),
            "`acc_second_order` must have the shape",
        ),
        (lambda: updates.accumulator_scale_(zeros(2), zeros(2)), "`f` must be a scalar"),
        (lambda: updates.accumulate_mean_(zeros(2), zeros(2), zeros(2)), "`step` must be a scalar"),
        (lambda: updates.copy_var_update_(zeros(2), integers(2)), "shape and dtype of `t`"),
        (lambda: updates.sparse_accumulate_(zeros(2), zeros(2), integers(2), 1), "Axis 1"),
        (
            lambda: updates.sparse_accumulate_(zeros(3), zeros(3), integers(2)),
            "slices that `indices`",
        ),
        (lambda: updates.sparse_accumulate_(zeros(2), zeros(2), zeros(2)), "must be integers"),
        (lambda: updates.adam_var_update(*(zeros() for _ in range(4))), "learning_rate"),
    ],
)
def test_updates_that_do_not_fit_build_but_do_not_compile(build, message):
    assert_builds_but_does_not_compile(message, build)


def test_a_graph_with_an_update_cannot_be_differentiated(ir):
    graph = xljax.gir().create_graph(updates.accumulate_, zeros(2), zeros(2))
    with pytest.raises(ProgramError, match="modifying op"):
        xljax.transforms.autodiff(graph)
