"""All places that take host data take the same arrays, and none changes a value in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import need_torch, store, torch
from xljax import float8_143, fp8_utils, ops, trees
from xljax.errors import ProgramWarning
from xljax.ir.host.data import convert, to_numpy

VALUES = np.float32([[0.5, -2], [3, 0]])


def float_forms():
    yield from (jnp.asarray(VALUES), VALUES.astype(">f4"), np.asfortranarray(VALUES))
    yield from (VALUES.astype(np.longdouble), np.ma.masked_array(VALUES))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        yield from (VALUES.astype(name), jnp.asarray(VALUES, name))
        if torch is not None:
            yield torch.tensor(VALUES.T).to(getattr(torch, name)).T
    if torch is not None:
        parameter = torch.nn.Parameter(torch.tensor(VALUES))
        yield from (parameter, parameter.bfloat16(), parameter.to_sparse(), list(parameter))


def test_every_form_of_floats_is_taken_everywhere(ir):
    x, w = xljax.h2d_stream((2, 2), xljax.float32), xljax.variable(0 * VALUES)
    y = store(ops.host_load(x) + w)
    buffer = xljax.remote_buffer((2, 2), xljax.float32, 20)
    with xljax.Session(ir) as session:
        for index, form in enumerate(float_forms()):
            session.write_variable_data(w, form)
            assert session.run({x: form})[y].tolist() == (2 * VALUES).tolist()
            dtype = xljax.float32 if "bfloat16" in str(getattr(form, "dtype", "")) else None
            made = [make(form, dtype) for make in (xljax.variable, xljax.constant)]
            made.append((w + form).producer.operand(1))
            made.append(xljax.remote_variable(form, buffer, index))
            for array in (to_numpy(form, dtype), *(t.host_data for t in made)):
                np.testing.assert_array_equal(array, VALUES, strict=True)
            if getattr(form, "dtype", None) != np.longdouble:
                packed = fp8_utils.host_pow2scale_cast_to_fp8(form, float8_143)
                assert packed.view(float8_143.as_jax()).tolist() == VALUES.tolist()


def test_float8_of_the_same_encoding_keeps_its_bytes(ir):
    need_torch()
    own = torch.tensor(VALUES).to(torch.float8_e4m3fnuz)
    for form in (own, jnp.asarray(VALUES, jnp.float8_e4m3fnuz)):
        t = xljax.constant(form)
        assert (t.dtype, t.host_data.tobytes()) == (
            float8_143,
            own.view(torch.uint8).numpy().tobytes(),
        )
        wide = fp8_utils.host_pow2scale_cast_from_fp8(form, xljax.float32)
        assert wide.tolist() == VALUES.tolist()


def test_what_a_session_returns_can_be_written_and_fed(ir):
    ir.replication_factor = 4
    pairs = {"replica_grouping": ir.replica_grouping(stride=2), "retrieval_mode": "all_replicas"}
    model = trees.variables({"key": jax.random.key(7), "wide": np.int64([5])}, "m", downcast=False)
    model["small"] = xljax.variable(VALUES, float8_143)
    model["each"] = each = xljax.variable(VALUES, **pairs)
    x = xljax.h2d_stream((1,), xljax.int64)
    y = store(ops.host_load(x))
    with xljax.Session(ir, "ipu_model") as session:
        tensors = jax.tree.leaves(model)
        before = [session.get_tensor_data(t).tobytes() for t in tensors]
        session.write_variables_data(session.get_tensors_data(tensors))
        session.write_variables_data(
            dict(zip(tensors, jax.tree.leaves(trees.read(session, model))))
        )
        assert [session.get_tensor_data(t).tobytes() for t in tensors] == before
        assert session.run({x: jnp.full((4, 1), 9)})[y].tolist() == [[9]] * 4

        session.write_variable_data(each, 2 * session.get_tensor_data(each))
        assert each.host_data.tolist() == (2 * VALUES).tolist()
        with pytest.raises(ValueError, match="differs between replicas"):
            session.write_variable_data(each, np.repeat(VALUES, 2, axis=0))


def test_variables_can_be_swapped_through_their_views(ir):
    a, b = xljax.variable([1]), xljax.variable([2])
    store(a + b)
    session = xljax.Session(ir)
    session.write_variables_data({a: session.get_tensor_data(b), b: session.get_tensor_data(a)})
    assert (a.host_data, b.host_data) == (2, 1)


MISFITS = [
    (2**40 + 5, xljax.int32, "does not fit"),
    (np.int64(300), xljax.int8, "does not fit"),
    (-1, xljax.uint32, "does not fit"),
    (2**63, xljax.int64, "does not fit"),
    (2.7, xljax.int32, "loses its fraction"),
    (float("nan"), xljax.int32, "does not fit"),
    (float("inf"), xljax.uint8, "does not fit"),
    (70000, xljax.float16, "does not fit"),
    (-1e39, xljax.float32, "does not fit"),
    (1 + 2j, xljax.float32, "imaginary"),
]


@pytest.mark.parametrize(("value", "dtype", "message"), MISFITS, ids=str)
def test_a_value_that_does_not_fit_warns_or_is_refused(ir, value, dtype, message):
    w = xljax.variable(1, dtype, "w")
    store(w)
    with pytest.warns(ProgramWarning, match=message) as caught:
        xljax.variable(value, dtype)
        xljax.constant([value], dtype)
        to_numpy(value, dtype)
        ops.utils.ensure_tensor(value, w)
    assert [warning.filename for warning in caught] == [__file__] * 4
    with pytest.raises(ValueError, match=message):
        convert([0, value], dtype)
    with pytest.raises(ValueError, match=f"`w`.*{message}"):
        xljax.Session(ir).write_variable_data(w, value)
    assert w.host_data == 1


def test_overflow_warns_without_a_dtype_and_in_float8_unless_it_is_provided_for(ir):
    with pytest.warns(ProgramWarning, match="1e.300 does not fit in float32"):
        xljax.variable(np.float64([1, 1e300]))
    with pytest.warns(ProgramWarning, match="999.0 does not fit in float8_143"):
        xljax.variable(999.0, float8_143)
    assert xljax.variable(999.0, float8_143, nan_on_overflow=True).host_data.tobytes() == b"\x80"


def test_rounding_is_no_misfit():
    floats = [0.1, 1e-30, -np.inf, np.nan, 65519]
    np.testing.assert_array_equal(convert(floats, xljax.float16), np.float16(floats))
    assert convert([3.0, -0.0, 255 + 0j], xljax.uint8).tolist() == [3, 0, 255]
    assert convert(2**70 + 1, xljax.float32) == 2.0**70
    assert convert(to_numpy([3.0], float8_143), xljax.int8) == 3


def test_any_number_has_a_truth_value_but_only_0_and_1_fit_in_bool():
    assert to_numpy([0.5, 0, 2], xljax.bool).tolist() == [True, False, True]
    with pytest.raises(ValueError, match="2 does not fit in bool"):
        convert([1, 2], xljax.bool)


def test_data_without_values_is_refused():
    with pytest.raises(ValueError, match="masked"):
        to_numpy(np.ma.masked_array([1, 2], [False, True]))
    need_torch()
    with pytest.raises(ValueError, match="meta"):
        to_numpy(torch.ones(2, device="meta"))


def test_a_list_may_mix_numbers_with_tensors():
    need_torch()
    losses = [0.0, torch.tensor(1.0, requires_grad=True), torch.tensor(2.0).bfloat16()]
    assert to_numpy(losses).tolist() == [0, 1, 2]


def test_a_state_dict_becomes_variables_under_its_own_names(ir):
    need_torch()
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).bfloat16().state_dict(keep_vars=True)
    model = trees.variables(state, "m")
    store(model["0.bias"])
    assert [t.name for t in model.values()] == [f"m.{key}" for key in state]
    assert [t.host_data.tolist() for t in model.values()] == [t.tolist() for t in state.values()]
    session = xljax.Session(ir)
    session.write_variables_data({model[key]: value + 2 for key, value in state.items()})
    assert session.get_tensor_data(model["0.num_batches_tracked"]) == 2
    assert session.get_tensor_data(model["0.weight"]).tolist() == [3, 3]


def test_functions_and_custom_ops_take_the_same_arrays(ir):
    x, n = xljax.variable(VALUES), xljax.variable(1)
    graph = ir.create_graph(lambda x: x * x, x)
    square, add = xljax.to_jax(graph), xljax.custom_op(jnp.add)
    forms = [form for form in float_forms() if not isinstance(form, list)]
    for form in forms:
        assert square(form)[0].tolist() == (VALUES**2).tolist()
    xljax.testing.check_gradients(graph, forms[-1])
    sums = [store(add(x, form)) for form in (VALUES.astype(">f4"), forms[-2 if torch else 0])]
    with xljax.Session(ir) as session:
        assert [session.run()[y].tolist() for y in sums] == [(2 * VALUES).tolist()] * 2
    with pytest.raises(ValueError, match="`n`.*does not fit"):
        xljax.to_jax(ir.create_graph(lambda n: -n, n))(np.int64(2**40))
