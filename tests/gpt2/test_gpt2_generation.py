import json
import shutil
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

import generate
import pretrained
import xljax
from gpt2_reference import Reference

COUNT = 12


def changed(folder, to, **changes):
    config = shutil.copytree(folder, to / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(config.parent)


@pytest.fixture
def tiny_gpt2(tiny_gpt2, tmp_path_factory):
    """Half of the layers, which compile in half the time."""
    return changed(tiny_gpt2, tmp_path_factory.mktemp("shallow"), n_layer=2)


def greedy(folder, prompt, count):
    """Return PyTorch's next tokens and their logits, with no cache."""
    reference, tokens = Reference(folder), list(prompt)
    for _ in range(count):
        logits = reference.logits([tokens])[0].detach().numpy()
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :], logits[len(prompt) - 1 :]


def generated(folder, prompt, count, replicas, dtype=xljax.float32):
    """Return each replica's tokens and logits."""
    model, _ = pretrained.load(folder)
    weights = pretrained.load_weights(folder, model)
    generator = generate.Generator(model, weights, prompt, count, replicas, dtype, logits=True)
    with generator.session as session:
        outputs = session.run()
    logits = outputs[generator.logits].reshape(count, replicas, -1)
    return outputs[generator.tokens].reshape(count, replicas).T, logits.swapaxes(0, 1)


@pytest.mark.parametrize(
    ("replicas", "prompt"), [(1, [7]), (4, [3, 256, 64, 65, 130, 255])], ids=["one", "parallel"]
)
def test_tokens_and_logits_are_pytorchs(tiny_gpt2, replicas, prompt):
    expected_tokens, expected_logits = greedy(tiny_gpt2, prompt, COUNT)
    assert len(set(expected_tokens)) > 3
    for tokens, logits in zip(*generated(tiny_gpt2, prompt, COUNT, replicas)):
        assert tokens.tolist() == expected_tokens
        np.testing.assert_allclose(logits, expected_logits, atol=1e-4)


def test_float16_logits_are_close_to_pytorchs_for_the_same_tokens(tiny_gpt2):
    reference, prompt = Reference(tiny_gpt2), [3, 200, 64]
    (tokens, _), (logits, _) = generated(tiny_gpt2, prompt, COUNT, 2, xljax.float16)
    expected = reference.logits([[*prompt, *tokens[:-1]]])[0, -COUNT:].detach()
    assert logits.dtype == np.float16
    np.testing.assert_allclose(logits, expected, atol=0.05)


def test_an_empty_prompt_starts_a_text_of_even_one_token(tiny_gpt2, capsys):
    model, tokenizer = pretrained.load(tiny_gpt2)
    tokens, _ = greedy(tiny_gpt2, [model.end_of_text], 1)
    generate.main(["--model", tiny_gpt2, "--tokens", "1", ""])
    assert capsys.readouterr().out == tokenizer.decode(tokens) + "\n"


def test_the_text_stops_at_its_end(tiny_gpt2, tmp_path, capsys):
    model, tokenizer = pretrained.load(tiny_gpt2)
    prompt = tokenizer.encode("Hello").ids
    tokens, _ = greedy(tiny_gpt2, prompt, COUNT)
    end = max(tokens, key=tokens.index)
    folder = changed(tiny_gpt2, tmp_path, eos_token_id=end)

    generate.main(["--model", folder, "--tokens", str(model.context - 5), "Hello"])
    assert capsys.readouterr().out == tokenizer.decode(prompt + tokens[: tokens.index(end)]) + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x" * 17], "17 and 32 more tokens are beyond the model's context length of 48"),
        (["--replicas", "3"], "4 heads cannot be divided among 3 replicas"),
        (["--replicas", "0"], "at least 1"),
        (["--tokens", "0"], "at least 1"),
        (["caf\udce9"], "bytes that are not text"),
        (["--model", "./no/such/folder"], "./no/such/folder is not a folder"),
    ],
)
def test_a_mistake_gives_one_line(tiny_gpt2, arguments, message):
    with pytest.raises(SystemExit, match=rf"\A.*{message}.*\Z"):
        generate.main(["--model", tiny_gpt2, *arguments])


def test_a_name_that_cannot_be_downloaded_gives_one_line(monkeypatch):
    error = LocalEntryNotFoundError("Several\nlines")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(SystemExit, match=r"\Anobody/nothing is not a folder, and Hugging Face.*\Z"):
        generate.main(["--model", "nobody/nothing"])


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("content", [None, "", "{}"], ids=["missing", "empty", "other"])
def test_a_missing_or_damaged_file_is_named_in_one_line(tiny_gpt2, tmp_path, file, content):
    path = shutil.copytree(tiny_gpt2, tmp_path / "model") / file
    path.unlink()
    if content is not None:
        path.write_text(content)
    with pytest.raises(SystemExit, match=rf"\A.*{file}.*\Z"):
        generate.main(["--model", str(path.parent)])
