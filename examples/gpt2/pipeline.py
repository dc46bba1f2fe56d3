"""Score a text with GPT-2, or train on it, with the layers as a pipeline over several IPUs.

The first IPU also has the embedding, and the last one the head. The two share the table of tokens,
unless the model unties it.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np

import corpus
import pretrained
import xljax
from model import GPT2
from xljax import Tensor, ops
from xljax.transforms import Stage, pipeline


class Pipeline:
    """A program for tokens of the shape `(micro_batches, batch, length)`.

    It streams each micro-batch's loss and, with a `learning_rate`, takes a step down their mean.
    """

    def __init__(
        self,
        model: GPT2,
        weights: pretrained.Weights,
        shape: tuple[int, ...],
        ipus: int = 4,
        learning_rate: float | None = None,
        recompute: bool = False,
    ) -> None:
        self.model = model
        self.ir = ir = xljax.Ir()
        ir.num_host_transfers = shape[0]
        with ir.main_graph, xljax.in_sequence():
            self.tokens = xljax.h2d_stream(shape[1:], xljax.int32, "tokens")
            self.labels = xljax.h2d_stream(shape[1:], xljax.int32, "labels")
            self.losses = xljax.d2h_stream((), xljax.float32, "losses")
            table, positions, *norm = map(xljax.variable, weights.embedding + weights.norm)
            blocks = [[*map(xljax.variable, block)] for block in weights.blocks]
            untied = [*map(xljax.variable, weights.untied)]
            self.weights = [table, positions, *norm, *itertools.chain(*blocks), *untied]

            def stage(function, layers, received, *ends):
                own = [w for layer in layers for w in blocks[layer]], *ends
                graph = ir.create_graph(function, int(layers[0]), *received, *own)
                return Stage(graph, *own, recompute=recompute)

            x = xljax.TensorSpec((*shape[1:], model.width), xljax.float32)
            first, *middle, last = np.array_split(range(model.layers), ipus)
            stages = [
                stage(self.first, first, [], [table, positions]),
                *(stage(self.layers, layers, [x]) for layers in middle),
                stage(self.last, last, [x], [*(untied or [table]), *norm]),
            ]
            trained = self.weights if learning_rate else []
            for w, grad in pipeline(stages, shape[0], grads_required=trained).grads.items():
                with xljax.ipu(w.ipu):
                    ops.var_updates.accumulate_(w, grad, -learning_rate)

    def first(self, layer: int, blocks: list[Tensor], embedding: list[Tensor]) -> Tensor:
        return self.layers(layer, self.model.embed(ops.host_load(self.tokens), *embedding), blocks)

    def layers(self, layer: int, x: Tensor, blocks: list[Tensor]) -> Tensor:
        """Apply the layers from `layer` on, each with 12 of the weights."""
        for i in range(len(blocks) // 12):
            x = self.model.block(x, *blocks[12 * i : 12 * (i + 1)], layer=layer + i)
        return x

    def last(self, layer: int, x: Tensor, blocks: list[Tensor], head: list[Tensor]) -> Tensor:
        loss = self.model.loss(self.layers(layer, x, blocks), ops.host_load(self.labels), *head)
        ops.host_store(self.losses, loss)
        return loss


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file; by default Python's own help")
    parser.add_argument("--model", default=pretrained.DEFAULT, help="a name or a folder")
    parser.add_argument("--ipus", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, default=8, help="in a step")
    parser.add_argument("--batch", type=int, default=1, help="sequences in a micro-batch")
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--train", action="store_true", help="by gradient descent")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--recompute", action="store_true", help="stash only the stages' inputs")
    options = parser.parse_args(arguments)

    model, tokenizer = pretrained.load(options.model)
    shape = (options.micro_batches, options.batch, options.length)
    if min(options.steps, *shape) < 1:
        sys.exit("--steps, --micro-batches, --batch and --length must be at least 1.")
    if options.length > model.context:
        sys.exit(f"--length is beyond the model's context length of {model.context}.")
    if not 2 <= options.ipus <= model.layers:
        sys.exit(f"--ipus must be from 2 to the model's {model.layers} layers.")
    tokens = corpus.read(options.text, tokenizer, least=options.length + 1)
    pretrained.check_tokens(model, tokens)

    weights = pretrained.load_weights(options.model, model)
    learning_rate = options.learning_rate if options.train else None
    program = Pipeline(model, weights, shape, options.ipus, learning_rate, options.recompute)
    for usage in xljax.report.estimate(program.ir).ipus:
        weights_size, peak = usage.variable_bytes / 2**20, usage.peak_bytes / 2**20
        print(f"IPU {usage.ipu}: {weights_size:.1f} MiB of weights, {peak:.1f} MiB at the peak")

    # A short text starts again. A stream with a single row has no axis of rows.
    steps = (options.steps, *shape[shape[0] == 1 :])
    inputs, labels = np.resize(tokens[:-1], steps), np.resize(tokens[1:], steps)
    with xljax.Session(program.ir, "ipu_model", weights_to_host_on_exit=False) as session:
        for step in range(options.steps):
            feed = {program.tokens: inputs[step], program.labels: labels[step]}
            losses = session.run(feed)[program.losses].ravel()
            each = " ".join(f"{loss:.4f}" for loss in losses)
            print(f"Step {step + 1}: loss {losses.mean():.4f} (micro-batches: {each})", flush=True)


if __name__ == "__main__":
    main()
