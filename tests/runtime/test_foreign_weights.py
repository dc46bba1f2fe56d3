"""Loading the safetensors files of other tools, and matching names."""

import json
import pickle
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import xljax
from helpers import need_torch, torch
from xljax.errors import CheckpointError, ProgramWarning

A, B = np.float32([1, 2]), np.float32([[3, 4, 5]])
INDEX = "model.safetensors.index.json"


def program(**likes):
    """Return a session whose variables are zeros, and a function that gives their values."""
    with xljax.Ir().main_graph as graph:
        made = [xljax.variable(np.zeros_like(a), name=n, downcast=False) for n, a in likes.items()]
        xljax.ops.init((), xljax.int32)
    session = xljax.Session(graph.ir)
    return session, lambda: [session.get_tensor_data(v).tolist() for v in made]


def saved(path, metadata=None, **arrays):
    safetensors.numpy.save_file(arrays, path, metadata)
    return path


def one_array(path, dtype, count, data):
    """Write the array `w` byte by byte, as safetensors' versions differ in their dtypes."""
    header = json.dumps({"w": {"dtype": dtype, "shape": [count], "data_offsets": [0, len(data)]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def sharded(tmp_path):
    (folder := tmp_path / "model").mkdir()
    saved(folder / "1.safetensors", a=A)
    saved(folder / "2.safetensors", b=B)
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (folder / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": 20}}))
    return folder


def assert_loads(path):
    session, values = program(a=A, b=B)
    assert session.load(path) == ([], [])
    assert values() == [A.tolist(), B.tolist()]


def assert_refused(path, message, **options):
    session, values = program(a=A, b=B)
    with pytest.raises(CheckpointError, match=message):
        session.load(path, **options)
    assert values() == [[0, 0], [[0, 0, 0]]]


@pytest.mark.parametrize(
    ("code", "stored", "wanted"),
    [
        ("BF16", jnp.bfloat16, "float32"),
        ("BF16", jnp.bfloat16, "float16"),
        ("F16", "float16", "float64"),
        ("F64", "float64", "float32"),
        ("F32", "float32", "int8"),
        ("F8_E4M3", jnp.float8_e4m3fn, "float16"),
        ("F8_E5M2", jnp.float8_e5m2, "float32"),
        ("I64", "int64", "int32"),
        ("U16", "uint16", "float32"),
    ],
)
def test_other_dtypes_are_converted(path, code, stored, wanted):
    one_array(path, code, 3, np.array([0, 3, 96]).astype(stored).tobytes())
    session, values = program(w=np.zeros(3, wanted))
    session.load(path)
    assert values() == [[0, 3, 96]]


def test_float8_keeps_its_values_and_bytes_are_not_taken_for_it(path):
    session, _ = program(w=np.zeros(2, xljax.float8_143.as_numpy()))
    session.load(one_array(path, "F8_E4M3", 2, np.array([1.5, -96], jnp.float8_e4m3fn).tobytes()))
    packed = session.get_tensor_data(session.ir.main_graph.variables[0])
    assert packed.view(jnp.float8_e4m3fnuz).tolist() == [1.5, -96]
    with pytest.raises(CheckpointError, match="`w` .* bits of float8"):
        session.load(saved(path, w=np.uint8([56, 64])))


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.int64([2**31]), "int32"),
        (np.int64([2**31]), "int64"),  # which has 32 bits on the device
        (np.int8([-1]), "uint32"),
        (np.float32([1e5]), "float16"),
        (np.float32([0.5]), "int32"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_and_nothing_changes(path, array, dtype):
    session, values = program(a=A, w=np.zeros(1, dtype))
    with pytest.raises(CheckpointError, match=rf"`w` \({dtype}.*{array[0]}"):
        session.load(saved(path, a=A, w=array))
    assert values() == [[0, 0], [0]]


def test_another_shape_is_refused(path):
    assert_refused(saved(path, a=A, b=B.T.copy()), r"`b` .* \(1, 3\), .* is \(3, 1\)")


def test_a_folder_or_its_index_gives_all_shards(sharded):
    assert_loads(sharded)
    for encoding in ("utf-8-sig", "utf-16"):
        text = json.dumps(json.loads((sharded / INDEX).read_bytes()), indent=2)
        (sharded / INDEX).write_text(text, encoding, newline="\r\n")
        assert_loads(sharded / INDEX)


def test_a_folder_of_links_into_a_cache_loads(sharded, tmp_path):
    for number, file in enumerate([*sharded.iterdir()]):
        file.rename(tmp_path / f"blob{number}")
        file.symlink_to(f"../blob{number}")
    assert_loads(sharded)
    assert_loads(sharded / INDEX)


def test_a_folder_without_an_index_needs_one_clear_file(tmp_path):
    saved(tmp_path / "adapter.safetensors", a=A, b=B)
    (tmp_path / "._adapter.safetensors").touch()  # as macOS leaves in archives
    assert_loads(tmp_path)
    saved(tmp_path / "other.safetensors", a=A)
    assert_refused(tmp_path, "'adapter.safetensors' or 'other.safetensors'")
    saved(tmp_path / "model.safetensors", a=A, b=B)
    assert_loads(tmp_path)


def test_a_safetensors_file_may_have_any_name(tmp_path):
    assert_loads(saved(tmp_path / "weights.json", a=A, b=B))


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../model/2.safetensors", "outside its folder"),
        ("..\\2.safetensors", "outside its folder"),
        ("{}/2.safetensors", "outside its folder"),
        ("3.safetensors", "'3.safetensors', which is missing"),
        ("1.safetensors", "'1.safetensors' lacks `b`"),
        (None, "needs a `weight_map`"),
    ],
)
def test_a_wrong_index_is_refused(sharded, shard, message):
    shard_of = {"a": "1.safetensors", "b": shard and shard.format(sharded)}
    (sharded / INDEX).write_text(json.dumps({"weight_map": shard_of}))
    assert_refused(sharded, message)


def test_a_damaged_shard_or_index_is_named(sharded):
    (sharded / "2.safetensors").write_bytes((sharded / "2.safetensors").read_bytes()[:-1])
    assert_refused(sharded, "'2.safetensors'. It is truncated")
    (sharded / INDEX).write_text("{,}")
    assert_refused(sharded, f"{INDEX}.* line 1 column 2")


def test_another_kind_of_file_is_named(path, tmp_path):
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({}))
    assert_refused(tmp_path, "pytorch_model.bin.* PyTorch")
    path.write_bytes(pickle.dumps({"a": A}, protocol=2))
    assert_refused(path, "a pickle")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert_refused(path, "Git LFS pointer")


def test_tensors_that_pytorch_ties_load_under_either_name(path):
    need_torch()
    from safetensors.torch import save_model

    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    save_model(model.bfloat16(), path)
    for names in (["0.weight", "1.weight"], ["0.weight"], ["1.weight"]):
        session, values = program(**dict.fromkeys(names, np.zeros((2, 2), np.float32)))
        assert session.load(path) == ([], [])
        assert values() == [model[0].weight.tolist()] * len(names)


def test_names_may_give_two_variables_one_array(path):
    session, values = program(table=A, head=A)
    with pytest.raises(CheckpointError, match="tied weights, pass `names`"):
        session.load(saved(path, table=A))
    session.load(path, names={"head": "table"})
    assert values() == [[1, 2], [1, 2]]


def test_a_function_names_the_arrays_or_leaves_a_variable_out(path):
    session, values = program(a=A, b=B)
    saved(path, A=A, B=A)
    result = session.load(path, strict=False, names=lambda name: "A" if name == "a" else None)
    assert (result.missing, result.unused) == (["b"], ["B"])
    assert values() == [[1, 2], [[0, 0, 0]]]
    assert_refused(path, "`b` .* as `C`", names={"a": "A", "b": "C"})


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ({"model.a": "a"}, ValueError, "not the names of variables: 'model.a'"),
        ("model.", TypeError, "a mapping or a function"),
        (len, TypeError, "a string or None for `a`, not 1"),
    ],
)
def test_wrong_names_are_refused(path, names, error, message):
    with pytest.raises(error, match=message):
        program(a=A)[0].load(saved(path, a=A), names=names)


@pytest.mark.parametrize(("ours", "theirs"), [("", "net."), ("net.", ""), ("nett.", "net.")])
def test_a_lenient_load_warns_of_a_mistaken_prefix_each_time(path, ours, theirs):
    saved(path, head=A, **{f"{theirs}{i}.w": A for i in range(2)})
    session, values = program(head=A, **{f"{ours}{i}.w": A for i in range(2)})
    for _ in range(2):
        with pytest.warns(
            ProgramWarning, match=f"prefix: `{ours}0.w` may be `{theirs}0.w`"
        ) as seen:
            result = session.load(path, strict=False)
        assert seen[0].filename == __file__
    assert result == ([f"{ours}0.w", f"{ours}1.w"], [f"{theirs}0.w", f"{theirs}1.w"])
    assert values() == [[1, 2], [0, 0], [0, 0]]


def test_a_lenient_load_is_silent_if_only_one_side_has_more(path):
    assert program(a=A)[0].load(saved(path, a=A, b=B), strict=False) == ([], ["b"])
    assert program(a=A, b=B)[0].load(saved(path, a=A), strict=False) == (["b"], [])
