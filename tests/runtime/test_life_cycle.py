"""Attaching and detaching, and where the variables' values are in between."""

import gc
import weakref
from unittest import mock

import chex
import jax
import numpy as np
import pytest

import xljax
from helpers import on_purpose, store
from programs import accumulator
from xljax import ops
from xljax.device import Device, Target
from xljax.ir.options import MAX_REPLICAS

ONES = np.ones(2, np.float32)


def spy(name):
    original = getattr(xljax.Session, name)
    return mock.patch.object(xljax.Session, name, autospec=True, side_effect=original)


def test_a_detached_session_refuses_all_that_needs_the_device():
    session = xljax.Session(accumulator().ir)
    assert not session.is_attached
    for name in ("run", "run_with_outputs", "weights_from_host", "weights_to_host"):
        with pytest.raises(ValueError, match="Must be attached to device"):
            getattr(session, name)()


def test_only_the_outermost_block_transfers_weights():
    ir, w, x, _ = accumulator()
    session = xljax.Session(ir)
    with spy("weights_from_host") as uploads, spy("weights_to_host") as downloads:
        with session as entered:
            with session:
                session.run({x: ONES})
            assert entered is session
            assert session.is_attached
            assert (uploads.call_count, downloads.call_count) == (1, 0)
        assert (uploads.call_count, downloads.call_count) == (1, 1)
    assert not session.is_attached
    assert session.get_tensor_data(w).tolist() == [2, 3]


def test_entering_again_restarts_from_the_host_copies():
    ir, w, x, y = accumulator()
    session = xljax.Session(ir, weights_to_host_on_exit=False)
    for _ in range(2):
        with session:
            assert session.run({x: ONES})[y].tolist() == [2, 3]
        assert session.get_tensor_data(w).tolist() == [1, 2]


def test_an_exception_skips_the_download_and_detaches():
    ir, w, x, _ = accumulator()
    session = xljax.Session(ir)
    with pytest.raises(KeyError), session:
        session.run({x: ONES})
        raise KeyError
    assert not session.is_attached
    assert session.get_tensor_data(w).tolist() == [1, 2]


@pytest.mark.parametrize("transfer", ["weights_from_host", "weights_to_host"])
def test_a_failed_transfer_detaches(transfer):
    session = xljax.Session(accumulator().ir)
    failing = mock.patch.object(session, transfer, side_effect=OSError)
    with failing, pytest.raises(OSError), session:
        pass
    assert not session.is_attached


def test_an_attached_device_needs_no_block_and_stays_attached():
    ir, _, x, y = accumulator()
    device = Device(Target())
    device.attach()
    with spy("weights_from_host") as uploads:
        session = xljax.Session(ir, device)
        session.run({x: ONES})
        with session:
            assert session.run({x: ONES})[y].tolist() == [3, 4]
    assert uploads.call_count == 1
    assert session.is_attached
    device.detach()
    assert not session.is_attached
    device.attach()
    assert session.run({x: ONES})[y].tolist() == [2, 3]


def test_sessions_on_one_ir_have_states_of_their_own():
    ir, w, x, y = accumulator()
    with xljax.Session(ir, "ipu_hw") as first, xljax.Session(ir, "ipu_hw") as second:
        first.run({x: ONES})
        second.run({x: 10 * ONES})
        assert first.get_tensor_data(w).tolist() == [2, 3]
        assert second.get_tensor_data(w).tolist() == [11, 12]
        first.write_variable_data(w, 0 * ONES)
        assert second.get_tensor_data(w).tolist() == [11, 12]
        assert first.run({x: ONES})[y].tolist() == [1, 1]
    assert first.get_tensor_data(w).tolist() == [1, 1]


def test_runs_writes_and_reentry_neither_trace_nor_compile():
    ir, w, x, y = accumulator(replicas=2)
    add, events = type(ir.main_graph.ops[2].operator), []
    chex.clear_trace_counter()

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with mock.patch.object(add, "apply", chex.assert_max_traces(add.apply, n=1)):
            session = xljax.Session(ir, "ipu_model")
            assert sum("backend_compile" in event for event in events) == 1
            events.clear()
            for form in (np.ones((2, 2), np.float32), np.ones((2, 2)).T, [[1.0, 1.0]] * 2):
                with session:
                    session.run({x: form})
                    session.write_variable_data(w, session.get_tensor_data(w) * 2)
                    result = session.run({x: form})[y]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert events == []
    assert result.tolist() == [[29, 37]] * 2


def test_phases_run_on_upload_and_download_and_not_in_runs(ir):
    uploads, runs, downloads = (xljax.variable(0) for _ in range(3))
    with xljax.execution_context(xljax.ExecutionContext.WeightsFromHostFragment):
        kept = ops.add_(uploads, xljax.constant(1)) * 10
    ops.add_(runs, kept)
    with xljax.execution_context(xljax.ExecutionContext.WeightsToHostFragment):
        ops.add_(downloads, xljax.constant(1))
    with xljax.Session(ir) as session:
        session.run()
        session.run()
    values = session.get_tensors_data([uploads, runs, downloads]).values()
    assert list(values) == [1, 20, 1]


@on_purpose
def test_the_ir_is_frozen_and_later_ops_do_not_run():
    ir, w, x, y = accumulator()
    session = xljax.Session(ir)
    with pytest.raises(RuntimeError, match="already prepared"):
        ir.replication_factor = 2
    with ir.main_graph:
        store(ops.add_(w, w))
    with session:
        assert {s: a.tolist() for s, a in session.run({x: ONES}).items()} == {y: [2, 3]}


def test_a_program_without_ops_is_refused(ir):
    xljax.variable(1.0)
    with pytest.raises(RuntimeError, match="has no graphs"):
        xljax.Session(ir)


def test_too_many_replicas_are_refused_at_once():
    with pytest.raises(ValueError, match=f"{MAX_REPLICAS} replicas, not {MAX_REPLICAS + 1}"):
        xljax.Ir(replication=MAX_REPLICAS + 1)
    ir = accumulator(replicas=2).ir
    ir.options.replica_count = 10**9
    for device in ("ipu_model", Device(Target())):
        with pytest.raises(ValueError, match=f"{MAX_REPLICAS} replicas"):
            xljax.Session(ir, device)


@pytest.mark.usefixtures("each_layout")
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_program_that_has_run_is_freed_with_its_last_reference(replicas):
    def run_once():
        ir = xljax.Ir(replicas)
        with ir.main_graph:
            x = xljax.variable(1.0)
            double = ir.create_graph(lambda x: x + x, x)
            (y,) = ops.repeat(double, 2, x)
            store(*ops.conditional(xljax.constant(True), double, double, [y], [x]))
        with xljax.Session(ir, "ipu_model") as session:
            session.run()
        return weakref.ref(ir)

    reference = run_once()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("layout", ["packed", "spread"])
def test_a_program_that_is_dropped_is_freed_with_its_weights(layout):
    def train():
        ir = xljax.Ir(replication=2)
        ir.options.replica_layout = layout
        with ir.main_graph, xljax.in_sequence():
            w, (_, shard) = xljax.variable(ONES), xljax.replica_sharded_variable(ONES)
            buffer = xljax.remote_buffer((2,), xljax.float32)

            def step(w: xljax.TensorByRef, shard):
                total = ops.collectives.replicated_all_reduce(w.copy_to_ipu(1, 0)).copy_to_ipu(0)
                w += xljax.custom_op(lambda x: 2 * x)(total)
                ops.remote_store(buffer, 0, ops.collectives.replicated_all_gather(shard))

            ops.repeat(ir.create_graph(step, w, shard), 2, w, shard)
            negate = ir.create_graph(ops.negate, w)
            store(ops.conditional(xljax.constant(True), negate, negate, [w], [w])[0])
        with xljax.Session(ir, "ipu_model", watch=[w], debug_nans=True) as session:
            session.run()
        return weakref.ref(ir)

    program = train()
    for _ in range(3):  # as JAX's caches let go of one jaxpr, that frees the next
        gc.collect()
    assert program() is None
