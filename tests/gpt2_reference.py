"""GPT-2 in plain PyTorch, read from a model's folder."""

import json
from pathlib import Path

import safetensors.numpy

from helpers import need_torch, torch


class Reference:
    def __init__(self, folder):
        need_torch()
        self.config = json.loads(Path(folder, "config.json").read_bytes())
        self.weights = {
            name.removeprefix("transformer."): torch.tensor(array, requires_grad=True)
            for name, array in safetensors.numpy.load_file(f"{folder}/model.safetensors").items()
        }

    def logits(self, tokens):
        """Return the logits for tokens of the shape `(batch, length)`."""
        w, config, functional = self.weights, self.config, torch.nn.functional

        def norm(x, name):
            affine = w[f"{name}.weight"], w[f"{name}.bias"]
            return functional.layer_norm(x, x.shape[-1:], *affine, config["layer_norm_epsilon"])

        def activation(x):
            is_relu = config.get("activation_function") == "relu"
            return x.relu() if is_relu else functional.gelu(x, approximate="tanh")

        def linear(x, name):
            return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

        tokens = torch.tensor(tokens).long()
        x = w["wte.weight"][tokens] + w["wpe.weight"][: tokens.shape[1]]
        for i in range(config["n_layer"]):
            h = f"h.{i}"
            qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
            q, k, v = qkv.unflatten(2, (3, config["n_head"], -1)).permute(2, 0, 3, 1, 4)
            scale = q.shape[-1] ** -0.5 if config.get("scale_attn_weights", True) else 1
            scale /= i + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
            x = x + linear(mixed.transpose(1, 2).flatten(2), f"{h}.attn.c_proj")
            wide = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
            x = x + linear(activation(wide), f"{h}.mlp.c_proj")
        return norm(x, "ln_f") @ w.get("lm_head.weight", w["wte.weight"]).T

    def loss(self, tokens, labels):
        labels = torch.tensor(labels).long().flatten()
        return torch.nn.functional.cross_entropy(self.logits(tokens).flatten(0, 1), labels)
