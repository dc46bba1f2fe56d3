"""Our time-outs join the user's `XLA_FLAGS`, which holds flags or names a file of them."""

import os

import pytest

from programs import run_python
from xljax.device.backend import timeouts

OURS = f"--wait={7 * 24 * 3600}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", OURS),
        (" --a=1\n--b\n", f"--a=1\n--b {OURS}"),
        ("""--a="x \\" y" --b='x y'""", f"""--a="x \\" y" --b='x y' {OURS}"""),
        ("--a=1 # XLA stops here, before --wait=5", f"--a=1 {OURS}"),
        ("--wait=5 --a=1", None),
    ],
)
@pytest.mark.parametrize("in_file", [False, True])
def test_a_time_out_follows_the_flags_that_xla_reads(
    text, expected, in_file, tmp_path, monkeypatch
):
    (path := tmp_path / "my flags").write_text(text)
    monkeypatch.setenv("XLA_FLAGS", given := str(path) if in_file else text)
    timeouts.lift("--wait")
    assert os.environ["XLA_FLAGS"] == (expected or given)
    assert path.read_text() == text


def test_a_file_that_cannot_be_read_is_left_for_xla_to_report(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "no such file")
    timeouts.lift("--wait")
    assert os.environ["XLA_FLAGS"] == "no such file"


def test_xla_obeys_a_file_of_flags(tmp_path):
    (path := tmp_path / "flags").write_text("--xla_force_host_platform_device_count=3\n")
    code = "import os, jax, xljax; print(jax.device_count('cpu'), os.environ['XLA_FLAGS'])"
    count, _, ours = run_python(code, XLA_FLAGS=str(path)).stdout.split()
    assert (count, ours) == ("3", "--xla_cpu_collective_call_terminate_timeout_seconds=604800")
