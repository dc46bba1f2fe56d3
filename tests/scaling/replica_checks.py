"""Checks that hold wherever the replicas are. As a script, it runs some and names those that pass.

Usage: replica_checks.py REPLICAS|popdist PLATFORM|default CHECK:LAYOUT ...
"""

import contextlib
import io
import itertools
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popdist
import xljax
from xljax import ops
from xljax.ops import collectives

STEPS, BATCH, FEATURES, TARGETS = 3, 2, 5, 3


class Setting:
    """Makes programs and sessions, and picks this instance's rows from arrays for all replicas."""

    def __init__(self, replication, layout="auto", platform=None):
        self.replication, self.layout, self.platform = replication, layout, platform
        ir = self.ir()
        self.count, self.first = ir.replication_factor, ir.options.global_replica_offset
        self.local = range(self.first, self.first + ir.instance_replication_factor)

    def ir(self):
        ir = xljax.Ir(self.replication)
        ir.options.replica_layout = self.layout
        return ir

    def session(self, ir, **options):
        return xljax.Session(ir, "ipu_model", platform=self.platform, **options)

    def own(self, array, axis=0):
        return np.take(array, self.local if len(self.local) > 1 else self.first, axis)


def store(t):
    stream = xljax.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def load(shape, dtype=xljax.float32):
    stream = xljax.h2d_stream(shape, dtype)
    return stream, ops.host_load(stream)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def build_training(ir):
    """Return the streams and variables of a linear model whose momentum is sharded.

    All replicas share the weights. Those that are two apart share a bias.
    """
    with ir.main_graph, xljax.in_sequence():
        alternate = ir.replica_grouping(stride=2)
        w = xljax.variable(normal(FEATURES, TARGETS), name="w")
        b = xljax.variable(normal(2, TARGETS, seed=1), name="b", replica_grouping=alternate)
        m, shard = xljax.replica_sharded_variable(np.zeros(w.shape, np.float32), name="m")
        (x_stream, x), (y_stream, y) = load((BATCH, FEATURES)), load((BATCH, TARGETS))
        error = x @ w + b - y
        dw = collectives.replicated_reduce_scatter(
            x.T @ error, "mean", configure_output_for_replicated_tensor_sharding=True
        )
        ops.scaled_add_(shard, dw, a=0.9)
        ops.scaled_add_(w, collectives.replicated_all_gather(shard), b=-0.1)
        db = collectives.replicated_all_reduce(ops.sum(error, 0), "mean", alternate)
        ops.scaled_add_(b, db, b=-0.1)
    return (x_stream, y_stream), (w, b, m)


def batches(count):
    return zip(normal(STEPS, count, BATCH, FEATURES), normal(STEPS, count, BATCH, TARGETS, seed=2))


def trained_by_numpy(count):
    w, b, m = normal(FEATURES, TARGETS), normal(2, TARGETS, seed=1), 0
    for x, y in batches(count):
        error = x @ w + b[np.arange(count) % 2, None] - y
        m = 0.9 * m + (x.swapaxes(1, 2) @ error).mean(0)
        w, b = w - 0.1 * m, b - 0.1 * error.sum(1).reshape(-1, 2, TARGETS).mean(0)
    return w, b, m


def training(on):
    streams, variables = build_training(ir := on.ir())
    with on.session(ir) as session:
        for batch in batches(on.count):
            session.run(dict(zip(streams, map(on.own, batch))))
        session.save(f"{on.layout}.safetensors")
    for variable, expected in zip(variables, trained_by_numpy(on.count)):
        assert_allclose(session.get_tensor_data(variable), expected, atol=1e-5)


def groups(on):
    data, expected, ir = normal(on.count, 5), {}, on.ir()
    with ir.main_graph:
        stream, x = load((5,))
        for stride, size in itertools.product(range(1, on.count), range(2, on.count + 1)):
            if on.count % (stride * size):
                continue
            group = ir.replica_grouping(stride, size)
            labels = np.array(group.assignment)
            members = np.stack([data[labels == label] for label in labels])
            ranks = np.arange(on.count) // stride % size
            pieces = np.pad(members.sum(1), ((0, 0), (0, -5 % size))).reshape(on.count, size, -1)
            own, wide = (
                np.arange(on.count),
                ops.concat([x.reshape((1, 5)) * k for k in range(size)]),
            )
            before = members[own, ranks - 1]
            ring = [(k, (k + 1) % size) for k in range(size)]
            for t, value in [
                (collectives.replica_index(group), np.int32(ranks)),
                (collectives.replicated_permute(x, ring, group), before),
                (
                    collectives.replicated_all_to_all(wide, 0, 1, group),
                    members.reshape(on.count, 1, -1) * np.float32(ranks)[:, None, None],
                ),
                (collectives.replicated_slice(wide.T, 1, group), data * np.float32(ranks)[:, None]),
                (collectives.replicated_all_reduce(x, "mean", group), members.mean(1)),
                (collectives.replicated_all_reduce(x, "max", group), members.max(1)),
                (collectives.replicated_all_gather(x, 0, group, "new_axis"), members),
                (
                    collectives.replicated_reduce_scatter(x, "add", group),
                    pieces[own, ranks],
                ),
            ]:
                expected[store(t)] = value
    with on.session(ir) as session:
        results = session.run({stream: on.own(data)})
    for output, value in expected.items():
        assert_allclose(results[output], on.own(value), atol=1e-5, strict=True)


def state(on):
    """Streams with several transfers, prints, float64, buffers, retrieval, writes and watching."""
    data, ir = np.arange(2.0 * on.count).reshape(2, on.count) + 2.0**-40, on.ir()
    ir.num_host_transfers = 2
    with ir.main_graph, xljax.in_sequence():
        total = xljax.variable(
            np.float64(0), xljax.float64, "total", downcast=False, retrieval_mode="all_replicas"
        )
        buffer = xljax.remote_buffer((), xljax.int32, 2)
        each = ir.replica_grouping(group_size=1)
        numbers = np.arange(on.count, dtype=np.int32)
        remote = xljax.remote_variable(numbers, buffer, 1, replica_grouping=each)
        stream, output = xljax.h2d_stream((), xljax.float64), xljax.d2h_stream((), xljax.float64)
        for _ in range(2):
            x = ops.host_load(stream)
            total += x
            ops.host_store(output, collectives.replicated_all_reduce(x) - x)
        number = ops.remote_load(buffer, 1)
        ops.repeat(ir.create_graph(lambda t: ops.print_tensor(t, "n"), number), 1, number)
        ops.remote_store(buffer, 1, number + 10)
    with on.session(ir, watch=[x]) as session:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            results = session.run({stream: on.own(data, 1)})
        assert printed.getvalue().splitlines() == [f"n (replica {r}): {r}" for r in on.local]
        assert_array_equal(results[output], on.own(data.sum(1)[:, None] - data, 1), strict=True)
        assert_array_equal(session.watched[x], on.own(data[1]), strict=True)
        assert_array_equal(session.get_tensor_data(total), data.sum(0), strict=True)
        assert_array_equal(session.get_tensor_data(remote), numbers + 10)
        session.write_variable_data(remote, -numbers)
        outputs = session.create_host_outputs()
        with contextlib.redirect_stdout(io.StringIO()):
            session.run_with_outputs({stream: on.own(data, 1)}, outputs)
        assert_array_equal(outputs[output], results[output])
    assert_array_equal(session.get_tensor_data(remote), 10 - numbers)
    assert_array_equal(session.get_tensor_data(total), 2 * data.sum(0))


def faults(on):
    ir, last = on.ir(), on.count - 1
    with ir.main_graph, xljax.in_sequence():
        buffer = xljax.remote_buffer((), xljax.float32, 2)
        remote = xljax.remote_variable(np.float32(0), buffer, 0, retrieval_mode="all_replicas")
        total = xljax.variable(0.0, retrieval_mode="all_replicas")
        (offset_stream, offset), (x_stream, x) = load((), xljax.int32), load(())
        ops.remote_store(buffer, 0, ops.remote_load(buffer, offset) + 1)
        total += collectives.replicated_all_reduce(ops.sqrt(x))
    is_last = on.own(np.arange(on.count) == last)
    good = {offset_stream: is_last * 0, x_stream: is_last * 0 + 4.0}
    with on.session(ir, debug_nans=True) as session:
        with pytest.raises(xljax.errors.RunError, match=f"offset 7 .* on replica {last}"):
            session.run(good | {offset_stream: is_last * 7})
        with pytest.raises(FloatingPointError, match=f"(?s)sqrt.* on replica {last}"):
            session.run(good | {x_stream: is_last * -1.0})
        session.run(good)
    assert_array_equal(session.get_tensor_data(remote), [1] * on.count)
    assert_array_equal(session.get_tensor_data(total), [2 * on.count] * on.count)


def drift(on):
    ir, last = on.ir(), on.count - 1
    with ir.main_graph, xljax.in_sequence():
        alternate = ir.replica_grouping(stride=2)
        (x_stream, x), (y_stream, y) = load(()), load(())
        collectives.replicated_all_reduce_identical_inputs(x, group=alternate)
        ops.add_(w := xljax.variable(0.0, name="w"), y)
    ones, odd = on.own(np.ones(on.count)), on.own(1.0 + 2 * (np.arange(on.count) == last))
    with on.session(ir, check_replicas=True) as session:
        with pytest.raises(
            xljax.errors.RunError, match=f"(?s)1 and {last} differ by up to 2.*stream"
        ):
            session.run({x_stream: odd, y_stream: ones})
        with pytest.raises(xljax.errors.RunError, match=f"(?s)0 and {last} differ by 2.*stream"):
            session.run({x_stream: ones, y_stream: odd})
        session.run({x_stream: on.own(np.arange(on.count) % 2.0), y_stream: ones})
    with on.session(ir) as session:
        session.run({x_stream: ones, y_stream: odd})
    with pytest.warns(xljax.errors.ProgramWarning, match=f"replicas 0 and {last}"):
        assert session.get_tensor_data(w) == 2


def branches(on):
    ir = on.ir()
    with ir.main_graph:
        stream, x = load(())
        total = ir.create_graph(lambda t: collectives.replicated_all_reduce(t), x)
        negated = ir.create_graph(lambda t: -t, x)
        output = store(
            ops.conditional(ops.greater(x, xljax.constant(0.0)), total, negated, [x], [x])[0]
        )
    if on.layout == "packed" and 1 < len(on.local) < on.count:
        with pytest.raises(xljax.errors.ProgramError, match="instances cannot be packed"):
            on.session(ir)
        return
    ones = on.own(np.ones(on.count))
    with on.session(ir) as session:
        with pytest.raises(xljax.errors.RunError, match="Replicas disagree"):
            session.run({stream: on.own(np.arange(on.count) - 0.5)})
        assert_array_equal(session.run({stream: ones})[output], ones * on.count)
        assert_array_equal(session.run({stream: -ones})[output], ones)


def ordinary(on):
    """Programs that are not shared run in one instance without the other."""
    if popdist.getInstanceIndex() == 1:
        assert jax.numpy.ones(2).sum() == 2
        for layout, platform in ("packed", None), ("spread", "cpu"):
            groups(Setting(2, layout, platform))


def placement(on):
    """Each replica has one of two devices if that is enough, and else they share them equally."""
    for count, devices in (1, 1), (2, 2), (3, 1), (4, 2):
        ir = xljax.Ir(count)
        with ir.main_graph:
            w = xljax.variable(1.0)
            ops.scaled_add_(w, collectives.replicated_all_reduce(w))
        with on.session(ir) as session:
            session.run()
            assert session._engine._state.arrays[w].devices() == {*jax.devices()[:devices]}
        assert session.get_tensor_data(w) == 1 + count


def checkpoints(on):
    streams, (w, *_) = build_training(ir := on.ir())
    ir.options.cache_executables, ir.options.cache_path = True, "cache"
    number, (batch, *_) = popdist.getInstanceIndex(), batches(on.count)
    with on.session(ir) as session:
        session.save(f"by_{number}.safetensors")
        assert [path.name for path in Path().glob("by_*")] == ["by_0.safetensors"]
        with pytest.raises(FileExistsError):
            session.save("by_0.safetensors/inside a file")
        session.run(dict(zip(streams, map(on.own, batch))))
        with pytest.raises(FileNotFoundError, match="by_1"):
            session.load(f"by_{number}.safetensors")
        assert not np.allclose(session.get_tensor_data(w), normal(FEATURES, TARGETS))
        session.load("by_0.safetensors")
    assert not Path("cache").exists()
    with on.session(ir) as resumed:
        for batch in batches(on.count):
            resumed.run(dict(zip(streams, map(on.own, batch))))
    assert_allclose(resumed.get_tensor_data(w), trained_by_numpy(on.count)[0], atol=1e-5)


def callbacks(on):
    """A callback that raises on the last replica undoes the run on all instances."""

    def check(x):
        return x if x < on.count else 1 / 0

    ir = on.ir()
    with ir.main_graph:
        total, xs = xljax.variable(0), xljax.h2d_stream((), xljax.int32)
        checked = xljax.custom_op(lambda x: jax.pure_callback(check, x, x))(ops.host_load(xs))
        total += collectives.replicated_all_reduce(checked)
    with on.session(ir) as session:
        with pytest.raises(xljax.errors.RunError, match="ZeroDivisionError"):
            session.run({xs: on.own(np.arange(on.count) + 1)})
        session.run({xs: on.own(np.arange(on.count))})
    assert session.get_tensor_data(total) == sum(range(on.count))


def disorder(on):
    """Instances that do different things all raise, before any has done its own."""
    ir, is_second = on.ir(), popdist.getInstanceIndex() == 1
    with ir.main_graph:
        total = xljax.variable(0.0)
        total += collectives.replicated_all_reduce(xljax.variable(1.0))
    with on.session(ir, weights_to_host_on_exit=False) as other, on.session(ir) as session:
        doings = r"(?s)0 runs session \d+ \(replica_checks.py:\d+\).*1 downloads the weights"
        with pytest.raises(xljax.errors.RunError, match=doings):
            session.weights_to_host() if is_second else session.run()
        with pytest.raises(xljax.errors.RunError, match="out of step"):
            (other if is_second else session).run()
        with pytest.raises(ValueError, match="seven" * 30):
            popdist.execute_on_instances({1}, int, "seven" * 30)
        session.run()
    assert session.get_tensor_data(total) == on.count


def main(replication, platform, *names):
    for name in names:
        check, layout = name.split(":")
        count = replication if replication == "popdist" else int(replication)
        try:
            globals()[check](Setting(count, layout, None if platform == "default" else platform))
            print("passed", name)
        except Exception:
            traceback.print_exc()


if __name__ == "__main__":
    main(*sys.argv[1:])
