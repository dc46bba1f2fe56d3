"""Hypothesis strategies for programs.

A function's values are numbered: its parameters first, then the results of each statement.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from hypothesis import strategies as st

SHAPES = [(), (2,), (4,), (2, 2), (2, 3)]
ENTRIES = 3
MAX_DEPTH = 3

ARRANGEMENTS = ["reshape", "transpose", "slice", "concat"]
CONTROL_FLOW = ["call", "repeat", "conditional"]
TRANSFERS = ["host_load", "host_store", "remote_load", "remote_load_", "remote_store"]
PURE = ["add", "mul", "tanh", "sum", "identity", "ipu_copy", *ARRANGEMENTS, *CONTROL_FLOW]
STATEFUL = [
    *("add", "mul", "sum", "identity", "merged"),
    *("add_", "add_", "add_", "relu_", "assign"),
    *ARRANGEMENTS * 2,
    *CONTROL_FLOW * 2,
    *TRANSFERS,
]
COLLECTIVES = [
    f"{kind}:{stride},{size}"
    for kind in ("replicated_all_reduce", "replicated_all_reduce_", "piece")
    for stride, size in [(1, 4), (1, 2), (2, 2)]
]
REDUNDANT = ["identity", "fresh", "cast", "minus_one", "transposes", "split", "padded_sum"]


class Statement(NamedTuple):
    kind: str
    operands: tuple = ()
    attribute: object = None
    view: bool = False


@dataclass(eq=False)
class Function:
    parameters: list  # of shapes
    by_ref: list
    body: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    output_shapes: list = field(default_factory=list)


class Writer:
    """Draws the body of one function."""

    def __init__(self, random, kinds, library, function, depth):
        self.random, self.kinds, self.library, self.depth = random, kinds, library, depth
        self.body = function.body
        self.shapes = list(function.parameters)

    def emit(self, kind, operands=(), attribute=None, results=(), view=False):
        self.body.append(Statement(kind, tuple(operands), attribute, view))
        self.shapes += results
        return len(self.shapes) - 1

    def pick(self, shape=None, avoid=()):
        """Return a value, of this shape if one is given. Recent ones make for longer chains."""
        fitting = [i for i, s in enumerate(self.shapes) if shape in (None, s) and i not in avoid]
        if fitting:
            return self.random.choice(fitting + fitting[-2:])
        shape = self.random.choice(SHAPES) if shape is None else shape
        return self.emit("fresh", (), (shape, self.random.randint(-3, 3)), [shape])

    def statement(self, kinds):
        random, kind = self.random, self.random.choice(kinds)
        if kind in CONTROL_FLOW:
            return self.control_flow(kind) if self.depth < MAX_DEPTH else None
        if kind == "merged":
            outer, self.body = self.body, []
            for _ in range(random.randint(2, 4)):
                self.statement(TRANSFERS)
            outer.append(Statement("merged", attribute=self.body))
            self.body = outer
            return None
        a = self.pick()
        shape = self.shapes[a]
        if kind in ARRANGEMENTS:
            return self.arrange(kind, a, shape)
        if kind in ("fresh", "transposes", "split", "padded_sum"):
            return self.redundancy(kind, a, shape)
        if kind in TRANSFERS:
            # An offset is a number, or is computed from a value at run time.
            offset = random.choice([None, *range(ENTRIES)])
            operands = (a, self.pick()) if offset is None else (a,)
            return self.emit(kind, operands, (shape, offset), [shape] * ("load" in kind))
        if kind in ("add", "mul", "add_", "assign"):
            b = self.pick(shape if kind == "assign" else random.choice([shape, shape, ()]))
            return self.emit(kind, (a, b), results=[shape])
        return self.emit(kind, (a,), results=[() if kind == "sum" else shape])

    def arrange(self, kind, a, shape):
        random, operands, attribute = self.random, [a], None
        size = math.prod(shape)
        if kind == "reshape" or not shape:
            kind = "reshape"
            rows = random.choice([n for n in range(1, size + 1) if size % n == 0])
            attribute = result = random.choice([(size,), (rows, size // rows)])
        elif kind == "transpose":
            result = shape[::-1]
        else:
            axis = random.randrange(len(shape))
            if kind == "slice":
                start, step = random.randrange(shape[axis]), random.choice([1, 1, 2, -1])
                stop = random.choice([None, start + 1]) if step > 0 else None
                attribute = axis, slice(start, stop, step)
                length = len(range(shape[axis])[attribute[1]])
            else:
                operands += [self.pick(shape)] * (size <= 8)
                attribute, length = axis, shape[axis] * len(operands)
            result = (*shape[:axis], length, *shape[axis + 1 :])
        return self.emit(kind, operands, attribute, [result], view=random.random() < 0.75)

    def redundancy(self, kind, a, shape):
        random = self.random
        if kind == "fresh" or not shape:
            return self.emit("fresh", (), (shape, random.randint(-3, 3)), [shape])
        if kind == "split":
            size = random.randint(1, shape[0])
            sizes = [n for n in (size, shape[0] - size) if n]
            return self.emit(kind, (a,), sizes, [(n, *shape[1:]) for n in sizes])

        def perhaps_write():
            if "add_" in self.kinds and random.random() < 0.3:
                self.statement(["add_"])

        if kind == "transposes":
            first = self.arrange("transpose", a, shape)
            perhaps_write()
            return self.arrange("transpose", first, shape[::-1])
        border = max(1, shape[0] + random.randint(-1, 1))  # they overlap, touch or leave a gap
        padded = (shape[0] + border, *shape[1:])
        first = self.emit("pad", (a,), (border, 0), [padded])
        second = self.emit("pad", (self.pick(shape),), (0, border), [padded])
        perhaps_write()
        return self.emit("add", (first, second), results=[padded])

    def control_flow(self, kind):
        random = self.random
        if kind == "conditional":
            shapes = [self.shapes[self.pick()] for _ in range(random.randint(0, 2))]
            branches = [self.callee(lambda _: shapes) for _ in range(2)]
            arguments = [self.arguments(branch) for branch in branches]
            return self.emit(kind, [self.pick()], (branches, arguments), shapes)
        if kind == "repeat":
            callee = self.callee(lambda inputs: inputs[: random.randint(0, len(inputs))])
        elif self.library and random.random() < 0.3:
            callee = random.choice(self.library)
        else:
            callee = self.callee(lambda _: [None] * random.randint(0, 3))
        attribute = callee, random.randint(0, 3)
        return self.emit(kind, self.arguments(callee), attribute, callee.output_shapes)

    def callee(self, output_shapes):
        random = self.random
        shapes = [self.shapes[self.pick()] for _ in range(random.randint(1, 3))]
        by_ref = ["add_" in self.kinds and random.random() < 0.6 for _ in shapes]
        function = Function(shapes, by_ref)
        writer = Writer(random, self.kinds, self.library, function, self.depth + 1)
        writer.fill(function, random.randint(1, 5), output_shapes(shapes))
        self.library.append(function)
        return function

    def arguments(self, callee):
        chosen, referenced = [], []
        for shape, by_ref in zip(callee.parameters, callee.by_ref):
            chosen.append(self.pick(shape, avoid=referenced * by_ref))
            referenced += chosen[-1:] * by_ref
        return chosen

    def fill(self, function, length, output_shapes):
        for _ in range(length):
            self.statement(self.kinds)
        function.outputs = [self.pick(shape) for shape in output_shapes]
        function.output_shapes = [self.shapes[index] for index in function.outputs]


def _main(random, kinds):
    shapes = [random.choice(SHAPES) for _ in range(random.randint(1, 3))]
    function = Function(shapes, [False] * len(shapes))
    writer = Writer(random, kinds, [], function, depth=0)
    writer.fill(function, random.randint(6, 14), [])
    function.outputs, function.output_shapes = list(range(len(writer.shapes))), writer.shapes
    return function


def _programs(kinds):
    # Programs from a plain generator are far richer than those from Hypothesis's own draws.
    return st.randoms(use_true_random=True).map(lambda random: _main(random, kinds))


stateful_programs = _programs(STATEFUL)
"""The parameters are variables, and every value is an output."""
pure_programs = _programs(PURE)
collective_programs = _programs(STATEFUL + ["host_load"] * 3 + COLLECTIVES)


def _with_few_outputs(program, random):
    program.outputs = [index for index in program.outputs if random.random() < 0.4] or [0]
    program.output_shapes = [program.output_shapes[index] for index in program.outputs]
    return program


def _redundant_programs(kinds):
    randoms = st.randoms(use_true_random=True)
    return st.builds(_with_few_outputs, _programs(kinds + REDUNDANT * 2), randoms)


redundant_stateful_programs = _redundant_programs(STATEFUL)
"""They have much to simplify, and values that nothing reads at the end."""
redundant_pure_programs = _redundant_programs(PURE)
