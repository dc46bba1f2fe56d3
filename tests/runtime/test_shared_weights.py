"""Threads and sessions that share the host's copies never lose each other's work."""

import threading
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import xljax
from helpers import store
from programs import accumulator
from xljax import ops
from xljax.errors import RunError
from xljax.ops.var_updates import copy_var_update_

ONES = np.ones(2, np.float32)
UPLOAD = xljax.ExecutionContext.WeightsFromHostFragment
DOWNLOAD = xljax.ExecutionContext.WeightsToHostFragment


def test_a_reader_in_the_middle_of_a_write_does_not_undo_it():
    ir, w, x, y = accumulator()
    with xljax.Session(ir) as session:
        reader, upload = threading.Thread(target=session.weights_to_host), session.weights_from_host

        def upload_late():
            reader.start()
            reader.join(0.1)
            upload()

        with mock.patch.object(session, "weights_from_host", upload_late):
            session.write_variable_data(w, 10 * ONES)
        reader.join()
        assert session.run({x: ONES})[y].tolist() == [11, 11]


def test_a_thread_that_enters_while_another_leaves_goes_on_from_its_weights():
    ir, w, x, _ = accumulator()
    session = xljax.Session(ir)

    def train():
        with session:
            session.run({x: ONES})

    other, download = threading.Thread(target=train), session.weights_to_host

    def download_and_dawdle():
        download()
        if other.ident is None:
            other.start()
            other.join(0.1)

    with mock.patch.object(session, "weights_to_host", download_and_dawdle):
        train()
        other.join()
    assert session.get_tensor_data(w).tolist() == [3, 4]


def test_a_session_that_never_ran_keeps_its_own_values_off_anothers_results(tmp_path):
    ir, w, x, _ = accumulator()
    with xljax.Session(ir) as idle:
        with xljax.Session(ir) as training:
            training.run({x: ONES})
        assert idle.get_tensor_data(w).tolist() == [1, 2]
        idle.save(tmp_path / "idle")
    assert safetensors.numpy.load_file(tmp_path / "idle")["w"].tolist() == [1, 2]
    assert training.get_tensor_data(w).tolist() == [2, 3]


def test_a_sessions_own_value_of_a_split_variable_is_saved_in_the_right_order(tmp_path):
    ir, whole = xljax.Ir(replication=2), np.arange(6, dtype=np.float32).reshape(3, 2)
    with ir.main_graph:
        each = ir.replica_grouping(group_size=1)
        store(w := xljax.variable(whole, name="w", replica_grouping=each, split_axis=1))
    with xljax.Session(ir, "ipu_model") as idle:
        xljax.Session(ir, "ipu_model").write_variable_data(w, whole * 0)
        idle.save(tmp_path / "idle")
    assert safetensors.numpy.load_file(tmp_path / "idle")["w"].tolist() == whole.tolist()


def test_a_session_that_only_reads_a_variable_does_not_overwrite_it(ir):
    store(w := xljax.variable(1.0))
    evaluation = xljax.Session(ir).__enter__()
    xljax.Session(ir).write_variable_data(w, 5.0)
    evaluation.run()
    evaluation.__exit__(None, None, None)
    assert evaluation.get_tensor_data(w) == 5


def test_a_write_renews_only_what_the_upload_derives_from_that_variable(ir):
    with xljax.in_sequence():
        rate, other, uploads, downloads, mirror = (xljax.variable(1.0) for _ in range(5))
        with xljax.execution_context(UPLOAD):
            total, doubled, tripled = ops.init((), xljax.float32), rate * 2, other * 3
            uploads += 1
            copy_var_update_(mirror, rate)
        with xljax.execution_context(DOWNLOAD):
            downloads += 1
        for t in (total, doubled, tripled):
            t += 1
        streams = [*map(store, (total, doubled, tripled, uploads, downloads, mirror))]
    with xljax.Session(ir) as session:
        session.run()
        session.write_variable_data(rate, 10.0)
        results = session.run()
    assert [results[stream] for stream in streams] == [2, 21, 5, 2, 1, 1]


def test_a_write_whose_upload_fails_leaves_the_device_as_it_was(ir):
    offset, buffer = xljax.variable(0), xljax.remote_buffer((), xljax.int32)
    with xljax.execution_context(UPLOAD):
        entry = ops.remote_load(buffer, offset)
    stream = store(entry + offset)
    with xljax.Session(ir) as session:
        with pytest.raises(RunError, match="offset 3"):
            session.write_variable_data(offset, 3)
        assert session.run()[stream] == 0
    assert session.get_tensor_data(offset) == 0


@pytest.mark.parametrize(("saves", "expected"), [(True, [2, 3]), (False, [1, 2])])
def test_ctrl_c_downloads_the_weights_unless_that_is_turned_off(saves, expected):
    ir, w, x, _ = accumulator()
    with pytest.raises(KeyboardInterrupt), xljax.Session(ir, "cpu", saves) as session:
        session.run({x: ONES})
        raise KeyboardInterrupt
    assert not session.is_attached
    assert session.get_tensor_data(w).tolist() == expected


def test_a_session_with_nothing_new_leaves_later_training_alone():
    ir, w, x, _ = accumulator()
    with xljax.Session(ir) as first:
        first.run({x: ONES})
        first.weights_to_host()
        with xljax.Session(ir) as second:
            second.run({x: ONES})
    assert first.get_tensor_data(w).tolist() == [3, 4]
