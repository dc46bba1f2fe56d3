"""Compare examples/gpt2 with transformers on real weights: by default, in tokens a second."""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import xljax
from benchmarks.reporting import machine, print_table
from benchmarks.timing import seconds

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "gpt2"))

import corpus
import pretrained
from finetune import Trainer
from generate import Generator

PROMPT = "The quick brown fox jumps over the lazy dog, and then"
TOKENS, STEPS, TOLERANCE = 32, 5, 1e-3


class Comparison:
    def __init__(self, name):
        self.model, self.tokenizer = pretrained.load(name)
        self.weights = pretrained.load_weights(name, self.model)
        self.prompt = self.tokenizer.encode(PROMPT).ids
        self.reference = transformers.GPT2LMHeadModel.from_pretrained(name).eval()

    def ours(self, replicas, dtype=xljax.float32, count=TOKENS, logits=False):
        return Generator(self.model, self.weights, self.prompt, count, replicas, dtype, logits)

    def theirs(self, count=TOKENS, **options):
        """Generate greedily with a cache, and go on past any end of text."""
        prompt = torch.tensor([self.prompt])
        options |= {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
        with torch.inference_mode():
            return self.reference.generate(
                prompt, attention_mask=torch.ones_like(prompt), **options
            )

    def generation(self):
        expected = self.theirs(output_logits=True, return_dict_in_generate=True)
        tokens, logits = expected.sequences[0, -TOKENS:].numpy(), torch.stack(expected.logits)
        for replicas in (1, 4):
            generator = self.ours(replicas, logits=True)
            with generator.session as session:
                outputs = session.run()
            same = (tokens == outputs[generator.tokens].reshape(TOKENS, replicas).T).all(0).sum()
            error = np.abs(outputs[generator.logits].reshape(TOKENS, replicas, -1) - logits.numpy())
            yield {"Replicas": replicas, "Same tokens": same, "Largest error": f"{error.max():.1e}"}
            if same < TOKENS or not error.max() <= TOLERANCE:
                sys.exit("The tokens or their logits differ from transformers'.")

    def finetuning(self, shape=(4, 2, 1, 32), rate=5e-5):
        text = corpus.read(None, self.tokenizer, 1)
        trainer = Trainer(self.model, self.weights, shape, rate)
        with xljax.Session(trainer.ir, "ipu_model", weights_to_host_on_exit=False) as session:
            losses = list(itertools.islice(trainer.train(session, text), STEPS))

        adam = torch.optim.Adam(self.reference.parameters(), rate)
        sizes = (STEPS, np.prod(shape[:3]), shape[3])
        batches = (torch.tensor(np.resize(t, sizes)).long() for t in (text, text[1:]))
        for (step, loss), tokens, labels in zip(losses, *batches):
            adam.zero_grad()
            logits = self.reference(tokens).logits
            expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            expected.backward()
            adam.step()
            yield {"Step": step, "xljax": f"{loss:.6f}", "PyTorch": f"{expected.item():.6f}"}
            if not abs(loss - expected.item()) <= TOLERANCE:
                sys.exit("The loss differs from PyTorch's.")

    def speed(self, count, rounds):
        """The two take turns, and each one's best time counts. It includes the prompt."""
        for replicas, dtype in ((1, xljax.float32), (4, xljax.float32), (1, xljax.float16)):
            with self.ours(replicas, dtype, count).session as session:
                both = session.run, lambda: self.theirs(count)
                times = [[*map(seconds, both)] for _ in range(1 + rounds)]
            ours, theirs = count / np.min(times[1:], axis=0)
            yield {
                "Replicas": replicas,
                "Dtype": dtype.name,
                "xljax": f"{ours:.1f}",
                "transformers, float32": f"{theirs:.1f}",
                "Ratio": f"{ours / theirs:.2f}",
            }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpt2", description=__doc__)
    parser.add_argument("--model", default=pretrained.DEFAULT, help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="to time")
    parser.add_argument("--rounds", type=int, default=5, help="to time")
    parser.add_argument(
        "--check",
        nargs="?",
        const="generation",
        choices=("generation", "finetuning"),
        help=f"time nothing, and fail unless the results agree within {TOLERANCE}",
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    comparison = Comparison(options.model)
    print(f"{options.model} and transformers {transformers.__version__} on {machine()}")
    if options.check:
        print_table(options.check.capitalize(), getattr(comparison, options.check)())
    else:
        print_table("Tokens a second", comparison.speed(options.tokens, options.rounds))


if __name__ == "__main__":
    main()
