"""Random programs in xljax, and the checks that one does what the evaluators say."""

import functools

import jax
import numpy as np

import xljax
from helpers import run as run_once
from helpers import store
from random_programs.evaluate import Machine, in_jax, ramp, read, stream_row
from random_programs.generate import ENTRIES
from xljax import ops, transforms

RUNS = 3


class Builder:
    def __init__(self, ir, dtype):
        self.ir, self.dtype = ir, dtype
        self.graph = functools.cache(self._graph)
        self.buffer = functools.cache(lambda shape: xljax.remote_buffer(shape, dtype, ENTRIES))
        self.inputs, self.outputs = {}, {}

    def _graph(self, function):
        with self.ir.create_empty_graph() as graph:
            pairs = zip(function.parameters, function.by_ref)
            parameters = [xljax.graph_input(s, self.dtype, "x", by_ref) for s, by_ref in pairs]
            for output in self.function(function, parameters):
                xljax.graph_output(output)
        return graph

    def function(self, function, parameters):
        values = list(parameters)
        self.block(function.body, values)
        return [values[index] for index in function.outputs]

    def block(self, statements, values):
        for statement in statements:
            results = self.statement(statement, [values[i] for i in statement.operands], values)
            values += [results] if isinstance(results, xljax.Tensor) else results or []

    def statement(self, statement, ts, values):
        kind, attribute = statement.kind, statement.attribute
        pure = self.dtype.is_floating_point
        arrange = getattr(ops, kind + "_" * statement.view, None)
        match kind:
            case "fresh":
                data = ramp(*attribute, np.float32) / 4 if pure else ramp(*attribute)
                return ops.identity(xljax.constant(data))
            case "mul" if pure:
                return ops.tanh(ts[0]) * ts[1]  # which keeps the values of long chains small
            case "cast":
                return ops.cast(ts[0], self.dtype)
            case "minus_one":
                return ts[0] * -1
            case "split":
                return ops.split(ts[0], attribute)
            case "pad":
                return ops.pad(ts[0], [attribute] + [(0, 0)] * (ts[0].rank - 1))
            case "assign":
                return ops.var_updates.copy_var_update_(*ts)
            case "ipu_copy":
                return ts[0].copy_to_ipu(1, 0).copy_to_ipu(0)
            case "reshape":
                return arrange(ts[0], attribute)
            case "slice":
                axis, key = attribute
                return arrange(ts[0], [key.start], [key.stop], [key.step], [axis])
            case "concat":
                return arrange(ts, attribute)
            case "merged":
                self.ir.options.check_inplace_ambiguity = False
                with transforms.merge_exchange(), xljax.in_sequence(False):
                    return self.block(attribute, values)
            case "call":
                return ops.call(self.graph(attribute[0]), ts)
            case "repeat":
                return ops.repeat(self.graph(attribute[0]), attribute[1], ts)
            case "conditional":
                branches, arguments = attribute
                total = ops.sum(ts[0])
                cond = ops.cast(ops.relu(total - 0.1) if pure else total % 2, xljax.bool)
                inputs = [[values[index] for index in own] for own in arguments]
                return ops.conditional(cond, *map(self.graph, branches), *inputs)
            case "host_load" | "host_store" | "remote_load" | "remote_load_" | "remote_store":
                return self.transfer(kind, *attribute, ts)
        return arrange(*ts)

    def transfer(self, kind, shape, offset, ts):
        if kind == "host_load":
            if shape not in self.inputs:
                self.inputs[shape] = xljax.h2d_stream(shape, self.dtype)
            return ops.host_load(self.inputs[shape])
        if kind == "host_store":
            if shape not in self.outputs:
                self.outputs[shape] = xljax.d2h_stream(shape, self.dtype)
            return ops.host_store(self.outputs[shape], ts[0])
        if offset is None:
            offset = (ops.sum(ts[1]) % ENTRIES + ENTRIES) % ENTRIES
        data = [] if kind == "remote_load" else ts[:1]
        return getattr(ops, kind)(self.buffer(shape), offset, *data)


def check_against_numpy(program, transform=lambda ir: None, replicas=1):
    """Run a stateful program a few times, after `transform`, and compare all that can be seen.

    Replicas start alike, and are fed different data.
    """
    expected, transfers = {}, 2
    for replica in range(replicas):
        machine = Machine(program, replica)
        for run in range(RUNS):
            outputs = machine.run()
            expected[run, replica] = outputs, machine.stored, [*map(read, machine.variables)]
            transfers = max(
                [transfers, *machine.loaded.values(), *map(len, machine.stored.values())]
            )

    ir = xljax.Ir(replicas)
    ir.num_host_transfers = transfers
    builder = Builder(ir, xljax.int32)
    with ir.main_graph, xljax.in_sequence():
        variables = [
            xljax.variable(ramp(shape, 10 * index), retrieval_mode="all_replicas")
            for index, shape in enumerate(program.parameters)
        ]
        streams = [store(t) for t in builder.function(program, variables)]
    transform(ir)

    def feed(shape, run):
        rows = [[stream_row(shape, run, i, r) for r in range(replicas)] for i in range(transfers)]
        return rows if replicas > 1 else np.squeeze(rows, 1)

    with xljax.Session(ir, "ipu_model") as session:
        for run in range(RUNS):
            results = session.run({s: feed(shape, run) for shape, s in builder.inputs.items()})
            results = {s: a.reshape(transfers, replicas, *s.shape) for s, a in results.items()}
            for replica in range(replicas):
                outputs, stored, weights = expected[run, replica]
                for stream, output in zip(streams, outputs, strict=True):
                    np.testing.assert_array_equal(results[stream][0, replica], output)
                for shape, stream in builder.outputs.items():
                    rows = stored[shape] + [np.zeros(shape)] * (transfers - len(stored[shape]))
                    np.testing.assert_array_equal(results[stream][:, replica], rows)
                for variable, weight in zip(variables, weights):
                    each = session.get_tensor_data(variable).reshape(replicas, *variable.shape)
                    np.testing.assert_array_equal(each[replica], weight)


def check_against_jax(program, build, arrays, dys):
    """Check that `build` gives a pure program's outputs, then its gradients for `dys`."""

    def loss(xs):
        outputs = in_jax(program, *xs)
        return sum((y * dy).sum() for y, dy in zip(outputs, dys)), outputs

    grads, outputs = jax.grad(loss, has_aux=True)(arrays)
    for actual, expected in zip(run_once(build, *arrays), [*outputs, *grads], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
