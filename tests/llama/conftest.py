import json

import numpy as np
import pytest
import safetensors.numpy

from byte_tokenizer import write_byte_tokenizer

CONFIG = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 48,
    "rms_norm_eps": 0.01,
    "rope_theta": 50,
    "torch_dtype": "bfloat16",
}
LAYER = {
    "input_layernorm": (16,),
    "self_attn.q_proj": (24, 16),
    "self_attn.k_proj": (12, 16),
    "self_attn.v_proj": (12, 16),
    "self_attn.o_proj": (16, 24),
    "post_attention_layernorm": (16,),
    "mlp.gate_proj": (24, 16),
    "mlp.up_proj": (24, 16),
    "mlp.down_proj": (16, 24),
}


@pytest.fixture
def tiny_llama(tmp_path):
    """A function that writes a random model, with some settings changed, and returns its folder."""

    def write(tied=False, **changes):
        (folder := tmp_path / "tiny_llama").mkdir()
        config = CONFIG | {"tie_word_embeddings": tied} | changes
        (folder / "config.json").write_text(json.dumps(config))
        write_byte_tokenizer(folder)
        shapes = {f"model.layers.{i}.{name}": s for i in range(2) for name, s in LAYER.items()}
        shapes |= {"model.embed_tokens": (257, 16), "model.norm": (16,)}
        shapes |= {} if tied else {"lm_head": (257, 16)}
        rng = np.random.default_rng(0)
        arrays = {
            f"{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype("bfloat16")
            for name, shape in shapes.items()
        }
        safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})
        return str(folder)

    return write
