import os
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import popxl  # noqa: F401, for `_pb_ir`
import xljax
from helpers import store
from programs import accumulator, run_python
from xljax import ops, tracing
from xljax.device import fingerprint as fingerprints
from xljax.device.backend import store as files
from xljax.device.fingerprint import fingerprint
from xljax.device.replicas import cpu_devices
from xljax.ir.settings import ExecutionContext, Placement
from xljax.ir.source import Source
from xljax.ops.bases import Unary
from xljax.tracing.usage import Probes

PROGRAM = """
    import sys
    import jax, numpy as np, popxl
    from programs import accumulator

    initial, theirs = float(sys.argv[1]), sys.argv[2]
    jax.config.update("jax_compilation_cache_dir", theirs)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.jit(lambda x: x + initial)(1.0)
    settings, events = dict(jax.config.values), []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    ir, w, x, y = accumulator([initial], replicas=3)
    ir.options.check_inplace_ambiguity = False
    with ir.main_graph, popxl.in_sequence():
        popxl.ops.collectives.replicated_all_reduce_(w)
    with popxl.Session(ir, "ipu_hw") as session:
        for _ in range(2):
            session.run({x: [1.0, 2.0, 3.0]})
    print(sum("cache_hits" in event for event in events), session.get_tensor_data(w).item())

    assert dict(jax.config.values) == settings
    jax.jit(lambda x: x * initial)(1.0)
"""


def test_a_later_process_skips_compiling_and_a_damaged_file_is_replaced(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"

    def hits(initial):
        process = run_python(PROGRAM, initial, theirs, POPXL_CACHE_DIR=str(ours))
        count, value = process.stdout.split()
        assert not process.stderr
        assert float(value) == 9 * initial + 24
        return int(count)

    assert hits(2) == 0
    (file,) = ours.iterdir()
    assert len(list(theirs.iterdir())) == 2
    assert hits(3) == 1
    file.write_bytes(file.read_bytes()[:100])
    assert hits(4) == 0
    assert file.stat().st_size > 100
    assert hits(5) == 1


def test_the_option_turns_the_cache_on_and_an_unusable_path_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    for name, enabled in [("off", False), ("on", True), ("file", True)]:
        ir, _, x, y = accumulator()
        ir.options.cache_executables, ir.options.cache_path = enabled, str(tmp_path / name)
        with xljax.Session(ir) as session:
            assert session.run({x: [1.0, 1.0]})[y].tolist() == [2, 3]
        assert ("cannot be used" in caplog.text) == (name == "file")
    assert [file.parent.name for file in tmp_path.glob("*/*")] == ["on"]


def test_the_environment_is_read_when_the_ir_is_made(monkeypatch):
    monkeypatch.delenv("POPXL_CACHE_DIR", raising=False)
    monkeypatch.setenv("POPART_CACHE_DIR", "second")
    before = xljax.Ir()
    monkeypatch.setenv("POPXL_CACHE_DIR", "first")
    assert (before.options.cache_executables, before.options.cache_path) == (True, "second")
    assert xljax.Ir().options.cache_path == "first"


def offset_program(path, *, scale=2.0, axis=0, dtype=xljax.float32, initial=1.0, name="table"):
    """Return a program that sums a scaled entry of a buffer, and can fail on the offset."""
    ir = xljax.Ir()
    ir.options.cache_executables, ir.options.cache_path = True, str(path)
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((2, 2), dtype, 2)
        w = xljax.variable(np.array([[initial, 2], [3, 4]]), dtype, name)
        ops.remote_store(buffer, 1, w * scale)
        offset = xljax.h2d_stream((), xljax.int32)
        y = store(ops.sum(ops.remote_load(buffer, ops.host_load(offset)), axis))
    return ir, offset, y


@pytest.fixture
def work(monkeypatch):
    """Run a program, and return its result and how often it was traced and compiled."""
    monkeypatch.setattr(tracing, "trace_phases", trace := mock.Mock(wraps=tracing.trace_phases))
    monkeypatch.setattr(files, "compile_afresh", xla := mock.Mock(wraps=files.compile_afresh))

    def run(ir, offset, y):
        trace.reset_mock(), xla.reset_mock()
        with xljax.Session(ir) as session:
            with pytest.raises(Exception, match=rf"offset 7 .*{Path(__file__).name}:\d+"):
                session.run({offset: 7})
            return session.run({offset: 1})[y].tolist(), trace.call_count, xla.call_count

    return run


def test_a_hit_skips_tracing_and_still_names_a_fault(tmp_path, work):
    assert work(*offset_program(tmp_path)) == ([8, 12], 1, 1)
    assert work(*offset_program(tmp_path, initial=5.0)) == ([16, 12], 0, 0)
    assert work(*offset_program(tmp_path, name="renamed")) == ([8, 12], 1, 0)
    assert work(*offset_program(tmp_path, name="renamed")) == ([8, 12], 0, 0)
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert work(*offset_program(tmp_path, name="renamed")) == ([8, 12], 1, 1)
    assert work(*offset_program(tmp_path, scale=3.0)) == ([12, 18], 1, 1)


def test_equal_modules_with_other_arguments_or_constants_are_kept_apart(tmp_path):
    for chosen, step in [(0, 1), (1, 1), (1, 2)]:
        ir = xljax.Ir()
        ir.options.cache_executables, ir.options.cache_path = True, str(tmp_path)
        with ir.main_graph:
            table = xljax.constant(step * np.arange(1000.0))  # a newer JAX makes it an argument
            y = store([xljax.variable(value) + table for value in (10.0, 20.0)][chosen])
        with xljax.Session(ir) as session:
            assert session.run()[y][1] == 10 * (chosen + 1) + step


def test_poparts_options_can_turn_the_cache_on(tmp_path, work):
    for traced in (1, 0):
        ir, offset, y = offset_program("unused")
        options = ir._pb_ir.getSessionOptions()
        options.enableEngineCaching, options.cachePath = True, str(tmp_path)
        assert work(ir, offset, y) == ([8, 12], traced, traced)


@pytest.mark.usefixtures("each_layout")
def test_a_hit_has_every_phase_and_its_watched_tensors(tmp_path, monkeypatch):
    for initial in (1.0, 5.0):
        ir = xljax.Ir(replication=2)
        ir.options.cache_executables, ir.options.cache_path = True, str(tmp_path)
        with ir.main_graph, xljax.in_sequence():
            _, shard = xljax.replica_sharded_variable(np.float32([initial, 2]))
            shard += 1.0
            whole = ops.collectives.replicated_all_gather(shard)
        with xljax.Session(ir, "ipu_model", watch=[whole]) as session:
            session.run()
        assert session.watched[whole].tolist() == [[initial + 1, 3]] * 2
        assert session.get_tensor_data(ir.main_graph.variables[0]).tolist() == [initial + 1, 3]
        monkeypatch.setattr(tracing, "trace_phases", None)


def test_each_kind_of_edit_changes_the_fingerprint():
    def key(edit=lambda ir: None, probes=lambda ir: Probes(), devices=1, **changes):
        ir, _, _ = offset_program("unused", **changes)
        edit(ir)
        return fingerprint(cpu_devices(2)[:devices], ir, probes(ir))

    def amend(**fields):
        return lambda ir: ir.main_graph.amend(ir.main_graph.ops[-2], **fields)

    def option(name, value):
        return lambda ir: setattr(ir.options, name, value)

    def swap_operands(ir):
        ir.main_graph.ops[0].inputs.reverse()

    keys = [
        key(),
        *(key(scale=scale) for scale in (0.0, -0.0, np.nan)),
        key(axis=1),
        key(dtype=xljax.float16),
        key(name="other"),
        key(swap_operands),
        key(amend(position=(0,))),
        key(amend(placement=Placement(1))),
        key(amend(source=Source(__file__, 1))),
        key(amend(phase=ExecutionContext.WeightsToHostFragment)),
        key(lambda ir: setattr(ir, "num_host_transfers", 2)),
        key(lambda ir: setattr(ir, "replication_factor", 2)),
        key(lambda ir: setattr(ir._buffers[1], "entries", 3)),
        key(option("replica_layout", "spread")),
        key(option("check_log2_scale", False)),
        key(probes=lambda ir: Probes(debug_nans=True)),
        key(probes=lambda ir: Probes(ir.main_graph.variables)),
        key(probes=lambda ir: Probes(compared=())),
        key(probes=lambda ir: Probes(compared=ir.main_graph.variables)),
        key(devices=2),
    ]
    for patch in [
        mock.patch.dict(os.environ, XLA_FLAGS="--xla_cpu_enable_fast_math"),
        mock.patch.object(jax, "__version__", "0"),
        mock.patch.object(jax.lib, "__version__", "0"),
        mock.patch("xljax.device.fingerprint._processor", lambda: ["other"]),
        mock.patch("xljax.device.fingerprint._source_of", lambda package: "other"),
        jax.default_prng_impl("rbg"),
    ]:
        with patch:
            keys.append(key())
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key(initial=9.0) == key(option("cache_path", "other")) == keys[0]


def test_code_that_changed_after_it_was_imported_has_no_fingerprint(monkeypatch):
    monkeypatch.setattr(fingerprints, "_IMPORTED_AT", 0)
    monkeypatch.setattr(fingerprints, "_source_of", fingerprints._source_of.__wrapped__)
    assert fingerprint(cpu_devices(1), xljax.Ir()) is None


@pytest.mark.parametrize("kind", ["operator", "custom op"])
def test_a_program_with_the_users_code_is_traced_again(tmp_path, kind):
    class Scale(Unary):
        def apply(self, x):
            return x * factor

    for factor in (2, 3):
        ir = xljax.Ir()
        ir.options.cache_executables, ir.options.cache_path = True, str(tmp_path)
        with ir.main_graph:
            scale = Scale() if kind == "operator" else xljax.custom_op(lambda x: Scale().apply(x))
            y = store(scale(xljax.variable(1.0)))
        with xljax.Session(ir) as session:
            assert session.run()[y] == factor
    assert len(list(tmp_path.iterdir())) == 2
