"""Check examples/llama against transformers on real weights, and fail if they disagree."""

import argparse
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

from benchmarks.reporting import machine, print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from gpt2 import corpus, hub
from llama import pretrained

LENGTH, TOLERANCE = 64, 1e-3


def logits_in_transformers(name, tokens, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    with torch.inference_mode():
        return model(torch.tensor(tokens).long()).logits.numpy()


def errors(name):
    tokens = corpus.read(None, hub.load_tokenizer(name), LENGTH)[None, :LENGTH]
    model = pretrained.load(name)
    ours = jax.jit(type(model).__call__)(model, tokens)
    with tempfile.TemporaryDirectory() as folder:
        pretrained.export(model, pretrained.companions(name), Path(folder))
        transformers.AutoTokenizer.from_pretrained(folder)
        theirs = {
            "the original": logits_in_transformers(name, tokens, dtype="float32"),
            "the export": logits_in_transformers(folder, tokens),
        }
    for source, logits in theirs.items():
        error = np.abs(ours - logits).max()
        yield {"transformers loads": source, "Largest error": f"{error:.1e}"}
        if not error <= TOLERANCE:
            sys.exit(f"The logits differ from transformers' by more than {TOLERANCE}.")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.llama", description=__doc__)
    parser.add_argument("--model", default=pretrained.DEFAULT, help="a name or a folder")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{options.model} and transformers {transformers.__version__} on {machine()}")
    print_table(f"Logits of {LENGTH} tokens", errors(options.model))


if __name__ == "__main__":
    main()
