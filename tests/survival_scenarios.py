"""What `runtime/test_survival.py` does in another process."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import xljax
from helpers import run, store
from programs import accumulator, assert_same
from xljax import ops
from xljax.device.replicas import Replicas
from xljax.errors import DeviceError, ProgramError, RunError
from xljax.ir.options import MAX_REPLICAS

ALL = []
ONES = np.ones(2, np.float32)


def scenario(function):
    ALL.append(function)
    return function


def counters():
    """Add a plain, a remote and a sharded variable that each count the runs, and return them."""
    buffer = xljax.remote_buffer((2,), xljax.float32, 3)
    plain = xljax.variable(0 * ONES, retrieval_mode="all_replicas")
    remote = xljax.remote_variable(0 * ONES, buffer, 1, retrieval_mode="all_replicas")
    sharded, shard = xljax.replica_sharded_variable(0 * ONES)
    variables = [plain, remote, sharded]
    plain += 1
    shard += 1
    ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) + 1)
    return variables


def counts(session, variables):
    return {n for value in session.get_tensors_data(variables).values() for n in value.flat}


def fails_cleanly(build, good, bad_values, error, message):
    """Give `build` a bad value on the second replica, between good runs. Return the last result."""
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        variables = counters()
        x = xljax.h2d_stream((), xljax.int32)
        y = store(ops.collectives.replicated_all_reduce(build(ops.host_load(x))))
    with xljax.Session(ir, "ipu_model") as session:
        session.run({x: [good, good]})
        for bad in bad_values:
            with pytest.raises(error, match=message.format(bad) + ".*replica 1"):
                session.run({x: [good, bad]})
            assert counts(session, variables) == {1}
        result = session.run({x: [good, good]})[y]
    assert counts(session, variables) == {2}
    return result


@scenario
def a_store_out_of_range_overwrites_nothing():
    def build(offset):
        buffer = xljax.remote_buffer((), xljax.int32, 4)
        ops.remote_store(buffer, offset, xljax.constant(7))
        return sum((ops.remote_load(buffer, n) for n in (0, 2, 3)), ops.remote_load(buffer, 1))

    message = r"`remote_store` \(survival_scenarios.py:\d+\) got the offset {}"
    assert fails_cleanly(build, 1, [4, -1, 2**31 - 1], RunError, message).tolist() == [14, 14]


@scenario
def a_load_out_of_range_in_a_loop_raises():
    def build(offset):
        buffer = xljax.remote_buffer((), xljax.int32, 4)
        graph = xljax.gir().create_graph(lambda n: ops.remote_load(buffer, n) + n + 1, offset)
        return ops.repeat(graph, 3, offset)[0]

    assert fails_cleanly(build, 1, [2], RunError, "`remote_load`.*offset 4").tolist() == [8, 8]


@scenario
def too_many_uses_of_a_stream_raise():
    def build(flag):
        ir, extra = xljax.gir(), xljax.d2h_stream((), xljax.int32, "extra")
        again = ir.create_graph(lambda: ops.host_store(extra, xljax.constant(2)))
        ops.host_store(extra, flag)
        ops.conditional(ops.cast(flag, xljax.bool), again, ir.create_graph(lambda: None))
        return flag

    fails_cleanly(build, 0, [1], RunError, "`host_store`.*row 1.*`extra`.*num_host_transfers")
    ir, w, x, y = accumulator()
    with ir.main_graph:
        ops.host_load(x)
    mine = 9 * ONES
    with xljax.Session(ir) as session, pytest.raises(RunError, match="`host_load`.*`x`"):
        session.run_with_outputs({x: ONES}, {y: mine})
    assert (session.get_tensor_data(w).tolist(), mine.tolist()) == ([1, 2], [9, 9])


@scenario
def a_bad_log2_scale_raises():
    def build(scale):
        small = ops.pow2scale_cast_to_fp8(xljax.constant(1.0), scale, xljax.float8_143)
        return ops.pow2scale_cast_from_fp8(small, xljax.constant(0), xljax.float32)

    assert fails_cleanly(build, 2, [32, -33], DeviceError, "cast.*{}").tolist() == [8, 8]


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@scenario
def ctrl_c_at_any_line_of_a_run_or_transfer_leaves_whole_weights():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        variables = counters()
        x = xljax.h2d_stream((), xljax.int32)
        ops.remote_load(xljax.remote_buffer((), xljax.int32), ops.host_load(x))

    def interrupted_at(line, action):
        lines = iter(range(10**9))

        def trace(frame, event, _):
            if not frame.f_globals["__name__"].startswith(("xljax.device", "xljax.runtime")):
                return None
            if event == "line" and next(lines) == line:
                interrupt()
            return trace

        sys.settrace(trace)
        try:
            with contextlib.suppress(RunError):
                action()
        except KeyboardInterrupt as error:
            return error  # whose traceback keeps the frames alive, as in a notebook
        finally:
            sys.settrace(None)

    with xljax.Session(ir, "ipu_model") as session:
        for action, steps in [
            (lambda: session.run({x: [0, 0]}), {0, 1}),
            (lambda: session.run({x: [0, 5]}), {0}),
            (session.weights_to_host, {0}),
        ]:
            errors = []
            while not errors or errors[-1]:
                session.run({x: [0, 0]})
                (before,) = counts(session, variables)
                session.run({x: [0, 0]})
                errors.append(interrupted_at(len(errors), action))
                assert len({n for v in variables for n in v.host_data.flat}) == 1
                (after,) = counts(session, variables)
                assert after - before - 1 in steps
            assert len(errors) > 20
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@scenario
def ctrl_c_in_a_training_loop_keeps_whole_runs_inside_the_block_and_outside():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ir = xljax.Ir(replication=2)
    with ir.main_graph, xljax.in_sequence():
        variables = counters()
        t = xljax.variable(np.eye(64, dtype=np.float32))
        slow = ir.create_graph(lambda t: ops.collectives.replicated_all_reduce(t @ t, "mean"), t)
        store(ops.repeat(slow, 100, t)[0])
    session = xljax.Session(ir, "ipu_model")

    def train():
        session.run()
        threading.Timer(0.05, interrupt).start()
        while True:
            session.run()

    with session, pytest.raises(KeyboardInterrupt):
        train()
    (saved,) = counts(session, variables)
    assert saved >= 1
    with pytest.raises(KeyboardInterrupt), session:
        train()
    (later,) = counts(session, variables)
    assert later > saved
    with session:
        session.run()
    assert counts(session, variables) == {later + 1}


def all_reducing(replicas, runs):
    ir = xljax.Ir(replication=replicas)
    ir.options.replica_layout = "spread"
    with ir.main_graph:
        total = xljax.variable(0)
        ops.add_(total, ops.collectives.replicated_all_reduce(xljax.variable(1)))
    with xljax.Session(ir, "ipu_hw") as session:
        for _ in range(runs):
            session.run()
    assert session.get_tensor_data(total) == replicas * runs


@scenario
def many_replicas_on_busy_cores_finish_many_runs():
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(2)]
    try:
        all_reducing(64, 500)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@scenario
def the_largest_number_of_replicas_works():
    all_reducing(MAX_REPLICAS, 2)


@scenario
def threads_can_share_a_session():
    ir, w, x, _ = accumulator(replicas=2)
    with xljax.Session(ir, "ipu_model") as session, ThreadPoolExecutor(3) as pool:
        list(pool.map(session.run, [{x: [ONES, ONES]}] * 200))
    assert session.get_tensor_data(w).tolist() == [201, 202]


@scenario
def threads_can_build_and_run_programs_at_once():
    def train(number):
        ir = xljax.Ir(replication=2)
        ir.options.replica_layout = ["spread", "packed"][number % 2]
        with ir.main_graph, xljax.in_sequence(), xljax.name_scope(f"s{number}"), xljax.ipu(number):
            w = xljax.variable(0.0, name="w")
            for _ in range(10):
                together.wait()  # so that the threads' ops interleave
                ops.add_(w, ops.collectives.replicated_all_reduce(xljax.constant(number + 1.0)))
        assert {(op.scope, op.placement.ipu) for op in ir.main_graph.ops} == {
            ((f"s{number}",), number)
        }
        with xljax.Session(ir, "ipu_model") as session:
            together.wait()
            for _ in range(100):
                session.run()
        return session.get_tensor_data(w)

    together = threading.Barrier(4, timeout=300)
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(train, range(4))] == [2000, 4000, 6000, 8000]


@scenario
def the_users_jax_settings_change_nothing():
    for setting in [
        lambda: jax.set_mesh(jax.make_mesh((1,), ("theirs",))),
        lambda: jax.enable_x64(True),
        jax.disable_jit,
        lambda: jax.debug_nans(True),
        lambda: jax.debug_infs(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.default_device(jax.devices()[0]),
        jax.checking_leaks,
    ]:
        for replicas in (1, 2):
            with setting():
                ir, w, x, _ = accumulator([1.0, np.nan, np.inf], replicas)
                ir.options.check_inplace_ambiguity = False
                with ir.main_graph, xljax.in_sequence():
                    buffer = xljax.remote_buffer((3,), xljax.float32, 2)
                    ops.remote_store(buffer, xljax.variable(1), w)
                    y = store(ops.remote_load(buffer, 1) * np.ones((1, 3), np.float32))
                with xljax.Session(ir, "ipu_model") as session:
                    for _ in range(2):
                        result = session.run({x: np.ones((replicas, 3)).squeeze()})[y]
                expected = np.float32([3, np.nan, np.inf])
                assert_same(result.reshape(-1, 3)[-1], expected)
                assert_same(session.get_tensor_data(w), expected)


@scenario
def empty_tensors_work_everywhere():
    empty = np.zeros((0, 3), np.float32)
    for replicas in (1, 2):
        ir, w, x, y = accumulator(empty, replicas)
        with ir.main_graph, xljax.in_sequence():
            buffer = xljax.remote_buffer((0, 3), xljax.float32, 2)
            variables = [w, xljax.remote_variable(empty, buffer, 1)]
            if replicas > 1:
                variables.append(xljax.replica_sharded_variable(empty)[0])
            t = ops.collectives.replicated_all_reduce(ops.remote_load(buffer, xljax.variable(1)))
            (t,) = ops.repeat(ir.create_graph(lambda t: t + xljax.constant(empty), t), 2, t)
            ops.remote_store(buffer, 0, t)
            total = store(ops.sum(t) + 1)
        data = np.zeros((replicas,) * (replicas > 1) + (0, 3), np.float32)
        with xljax.Session(ir, "ipu_model") as session:
            session.write_variables_data(dict.fromkeys(variables, empty))
            results = session.run({x: data})
        assert_same(results[y], data)
        assert np.all(results[total] == 1)
        for value in session.get_tensors_data(variables).values():
            assert_same(value, empty)
    assert_same(run(lambda t: t, empty), empty)


def aligned_ones(size):
    """Return an array at an address from which XLA would use it without a copy."""
    spare = np.ones(size + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:size]


@scenario
def no_array_is_shared_between_the_caller_and_the_device_or_two_variables():
    data = aligned_ones(1024)
    ir = xljax.Ir()
    with ir.main_graph, xljax.in_sequence():
        a, b, last, also = variables = [xljax.variable(data) for _ in range(4)]
        x = xljax.h2d_stream(data.shape, xljax.float32)
        t = ops.host_load(x)
        ops.add_(a, t)
        ops.add_(b, t * 2)
        ops.var_updates.copy_var_update_(last, t)
        ops.var_updates.copy_var_update_(also, t)
        outputs = [store(t), store(t), store(a)]
    with xljax.Session(ir) as session:
        session.write_variables_data({a: data, b: data})
        kept = session.run({x: data})
        data[:] = 5
        kept[outputs[1]][:] = -1
        assert [v[0] for v in session.get_tensors_data(variables).values()] == [2, 3, 1, 1]
        session.run({x: data})
        session.run({x: data})
    assert [kept[s][0] for s in outputs] == [1, -1, 2]
    assert [v[0] for v in session.get_tensors_data(variables).values()] == [12, 23, 5, 5]
    assert np.all(data == 5)


@scenario
def a_session_frees_its_memory_when_it_is_detached_or_dropped():
    gc.disable()  # a cycle would hold the memory for an unknown time
    try:
        for detach in (True, False):
            ir, _, x, _ = accumulator()
            session = xljax.Session(ir).__enter__()
            session.run({x: ONES})
            (array,) = map(weakref.ref, session._engine._state.arrays.values())
            if detach:
                session.__exit__(None, None, None)
            else:
                del session
            assert array() is None
    finally:
        gc.enable()


@scenario
def an_absurd_size_is_refused_before_xla_sees_it():
    def outer_product():
        column = xljax.variable(np.ones((2**21, 1), np.float32))
        store(ops.sum(column @ column.T))

    huge = (2**40, 2**40)
    for build, figure in [
        (lambda: ops.remote_load(xljax.remote_buffer((2**20,), xljax.int8, 2**30), 0), "1,024.0"),
        (lambda: ops.host_load(xljax.h2d_stream(huge, xljax.int8)), "for streams"),
        (outer_product, "16.0 TiB for `"),
    ]:
        ir = xljax.Ir()
        with ir.main_graph:
            build()
        with mock.patch.object(Replicas, "compile") as xla, pytest.raises(ProgramError) as raised:
            xljax.Session(ir)
        assert figure in str(raised.value), raised.value
        assert not xla.called
