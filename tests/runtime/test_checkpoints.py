import contextlib
import errno
import json
import os
import signal
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import xljax
from helpers import floats
from programs import accumulator, assert_same, run_python
from xljax import ops
from xljax.errors import CheckpointError, ProgramWarning

VERSION_1 = Path(__file__).parent / "version_1.safetensors"
WITH_CHECKSUMS = Path(__file__).parent / "version_1_checksums.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def session_of(replicas=1, **arrays):
    ir = xljax.Ir(replication=replicas)
    with ir.main_graph:
        for name, array in arrays.items():
            xljax.variable(array, name=name, downcast=False)
        ops.init((), xljax.int32)  # a session needs an op
    return xljax.Session(ir, "ipu_model")


def values_of(session):
    data = session.get_tensors_data(session.ir.main_graph.variables)
    return {variable.id: array.copy() for variable, array in data.items()}


def every_kind(replicas, fill):
    """Return a session with a variable of each kind, in which a run adds 1 to the floats."""
    ir = xljax.Ir(replication=replicas)
    halves = ir.replica_grouping(group_size=replicas // 2)
    with ir.main_graph, xljax.in_sequence():
        local = [
            xljax.variable(fill(3), name="plain"),
            xljax.variable(fill(2, 3), name="grouped", replica_grouping=halves),
            xljax.variable(fill(3), xljax.float16, "half"),
            xljax.variable(fill(3), name="each", retrieval_mode="all_replicas"),
            xljax.replica_sharded_variable(fill(5), name="on_chip")[1],
        ]
        for t in local:
            ops.add_(t, xljax.constant(1, t.dtype))
        xljax.variable(fill(3), xljax.float8_143, "tiny")
        whole = xljax.remote_buffer((3,), xljax.float32, entries=2)
        xljax.remote_variable(fill(3), whole, 1, name="remote")
        shards = xljax.replica_sharded_buffer((2, 7), xljax.float32, halves, entries=2)
        xljax.remote_replica_sharded_variable(
            fill(2, 7), shards, 1, name="sharded", replica_grouping=halves
        )
        for buffer in (whole, shards):
            ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) + 1.0)
    return xljax.Session(ir, "ipu_model")


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def assert_every_kind(session, runs):
    values = values_of(session)
    assert_same(
        xljax.fp8_utils.host_pow2scale_cast_from_fp8(values.pop("tiny"), xljax.float32, 0),
        counting(3),
    )
    assert_same(values.pop("half"), counting(3).astype(np.float16) + runs)
    replicas = session.ir.replication_factor
    assert_same(values.pop("each"), np.tile(counting(3) + runs, (replicas, 1)))
    assert len(values) == 5
    for array in values.values():
        assert_same(array, counting(*array.shape) + runs)


@pytest.mark.parametrize("replicas", [2, 8])
def test_every_kind_of_variable_moves_to_another_number_of_replicas(each_layout, path, replicas):
    with every_kind(4, counting) as session:
        session.run()
        session.save(path)
    with every_kind(replicas, zeros) as session:
        session.run()
        session.load(path)
        session.run()
        assert_every_kind(session, runs=2)


@pytest.mark.parametrize("file", [VERSION_1, WITH_CHECKSUMS], ids=["plain", "checksums"])
def test_a_file_of_version_1_loads(file):
    session = every_kind(2, zeros)
    session.load(file)
    assert_every_kind(session, runs=0)


def test_the_format_is_that_of_version_1(path):
    every_kind(4, counting).save(path)
    with (
        safetensors.safe_open(path, "numpy") as new,
        safetensors.safe_open(VERSION_1, "numpy") as old,
    ):
        checksums = {key: f"{zlib.crc32(old.get_tensor(key)):08x}" for key in old.keys()}  # noqa: SIM118
        metadata = new.metadata()
        assert json.loads(metadata.pop("xljax.checksums")) == checksums
        assert metadata == old.metadata()
        assert new.metadata()["xljax.format_version"] == "1"
        assert_same(new.get_tensor("sharded"), counting(2, 7))
        for key in old.keys():  # noqa: SIM118
            assert_same(new.get_tensor(key), old.get_tensor(key))


def test_every_dtype_and_shape_comes_back(path):
    names = ["bool", "int8", "uint16", "int64", "uint64", "float64", "complex64", "complex128"]
    arrays = {
        f"{name}{shape}": np.asarray(
            np.abs(floats(*shape)) * 9 * (1 + 2j if "x" in name else 1)
        ).astype(name)
        for name in names
        for shape in [(), (0, 2), (2, 3)]
    }
    session_of(**arrays).save(str(path))
    session = session_of(**{name: np.zeros_like(array) for name, array in arrays.items()})
    session.load(str(path))
    for name, value in values_of(session).items():
        assert_same(value, arrays[name])


def test_a_load_before_entering_is_what_is_uploaded(path):
    session_of(w=np.float32([5, 6])).save(path)
    ir, _, x, y = accumulator()
    session = xljax.Session(ir)
    session.load(path)
    with session:
        assert session.run({x: [1.0, 1.0]})[y].tolist() == [6, 7]


def test_repeated_names_match_in_order_whatever_ops_lie_between(path):
    def build(values, steps):
        ir = xljax.Ir()
        with ir.main_graph:
            made = []
            for value, name in zip(values, [None, None, "t#2", "__metadata__", None]):
                made.append(xljax.variable(value, name=name))
                for _ in range(steps):
                    made[-1] + 1
        return xljax.Session(ir), made

    build([1, 2, 3, 4, 5], steps=1)[0].save(path)
    session, made = build([0] * 5, steps=7)
    session.load(path)
    assert [session.get_tensor_data(v) for v in made] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"b": zeros(4)}, r"`b` \(float32\[4\], test_checkpoints.py:\d+\) needs .* is \(3,\)"),
        ({"b": np.zeros(3, np.int32)}, "`b` .* was saved as float32"),
        ({}, "Not in the program: `b`"),
        ({"b": zeros(3), "c": zeros(1)}, "Not in the file: `c`"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_before_anything_changes(path, arrays, message):
    session_of(a=floats(2), b=floats(3)).save(path)
    with session_of(a=zeros(2), **arrays) as session:
        with pytest.raises(CheckpointError, match=message):
            session.load(path)
        session.weights_to_host()
        assert not any(value.any() for value in values_of(session).values())


def test_another_number_of_groups_is_refused_even_if_the_shape_fits(path):
    session_of(grouped=zeros(2, 3)).save(path)
    with pytest.raises(
        CheckpointError, match="`grouped` .* 2 replica groups, but was saved with 1"
    ):
        every_kind(2, zeros).load(path, strict=False)


def test_a_lenient_load_takes_the_common_variables_but_needs_one(path):
    session_of(a=floats(2), b=floats(3)).save(path)
    session = session_of(a=zeros(2), c=counting(2))
    with pytest.warns(ProgramWarning, match="(?s)only 1 of 2 variables.*`c`.*`b`$"):
        assert session.load(path, strict=False) == xljax.LoadResult(missing=["c"], unused=["b"])
    assert_same(np.stack([*values_of(session).values()]), np.stack([floats(2), counting(2)]))
    with pytest.raises(CheckpointError, match="Not in the file: `d`"):
        session_of(d=zeros(2)).load(path, strict=False)


def test_no_flipped_bit_gives_a_wrong_value(path):
    session_of(a=floats(2), b=floats(3)).save(path)
    whole, session = path.read_bytes(), session_of(a=zeros(2), b=zeros(3))
    for index in range(len(whole)):
        path.write_bytes(
            whole[:index] + bytes([whole[index] ^ 1 << index % 8]) + whole[index + 1 :]
        )
        if (left := len(whole) - index) <= 20:
            with pytest.raises(CheckpointError, match=f"`{'b' if left <= 12 else 'a'}` is damaged"):
                session.load(path)
        else:
            with contextlib.suppress(CheckpointError):  # some bits of the header do not matter
                session.load(path)
                assert_same(np.hstack([*values_of(session).values()]), np.r_[floats(2), floats(3)])


def test_a_file_cut_anywhere_is_refused(path):
    session_of(a=floats(2), b=floats(3)).save(path)
    whole, session = path.read_bytes(), session_of(a=zeros(2), b=zeros(3))
    for lost in range(1, len(whole) + 1):
        path.write_bytes(whole[:-lost])
        message = "data of `b`" if lost <= 12 else "data of `a`" if lost <= 20 else "not a whole"
        with pytest.raises(CheckpointError, match=message):
            session.load(path)
    assert not any(value.any() for value in values_of(session).values())


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"xljax.format_version": "2"}, "version is 2"),
        ({"xljax.format_version": "1", "xljax.variables": json.dumps({})}, "damaged"),
    ],
)
def test_a_file_of_another_format_is_refused(path, metadata, message):
    safetensors.numpy.save_file({"a": floats(2)}, path, metadata)
    with pytest.raises(CheckpointError, match=message):
        session_of(a=zeros(2)).load(path)


def test_a_missing_file_and_a_folder_raise_pythons_errors(tmp_path):
    session = session_of(a=zeros(2))
    with pytest.raises(FileNotFoundError):
        session.load(tmp_path / "missing")
    for method in (session.load, session.save):
        with pytest.raises(IsADirectoryError):
            method(tmp_path)


def test_a_save_that_runs_out_of_room_names_the_file_and_leaves_the_old_one(path):
    resource = pytest.importorskip("resource")
    session_of(a=floats(2)).save(path)
    old, session = path.read_bytes(), session_of(a=zeros(2**22))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            session.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert (path.read_bytes(), os.listdir(path.parent)) == (old, [path.name])


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (PermissionError(errno.EACCES, "Permission denied", "draft"), PermissionError),
        (safetensors.SafetensorError("header too large"), CheckpointError),
    ],
)
def test_any_failure_to_write_names_the_file(path, monkeypatch, error, kind):
    monkeypatch.setattr(safetensors.numpy, "save_file", mock.Mock(side_effect=error))
    with pytest.raises(kind, match=path.name):
        session_of(a=zeros(2)).save(path)
    assert not os.listdir(path.parent)


def test_a_save_replaces_only_a_file(path, tmp_path):
    session = session_of(a=zeros(2))
    os.mkfifo(path)
    with pytest.raises(CheckpointError, match=f"{path.name}.* a pipe"):
        session.save(path)
    with pytest.raises(FileExistsError, match="inner"):
        session.save(path / "inner")
    assert path.is_fifo()
    session.save(longest := tmp_path / ("x" * 255))
    assert session.load(longest) == ([], [])


def test_a_process_killed_in_the_middle_of_writing_leaves_the_old_file(path):
    session_of(a=floats(100_000)).save(path)
    code = """
        import resource, signal, sys, numpy as np, xljax
        with xljax.Ir().main_graph as graph:
            xljax.variable(np.zeros(100_000), name="a") + 1
        session = xljax.Session(graph.ir)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system kills a process at this size
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        session.save(sys.argv[1])
    """
    assert run_python(code, path, check=False).returncode == -signal.SIGXFSZ
    session = session_of(a=zeros(100_000))
    session.load(path)
    assert_same(values_of(session)["a"], floats(100_000))


def test_a_save_makes_its_folder_keeps_links_and_modes_and_leaves_nothing_else(tmp_path):
    target, link = tmp_path / "new" / "weights", tmp_path / "latest"
    session_of(a=zeros(2)).save(target)
    (tmp_path / "ordinary").touch()
    assert target.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    target.chmod(0o640)
    link.symlink_to(target)
    session_of(a=floats(2)).save(link)
    assert_same(safetensors.numpy.load_file(target)["a"], floats(2))
    assert (target.stat().st_mode & 0o777, os.listdir(target.parent)) == (0o640, ["weights"])


def test_saving_replicas_that_are_known_to_differ_warns(path):
    ir = xljax.Ir(replication=2)
    with ir.main_graph:
        w = xljax.variable(0.0, name="w", retrieval_mode="all_replicas")
        x = xljax.h2d_stream((), xljax.float32)
        ops.add_(w, ops.host_load(x))
    with xljax.Session(ir, "ipu_model") as session:
        session.run({x: [1.0, 2.0]})
        with pytest.warns(UserWarning, match="replicas of `w` .* differ"):
            session.save(path)
    session.load(path)
    assert session.get_tensor_data(w).tolist() == [1, 1]


def test_saving_after_runs_that_were_not_downloaded_warns(path):
    ir, _, x, _ = accumulator()
    session = xljax.Session(ir)
    with session:
        session.run({x: [1.0, 1.0]})
    session.save(path)
    with contextlib.suppress(KeyError), session:
        session.run({x: [1.0, 1.0]})
        raise KeyError
    with pytest.warns(UserWarning, match="lacks the session's last runs"):
        session.save(path)
    assert safetensors.numpy.load_file(path)["w"].tolist() == [2, 3]
    session.load(path)
    session.save(path)
