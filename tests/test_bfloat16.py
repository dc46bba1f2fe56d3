"""bfloat16 beyond single ops, which are in the op table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import xljax
from helpers import floats, gradients, need_torch, run, store, torch
from xljax import bfloat16, fp8_utils, ops, trees
from xljax.errors import CheckpointError, ProgramError, ProgramWarning, RunError
from xljax.ops import collectives

pytestmark = pytest.mark.real_compiler


def narrow(values):
    return np.asarray(values, np.float32).astype(jnp.bfloat16)


VALUES = narrow([[1.5, -(2.0**100)], [2.0**-100, 3]])


def assert_same(actual, expected):
    assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())


def test_host_data_keeps_its_type_unless_another_is_named(ir):
    forms = [VALUES, jnp.asarray(VALUES), list(VALUES)]
    forms += [torch.tensor(VALUES.tolist()).bfloat16()] if torch else []
    for form in forms:
        for make in (xljax.variable, xljax.constant):
            assert_same(make(form).host_data, VALUES)
            assert_same(make(form, xljax.float32).host_data, np.float32(VALUES))
    assert xljax.variable([257, 259], bfloat16).host_data.tolist() == [256, 260]
    with pytest.warns(ProgramWarning, match="does not fit in bfloat16"):
        xljax.variable(3.4e38, bfloat16)
    with pytest.warns(ProgramWarning, match="does not fit in float16"):
        xljax.variable(VALUES, xljax.float16)


def test_data_without_a_named_dtype_still_mixes_with_float32():
    data, x = narrow(floats(2, 2)), floats(2, 2, seed=1)
    wide = np.float32(data)

    def build(t):
        w, ir = xljax.variable(data), xljax.gir()
        buffer = xljax.remote_buffer((2, 2), xljax.float32, 2)
        xljax.remote_variable(data, buffer)
        with xljax.in_sequence():
            ops.remote_store(buffer, 1, w)
            loaded = [ops.remote_load(buffer, entry) for entry in (0, 1)]
        ops.host_store(xljax.d2h_stream((2, 2), xljax.float32), w)
        results = [w + t, w @ t, t @ w, ops.add_(t * 1, w), ops.maximum(w, t), *loaded]
        for specs in ((t, t), (w, t)):
            results += ops.call(ir.create_graph(lambda a, b: a * b, *specs), w, t)
        results += ops.repeat(ir.create_graph(lambda a, b: a + b, t, t), 2, w, t)
        results += [
            ops.where(xljax.constant(True), w, t),
            ops.var_updates.copy_var_update_(t * 1, w),
        ]
        results += [ops.scatter(t, xljax.constant([[0, 0], [1, 1]]), w)]
        results += [ops.dynamic_update(t, xljax.constant([0]), w, [0], [2], True)]
        results += [xljax.custom_op(jax.lax.add)(w, t)]
        return [*results, *gradients(lambda a, b: a * b, (w, t), required=[1])[1]]

    expected = [wide + x, wide @ x, x @ wide, x + wide, np.maximum(wide, x), wide, wide]
    expected += [wide * x, wide * x, wide + x + x, *[wide] * 4, wide + x, wide]
    for actual, wanted in zip(run(build, x), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-6, 1e-6, strict=True)


def test_a_shard_of_such_data_mixes_too():
    with xljax.Ir(replication=2).main_graph:
        _, shard = xljax.replica_sharded_variable(VALUES)
        assert (shard.dtype, (shard * xljax.constant(2.0)).dtype) == (bfloat16, xljax.float32)


def test_rounding_float32_into_such_data_warns(ir):
    w, step = xljax.variable(narrow([1, 2]), name="w"), xljax.constant([0.5, 0.25], name="step")
    with pytest.warns(ProgramWarning, match="`step`.* is rounded to .*dtype=xljax.float32"):
        w += step
    with xljax.Session(ir) as session:
        session.run()
    assert_same(session.get_tensor_data(w), narrow([1.5, 2.25]))


def test_a_mix_that_no_cast_mends_is_refused_and_leaves_no_cast(ir):
    w, x = xljax.variable(narrow([1, 2])), xljax.variable([1.0, 2.0, 3.0])
    with pytest.raises(ProgramError, match="shapes"):
        w + x
    assert not ir.main_graph.ops


def test_such_data_is_passed_by_reference_carried_and_chosen_beside_float32(ir):
    def add(total: xljax.TensorByRef, x):
        total += x

    data, x = narrow([1, 256]), xljax.constant([0.5, 1.0])
    called, looped, w = (xljax.variable(data) for _ in range(3))
    adding, same = ir.create_graph(add, x, x), ir.create_graph(lambda a: a * 1, w)
    summing = ir.create_graph(ops.add, w, x)
    with pytest.warns(ProgramWarning, match="is rounded to .*dtype=xljax.float32"):
        ops.call(adding, called, x)
        ops.repeat(adding, 4, looped, x)  # which rounds only when the loop has ended
        results = [*ops.repeat(summing, 2, w, x * 2)]
    results += ops.repeat(ir.create_graph(lambda _, b: b, x, w), 2, x, w)
    for choice in (True, False):
        results += ops.conditional(xljax.constant(choice), same, summing, [w], [w, x])
    with xljax.Session(ir, watch=results) as session:
        session.run()
    assert_same(session.get_tensor_data(called), narrow([1.5, 257]))
    assert_same(session.get_tensor_data(looped), narrow([3, 260]))
    assert [session.watched[t].tolist() for t in results] == [
        [3, 260],
        [1, 256],
        [1, 256],
        [1.5, 257],
    ]


def test_such_data_is_modified_at_one_call_site(ir):
    w, x = xljax.variable(narrow([1, 2])), xljax.constant([0.5, 1.0])
    site = ops.call_with_info(ir.create_graph(ops.add_, x, x), w, x)
    with pytest.warns(ProgramWarning, match="is rounded to"):
        site.set_parent_input_modified(w)
    with xljax.Session(ir) as session:
        session.run()
    assert_same(session.get_tensor_data(w), narrow([1.5, 3]))


def test_such_data_is_trained_in_a_float32_pipeline(ir):
    w, spec = xljax.variable(narrow([8])), xljax.TensorSpec((1,), xljax.float32)
    first = xljax.transforms.Stage(ir.create_graph(ops.mul, w, w), narrow([[3], [1]]), w)
    last = xljax.transforms.Stage(ir.create_graph(lambda y, w: ops.sum(y + w), spec, spec), w)
    with xljax.in_sequence():
        _, grads = xljax.transforms.pipeline([first, last], 2, grads_required=[w])
        trees.Optimizer(optax.apply_if_finite(optax.sgd(1.0, 0.5), 1), w).update_(grads)
    with xljax.Session(ir, "ipu_model") as session:
        session.run()
    assert_same(session.get_tensor_data(w), narrow([8 - (2 + 1)]))


def test_a_named_bfloat16_is_as_strict_as_other_dtypes(ir):
    w, x = xljax.variable(VALUES, bfloat16), xljax.variable(floats(2, 2))
    with pytest.raises(ProgramError, match="never promoted"):
        w + x
    with pytest.raises(ValueError, match="needs the dtype of the stream"):
        ops.host_store(xljax.d2h_stream((2, 2), xljax.float32), w)
    assert (w @ x).dtype is bfloat16


def test_float8_converts_both_ways_on_the_host():
    packed = fp8_utils.host_pow2scale_cast_to_fp8(narrow([1.5, -3]), xljax.float8_143, 2)
    assert_same(fp8_utils.host_pow2scale_cast_from_fp8(packed, bfloat16, -2), narrow([1.5, -3]))


def test_each_result_is_rounded_before_the_next_op_widens_it():
    def build(a, b):
        sums = a + b, xljax.custom_op(jnp.add)(a, b)
        return [ops.cast(t, xljax.float32) for t in sums]

    arrays = narrow([256]), narrow([1])
    assert [y.item() for y in run(build, *arrays)] == [256, 256]
    graph = xljax.Ir().create_graph(build, *[xljax.TensorSpec((1,), bfloat16)] * 2)
    assert [y.item() for y in jax.jit(xljax.to_jax(graph))(*arrays)] == [256, 256]


def test_sums_accumulate_in_float32():
    results = run(lambda x: [ops.sum(x), x @ x, ops.cumsum(x)[-1]], narrow(np.ones(1000)))
    assert [y.item() for y in results] == [1000] * 3


def test_two_max_pools_compile_into_one_kernel():
    def build(image, row):
        pooled = ops.max_pool(image, (2, 2), (2, 2)), ops.max_pool(row, (3,), (3,))
        return ops.concat([t.flatten() for t in pooled])

    image, row = narrow(floats(1, 2, 4, 6)), narrow(floats(2, 1, 6))
    expected = image.reshape(2, 2, 2, 3, 2).max((2, 4)), row.reshape(4, 3).max(1)
    assert_same(run(build, image, row), np.concatenate(expected, axis=None))


def test_a_pipeline_adds_up_its_gradients_in_float32(ir):
    xs, spec = xljax.constant([[256], [1]], bfloat16), xljax.TensorSpec((1,), bfloat16)
    w = xljax.variable([1], bfloat16)
    first = xljax.transforms.Stage(ir.create_graph(ops.mul, spec, spec), xs, w)
    last = xljax.transforms.Stage(ir.create_graph(lambda y: ops.sum(y), spec))
    _, grads = xljax.transforms.pipeline([first, last], 2, grads_required=[w])
    with xljax.Session(ir, "ipu_model", watch=[grads[w]]) as session:
        session.run()
    assert_same(session.watched[grads[w]], np.float32([(256 + 1) / 2]))


def test_streams_buffers_and_recordings_carry_it(ir):
    ir.num_host_transfers = 2
    xs, ys = xljax.h2d_stream((2,), bfloat16), xljax.d2h_stream((2,), bfloat16)
    buffer = xljax.remote_buffer((2,), bfloat16, 3)
    held = xljax.remote_variable(narrow([7, 8]), buffer, 1)

    def delay():
        with xljax.in_sequence():
            ops.host_store(ys, ops.remote_load(buffer, 1))
            ops.remote_store(buffer, 1, ops.host_load(xs, "x"))

    ops.repeat(ir.create_graph(delay), 2)
    with xljax.Session(ir, watch=["x_hostload"], debug_nans=True) as session:
        assert_same(session.run({xs: VALUES})[ys], narrow([[7, 8], VALUES[0]]))
        assert_same(session.watched["x_hostload"], VALUES)
        assert_same(session.run({xs: np.float32(VALUES)})[ys], VALUES[::-1])
        with pytest.raises(RunError, match="float16, but must be bfloat16"):
            session.run({xs: np.ones((2, 2), np.float16)})
    assert_same(session.get_tensor_data(held), VALUES[1])


def test_collectives_round_once(each_layout):
    def build(x):
        _, shard = xljax.replica_sharded_variable(VALUES)
        total, part = collectives.replicated_all_reduce(x), collectives.replicated_reduce_scatter(x)
        return [total, part, collectives.replicated_all_gather(shard)]

    total, part, whole = run(build, narrow([[256] * 4, *[[1] * 4] * 3]), replicas=4)
    assert_same(total, narrow(np.full((4, 4), 259)))
    assert_same(part, narrow(np.full((4, 1), 259)))
    assert_same(whole, np.stack([VALUES] * 4))


def test_it_prints_as_numbers(capsys):
    run(lambda x: ops.print_tensor(x, "x", digits=2, float_format="fixed"), narrow([0.1, -3]))
    assert capsys.readouterr().out == "x: [0.10 -3.00]\n"


def test_reports_name_it(ir):
    xljax.variable(VALUES, name="w") * 2
    assert "w: bfloat16[2, 2]" in str(ir) and "mul(w, 2" in str(ir)


def test_gradients_are_checked_without_its_rounding():
    def forward(x, w):
        return ops.tanh(x @ w) * x + xljax.custom_op(jnp.sin)(x)

    graph = xljax.Ir().create_graph(forward, *[xljax.TensorSpec((2, 2), bfloat16)] * 2)
    xljax.testing.check_gradients(graph)


def trainer(data, transformation):
    with xljax.Ir().main_graph as graph:
        optimizer = trees.Optimizer(transformation, trees.variables({"w": data}, "m"))
        optimizer.update_({"w": xljax.constant(data)})
    return xljax.Session(graph.ir), optimizer


def test_an_optimizer_trains_it():
    session, optimizer = trainer(narrow([4, -8]), optax.sgd(0.25, momentum=0.5))
    with session:
        session.run()
        session.run()
    params, state = trees.read(session, (optimizer.params, optimizer.state))
    assert_same(params["w"], narrow([1.5, -3]))
    assert_same(state[0].trace["w"], narrow([6, -12]))


def test_state_that_was_saved_or_kept_as_float32_is_taken(tmp_path):
    old, saved = trainer(floats(3), optax.adam(0.1))
    new, optimizer = trainer(floats(3), optax.adam(0.1, mu_dtype=jnp.bfloat16))
    old.write_variable_data(saved.state[0].mu["w"], floats(3, seed=1))
    old.save(tmp_path / "old")
    new.load(tmp_path / "old")
    mu = optimizer.state[0].mu["w"]
    assert_same(new.get_tensor_data(mu), narrow(floats(3, seed=1)))
    new.write_variable_data(mu, floats(3, seed=2))
    assert_same(new.get_tensor_data(mu), narrow(floats(3, seed=2)))


def holding(data):
    with xljax.Ir().main_graph as graph:
        store(w := xljax.variable(data, name="w"))
    return xljax.Session(graph.ir), w


def test_checkpoints_hold_it_as_bf16(tmp_path):
    holding(VALUES)[0].save(path := tmp_path / "w.safetensors")
    for dtype in (jnp.bfloat16, np.float32):
        session, w = holding(np.zeros((2, 2), dtype))
        session.load(path)
        assert_same(session.get_tensor_data(w), VALUES.astype(dtype))
    with pytest.raises(CheckpointError, match="saved as bfloat16"):
        holding(np.zeros((2, 2), np.float16))[0].load(path)
    assert_same(safetensors.numpy.load_file(path)["w"], VALUES)
    need_torch()
    theirs = pytest.importorskip("safetensors.torch").load_file(path)["w"]
    assert (theirs.dtype, theirs.tolist()) == (torch.bfloat16, VALUES.tolist())
