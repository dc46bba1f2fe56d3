"""What a program means: in NumPy, by mutation, and for pure programs in plain JAX."""

from collections import defaultdict

import jax.numpy as jnp
import numpy as np

from random_programs.generate import ENTRIES


def ramp(shape, start, dtype=np.int32):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) + start).astype(dtype)


def stream_row(shape, run, row, replica):
    return ramp(shape, 7 * run - 3 * row + 5 * replica)


def arrange(xp, statement, arrays):
    kind, attribute = statement.kind, statement.attribute
    if kind == "reshape":
        return arrays[0].reshape(attribute)
    if kind == "transpose":
        return arrays[0].T
    if kind == "slice":
        return arrays[0][(slice(None),) * attribute[0] + (attribute[1],)]
    return xp.concatenate(arrays, attribute)


def redundancy(xp, statement, x):
    kind, attribute = statement.kind, statement.attribute
    if kind == "split":
        return xp.split(x, attribute[:-1])
    if kind == "pad":
        return [xp.pad(x, [attribute] + [(0, 0)] * (x.ndim - 1))]
    return [-x if kind == "minus_one" else x]


# A tensor is an array of cells, each a NumPy view of one element of some storage. Unlike NumPy's
# strided views, such arrays can be concatenated and reshaped without losing the connection.


def allocate(values):
    storage = np.array(values, np.int32)
    cells = np.empty(storage.shape, object)
    for index in np.ndindex(storage.shape):
        cells[index] = storage[(*index, ...)]
    return cells


def read(cells):
    return np.array([int(cell) for cell in cells.flat], np.int32).reshape(cells.shape)


def write(cells, values):
    for cell, value in zip(cells.flat, np.asarray(values).flat):
        cell[...] = value
    return cells


class Machine:
    """Runs a stateful program again and again. There is a stream and a buffer for each shape."""

    def __init__(self, program, replica=0):
        self.program, self.replica = program, replica
        self.variables = [allocate(ramp(s, 10 * i)) for i, s in enumerate(program.parameters)]
        self.buffers = {}
        self.runs = 0

    def run(self):
        """Return the program's outputs. `loaded` and `stored` then tell of the streams."""
        self.loaded, self.stored = defaultdict(int), defaultdict(list)
        outputs = self.function(self.program, self.variables)
        self.runs += 1
        return outputs

    def function(self, function, parameters):
        values = list(parameters)
        self.block(function.body, values)
        return [read(values[index]) for index in function.outputs]

    def block(self, statements, values):
        for statement in statements:
            values += self.statement(statement, [values[i] for i in statement.operands], values)

    def statement(self, statement, operands, values):
        kind, attribute = statement.kind, statement.attribute
        arrays = [read(cells) for cells in operands]
        match kind:
            case "fresh":
                return [allocate(ramp(*attribute))]
            case "add" | "mul" | "sum" | "identity":
                ufunc = {"add": np.add, "mul": np.multiply, "sum": np.sum, "identity": np.copy}
                return [allocate(np.asarray(ufunc[kind](*arrays)).astype(np.int32))]
            case "cast" | "minus_one" | "split" | "pad":
                return [allocate(x) for x in redundancy(np, statement, arrays[0])]
            case "add_":
                return [write(operands[0], np.add(*arrays))]
            case "relu_":
                return [write(operands[0], np.maximum(arrays[0], 0))]
            case "assign":
                return [write(operands[0], arrays[1])]
            case "reshape" | "transpose" | "slice" | "concat":
                view = arrange(np, statement, operands)
                return [view if statement.view else allocate(read(view))]
            case "merged":
                self.block(attribute, values)
                return []
            case "call":
                return self.call(attribute[0], operands)
            case "repeat":
                return self.repeat(*attribute, operands)
            case "conditional":
                taken = 0 if arrays[0].sum() % 2 else 1
                branches, arguments = attribute
                return self.call(branches[taken], [values[i] for i in arguments[taken]])
        return self.transfer(kind, *attribute, operands[0], arrays)

    def transfer(self, kind, shape, offset, cells, arrays):
        if kind == "host_load":
            self.loaded[shape] += 1
            return [allocate(stream_row(shape, self.runs, self.loaded[shape] - 1, self.replica))]
        if kind == "host_store":
            self.stored[shape].append(arrays[0])
            return []
        buffer = self.buffers.setdefault(shape, np.zeros((ENTRIES, *shape), np.int32))
        entry = buffer[arrays[1].sum(dtype=np.int32) % ENTRIES if offset is None else offset, ...]
        if kind == "remote_store":
            entry[...] = arrays[0]
            return []
        return [write(cells, entry) if kind == "remote_load_" else allocate(entry)]

    def call(self, function, arguments):
        copies = [allocate(read(cells)) for cells in arguments]
        outputs = self.function(function, copies)
        self.copy_back(function, copies, arguments)
        return [allocate(output) for output in outputs]

    def repeat(self, function, count, arguments):
        original = [read(cells) for cells in arguments]
        outputs = original[: len(function.outputs)]
        copies = [allocate(array) for array in original]
        for _ in range(count):
            for index, by_ref in enumerate(function.by_ref):
                if index < len(outputs):
                    copies[index] = allocate(outputs[index])
                elif not by_ref:
                    copies[index] = allocate(original[index])
            outputs = self.function(function, copies)
        self.copy_back(function, copies, arguments)
        return [allocate(output) for output in outputs]

    def copy_back(self, function, copies, arguments):
        for by_ref, copy, cells in zip(function.by_ref, copies, arguments):
            if by_ref:
                write(cells, read(copy))


def in_jax(function, *parameters):
    """Evaluate a pure program with JAX. Loops are unrolled, and conditions must be concrete."""
    values = list(parameters)
    for statement in function.body:
        arrays = [values[index] for index in statement.operands]
        match statement.kind:
            case "fresh":
                values.append(jnp.asarray(ramp(*statement.attribute, np.float32) / 4))
            case "add":
                values.append(arrays[0] + arrays[1])
            case "mul":
                values.append(jnp.tanh(arrays[0]) * arrays[1])
            case "tanh" | "sum":
                values.append(getattr(jnp, statement.kind)(arrays[0]))
            case "cast" | "minus_one" | "split" | "pad":
                values += redundancy(jnp, statement, arrays[0])
            case "identity" | "ipu_copy":
                values.append(arrays[0])
            case "call":
                values += in_jax(statement.attribute[0], *arrays)
            case "repeat":
                body, count = statement.attribute
                for _ in range(count):
                    arrays[: len(body.outputs)] = in_jax(body, *arrays)
                values += arrays[: len(body.outputs)]
            case "conditional":
                taken = 0 if arrays[0].sum() > 0.1 else 1
                branches, arguments = statement.attribute
                values += in_jax(branches[taken], *(values[i] for i in arguments[taken]))
            case _:
                values.append(arrange(jnp, statement, arrays))
    return [values[index] for index in function.outputs]
