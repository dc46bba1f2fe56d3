"""GPT-2 in plain PyTorch, read from a model's folder."""

import json
from pathlib import Path

import safetensors.numpy

from helpers import need_torch, torch


class Reference:
    def __init__(self, folder):
        need_torch()
        self.config = json.loads(Path(folder, "config.json").read_text())
        self.weights = {
            name.removeprefix("transformer."): torch.tensor(array, requires_grad=True)
            for name, array in safetensors.numpy.load_file(f"{folder}/model.safetensors").items()
        }

    def logits(self, tokens):
        """Return the logits for tokens of the shape `(batch, length)`."""
        w, functional = self.weights, torch.nn.functional

        def norm(x, name):
            return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

        def linear(x, name):
            return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

        tokens = torch.tensor(tokens).long()
        x = w["wte.weight"][tokens] + w["wpe.weight"][: tokens.shape[1]]
        for h in (f"h.{i}" for i in range(self.config["n_layer"])):
            qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
            q, k, v = qkv.unflatten(2, (3, self.config["n_head"], -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(mixed.transpose(1, 2).flatten(2), f"{h}.attn.c_proj")
            wide = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
            x = x + linear(functional.gelu(wide, approximate="tanh"), f"{h}.mlp.c_proj")
        return norm(x, "ln_f") @ w["wte.weight"].T

    def loss(self, tokens, labels):
        labels = torch.tensor(labels).long().flatten()
        return torch.nn.functional.cross_entropy(self.logits(tokens).flatten(0, 1), labels)
