"""The plain model, its loading and its export, against transformers."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from gpt2 import corpus, hub
from helpers import need_torch, torch
from llama import pretrained
from llama.model import LLAMA_7B, LLAMA_70B, loss, outline

TOKENS = np.random.default_rng(0).integers(0, 257, (3, 9), np.int32)


def in_transformers(folder, **options):
    """Return transformers' logits and loss."""
    need_torch()
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    tokens = torch.tensor(TOKENS).long()
    with torch.inference_mode():
        outputs = model(tokens, labels=tokens)
    return outputs.logits.numpy(), outputs.loss.item()


@pytest.mark.parametrize(
    "settings",
    [{}, {"tied": True, "rope_parameters": {"rope_type": "default", "rope_theta": 7}}],
    ids=["untied", "tied"],
)
def test_a_model_and_its_export_give_the_logits_of_transformers(tiny_llama, tmp_path, settings):
    model = pretrained.load(folder := tiny_llama(**settings))
    outputs = jax.jit(lambda model: (model(TOKENS), loss(model, TOKENS)))
    for ours, theirs in zip(outputs(model), in_transformers(folder, dtype="float32")):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)

    changed, exported = jax.tree.map(lambda w: w * 1.1, model), tmp_path / "new" / "model"
    pretrained.export(changed, pretrained.companions(folder), exported)
    np.testing.assert_allclose(outputs(changed)[0], in_transformers(exported)[0], atol=1e-4)
    assert len(hub.load_tokenizer(str(exported)).encode("abc").ids) == 3


def test_outlines_have_the_published_numbers_of_parameters():
    for config, count in ((LLAMA_7B, 6_738_415_616), (LLAMA_70B, 68_976_648_192)):
        leaves = jax.tree.leaves(outline(config))
        assert {type(leaf) for leaf in leaves} == {jax.ShapeDtypeStruct}
        assert sum(leaf.size for leaf in leaves) == count


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "mistral"),
        ("hidden_act", "gelu"),
        ("attention_bias", True),
        ("mlp_bias", True),
        ("attention_dropout", 0.1),
        ("rope_scaling", {"type": "linear", "factor": 2}),
        ("rope_parameters", {"rope_type": "llama3"}),
        ("rope_theta", "50"),
        ("partial_rotary_factor", 0.5),
        ("quantization_config", {"bits": 4}),
        ("num_attention_heads", 6),
        ("num_key_value_heads", 3),
        ("head_dim", 5),
        ("num_hidden_layers", 1),
        ("num_hidden_layers", 3),
        ("tie_word_embeddings", True),
        ("tie_word_embeddings", "false"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_named_in_one_line(tiny_llama, key, value):
    with pytest.raises(SystemExit, match=rf"\A.*`{key}`.*\Z"):
        pretrained.load(tiny_llama(**{key: value}))


def test_a_repeated_table_and_rotary_frequencies_are_passed_over(tiny_llama):
    path = Path(tiny_llama(tied=True), "model.safetensors")
    arrays = {key: np.float32(array) for key, array in safetensors.numpy.load_file(path).items()}
    arrays["lm_head.weight"] = table = arrays["model.embed_tokens.weight"].copy()
    arrays["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(3, np.float32)
    safetensors.numpy.save_file(arrays, path)
    model = pretrained.load(str(path.parent))
    assert (model.lm_head, model.embed_tokens.tolist()) == (None, table.tolist())


def test_a_tokenizer_that_was_saved_with_truncation_reads_the_whole_text(tiny_llama, tmp_path):
    path = Path(tiny_llama(), "tokenizer.json")
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": truncation}))
    (text := tmp_path / "text").write_text("0123456789")
    assert len(corpus.read(text, hub.load_tokenizer(str(path.parent)), 1)) == 10
