"""PopART's names for the patterns."""

import re
from pathlib import Path

import numpy as np
import pytest

import popart
import popart._internal.ir as _ir
import popxl
from helpers import floats, op_names, store
from popart import Patterns, PatternsLevel
from xljax import ops, transforms

NAMES = Patterns.getAllPreAliasPatternNames()
X, W = floats(1, 2, 3), floats(1, 2, 3, seed=1)


def enabled(patterns):
    return [name for name in NAMES if patterns.isPatternEnabled(name)]


def test_the_levels_hold_none_the_mandatory_most_and_all_of_the_55_patterns():
    assert [len(enabled(Patterns(level))) for level in PatternsLevel] == [0, 31, 50, 55]
    assert enabled(Patterns(PatternsLevel.Minimal)) == list(filter(Patterns.isMandatory, NAMES))
    in_place = [Patterns(level).isPatternEnabled("InPlace") for level in PatternsLevel]
    assert in_place == [False, False, True, True]
    assert not Patterns(PatternsLevel.All).isPatternEnabled("UpdateInplacePrioritiesForIpu")
    assert Patterns() == Patterns(PatternsLevel.Default)
    assert Patterns is _ir.patterns.Patterns


def test_each_pattern_can_be_enabled_alone_and_disabled_unless_it_is_mandatory():
    for name in NAMES:
        patterns = Patterns(PatternsLevel.NoPatterns)
        assert patterns.enablePattern(name, True) is patterns
        assert enabled(patterns) == enabled(Patterns([name])) == [name]
        if Patterns.isMandatory(name):
            with pytest.raises(popart.popart_exception, match=f"'{name}' is mandatory and cannot"):
                patterns.enableRuntimeAsserts(False).enablePattern(name, False)
        else:
            assert enabled(patterns.enablePattern(name, False)) == []


def test_an_unknown_name_is_an_error_but_not_mandatory():
    assert not Patterns.isMandatory("X")
    for use in (
        lambda: Patterns(["X"]),
        lambda: Patterns().isPatternEnabled("X"),
        lambda: Patterns().enablePattern("X", False),
    ):
        with pytest.raises(popart.popart_exception, match="Unknown pattern X"):
            use()


def test_runtime_asserts_demand_the_mandatory_patterns_of_the_stored_copy():
    ir, patterns = _ir.Ir(), Patterns(["PostNRepl"])
    ir.setPatterns(patterns)
    patterns.enableRuntimeAsserts(False)
    with pytest.raises(popart.popart_exception, match="'ConvFlipWeightsGradOp' must be enabled"):
        ir.applyPreAliasPatterns(ir.getMainGraph())
    ir.setPatterns(patterns)
    ir.applyPreAliasPatterns(ir.getMainGraph())
    with pytest.raises(popart.popart_exception, match="another Ir"):
        ir.applyInplacePattern(_ir.Ir().getMainGraph())


@pytest.mark.parametrize("level", PatternsLevel)
def test_every_level_accepts_unfinished_graphs_which_run_once_they_are_finished(level):
    ir, info = _ir.Ir(), _ir.TensorInfo(_ir.DataType.FLOAT, [1, 2, 3])
    ir.createGraph(_ir.GraphId("second")), ir.createGraph("first")
    assert [graph.id.str() for graph in ir.getAllGraphs()] == ["", "first", "second"]
    ir.setPatterns(Patterns(level).enableRuntimeAsserts(level is not PatternsLevel.NoPatterns))
    for graph in ir.getAllGraphs():
        graph.addActGrad("x")
        graph.getTensor("x").info = info
        graph.addVarInit("w", info, W)
        opid = _ir.OperatorIdentifier("ai.onnx", "AddOp", 1, _ir.NumInputs(2, 2), 1)
        graph.createConnectedOp_AddOp({0: "x", 1: "w"}, {0: "y"}, opid, _ir.Settings(graph, "add"))
        ir.applyPreAliasPatterns(graph)
        ir.applyInplacePattern(graph)
        assert [op.opType() for op in graph.getOps()] == ["AddOp"]

    main = ir.getMainGraph()
    main.addConstInit("data", info, X)
    main.createConnectedOp_IdentityOp({0: "data"}, {0: "x"}, settings=_ir.Settings(main, "fill"))
    with popxl.Graph._from_pb(main):
        stream = store(popxl.Tensor._from_pb_tensor(main.getTensor("y")))
    with popxl.Session(popxl.Ir._from_pb(ir)) as session:
        np.testing.assert_array_equal(session.run()[stream], X + W)


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (PatternsLevel.NoPatterns, "mul identity relu"),
        (PatternsLevel.Minimal, "mul identity relu"),
        (PatternsLevel.Default, "mul relu_"),
        (PatternsLevel.All, "mul relu_"),
    ],
)
def test_each_level_rewrites_a_program_as_far_as_it_should(ir, level, expected):
    stream = store(ops.relu(ops.identity(popxl.variable(X) * (popxl.constant(1.0) + 2))))
    ir._pb_ir.setPatterns(Patterns(level).enableRuntimeAsserts(False))
    ir._pb_ir.applyPreAliasPatterns(ir.main_graph._pb_graph)
    ir._pb_ir.applyInplacePattern(ir.main_graph._pb_graph)
    assert op_names(ir.main_graph) == [*expected.split(), "host_store"]
    with popxl.Session(ir) as session:
        np.testing.assert_array_equal(session.run()[stream], np.maximum(3 * X, 0))


def test_the_manual_lists_each_pattern_with_its_level_and_its_rewrite():
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "reference" / "popart.md").read_text(encoding="utf-8")
    own = (docs / "patterns.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([A-Z]\w+)` \| (\w+) \| (?:`(\w+)`|none: .+) \|$", page, re.M)

    def row(name):
        level = next(level for level in PatternsLevel if Patterns(level).isPatternEnabled(name))
        return (
            name,
            level.name,
            "".join(Patterns([name]).enableRuntimeAsserts(False).rewrites()[1:]),
        )

    assert rows == [row(name) for name in NAMES]
    assert re.findall(r"^\| `([a-z_]+)` \|", own, re.M) == transforms.pattern_names()
    assert Patterns(PatternsLevel.All).rewrites() == transforms.pattern_names()
    assert Patterns(PatternsLevel.Minimal).rewrites() == transforms.pattern_names("minimal")
