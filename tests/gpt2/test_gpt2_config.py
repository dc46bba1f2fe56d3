"""Each setting of a config is obeyed or refused, and weights load however they were saved."""

import json
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub.errors import LocalEntryNotFoundError

import finetune
import generate
import pipeline
import pretrained
import xljax
from gpt2_reference import Reference
from helpers import torch

UNUSUAL = {
    "n_layer": 2,
    "n_inner": 24,
    "activation_function": "relu",
    "tie_word_embeddings": False,
    "scale_attn_weights": False,
    "scale_attn_by_inverse_layer_idx": True,
    "reorder_and_upcast_attn": True,
    "layer_norm_epsilon": 0.1,
}
TOKENS = np.int32([3, 250, 64, 65, 130])


@pytest.fixture
def folder(tiny_gpt2, tmp_path):
    return shutil.copytree(tiny_gpt2, tmp_path / "model")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), "utf-8-sig")


def arrays_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def read(folder):
    model, _ = pretrained.load(str(folder))
    return model, pretrained.load_weights(str(folder), model)


@pytest.fixture
def unusual(folder):
    configure(folder, **UNUSUAL)
    arrays = arrays_in(folder)
    for name, array in arrays.items():
        if ".mlp." in name:
            arrays[name] = array[tuple(slice(24) for _ in array.shape)].copy()
    arrays["lm_head.weight"] = arrays["transformer.wte.weight"][::-1].copy()
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return folder


def test_generation_obeys_unusual_settings(unusual):
    generator = generate.Generator(*read(unusual), TOKENS.tolist(), 2, replicas=2, logits=True)
    with generator.session as session:
        outputs = session.run()
    expected = Reference(unusual).logits([[*TOKENS, outputs[generator.tokens][0, 0]]])
    np.testing.assert_allclose(
        outputs[generator.logits][:, 0], expected[0, -2:].detach(), atol=1e-4
    )


def test_finetuning_on_chip_obeys_unusual_settings(unusual):
    reference, text = Reference(unusual), np.random.default_rng(0).integers(0, 257, 100, np.int32)
    trainer = finetune.Trainer(*read(unusual), (2, 2, 1, 8), 3e-3, "on-chip")
    adam = torch.optim.Adam(reference.weights.values(), 3e-3)
    batches = (np.resize(t, (5, 4, 8)) for t in (text, np.roll(text, -1)))
    with xljax.Session(trainer.ir, "ipu_model") as session:
        for tokens, labels, (_, loss) in zip(*batches, trainer.train(session, text)):
            adam.zero_grad()
            (expected := reference.loss(tokens, labels)).backward()
            adam.step()
            np.testing.assert_allclose(loss, expected.item(), atol=1e-4)


def test_a_pipeline_obeys_unusual_settings(unusual):
    expected = Reference(unusual).loss(TOKENS[None], TOKENS).item()
    program = pipeline.Pipeline(*read(unusual), (1, 1, 5), ipus=2)
    with xljax.Session(program.ir, "ipu_model") as session:
        outputs = session.run({program.tokens: TOKENS[None], program.labels: TOKENS[None]})
    np.testing.assert_allclose(outputs[program.losses], expected, atol=1e-4)


def test_synonyms_defaults_and_special_tokens_are_those_of_transformers(folder):
    config = {"model_type": "gpt2", "hidden_size": 24, "bos_token_id": 7, "eos_token_id": [1, 2]}
    (folder / "config.json").write_text(json.dumps(config))
    model, _ = pretrained.load(str(folder))
    assert (model.width, model.hidden, model.layers, model.context) == (24, 96, 12, 1024)
    assert (model.end_of_text, model.stops) == (7, (1, 2))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "llama"),
        ("activation_function", "mish"),
        ("n_head", 3),
        ("n_layer", "4"),
        ("n_layer", 5),
        ("n_inner", 25),
        ("tie_word_embeddings", "false"),
        ("tie_word_embeddings", False),
        ("pruned_heads", {"0": [1]}),
        ("quantization_config", {"bits": 4}),
        ("repetition_penalty", 1.2),
        ("bos_token_id", 50256),
        ("eos_token_id", "<|endoftext|>"),
        ("layer_norm_epsilon", None),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_named_in_one_line(folder, key, value):
    configure(folder, **{key: value})
    with pytest.raises(SystemExit, match=rf"\A.*`{key}`.*\Z"):
        generate.main(["--model", str(folder), "--replicas", "2"])


def test_a_head_of_its_own_is_not_dropped_for_a_tied_one(unusual):
    configure(unusual, tie_word_embeddings=True)
    with pytest.raises(SystemExit, match="`tie_word_embeddings` is true"):
        read(unusual)


def test_a_token_beyond_the_vocabulary_is_refused(folder):
    configure(folder, vocab_size=10)
    with pytest.raises(SystemExit, match="`vocab_size` of 10"):
        generate.main(["--model", str(folder), "Hello"])


def test_bfloat16_shards_without_a_prefix_are_downloaded_and_read(folder, tmp_path, monkeypatch):
    arrays = {
        name.removeprefix("transformer."): array.astype(jnp.bfloat16)
        for name, array in arrays_in(folder).items()
    }
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"{'bias' in name}.safetensors" for name in arrays}
    for shard in {*shard_of.values()}:
        held = {name: arrays[name] for name in arrays if shard_of[name] == shard}
        safetensors.numpy.save_file(held, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))

    def download(_, file):
        if not (folder / file).exists():
            raise LocalEntryNotFoundError(file)
        return shutil.copy(folder / file, tmp_path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    _, weights = read("somebody/sharded")
    assert weights.head[0].tolist() == arrays["wte.weight"].tolist()
    assert weights.blocks[3][-1].tolist() == arrays["h.3.mlp.c_proj.bias"].tolist()
