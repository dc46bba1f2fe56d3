"""Continue a text with GPT-2's likeliest tokens, on one replica or tensor parallel on several.

One run of one program reads the prompt in one pass, and then loops on the device for each token.
"""

import argparse
import dataclasses
import itertools
import sys
import time

import numpy as np

import pretrained
import xljax
from model import GPT2, Cache
from pretrained import Weights
from xljax import Tensor, ops, trees

SPLIT = {"embedding.0": 0, "blocks.*.[2389]": -1, "blocks.*.4": 0, "blocks.*.10": 0}
"""In a block, weights 2, 3, 8 and 9 make the heads and hidden units, and 4 and 10 take them."""


def distribute(weights: Weights, dtype: xljax.dtype) -> Weights:
    """Return variables that give each replica its heads, hidden units and rows of tokens."""
    parts, each = xljax.gir().replication_factor, xljax.gir().replica_grouping(group_size=1)
    (table, positions), blocks, norm, untied = weights
    table, *untied = (np.pad(t, [(0, -len(t) % parts), (0, 0)]) for t in (table, *untied))
    # Queries, keys and values get an axis of their own, so that each of the three is split.
    blocks = [[*b[:2], *(w.reshape(*w.shape[:-1], 3, -1) for w in b[2:4]), *b[4:]] for b in blocks]
    whole = Weights([table, positions], blocks, norm, untied)
    split = SPLIT | {"untied.0": 0} if untied else SPLIT
    return trees.variables(whole, "gpt2", dtype=dtype, replica_grouping=each, split=split)


class Generator:
    """A program that streams the `count` tokens after a prompt and, if asked, their logits."""

    def __init__(
        self,
        model: GPT2,
        weights: Weights,
        prompt: list[int],
        count: int,
        replicas: int = 1,
        dtype: xljax.dtype = xljax.float32,
        logits: bool = False,
    ) -> None:
        self.model = dataclasses.replace(model, parts=replicas)
        ir = xljax.Ir(replication=replicas)
        ir.num_host_transfers = count
        with ir.main_graph, xljax.in_sequence():
            self.tokens = xljax.d2h_stream((), xljax.int32, "tokens")
            self.logits = xljax.d2h_stream([model.vocabulary], dtype, "logits") if logits else None
            shape = (1, model.heads // replicas, len(prompt) + count, model.head_width)
            caches = [Cache(ops.init(shape, dtype), ops.init(shape, dtype)) for _ in weights.blocks]
            state = distribute(weights, dtype), caches

            first = self.step(xljax.constant([prompt]), xljax.constant(0), *state)
            ops.repeat(trees.create_graph(self.step, *first, *state), count - 1, *first, *state)
        self.session = xljax.Session(ir, "ipu_model", weights_to_host_on_exit=False)

    def step(
        self, tokens: Tensor, start: Tensor, weights: Weights, caches: list[Cache]
    ) -> tuple[Tensor, Tensor]:
        """Read tokens from the position `start` on. Return the next one, and its position."""
        x = self.model.embed(tokens, *weights.embedding, start=start)
        for layer, (block, cache) in enumerate(zip(weights.blocks, caches)):
            x = self.model.block(x, *block, layer=layer, start=start, cache=cache)
        logits = self.model.head(x[:, -1:], *weights.head).flatten()
        token = ops.argmax(logits)
        ops.host_store(self.tokens, token)
        if self.logits is not None:
            ops.host_store(self.logits, logits)
        return token.reshape((1, 1)), start + tokens.shape[1]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="", help="by default, start a new text")
    parser.add_argument("--model", default=pretrained.DEFAULT, help="a name or a folder")
    parser.add_argument("--replicas", type=int, default=1, help="how many share the heads")
    parser.add_argument("--tokens", type=int, default=32, help="the most to add")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    options = parser.parse_args(arguments)
    count, replicas, dtype = options.tokens, options.replicas, getattr(xljax, options.dtype)

    if min(count, replicas) < 1:
        sys.exit("--tokens and --replicas must be at least 1.")
    if any("\ud800" <= character <= "\udfff" for character in options.prompt):
        sys.exit("The prompt has bytes that are not text in this terminal's encoding.")
    model, tokenizer = pretrained.load(options.model, decoding=True)
    if model.heads % replicas:
        sys.exit(f"The model's {model.heads} heads cannot be divided among {replicas} replicas.")
    if model.hidden % replicas:
        sys.exit(f"The model's `n_inner`, {model.hidden}, cannot be divided among the replicas.")
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt and model.end_of_text not in range(model.vocabulary):
        sys.exit("Give a prompt: the model has no `bos_token_id` within its vocabulary.")
    prompt = prompt or [model.end_of_text]
    pretrained.check_tokens(model, prompt)
    if len(prompt) + count > model.context:
        sys.exit(
            f"The prompt's length of {len(prompt)} and {count} more tokens are beyond the model's "
            f"context length of {model.context}."
        )

    weights = pretrained.load_weights(options.model, model)
    generator = Generator(model, weights, prompt, count, replicas, dtype)
    with generator.session as session:
        started = time.perf_counter()
        streamed = session.run()[generator.tokens]
        seconds = time.perf_counter() - started
    tokens = streamed.reshape(count, replicas)[:, 0].tolist()
    print(tokenizer.decode([*prompt, *itertools.takewhile(lambda t: t not in model.stops, tokens)]))
    print(f"[{count / seconds:.1f} tokens a second]", file=sys.stderr)


if __name__ == "__main__":
    main()
