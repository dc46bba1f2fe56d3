import json

import numpy as np
import pytest
import safetensors.numpy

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

    # Written as a file, because versions of `tokenizers` build one in different ways.
    letters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    vocabulary = {token: i for i, token in enumerate([*letters, "<|endoftext|>"])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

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
