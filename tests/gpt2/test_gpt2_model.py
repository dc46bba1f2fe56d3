import numpy as np

import pretrained
import xljax
from gpt2_reference import Reference
from helpers import run
from xljax import ops


def test_embedding_blocks_and_head_as_graphs_give_pytorchs_logits_and_loss(tiny_gpt2):
    reference = Reference(tiny_gpt2)
    model, _ = pretrained.load(tiny_gpt2)
    weights = pretrained.load_weights(tiny_gpt2, model)
    tokens, labels = np.random.default_rng(0).integers(0, model.vocabulary, (2, 3, 7), np.int32)

    def call(function, *inputs):
        return ops.call(xljax.gir().create_graph(function, *inputs), *inputs)[0]

    def build(tokens, labels):
        table, positions, *norm = map(xljax.variable, weights.embedding + weights.norm)
        x = call(model.embed, tokens, table, positions)
        for block in weights.blocks:
            x = call(model.block, x, *map(xljax.variable, block))
        return call(model.head, x, table, *norm), call(model.loss, x, labels, table, *norm)

    logits, loss = run(build, tokens, labels)
    np.testing.assert_allclose(logits, reference.logits(tokens).detach(), atol=1e-4)
    np.testing.assert_allclose(loss, reference.loss(tokens, labels).item(), atol=1e-5)
