import json

import numpy as np
import pytest
import safetensors.numpy

from byte_tokenizer import write_byte_tokenizer

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 257, 48, 16, 4, 4


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """The path of a folder with a random model, whose tokens are bytes and an end of text."""
    folder = tmp_path_factory.mktemp("tiny_gpt2")
    config = {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_positions": CONTEXT,
        "n_embd": WIDTH,
        "n_head": HEADS,
        "n_layer": LAYERS,
        "layer_norm_epsilon": 1e-5,
        "eos_token_id": VOCABULARY - 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_byte_tokenizer(folder)

    block = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    layers = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    rng = np.random.default_rng(0)
    arrays = {
        "wte.weight": rng.normal(0, 0.3, (VOCABULARY, WIDTH)),
        "wpe.weight": rng.normal(0, 1, (CONTEXT, WIDTH)),
    }
    for name, shape in (layers | {"ln_f": (WIDTH,)}).items():
        arrays[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.3, shape)
        arrays[f"{name}.bias"] = rng.normal(0, 0.1, shape[-1])
    stored = {f"transformer.{name}": array.astype(np.float32) for name, array in arrays.items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    return str(folder)
