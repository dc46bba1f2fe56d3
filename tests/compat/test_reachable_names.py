"""The less common names of PopXL and PopART that programs use."""

import importlib
import logging

import numpy as np
import pytest

import popart
import popart._internal.ir as _ir
import popxl
import xljax


@pytest.mark.parametrize(
    ("module", "name", "home"),
    [
        ("utils", "host_pow2scale_cast_to_fp8", "popxl.fp8_utils"),
        ("utils", "host_pow2scale_cast_from_fp8", "popxl.fp8_utils"),
        ("ops.add", "Tensor", "xljax"),
        ("ops.call", "get_current_context", "popxl.context"),
        ("ops.cast", "check_in_graph", "popxl.ops.utils"),
        ("session", "to_numpy", "popxl.utils"),
        ("ops.init", "dtypes", "popxl"),
        ("transforms.autodiff", "CallSiteInfo", "xljax.ops"),
        ("ir", "_execution_context", "popxl.context"),
    ],
)
def test_a_name_is_found_in_modules_that_would_import_it(module, name, home):
    found = getattr(importlib.import_module(f"popxl.{module}"), name)
    assert found is getattr(importlib.import_module(home), name)


def test_a_name_that_no_module_has_is_missing():
    with pytest.raises(ImportError, match="'abacus' from 'popxl.utils'"):
        from popxl.utils import abacus  # noqa: F401
    assert not hasattr(popxl.utils, "__path__")


def test_the_lists_of_dtypes():
    def names(dtypes):
        return [dtype.name for dtype in dtypes]

    testing = importlib.import_module("popxl.testing")
    signed = ["int8", "int16", "int32", "int64"]
    unsigned = [f"u{name}" for name in signed]
    assert names(testing.get_all_int_dtypes()) == signed + unsigned
    assert names(testing.get_all_int_dtypes(include_signed=False)) == unsigned
    assert names(testing.get_all_int_dtypes(include_unsigned=False)) == signed
    exported = {value for value in vars(xljax).values() if isinstance(value, xljax.dtype)}
    assert set(testing.get_all_dtypes()) == exported - {xljax.bool}
    assert testing.check_gradients is xljax.testing.check_gradients


def test_poparts_enums_are_those_that_programs_get_elsewhere(ir):
    assert popart.DataType is _ir.DataType
    assert popart.CommGroupType is popxl.ops.collectives.CommGroupType
    assert ir._pb_ir.getSessionOptions().virtualGraphMode is popart.VirtualGraphMode.Manual


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32", "float64"])
def test_types_and_strides_are_numpys(dtype, ir):
    t = popxl.variable(array := np.zeros((2, 3, 4), dtype), downcast=False)
    assert (t._pb_tensor.info.data_type_lcase(), t.strides()) == (dtype, array.strides)


def test_variable_settings_list_the_groups():
    grouping = popxl.Ir(replication=8).replica_grouping(stride=2, group_size=2)
    settings = grouping._to_variable_settings("all_replicas")
    assert settings.groups(8) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    with pytest.raises(popart.popart_exception, match="no grouping of 4 replicas"):
        settings.groups(4)
    with pytest.raises(ValueError, match="not 'some'"):
        grouping._to_variable_settings("some")


def test_the_level_of_poparts_logger_decides_what_is_logged(ir, caplog):
    caplog.set_level(logging.DEBUG, "xljax")  # and restores it afterwards
    for level, records in ("OFF", 0), ("ERR", 0), ("TRACE", 1), ("info", 2):
        popart.getLogger().setLevel(level)
        ir._pb_ir.logIr()
        assert len(caplog.records) == records
    with pytest.raises(ValueError, match="not 'LOUD'"):
        popart.getLogger().setLevel("LOUD")
