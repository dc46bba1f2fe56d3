import xljax
from programs import accumulator, run_python

PROGRAM = """
    import sys
    import jax, numpy as np, popxl
    from programs import accumulator

    initial, theirs = float(sys.argv[1]), sys.argv[2]
    jax.config.update("jax_compilation_cache_dir", theirs)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.jit(lambda x: x + initial)(1.0)
    settings, events = dict(jax.config.values), []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    ir, w, x, y = accumulator([initial], replicas=3)
    ir.options.check_inplace_ambiguity = False
    with ir.main_graph, popxl.in_sequence():
        popxl.ops.collectives.replicated_all_reduce_(w)
    with popxl.Session(ir, "ipu_hw") as session:
        for _ in range(2):
            session.run({x: [1.0, 2.0, 3.0]})
    print(sum("cache_hits" in event for event in events), session.get_tensor_data(w).item())

    assert dict(jax.config.values) == settings
    jax.jit(lambda x: x * initial)(1.0)
"""


def test_a_later_process_skips_compiling_and_a_damaged_file_is_replaced(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"

    def hits(initial):
        process = run_python(PROGRAM, initial, theirs, POPXL_CACHE_DIR=str(ours))
        count, value = process.stdout.split()
        assert not process.stderr
        assert float(value) == 9 * initial + 24
        return int(count)

    assert hits(2) == 0
    (file,) = ours.iterdir()
    assert len(list(theirs.iterdir())) == 2
    assert hits(3) == 1
    file.write_bytes(file.read_bytes()[:100])
    assert hits(4) == 0
    assert file.stat().st_size > 100
    assert hits(5) == 1


def test_the_option_turns_the_cache_on_and_an_unusable_path_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    for name, enabled in [("off", False), ("on", True), ("file", True)]:
        ir, _, x, y = accumulator()
        ir.options.cache_executables, ir.options.cache_path = enabled, str(tmp_path / name)
        with xljax.Session(ir) as session:
            assert session.run({x: [1.0, 1.0]})[y].tolist() == [2, 3]
        assert ("cannot be used" in caplog.text) == (name == "file")
    assert [file.parent.name for file in tmp_path.glob("*/*")] == ["on"]


def test_the_environment_is_read_when_the_ir_is_made(monkeypatch):
    monkeypatch.delenv("POPXL_CACHE_DIR", raising=False)
    monkeypatch.setenv("POPART_CACHE_DIR", "second")
    before = xljax.Ir()
    monkeypatch.setenv("POPXL_CACHE_DIR", "first")
    assert (before.options.cache_executables, before.options.cache_path) == (True, "second")
    assert xljax.Ir().options.cache_path == "first"
