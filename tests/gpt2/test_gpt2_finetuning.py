import dataclasses
import itertools
import re

import numpy as np
import pytest

import corpus
import finetune
import pretrained
import xljax
from gpt2_reference import Reference
from helpers import equations, torch

RATE = 3e-3
NAMES = "positions", "positions.mean"


def trainer_for(folder, shape, storage="sharded", rate=RATE, dropout=0.0):
    model, _ = pretrained.load(folder)
    weights = pretrained.load_weights(folder, model)
    model = dataclasses.replace(model, dropout=dropout)
    return finetune.Trainer(model, weights, shape, rate, storage)


def losses_of(trainer, text, steps):
    with xljax.Session(trainer.ir, "ipu_model") as session:
        return [loss for _, loss in itertools.islice(trainer.train(session, text), steps)]


def test_the_first_losses_are_pytorchs(tiny_gpt2):
    reference, shape = Reference(tiny_gpt2), (4, 3, 2, 8)
    text = corpus.read(None, pretrained.load(tiny_gpt2)[1], 1)[:500]
    losses = losses_of(trainer_for(tiny_gpt2, shape), text, 5)

    adam, expected = torch.optim.Adam(reference.weights.values(), RATE), []
    steps = (5, np.prod(shape[:3]), shape[3])
    for tokens, labels in zip(np.resize(text, steps), np.resize(np.roll(text, -1), steps)):
        adam.zero_grad()
        (loss := reference.loss(tokens, labels)).backward()
        adam.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses, expected, atol=1e-4)


def test_each_exchange_of_a_layer_is_merged_and_its_weights_are_shards(tiny_gpt2):
    ir = trainer_for(tiny_gpt2, (4, 2, 1, 8)).ir
    found = [*equations(ir.to_jaxpr())]
    merged = [len(e.params["members"]) for e in found if e.primitive.name == "multi_exchange"]
    # The inputs. Then the embedding, a block and the head; a block, its two activations, and its
    # update's loads and stores; the embedding, and the loads and stores of the ends' update.
    assert merged == [2, 2, 12, 3, 12, 2, 36, 36, 2, 12, 12]
    single = {e.params["buffer"] for e in found if e.primitive.name.startswith("remote_")}
    assert len(single) == 1  # the activations

    remote = [v for v in ir.main_graph.variables if v.remote_slot and v.remote_slot.sharded]
    assert len(remote) == len(ir.main_graph.variables) - 2 == 3 * (4 + 4 * 12)


def test_dropout_draws_anew_in_each_step_and_the_same_on_the_way_back(tiny_gpt2):
    trainer = trainer_for(tiny_gpt2, (1, 2, 1, 8), "remote", rate=0.0, dropout=0.3)
    text, variables = np.arange(16, dtype=np.int32), trainer.ir.main_graph.variables
    positions, mean = (next(v for v in variables if v.name == n) for n in NAMES)
    start = {v: v.host_data.copy() for v in variables}
    with xljax.Session(trainer.ir) as session:
        (_, first), (_, second) = itertools.islice(trainer.train(session, text), 2)
        assert abs(first - second) > 1e-3

        def loss_at(shift):
            session.write_variables_data(start | {positions: start[positions] + shift})
            return next(trainer.train(session, text))[1]

        assert loss_at(0) == first
        gradient = session.get_tensor_data(mean) * 10
        slope = (loss_at(0.02 * gradient) - loss_at(-0.02 * gradient)) / 0.04
    np.testing.assert_allclose(slope, np.sum(gradient**2), rtol=0.02)


def test_training_resumes_from_a_checkpoint_with_the_same_losses(
    tiny_gpt2, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))  # to compile once
    text, checkpoint = tmp_path / "text.txt", str(tmp_path / "checkpoint.safetensors")
    text.write_text("Größe is not everything, as this short text shows. " * 2, "utf-8")
    common = [str(text), "--model", tiny_gpt2, "--length", "8", "--replicas", "2"]
    common += ["--dropout", "0.1", "--learning-rate", "0.01"]

    def output(*arguments):
        finetune.main([*common, *arguments])
        return capsys.readouterr().out

    save, numbers = xljax.Session.save, itertools.count()  # to keep each checkpoint
    monkeypatch.setattr(xljax.Session, "save", lambda s, path: save(s, f"{path}{next(numbers)}"))
    whole = output("--steps", "5", "--save", checkpoint, "--save-every", "2")
    assert next(numbers) == 3
    resumed = output("--steps", "3", "--resume", f"{checkpoint}0")
    steps = re.findall(r"Step \d: loss \d\.\d{6}", whole)
    assert len(steps) == 5
    assert re.findall("Step .*", resumed) == steps[2:]

    rows = re.findall(r"^(\S+) +(\S+) MiB +(\S+) MiB +(\S+) MiB$", whole, re.MULTILINE)
    assert [row[0] for row in rows] == ["on-chip", "remote", "sharded"]


def test_remote_buffers_and_shards_each_lower_an_ipus_memory(tiny_gpt2):
    on_chip, remote, sharded = (
        xljax.report.estimate(trainer_for(tiny_gpt2, (4, 2, 1, 4), storage).ir)
        for storage in ("on-chip", "remote", "sharded")
    )
    assert on_chip.ipus[0].peak_bytes > remote.ipus[0].peak_bytes > sharded.ipus[0].peak_bytes
    assert on_chip.ipus[0].variable_bytes > 1000 * remote.ipus[0].variable_bytes
    assert on_chip.remote_bytes == 0 < 3.5 * sharded.remote_bytes < remote.remote_bytes


def test_a_byte_order_mark_is_not_text(tiny_gpt2, tmp_path):
    _, tokenizer = pretrained.load(tiny_gpt2)
    (path := tmp_path / "text.txt").write_text("Größe", "utf-8-sig")
    assert tokenizer.decode(corpus.read(path, tokenizer, 1)) == "Größe"


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "Cannot read .*text.txt: No such file"),
        (b"", [], "text.txt is empty"),
        (b"12345678", [], "text.txt has 8 tokens, but one sequence needs 9"),
        (b"caf\xe9 au lait", [], "byte 3 is not UTF-8"),
        (b"", ["--length", "49"], "context length of 48"),
        (b"", ["--replicas", "0"], "at least 1"),
        (b"", ["--dropout", "1"], "below 1"),
        (b"", ["--save", "no/such/folder"], "Cannot save to no/such/folder"),
        (b"", ["--resume", "no/such/file"], "Cannot resume from no/such/file"),
    ],
)
def test_a_mistake_gives_one_line(tiny_gpt2, tmp_path, content, arguments, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"\A.*{message}.*\Z"):
        finetune.main([str(path), "--model", tiny_gpt2, "--length", "8", *arguments])
