import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import xljax
from helpers import need_torch, torch
from xljax import dtype, dtypes

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
FLOAT8 = ["float8_143", "float8_152"]
COMPLEX = ["complex64", "complex128"]
NAMES = ["bool", *INTEGERS, "bfloat16", *FLOATS, *FLOAT8, *COMPLEX]


@pytest.mark.parametrize("name", NAMES)
def test_each_dtype_is_a_singleton_that_knows_its_kind(name):
    own = getattr(xljax, name)
    for found in (
        dtype.from_name(name),
        *map(dtype.as_dtype, (name, own, own.as_numpy(), np.zeros(1, own.as_numpy()))),
        copy.deepcopy(own),
        pickle.loads(pickle.dumps(own)),
    ):
        assert found is own
    assert repr(own) == f"popxl.dtypes.{name}"
    assert own.is_int == (name in INTEGERS)
    assert own.is_floating_point == (name in ("bfloat16", *FLOATS, *FLOAT8))
    assert own.is_float8 == (name in FLOAT8)
    assert own.is_complex == (name in COMPLEX)
    assert own.is_signed == (name != "bool" and name[0] != "u")


def test_python_and_jax_types_and_aliases_are_understood():
    given = [float, "float", int, bool, np.half, ">i2", jnp.uint8, np.float64(1)]
    names = ["float32", "float64", "int64", "bool", "float16", "int16", "uint8", "float64"]
    assert [dtype.as_dtype(each).name for each in given] == names
    assert [each.name for each in (xljax.half, xljax.float, xljax.double)] == FLOATS


@pytest.mark.parametrize("given", [None, str, "text", 3, object(), np.array(["a"])])
def test_anything_else_is_no_dtype(given):
    with pytest.raises(ValueError, match="no dtype"):
        dtype.as_dtype(given)


def test_from_name_takes_no_aliases():
    with pytest.raises(ValueError, match="float16"):
        dtype.from_name("half")


def test_a_dtype_cannot_be_constructed():
    with pytest.raises(TypeError):
        dtype()


def test_float8_is_one_named_byte_on_the_host():
    assert xljax.float8_143.as_numpy() == dtypes.np_dtype_float8_143 == [("float8_143", "u1")]
    assert xljax.float8_152.as_numpy() == dtypes.np_dtype_float8_152 == [("float8_152", "u1")]


@pytest.mark.parametrize("name", NAMES)
def test_torch_types_convert_both_ways_where_they_exist(name):
    need_torch()
    own = dtype.from_name(name)
    if name in (*FLOAT8, "uint16", "uint32", "uint64"):
        with pytest.raises(TypeError):
            own.as_torch()
    else:
        assert own.as_torch() is getattr(torch, name)
        assert dtype.as_dtype(torch.zeros(1, dtype=own.as_torch())) is own


def test_a_python_truth_value_is_of_type_bool():
    assert xljax.dtype.as_dtype(True) is xljax.dtype.as_dtype(False) is xljax.bool
