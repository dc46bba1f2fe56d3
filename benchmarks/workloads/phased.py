"""Training in phases, as large PopXL models do it: one layer at a time, from remote memory."""

import numpy as np

import xljax
from xljax import ops, transforms
from xljax.ops import collectives, var_updates

LAYERS, BATCHES, HIDDEN = 3, 4, xljax.TensorSpec((16, 64), xljax.float16)
BLOCKS = 4


def layer(x, seed, *weights):
    """Apply residual blocks, each with a matrix, a bias, and the two weights of a layer norm."""
    for block in range(BLOCKS):
        matrix, bias, *norm = weights[4 * block : 4 * block + 4]
        seed, mask_seed = ops.split_random_seed(seed)
        x = ops.layer_norm(x + ops.dropout(ops.gelu(x @ matrix + bias), mask_seed, 0.1), *norm)
    return x


def counted_loop(count, body, *carried):
    """Repeat `body(index, *carried)`, which returns what it carries on."""

    @xljax.in_sequence()
    def iteration(index, *carried):
        return index + 1, *body(index, *carried)

    start = ops.init((), xljax.int32, init_type="zero")
    graph = xljax.gir().create_graph(iteration, start, *carried)
    return ops.repeat(graph, count, start, *carried)[1:]


class Parameter:
    """One weight of all layers, with its gradient and Adam's moments, in shards."""

    def __init__(self, shape, rng):
        def stored(dtype, scale):
            buffer = xljax.replica_sharded_buffer(shape, dtype, entries=LAYERS)
            for entry in range(LAYERS):
                value = rng.normal(0, scale, shape)
                xljax.remote_replica_sharded_variable(abs(value), buffer, entry, dtype)
            return buffer

        self.spec = xljax.TensorSpec(shape, xljax.float16)
        self.weight, self.gradient = stored(xljax.float16, 0.1), stored(xljax.float16, 0)
        self.moments = [stored(xljax.float32, 0) for _ in range(2)]

    def update(self, depth):
        buffers = self.weight, self.gradient, *self.moments
        weight, gradient, first, second = loaded = [ops.remote_load(b, depth) for b in buffers]
        var_updates.accumulate_moving_average_(first, gradient, 0.9)
        var_updates.accumulate_moving_average_square_(second, gradient, 0.99)
        step = ops.cast(var_updates.adam_updater(first, second), weight.dtype)
        ops.scaled_add_(weight, step, b=-1e-3)
        for buffer, value in zip(buffers, loaded):
            ops.remote_store(buffer, depth, value)


class Phases:
    """The forward pass, the backward pass and the update, each for the layer at some depth."""

    def __init__(self):
        rng, width = np.random.default_rng(0), HIDDEN.shape[1]
        shapes = [(width, width), (width,), (width,), (width,)] * BLOCKS
        self.parameters = [Parameter(shape, rng) for shape in shapes]
        self.hidden = xljax.remote_buffer(HIDDEN.shape, HIDDEN.dtype, (LAYERS + 1) * BATCHES)
        self.seeds = xljax.remote_buffer((2,), xljax.uint32, LAYERS * BATCHES)
        specs = HIDDEN, xljax.TensorSpec((2,), xljax.uint32), *(p.spec for p in self.parameters)
        self.layer = xljax.gir().create_graph(layer, *specs)
        x, _, *weights = self.layer.inputs
        self.gradient = transforms.autodiff(self.layer, grads_required=[x, *weights])

    def whole_weights(self, depth):
        with transforms.io_tile_exchange():
            shards = [ops.remote_load(p.weight, depth) for p in self.parameters]
        return [collectives.replicated_all_gather(ops.io_tile_copy(shard)) for shard in shards]

    def forward(self, depth, seed):
        def micro_batch(index, seed, first_entry, *weights):
            entry = first_entry + index
            seed, own = ops.split_random_seed(seed)
            ops.remote_store(self.seeds, entry, own)
            y = ops.call(self.layer, ops.remote_load(self.hidden, entry), own, *weights)[0]
            ops.remote_store(self.hidden, entry + BATCHES, y)
            return seed, first_entry, *weights

        weights = self.whole_weights(depth)
        return counted_loop(BATCHES, micro_batch, seed, depth * BATCHES, *weights)[:1]

    def backward(self, layers_done):
        depth, count = LAYERS - 1 - layers_done, len(self.parameters)

        def micro_batch(index, first_entry, *carried):
            entry, weights = first_entry + index, carried[count:]
            x, seed = ops.remote_load(self.hidden, entry), ops.remote_load(self.seeds, entry)
            saved = self.gradient.inputs_dict(ops.call_with_info(self.layer, x, seed, *weights))
            dy = ops.remote_load(self.hidden, entry + BATCHES)
            dx, *gradients = ops.call(self.gradient.graph, dy, inputs_dict=saved)
            ops.remote_store(self.hidden, entry, dx)
            return first_entry, *map(ops.add, carried, gradients), *weights

        zeros = [ops.init(p.spec.shape, p.spec.dtype, init_type="zero") for p in self.parameters]
        weights = self.whole_weights(depth)
        _, *sums = counted_loop(BATCHES, micro_batch, depth * BATCHES, *zeros, *weights)
        for parameter, total in zip(self.parameters, sums):
            shard = collectives.replicated_reduce_scatter(total, "mean", None, True)
            ops.remote_store(parameter.gradient, depth, shard)
        return ()

    def update(self, depth):
        for parameter in self.parameters:
            parameter.update(depth)
        return ()


def build(layout):
    """Return the program for two replicas, its inputs, and a tensor that is worth watching."""
    ir = xljax.Ir(replication=2)
    ir.options.replica_layout = layout
    with ir.main_graph, xljax.in_sequence():
        phases = Phases()
        batches = xljax.h2d_stream((BATCHES, *HIDDEN.shape), HIDDEN.dtype)
        seeds = xljax.h2d_stream((2,), xljax.uint32)
        loaded = ops.host_load(batches)
        for index in range(BATCHES):
            ops.remote_store(phases.hidden, index, loaded[index])
        counted_loop(LAYERS, phases.forward, ops.host_load(seeds))
        counted_loop(LAYERS, phases.backward)
        counted_loop(LAYERS, phases.update)
    rng = np.random.default_rng(1)
    inputs = {
        batches: rng.normal(size=(2, *batches.shape)).astype(np.float16),
        seeds: rng.integers(2**32, size=(2, 2), dtype=np.uint32),
    }
    return ir, inputs, phases.layer.outputs[0]
