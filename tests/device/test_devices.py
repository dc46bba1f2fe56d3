"""Targets, devices and engines, by xljax's names and by PopART's."""

import itertools

import numpy as np
import pytest

import popart
import xljax
from programs import accumulator
from xljax.device import (
    ConnectionType,
    Device,
    DeviceKind,
    DeviceManager,
    Engine,
    SyncPattern,
    Target,
    compile,
)
from xljax.errors import ProgramError, RunError, TargetError

ONES = [1.0, 1.0]


def on_demand(pattern):
    return DeviceManager().acquire(Target(2, sync_pattern=pattern), ConnectionType.ON_DEMAND)


@pytest.mark.parametrize("pattern", SyncPattern)
def test_an_empty_program_loads_and_runs_without_attaching_first(pattern):
    device = on_demand(pattern)
    engine = Engine(compile(xljax.Ir(), device.target))
    assert not device.is_attached
    engine.load(device)
    assert device.is_attached
    assert engine.run() == {}


@pytest.mark.parametrize(("own", "other"), list(itertools.permutations(SyncPattern, 2)))
def test_a_program_refuses_another_sync_pattern_and_then_loads_on_its_own(own, other):
    right, wrong = on_demand(own), on_demand(other)
    ir, _, x, y = accumulator()
    for program, inputs, expected in [(xljax.Ir(), {}, {}), (ir, {x: ONES}, {y: [2, 3]})]:
        engine = Engine(compile(program, right.target))
        with pytest.raises(TargetError, match=rf"(?s)for: .*{own.name}.*has: .*{other.name}"):
            engine.load(wrong)
        wrong.detach()
        engine.load(right)
        assert {s: array.tolist() for s, array in engine.run(inputs).items()} == expected


def test_a_refused_load_leaves_the_state_and_the_id_is_no_part_of_a_target():
    ir, w, x, y = accumulator()
    engine = Engine(compile(ir))
    engine.load(DeviceManager().acquire_by_id(5))
    engine.run({x: ONES})
    for target in (Target(2), Target(architecture="ipu21"), Target(tiles_per_ipu=4)):
        with pytest.raises(popart.poplar_exception) as raised:
            engine.load(Device(target))
        assert not isinstance(raised.value, popart.popart_exception)
    assert engine.run({x: ONES})[y].tolist() == [3, 4]
    engine.download()
    assert w.host_data.tolist() == [3, 4]


def test_engines_share_an_executable_and_a_device_but_no_state():
    ir, _, x, y = accumulator()
    executable = compile(ir)
    first, second = Engine(executable), Engine(executable)
    with Device(executable.target) as device:
        assert not device.is_attached
        first.load(device)
        first.run({x: ONES})
        second.load(device)
        assert [e.run({x: ONES})[y].tolist() for e in (first, second)] == [[3, 4], [2, 3]]
        with pytest.raises(ValueError, match="Shape mismatch"):
            first.run({x: [1.0]})
    with pytest.raises(RunError, match="not loaded"):
        first.run({x: ONES})


def test_an_offline_device_compiles_but_does_not_attach():
    offline = Device(Target(2, "ipu21", 0, SyncPattern.SINGLE_PIPELINE), DeviceKind.OFFLINE)
    ir, _, x, y = accumulator()
    engine = Engine(compile(ir, offline.target))
    for refused in (offline.attach, offline.detach, lambda: engine.load(offline)):
        with pytest.raises(ProgramError, match="offline"):
            refused()
    with xljax.Session(ir, offline) as session:
        assert session.device.target == offline.target
        assert session.run({x: ONES})[y].tolist() == [2, 3]


def test_a_target_must_have_the_ipus_that_ops_use(ir):
    xljax.variable(1.0).copy_to_ipu(2, 0)
    with pytest.raises(ProgramError, match="uses IPU 2.*2 x ipu2"):
        compile(ir, Target(2))
    assert compile(ir).target == Target(4)


@pytest.mark.parametrize(
    ("name", "kind", "architecture"),
    [
        ("ipu_hw", DeviceKind.HARDWARE, "ipu2"),
        ("ipu_model", DeviceKind.MODEL, "ipu2"),
        ("ipu21", DeviceKind.HARDWARE, "ipu21"),
        ("IPU-POD16", DeviceKind.HARDWARE, "ipu2"),
    ],
)
def test_each_name_runs_on_a_power_of_two_of_ipus(name, kind, architecture):
    ir, _, x, y = accumulator(replicas=3)
    with xljax.Session(ir, name) as session:
        assert (session.device.kind, session.device.target) == (kind, Target(4, architecture))
        assert session.run({x: [ONES] * 3})[y].tolist() == [[2, 3]] * 3


def test_bad_names_are_refused_unless_the_environment_replaces_them(monkeypatch):
    ir = accumulator(replicas=2).ir
    with pytest.raises(ValueError, match='"cpu".*needs 2'):
        xljax.Session(ir)
    with pytest.raises(ValueError, match="ipu_hw.*ipu_model.*cpu.*'gpu'"):
        xljax.Session(ir, "gpu")
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "ipu21")
    assert xljax.Session(ir).device.target == Target(2, "ipu21")


def test_popart_devices_have_their_defaults():
    manager = popart.DeviceManager()
    assert manager is popart.DeviceManager()
    model = manager.createIpuModelDevice({"numIPUs": "2", "ipuVersion": "ipu21"})
    devices = [
        (manager.createCpuDevice(), "Cpu", "Always", 1, 1472),
        (model, "IpuModel", "Always", 2, 4),
        (manager.createSimDevice({"tilesPerIPU": 8}), "Sim", "Always", 1, 8),
        (manager.createOfflineIPUDevice({"tilesPerIPU": 8}), "OfflineIpu", "Never", 1, 1472),
        (manager.createOfflineIpuFromDeviceInfo(model), "OfflineIpu", "Never", 2, 4),
        (manager.createOfflineIpuFromSystemString("ipu2", 4), "OfflineIpu", "Never", 4, 1472),
    ]
    for d, *expected in devices:
        assert isinstance(d, popart.DeviceInfo)
        assert [d.type.name, d.connectionType.name, d.numIpus, d.tilesPerIPU] == expected
        assert (d.id, d.isAttached, d.numWorkerContexts) == (0, False, 6)
    assert model.ipuVersion == "ipu21"
    assert [*map(str, popart.SyncPattern)] == ["full", "singlePipeline", "replicaAndLadder"]
    ladder = manager.createOfflineIPUDevice({"syncPattern": popart.SyncPattern.ReplicaAndLadder})
    assert ladder.target.sync_pattern is SyncPattern.REPLICA_AND_LADDER


def test_popart_hardware_is_listed_and_acquired_by_id_and_is_never_busy():
    manager = popart.DeviceManager()
    listed = manager.enumerateDevices(numIpus=4)[1]
    assert (listed.isAttached, listed.driverIds) == (False, [4, 5, 6, 7])
    acquired = manager.acquireDeviceById(listed.id)
    assert (acquired.isAttached, acquired.target) == (True, listed.target)
    assert listed.tryAttachUntilTimeout()
    listed.detach()
    assert acquired.isAttached


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("acquireAvailableDevice", {"numIpus": 3}, "power of two"),
        ("tryAcquireAvailableDevice", {"numIpus": 0}, "1 or more"),
        ("acquireAvailableDevice", {"tilesPerIpu": 2000}, "1472"),
        ("acquireDeviceById", {"id": -1}, "-1"),
        (
            "tryAcquireDeviceById",
            {"id": 0, "connectionType": popart.DeviceConnectionType.Never},
            "never",
        ),
        ("createIpuModelDevice", {"opts": {"numIpus": 1}}, "numIpus"),
        ("createSimDevice", {"opts": {"numIPUs": "two"}}, "two"),
        ("createOfflineIPUDevice", {"opts": {"ipuVersion": "ipu9"}}, "ipu9"),
        ("createOfflineIpuFromSystemString", {"system": "abacus", "numIpus": 1}, "abacus"),
    ],
)
def test_popart_refuses_impossible_devices(method, arguments, message):
    with pytest.raises(popart.popart_exception, match=message):
        getattr(popart.DeviceManager(), method)(**arguments)


def test_a_session_can_be_detached_by_hand_and_entered_again():
    ir, w, x, y = accumulator(replicas=2)
    session = xljax.Session(ir, popart.DeviceManager().createIpuModelDevice({"numIPUs": 2}))
    data = np.ones(session._full_input_shape(x.shape), np.float32)
    session.__enter__()
    session.run({x: data})
    session._was_attached_stack.pop()
    session._device.detach()
    session._pb_session.setEngineIsLoaded(False)
    with session:
        assert session.run({x: data})[y].tolist() == [[2, 3]] * 2
        session._pb_session.writeWeights(popart.PyWeightsIO({w.id: np.zeros(2, np.float32)}))
        session._pb_session.weightsFromHost()
        assert session.run({x: data})[y].tolist() == [[1, 1]] * 2


def test_arguments_of_the_wrong_kind_are_refused():
    ir, w, *_ = accumulator()
    engine = Engine(xljax.device.compile(ir))
    engine.load(Device(engine.executable.target))
    with pytest.raises(TypeError, match="takes variables"):
        engine.upload([w.name])
    with pytest.raises(ValueError, match="another Ir"):
        engine.upload([accumulator()[1]])
    with pytest.raises(TypeError, match="Expected a Target"):
        DeviceManager().acquire(4)
    with pytest.raises(TypeError, match="takes tensors or their names"):
        xljax.Session(ir, watch=1)
    with pytest.raises(TypeError, match="dict from variables"):
        xljax.Session(ir).write_variables_data([(w, [1, 2])])
