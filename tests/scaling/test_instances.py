"""Programs whose replicas are shared among real processes, or placed on JAX's own devices."""

import subprocess
import sys

import numpy as np
import pytest

import replica_checks
from launching import ENVIRONMENT, HERE, TIMEOUT, launch
from replica_checks import Setting

CHECKS = HERE / "replica_checks.py"
IN_EACH_LAYOUT = [
    f"{check}:{layout}"
    for check in ("training", "groups", "state", "faults", "drift", "branches")
    for layout in ("packed", "spread")
]
TWO_BY_TWO = [
    *IN_EACH_LAYOUT,
    "ordinary:auto",
    "checkpoints:auto",
    "callbacks:auto",
    "disorder:auto",
]
ON_TWO_DEVICES = [
    "training:auto",
    "groups:auto",
    "state:auto",
    "faults:auto",
    "drift:auto",
    "branches:auto",
]


@pytest.fixture(scope="module")
def two_by_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instances")
    options = "--num-instances", 2, "--num-replicas", 4
    return folder, launch(folder, *options, CHECKS, "popdist", "default", *TWO_BY_TWO)


@pytest.mark.xdist_group("two_by_two")
def test_two_instances_of_two_replicas_pass_each_check(two_by_two):
    _, job = two_by_two
    expected = [f"[{number}] passed {name}" for number in range(2) for name in TWO_BY_TWO]
    assert sorted(line for line in job.stdout.splitlines() if "passed" in line) == sorted(
        expected
    ), job.stderr
    assert job.returncode == 0, job.stderr


@pytest.mark.xdist_group("two_by_two")
def test_their_checkpoints_hold_the_weights_that_one_process_trains(two_by_two, monkeypatch):
    folder, _ = two_by_two
    monkeypatch.chdir(folder)
    alone = Setting(4)
    replica_checks.training(alone)
    _, variables = replica_checks.build_training(ir := alone.ir())
    session, weights = alone.session(ir), {}
    for name in "auto", "packed", "spread":
        session.load(f"{name}.safetensors")
        weights[name] = np.concatenate([session.get_tensor_data(v) for v in variables])
    np.testing.assert_allclose(weights["packed"], weights["auto"], atol=1e-6)
    np.testing.assert_allclose(weights["spread"], weights["auto"], atol=1e-6)


def test_six_replicas_are_packed_onto_two_of_jaxs_own_devices(tmp_path):
    job = subprocess.run(
        [sys.executable, "-Werror", CHECKS, "6", "cpu", *ON_TWO_DEVICES, "placement:auto"],
        cwd=tmp_path,
        env=ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "2"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert job.stdout.split()[1::2] == [*ON_TWO_DEVICES, "placement:auto"], job.stderr
