import itertools
import re

import numpy as np
import pytest

import pipeline
import pretrained
import xljax
from gpt2_reference import Reference
from helpers import gradients, run


def test_a_training_step_gives_the_unpipelined_losses_and_weights(tiny_gpt2):
    model, _ = pretrained.load(tiny_gpt2)
    weights = pretrained.load_weights(tiny_gpt2, model)
    arrays = [*itertools.chain(weights.embedding, weights.norm, *weights.blocks)]
    tokens, labels = np.random.default_rng(0).integers(0, model.vocabulary, (2, 2, 1, 5), np.int32)

    def whole(table, positions, gain, shift, *blocks):
        x = model.embed(xljax.constant(tokens[:, 0]), table, positions)
        for start in range(0, len(blocks), 12):
            x = model.block(x, *blocks[start : start + 12])
        return model.loss(x, xljax.constant(labels[:, 0]), table, gain, shift)

    loss, *grads = run(lambda *ws: sum(gradients(whole, ws), ()), *arrays)

    program = pipeline.Pipeline(model, weights, tokens.shape, learning_rate=0.5)
    assert {w.ipu for w in program.weights} == {0, 1, 2, 3}
    with xljax.Session(program.ir, "ipu_model") as session:
        losses = session.run({program.tokens: tokens, program.labels: labels})[program.losses]
    np.testing.assert_allclose(losses.mean(), loss, rtol=1e-5)
    for w, array, grad in zip(program.weights, arrays, grads, strict=True):
        np.testing.assert_allclose(session.get_tensor_data(w), array - 0.5 * grad, atol=1e-5)


def test_the_command_prints_each_ipus_memory_and_pytorchs_losses(tiny_gpt2, tmp_path, capsys):
    reference, text = Reference(tiny_gpt2), "Graphs on four IPUs, at once!!!"
    (path := tmp_path / "text").write_text(text)
    pipeline.main(
        [str(path), "--model", tiny_gpt2, "--steps=1", "--micro-batches=2", "--length=15"]
    )
    *memory, step = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in memory] == ["IPU 0", "IPU 1", "IPU 2", "IPU 3"]
    ids = np.array(pretrained.load(tiny_gpt2)[1].encode(text).ids)
    pairs = zip(ids[:-1].reshape(2, 1, 15), ids[1:].reshape(2, 1, 15))
    losses = [reference.loss(*pair).item() for pair in pairs]
    printed = [float(number) for number in re.findall(r"\d+\.\d+", step)]
    np.testing.assert_allclose(printed, [np.mean(losses), *losses], atol=2e-4)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--length=49", "context length of 48"),
        ("--ipus=5", "4 layers"),
        ("--ipus=1", "from 2"),
        ("--micro-batches=0", "at least 1"),
        ("missing.txt", "missing.txt"),
        ("empty.txt", "empty.txt"),
    ],
)
def test_a_mistake_gives_one_line(tiny_gpt2, tmp_path, monkeypatch, argument, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    with pytest.raises(SystemExit, match=rf"\A.*{message}.*\Z"):
        pipeline.main(["--model", tiny_gpt2, argument])
