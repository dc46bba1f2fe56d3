"""Mistakes and accidents that must end neither the process nor the weights.

Each scenario is a function of `survival_scenarios.py`. They run in processes of their own, so that
a crash fails a test and does not end the suite.
"""

import signal
import sys

import pytest

from programs import run_python
from quick_compiles import QUICK_FLAGS
from survival_scenarios import ALL

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

RUNNER = """
    import traceback
    import survival_scenarios
    for scenario in survival_scenarios.ALL:
        try:
            scenario()
            print("survived", scenario.__name__, flush=True)
        except BaseException:
            traceback.print_exc()
"""


@pytest.fixture(scope="module")
def process():
    return run_python(RUNNER, check=False, XLA_FLAGS=QUICK_FLAGS)


@pytest.mark.xdist_group("survival")  # so that the process runs once
@pytest.mark.parametrize("scenario", ALL)
def test_scenario(process, scenario):
    assert f"survived {scenario.__name__}\n" in process.stdout, process.stderr
    assert process.returncode == 0, process.stderr


def test_importing_starts_no_backend_and_replicas_work_after_jax_has_started():
    run_python("""
        import jax, popxl
        jax.config.update("jax_num_cpu_devices", 1)  # which raises once a backend has started
        double = jax.jit(lambda x: 2 * x)
        before, devices = double(1.0), jax.devices()

        from helpers import run
        total = run(popxl.ops.collectives.replicated_all_reduce, jax.numpy.arange(1, 4), replicas=3)
        assert total.tolist() == [6, 6, 6]
        assert jax.devices() == devices and len(devices) == 1
        assert double(before) == 4
    """)


LATE_REPLICA = """
    import os, resource, time
    import jax, numpy as np
    import xljax
    from xljax.device.replicas import cpu_devices

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(os.environ["XLA_FLAGS"], flush=True)

    def late_sum(delay):
        waited = jax.pure_callback(lambda s: time.sleep(float(s)) or s, delay, delay)
        return jax.lax.psum(waited, "r")

    total = jax.pmap(late_sum, "r", devices=cpu_devices(2))(np.float32([0, 4]))
    assert np.asarray(total).tolist() == [4, 4]
"""
WARN = "--xla_cpu_collective_call_warn_stuck_timeout_seconds=1"
ABORT = "--xla_cpu_collective_call_terminate_timeout_seconds="


def test_a_late_replica_aborts_the_process_only_under_a_short_timeout_of_the_users():
    theirs = run_python(LATE_REPLICA, check=False, XLA_FLAGS=f"{WARN} {ABORT}1")
    assert theirs.returncode == -signal.SIGABRT, theirs.stderr
    ours = run_python(LATE_REPLICA, XLA_FLAGS=WARN)
    assert ours.stdout.split() == [WARN, f"{ABORT}{7 * 24 * 3600}"]
