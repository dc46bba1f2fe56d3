import numpy as np
import pytest

import xljax
from helpers import need_torch, torch
from xljax import float8_143, float8_152, fp8_utils
from xljax.ir.host.data import to_numpy

to_fp8, from_fp8 = fp8_utils.host_pow2scale_cast_to_fp8, fp8_utils.host_pow2scale_cast_from_fp8


@pytest.mark.parametrize("kind", ["int", "uint", "float"])
def test_64_bits_are_kept_only_on_request(kind):
    wide = np.ones(2, f"{kind}64")
    assert to_numpy(wide).dtype == f"{kind}32"
    assert to_numpy(wide, downcast=False).dtype == wide.dtype
    assert to_numpy([1], xljax.dtype.as_dtype(wide)).dtype == wide.dtype


def test_downcasting_refuses_integers_that_it_would_change():
    with pytest.raises(ValueError, match="does not fit"):
        to_numpy([2**31])


def test_memory_is_shared_only_on_request_and_in_c_order():
    array = np.ones((2, 3), np.float32)
    assert np.shares_memory(to_numpy(array, copy=False), array)
    assert not np.shares_memory(to_numpy(array), array)
    assert to_numpy(array.T, copy=False).flags.c_contiguous
    assert to_numpy(1.5).shape == ()


def test_torch_tensors_are_host_data():
    need_torch()
    t = torch.tensor([0.75], requires_grad=True)
    assert np.shares_memory(to_numpy(t, copy=False), t.detach().numpy())
    assert to_fp8(t, float8_143).view(np.uint8) == 60
    assert fp8_utils.host_fp8_mse_scale_pb(t, float8_143) == fp8_utils.host_fp8_mse_scale([0.75])[1]


def test_a_memmap_is_used_as_it_is_or_refused(tmp_path):
    mapped = np.memmap(tmp_path / "narrow", np.float32, "w+", shape=(2, 2))
    assert to_numpy(mapped, copy=False) is mapped
    wide = np.memmap(tmp_path / "wide", np.int64, "w+", shape=2)
    for arguments in [(mapped, xljax.float16), (mapped.T,), (wide,)]:
        with pytest.raises(ValueError, match="memmap"):
            to_numpy(*arguments)


def test_to_numpy_packs_floats_and_passes_float8_through():
    packed = to_numpy([0.75, 999], float8_143, log2_scale=-2, nan_on_overflow=False)
    assert to_numpy(packed, float8_143).view(np.uint8).tolist() == [44, 127]
    for data, dtype in [([1], float8_143), (packed, float8_152), (packed, xljax.float32)]:
        with pytest.raises(TypeError):
            to_numpy(data, dtype)
    with pytest.raises(RuntimeError, match="log2_scale"):
        to_numpy([1.0], log2_scale=0)


@pytest.mark.parametrize(
    ("value", "dtype", "options", "byte"),
    [
        (0.75, float8_143, {}, 60),
        (0.75, float8_143, {"log2_scale": 1}, 68),
        (0.25, float8_152, {"log2_scale": -3}, 44),
        (250.0, float8_143, {}, 0x80),
        (250.0, float8_143, {"nan_on_overflow": False}, 0x7F),
        (-1e308, float8_152, {"nan_on_overflow": False, "log2_scale": 31}, 0xFF),
        (np.inf, float8_143, {"nan_on_overflow": False}, 0x80),
        (-1e-9, float8_143, {}, 0),
        (1 + 2**-4, float8_143, {}, 64),
        (1 + 3 * 2**-4, float8_143, {}, 66),
        (1 + 2**-4 + 2**-40, float8_143, {}, 65),
    ],
)
def test_floats_round_to_the_nearest_float8(value, dtype, options, byte):
    packed = to_fp8(value, dtype, **options)
    assert (packed.dtype, packed.shape, packed.view(np.uint8)) == (dtype.as_numpy(), (), byte)


@pytest.mark.parametrize(("dtype", "bits", "bias"), [(float8_143, 3, 8), (float8_152, 2, 16)])
def test_every_byte_has_its_value_and_comes_back(dtype, bits, bias):
    codes = np.arange(256)
    exponent, fraction = (codes & 127) >> bits, codes % 2**bits / 2**bits
    expected = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    expected[128:] *= -1
    expected[128] = np.nan
    values = from_fp8(codes.astype(np.uint8).view(dtype.as_numpy()), xljax.float32, 5)
    np.testing.assert_array_equal(values, np.float32(expected * 32), strict=True)
    np.testing.assert_array_equal(to_fp8(values, dtype, -5).view(np.uint8), codes)


@pytest.mark.parametrize(
    ("data", "dtype", "cost", "scale"),
    [
        ([1.0], None, 4.0**-20, -2),
        (np.float16([1, 0]), float8_152, 4.0**-8 / 2, -1),
        (np.float16([1, 0]), "float8_152", 4.0**-8 / 2, -1),
        (np.float32([0.00098, 240]), float8_143, (4.0**-10 + 4.0**7) / 4.0**20 / 2, 0),
        (np.float32([2**-20, 2**10]), float8_143, (4.0**-20 + 4.0**-10) / 2, -12),
        (np.float32([0]), float8_143, 0, 0),
    ],
)
def test_the_scale_search_takes_the_middle_of_the_cheapest(data, dtype, cost, scale):
    assert fp8_utils.host_fp8_mse_scale(data, dtype) == (cost, scale)
    assert fp8_utils.host_fp8_mse_scale_pb(data, dtype) == scale


@pytest.mark.parametrize(
    ("function", "data", "dtype"),
    [
        (to_fp8, np.int32([1]), float8_143),
        (to_fp8, [1.0], xljax.float16),
        (to_fp8, [1.0], None),
        (from_fp8, np.uint8([1]), xljax.float32),
        (from_fp8, to_fp8([1.0], float8_143), xljax.int32),
        (fp8_utils.host_fp8_mse_scale, np.float64([1]), float8_143),
        (fp8_utils.host_fp8_mse_scale_pb, np.float32([1]), xljax.float16),
    ],
)
def test_the_float8_utilities_refuse_other_types(function, data, dtype):
    with pytest.raises(RuntimeError, match="must be float"):
        function(data, dtype)


def test_a_scale_out_of_range_is_refused():
    with pytest.raises(ValueError, match="-32, 32"):
        to_fp8([1.0], float8_143, 32)
    with pytest.raises(ValueError, match="-32, 32"):
        from_fp8(to_fp8([1.0], float8_143), xljax.float32, -33)


def test_a_scale_is_an_integer():
    with pytest.raises(TypeError, match="`log2_scale` .* must be an integer, but is 1.5"):
        to_fp8([1.0], float8_143, log2_scale=1.5)


@pytest.mark.parametrize("scale", [np.int8(1), np.array(1), np.array([1])])
def test_a_scale_may_be_an_array_of_one_integer(scale):
    assert from_fp8(to_fp8([1.0], float8_143, scale), xljax.float32, scale).tolist() == [4]
