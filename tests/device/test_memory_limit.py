import numpy as np
import pytest

import xljax
from helpers import store
from xljax import ops
from xljax.device import memory_limit
from xljax.errors import ProgramError

pytestmark = pytest.mark.real_compiler

MIB = 2**20


def program(replicas):
    """Return a program with 4 MiB of variables, and temporaries of at least 8 MiB."""
    ir = xljax.Ir(replication=replicas)
    ir.options.replica_layout = "spread"
    with ir.main_graph:
        w = xljax.variable(np.ones((1024, 1024), np.float32))
        store(ops.sum(ops.repeat(ir.create_graph(lambda t: t @ t, w), 2, w)[0]))
    return ir


def test_temporaries_and_all_replicas_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(memory_limit, "capacity", lambda: 30 * MIB)
    xljax.device.compile(program(1))
    ir = program(4)
    figures = r"(?s)has 30.0 MiB.*factor is 4.*4.0 MiB for variables.*MiB for temporaries"
    with pytest.raises(ProgramError, match=figures):
        xljax.device.compile(ir)
    ir.replication_factor = 1
    assert xljax.device.compile(ir).target.num_ipus == 1


def test_the_limits_of_control_groups_and_their_parents_are_found(tmp_path):
    assert list(memory_limit.control_group_limits(tmp_path)) == []
    for name, text in {
        "proc/self/cgroup": "4:memory:/old\n1:cpu:/other\n0::/outer/inner\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "300\n",
        "sys/fs/cgroup/outer/inner/memory.max": "max\n",
        "sys/fs/cgroup/outer/memory.max": "200\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory_limit.control_group_limits(tmp_path)) == [300, 200]
