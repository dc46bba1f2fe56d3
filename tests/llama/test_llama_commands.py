"""Fine-tuning against transformers, and the table of plans."""

import re

import numpy as np
import pytest

import xljax
from gpt2 import hub
from helpers import need_torch, torch
from llama import compare, finetune, pretrained
from llama.model import Config
from xljax import parallel

TEXT = "Größe is not everything,\nas this short text shows.\n"
PLAN = "--mesh data=2,tensor=2 --shard optimizer --offload --stages 2 --micro-batches 2 --recompute"
SMALL = Config(64, 256, 512, layers=1, heads=8, key_heads=8, head_width=32)


def test_finetuning_under_a_plan_gives_the_losses_and_weights_of_pytorch(
    tiny_llama, tmp_path, capsys
):
    need_torch()
    import transformers

    folder, path, exported = tiny_llama(tied=True), tmp_path / "text.txt", tmp_path / "out"
    path.write_text(TEXT, "utf-8-sig", newline="\r\n")
    options = f"--steps 3 --batch 4 --length 8 --learning-rate 0.003 {PLAN}".split()
    finetune.main([str(path), "--model", folder, "--export", str(exported), *options])
    losses = [float(loss) for loss in re.findall(r"loss (.*)", capsys.readouterr().out)]

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    adam, expected = torch.optim.Adam(model.parameters(), 0.003), []
    ids = hub.load_tokenizer(folder).encode(TEXT).ids
    for batch in torch.tensor(np.resize(ids, 3 * 4 * 8 + 1)).unfold(0, 9, 8).split(4):
        adam.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1) > 1
        adam.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    for name, weight in pretrained.by_name(pretrained.load(str(exported))).items():
        np.testing.assert_allclose(weight, model.get_parameter(name).detach(), atol=2e-4)


def test_each_option_reaches_the_plan():
    options = finetune.parse(f"{PLAN} --dtype float16 --loss-scale dynamic".split())
    assert finetune.plan_of(options, SMALL) == parallel.Plan(
        mesh={"data": 2, "tensor": 2},
        split=finetune.split(SMALL, 2),
        shard="optimizer",
        offload=True,
        stages=2,
        micro_batches=2,
        recompute=True,
        dtype=xljax.float16,
        loss_scale="dynamic",
    )
    assert finetune.plan_of(finetune.parse(["--loss-scale", "128"]), SMALL).loss_scale == 128


@pytest.mark.parametrize("mesh", ["4", "data=2,data=2", "tensr=2", "data=two", ""])
def test_a_mesh_that_is_not_understood_is_refused(mesh, capsys):
    with pytest.raises(SystemExit):
        finetune.parse(["--mesh", mesh])
    assert "not like data=2,tensor=3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.txt", "Cannot read missing.txt"),
        ("text.txt --length 49", "context length of 48"),
        ("text.txt --steps 0", "at least 1"),
        ("text.txt --export text.txt", "text.txt"),
        ("text.txt --micro-batches 3", "micro_batches"),
        ("text.txt --mesh tensor=5", "split"),
    ],
)
def test_a_mistake_gives_one_line(tiny_llama, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    with pytest.raises(SystemExit, match=rf"\A.*{message}.*\Z"):
        finetune.main(["--model", tiny_llama(), "--length", "8", *arguments.split()])


def test_the_table_has_each_plan_and_the_traffic_of_data_parallelism(monkeypatch, capsys):
    monkeypatch.setitem(compare.SHAPES, "7B", SMALL)
    compare.main(["--shape", "7b", "--length", "4"])
    table = capsys.readouterr().out
    rows = re.findall(r"^ +(\S.*?) +64 .*(?:yes|no) .* (\S+) .iB +\d+%$", table, re.MULTILINE)
    assert [name for name, _ in rows] == [*compare.plans(SMALL)]
    weight_bytes = 4 * 256 * (2 * 64 + 4 * 256 + 3 * 512 + 3)
    assert float(rows[0][1]) == pytest.approx(2 * weight_bytes / 2**20, rel=0.05)
