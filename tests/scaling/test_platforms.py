"""Sessions on one of JAX's platforms. Its CPU, with one device, stands in for a GPU."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import popdist.popart
import popxl
import xljax
from helpers import floats, store
from xljax import ops
from xljax.device import memory_limit, platforms
from xljax.device.distributed import connection
from xljax.errors import ProgramError
from xljax_launcher.instances import VARIABLE, Instance


def products(replicas=2):
    """Return a program with a matmul, a convolution, and their gradients summed over replicas."""
    ir = xljax.Ir(replicas)
    with ir.main_graph:
        x = ops.host_load(xljax.h2d_stream((1, 1, 4, 4), xljax.float32))
        weights = xljax.variable(floats(1, 1, 2, 2)), xljax.variable(floats(3, 2))
        graph = ir.create_graph(lambda x, k, w: ops.conv(x, k).reshape((3, 3)) @ w, x, *weights)
        backward = xljax.transforms.autodiff(graph, grads_required=graph.inputs[1:])
        site = ops.call_with_info(graph, x, *weights)
        seed = site.outputs[0]
        for dw in ops.call(backward.graph, seed, inputs_dict=backward.inputs_dict(site)):
            store(ops.collectives.replicated_all_reduce(dw))
    return ir


@pytest.mark.parametrize(
    ("platform", "allow_tf32", "expected"),
    [("cpu", False, "HIGHEST"), ("cpu", True, "HIGH"), (None, False, "DEFAULT")],
)
def test_products_on_a_platform_keep_float32_unless_the_user_opts_out(
    platform, allow_tf32, expected, monkeypatch
):
    texts, compile_lowered = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered,
        "compile",
        lambda low, *options: texts.append(low.as_text()) or compile_lowered(low, *options),
    )
    ir = products()
    ir.options.allow_tf32 = allow_tf32
    xljax.device.compile(ir, platform=platform)
    for op in "dot_general", "convolution":
        lines = re.findall(rf"stablehlo\.{op}.*", "".join(texts))
        found = [re.findall("HIGHEST|HIGH|DEFAULT", line) or ["DEFAULT"] for line in lines]
        assert {name for names in found for name in names} == {expected}


def test_replicas_packed_for_want_of_devices_compute_the_same():
    ir, results = products(), []
    (stream,) = ir.get_all_h2d_streams()
    for platform in None, "cpu":
        with xljax.Session(ir, "ipu_model", platform=platform) as session:
            results.append(session.run({stream: floats(2, 1, 1, 4, 4)}))
    for output, expected in results[0].items():
        np.testing.assert_allclose(results[1][output], expected, rtol=1e-5)


def test_spreading_over_too_few_devices_is_refused():
    ir = products(jax.device_count("cpu") + 1)
    ir.options.replica_layout = "spread"
    with pytest.raises(ProgramError, match="needs a device, but there are"):
        xljax.Session(ir, "ipu_model", platform="cpu")


def test_a_platform_that_jax_lacks_is_refused():
    with pytest.raises(ValueError, match="no devices on the platform 'abacus'"):
        xljax.Session(products(), "ipu_model", platform="abacus")
    with pytest.raises(TypeError, match='a name like "gpu"'):
        xljax.Session(products(), "ipu_model", platform=0)


def accelerator(process_index=0, size=2**50):
    stats = {"bytes_limit": size}
    return SimpleNamespace(platform="gpu", process_index=process_index, memory_stats=lambda: stats)


def test_accelerators_are_held_to_their_own_memory_and_not_to_the_hosts():
    assert memory_limit.capacity_of([accelerator(), accelerator()]) == 2**51
    assert memory_limit.capacity_of(jax.devices("cpu")) == memory_limit.capacity()


def test_instances_on_one_host_divide_its_accelerators():
    devices = [accelerator(process, size) for process in range(2) for size in range(4)]
    shares = platforms.divide(devices, range(2), sharers=2)
    assert shares == {0: [devices[0], devices[2]], 1: [devices[5], devices[7]]}


class Initialised(Exception):
    """Carries what `jax.distributed.initialize` was given, in place of a connection."""


@pytest.mark.parametrize(
    ("variables", "nodes", "started_here", "expected"),
    [
        ({}, 0, 2, [[0], [1]]),
        ({}, 4, 2, [[0, 2], [1, 3]]),
        ({"CUDA_VISIBLE_DEVICES": "5,GPU-8932f937,7"}, 8, 2, [[0, 2], [1]]),
        ({"JAX_LOCAL_DEVICE_IDS": "2,3"}, 8, 2, [[2], [3]]),
        ({}, 1, 2, [None, None]),
        ({}, 4, 1, [None, None]),
    ],
)
def test_jax_is_told_each_instances_own_gpus(variables, nodes, started_here, expected, monkeypatch):
    def initialize(*_, local_device_ids, **options):
        raise Initialised(local_device_ids)

    monkeypatch.setattr("os.environ", dict(variables))
    monkeypatch.setattr("glob.glob", lambda _: [f"/dev/nvidia{n}" for n in range(nodes)])
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    for number, gpus in enumerate(expected):
        with pytest.raises(Initialised) as call:
            connection.connect(
                Instance(number, 2, number_on_host=number, started_here=started_here)
            )
        assert call.value.args == (gpus,)


@pytest.mark.parametrize(("visible", "expected"), [("0,1,2,3", 2), ("0", None)])
def test_a_session_uses_all_of_an_instances_own_gpus(visible, expected, monkeypatch):
    instance = Instance(total=2, started_here=2)
    monkeypatch.setattr("os.environ", instance.environment() | {"CUDA_VISIBLE_DEVICES": visible})
    devices = [accelerator(process) for process in range(2) for _ in range(expected or 1)]
    devices[0].client = None
    monkeypatch.setattr(jax, "devices", lambda _: devices)
    monkeypatch.setattr(jax, "process_index", lambda _: 0)
    monkeypatch.setattr(platforms, "require_connection", lambda: None)
    if expected:
        assert platforms.find_devices(xljax.Ir("popdist"), "gpu").size == expected
    else:
        with pytest.raises(ProgramError, match="needs a device of its own"):
            platforms.find_devices(xljax.Ir("popdist"), "gpu")


@pytest.fixture
def second_of_two(monkeypatch):
    monkeypatch.setenv(VARIABLE, Instance(number=1, total=2, replicas=2).environment()[VARIABLE])


def test_session_options_can_be_given_this_instances_replicas(second_of_two):
    ir = popxl.Ir()
    popdist.popart.configureSessionOptions(ir._pb_ir.getSessionOptions())
    assert (ir.replication_factor, ir.instance_replication_factor) == (4, 2)


def test_a_worker_of_an_instance_cannot_run_its_shared_program(second_of_two):
    with pytest.raises(ProgramError, match="started by an instance"):
        xljax.device.compile(xljax.Ir("popdist"))


def test_replicas_that_no_instance_holds_are_refused():
    ir = popxl.Ir(2)
    options = ir._pb_ir.getSessionOptions()
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = True, 4
    with pytest.raises(ProgramError, match="2 of 4 replicas here"):
        xljax.device.compile(ir)
