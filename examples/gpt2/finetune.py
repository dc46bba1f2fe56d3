"""Fine-tune GPT-2 on a text with Adam, data parallel, with one layer at a time on each IPU.

A step loads a layer, runs all micro-batches through it, and goes on to the next. It keeps only each
layer's inputs. On the way back it recomputes the rest, sums the gradients and updates the layer.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from tqdm import tqdm

import corpus
import pretrained
import tables
import xljax
from model import GPT2
from tables import Parameter, Storage, Table
from xljax import Tensor, ops, transforms, trees


def loop(count: int, body: Callable[..., None], *state: Any) -> None:
    """Call `body(i, *state)` for each `i` below `count`, on the device. It may overwrite state."""

    def iteration(i: Tensor, *state: Any) -> Tensor:
        body(i, *state)
        return i + 1

    inputs = xljax.constant(0, xljax.uint32), *state
    ops.repeat(trees.create_graph(iteration, *inputs), count, *inputs)


def pull_back(
    layer: Callable[..., Tensor], dy: Tensor, seed: Tensor, *inputs: Tensor
) -> tuple[Tensor, ...]:
    """Return the gradients of a layer's floating-point inputs, from those inputs alone."""
    graph = xljax.gir().create_graph(layer, *inputs, seed=seed)
    floats = [t for t in graph.inputs if t.dtype.is_floating_point]
    info = transforms.recompute(transforms.autodiff(graph, grads_required=floats))
    given = dict(zip(graph.inputs, (*inputs, seed)))
    return ops.call(info.graph, dy, *(given[t] for t in info.inputs[1:]))


class Batch(NamedTuple):
    """One step's micro-batches on a replica."""

    tokens: Tensor
    seed: Tensor
    activations: Table
    """For each micro-batch, the input of each block and of the head. Gradients replace them."""

    def row(self, layer: Tensor | int, i: Tensor) -> Tensor:
        return i + layer * self.tokens.shape[0]

    def seed_for(self, output_row: Tensor) -> Tensor:
        """Return a seed for dropout, which is the same on the way back."""
        return ops.create_random_seed(self.seed, output_row)


class Trainer:
    """A program for one step, on tokens of the `shape` (replicas, micro-batches, batch, length)."""

    def __init__(
        self,
        model: GPT2,
        weights: pretrained.Weights,
        shape: tuple[int, int, int, int],
        rate: float,
        storage: Storage = "sharded",
    ) -> None:
        self.model, self.shape, self.rate = model, shape, rate
        replicas, self.micro_batches, size, length = shape
        self.ir = xljax.Ir(replication=replicas)
        with self.ir.main_graph, xljax.in_sequence():
            self.tokens = xljax.h2d_stream((*shape[1:3], length + 1), xljax.int32, "tokens")
            self.seeds = xljax.h2d_stream((2,), xljax.uint32, "seeds")
            self.loss = xljax.d2h_stream((), xljax.float32, "loss")
            self.steps = xljax.variable(0, name="steps")
            self.position = xljax.variable(0, name="position")  # in the text
            names = "table", "positions", "gain", "shift", "head_table"
            outer = zip([*weights.embedding, *weights.norm, *weights.untied], names)
            ends = [tables.parameter([w], name, storage) for w, name in outer]
            inner = enumerate(zip(*weights.blocks))
            blocks = [tables.parameter(w, f"blocks.{i}", storage) for i, w in inner]

            rows = (model.layers + 1) * self.micro_batches
            activations = tables.scratch(rows, (size, length, model.width), storage)
            with transforms.merge_exchange(), xljax.in_sequence(False):
                batch = Batch(ops.host_load(self.tokens), ops.host_load(self.seeds), activations)
            self.step(batch, ends, blocks)

    def step(self, batch: Batch, ends: list[Parameter], blocks: list[Parameter]) -> None:
        """Go forward and back. `ends` are the weights before and after the blocks."""
        totals = [*map(tables.zero_gradient, ends)]
        in_head = 0 if self.model.tied else 4, 2, 3
        head, head_totals = [ends[i] for i in in_head], [totals[i] for i in in_head]
        count, loss = self.micro_batches, ops.init((), xljax.float32)
        row = xljax.constant(0)  # the only one that the ends have
        embedding = functools.partial(tables.weights, ends[:2], row)

        loop(count, self.embed, batch, embedding())
        loop(self.model.layers, self.forward, batch, blocks)
        loop(count, self.head, batch, tables.weights(head, row), head_totals, loss)
        loop(self.model.layers, self.backward, batch, blocks, self.steps)
        loop(count, self.embed_back, batch, embedding(), totals[:2])
        tables.update(ends, row, totals, self.steps, self.rate)

        ops.host_store(self.loss, ops.collectives.replicated_all_reduce(loss, "mean"))
        ops.add_(self.steps, xljax.constant(1))
        ops.add_(self.position, xljax.constant(math.prod(self.shape)))

    def embed(self, i: Tensor, batch: Batch, weights: list[Tensor]) -> None:
        x = self.model.embed(batch.tokens[i][:, :-1], *weights, seed=batch.seed_for(i))
        tables.store((batch.activations, i, x))

    def block(self, x: Tensor, layer: Tensor, *weights: Tensor, seed: Tensor) -> Tensor:
        return self.model.block(x, *weights, layer=layer, seed=seed)

    def forward(self, layer: Tensor, batch: Batch, blocks: list[Parameter]) -> None:
        def micro_batch(i: Tensor, layer: Tensor, batch: Batch, weights: list[Tensor]) -> None:
            below, above = batch.row(layer, i), batch.row(layer + 1, i)
            (x,) = tables.load((batch.activations, below))
            y = self.block(x, layer, *weights, seed=batch.seed_for(above))
            tables.store((batch.activations, above, y))

        loop(self.micro_batches, micro_batch, layer, batch, tables.weights(blocks, layer))

    def head(
        self, i: Tensor, batch: Batch, weights: list[Tensor], totals: list[Tensor], loss: Tensor
    ) -> None:
        def share(inputs: list[Tensor], labels: Tensor) -> Tensor:
            return self.model.loss(inputs[0], labels, *inputs[1:]) / self.micro_batches

        row = batch.row(self.model.layers, i)
        inputs = tables.load((batch.activations, row)) + weights
        value, (dx, *gradients) = trees.value_and_grad(share)(inputs, batch.tokens[i][:, 1:])
        loss += value
        tables.accumulate(totals, gradients)
        tables.store((batch.activations, row, dx))

    def backward(self, layer: Tensor, batch: Batch, blocks: list[Parameter], steps: Tensor) -> None:
        def micro_batch(
            i: Tensor, layer: Tensor, batch: Batch, weights: list[Tensor], totals: list[Tensor]
        ) -> None:
            below, above = batch.row(layer, i), batch.row(layer + 1, i)
            x, dy = tables.load((batch.activations, below), (batch.activations, above))
            dx, *gradients = pull_back(self.block, dy, batch.seed_for(above), x, layer, *weights)
            tables.accumulate(totals, gradients)
            tables.store((batch.activations, below, dx))

        layer, totals = self.model.layers - 1 - layer, [*map(tables.zero_gradient, blocks)]
        loop(self.micro_batches, micro_batch, layer, batch, tables.weights(blocks, layer), totals)
        tables.update(blocks, layer, totals, steps, self.rate)

    def embed_back(
        self, i: Tensor, batch: Batch, weights: list[Tensor], totals: list[Tensor]
    ) -> None:
        (dy,), tokens = tables.load((batch.activations, i)), batch.tokens[i][:, :-1]
        gradients = pull_back(self.model.embed, dy, batch.seed_for(i), tokens, *weights)
        tables.accumulate(totals, gradients)

    def train(self, session: xljax.Session, text: np.ndarray) -> Iterator[tuple[int, float]]:
        """Go on from where the variables stand, and yield each step's number and loss."""
        replicas, *_, length = self.shape
        done, start = (int(session.get_tensor_data(t)) for t in (self.steps, self.position))
        firsts = np.arange(0, math.prod(self.shape), length).reshape(*self.shape[:3], 1)
        for step, position in enumerate(itertools.count(start, math.prod(self.shape)), done + 1):
            tokens = text[(position + firsts + np.arange(length + 1)) % len(text)]
            seeds = xljax.create_seeds(0, offset=step, replicas=replicas)
            feed = {self.tokens: tokens if replicas > 1 else tokens[0], self.seeds: seeds}
            yield step, session.run(feed)[self.loss].item(0)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file; by default Python's own help")
    parser.add_argument("--model", default=pretrained.DEFAULT, help="a name or a folder")
    parser.add_argument("--steps", type=int, default=10, help="to take now")
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--micro-batches", type=int, default=2, help="on a replica in a step")
    parser.add_argument("--batch", type=int, default=1, help="sequences in a micro-batch")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--dropout", type=float, default=0.0, help="the probability")
    parser.add_argument("--storage", choices=get_args(Storage), default="sharded")
    parser.add_argument("--save", type=Path, help="a checkpoint to write")
    parser.add_argument("--save-every", type=int, default=100, help="steps, and at the end")
    parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
    options = parser.parse_args(arguments)
    shape = options.replicas, options.micro_batches, options.batch, options.length

    if min(options.steps, options.save_every, *shape) < 1 or not 0 <= options.dropout < 1:
        sys.exit("All counts must be at least 1, and --dropout from 0 to below 1.")
    if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
        sys.exit(f"Cannot save to {options.save}: name a file in a folder that exists.")
    if options.resume and not options.resume.is_file():
        sys.exit(f"Cannot resume from {options.resume}: there is no such file.")
    model, tokenizer = pretrained.load(options.model)
    if options.length > model.context:
        sys.exit(f"--length is beyond the model's context length of {model.context}.")
    text = corpus.read(options.text, tokenizer, least=options.length + 1)
    pretrained.check_tokens(model, text)
    model = dataclasses.replace(model, dropout=options.dropout)
    weights = pretrained.load_weights(options.model, model)

    print("Storage   On each IPU: variables        peak   Remote, for each replica")
    for storage in get_args(Storage):
        candidate = Trainer(model, weights, shape, options.learning_rate, storage)
        if storage == options.storage:
            trainer = candidate
        report = xljax.report.estimate(candidate.ir)
        del candidate  # which holds three copies of the weights
        sizes = report.ipus[0].variable_bytes, report.ipus[0].peak_bytes, report.remote_bytes
        print("{:8}{:20.1f} MiB{:8.1f} MiB{:23.1f} MiB".format(storage, *np.divide(sizes, 2**20)))

    session = xljax.Session(trainer.ir, "ipu_model", weights_to_host_on_exit=False)
    try:
        if options.resume:
            session.load(options.resume)
        with session, tqdm(range(options.steps), unit="step", disable=None) as progress:
            for index, (step, loss) in zip(progress, trainer.train(session, text)):
                progress.write(f"Step {step}: loss {loss:.6f}")
                if options.save and (step % options.save_every == 0 or index + 1 == options.steps):
                    session.save(options.save)
    except (xljax.errors.CheckpointError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
