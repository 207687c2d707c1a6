"""`narrowgauge train` from end to end, on a tiny model."""

import json
import math
import random
import signal
from pathlib import Path

import matplotlib.image
import pytest
import safetensors.torch
import torch

from narrowgauge.cli import main
from narrowgauge.cli.train import batches as batching
from narrowgauge.cli.train import folder
from narrowgauge.cli.train.batches import Batches
from narrowgauge.cli.train.data import Corpus
from narrowgauge.cli.train.mixture import Mixture
from narrowgauge.cli.train.settings import Settings
from narrowgauge.cli.train.tokens import Tokens
from narrowgauge.cli.train.trainer import Trainer, learning_rate

TINY = {"layers": 1, "hidden": 32, "ffn": 64, "heads": 2, "context": 16, "batch": 16, "steps": 8, "lr": 0.01}
# One layer of each kind, in place of TINY's.
HYENA = {"striped": "--model hyena --layers 4", "mixers only": "--model hyena --layers 3 --no-attention"}
RECIPES = ["bf16", "delayed", "current", "block", "mxfp8", "nvfp4"]


@pytest.fixture(autouse=True)
def _in_folder_with_data(tmp_path, monkeypatch):
    """pairs.fa is AG or CT at random, which is half a bit a base."""
    monkeypatch.chdir(tmp_path)
    bases = "".join(random.Random(0).choices(["AG", "CT"], k=10_000))
    Path("pairs.fa").write_text(f">pairs\n{bases}\n")


@pytest.fixture(autouse=True)
def _one_thread():
    """A model this small gains nothing from threads, and they crawl when other tests hold the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def train(device, flags=""):
    tiny = [f"--{name}={value}" for name, value in TINY.items() if name != "heads"]
    return main(["train", f"--device={device}", "--data=pairs.fa", *tiny, *flags.split()])


def resume(device, flags=""):
    return main(["train", f"--device={device}", "--resume", *flags.split()])


def tensors(out):
    return safetensors.torch.load_file(Path(out, "checkpoint.safetensors"))


def metrics(out):
    return json.loads(Path(out, "metrics.json").read_text())


def contents(out):
    return {path.name: path.read_bytes() for path in Path(out).iterdir()}


@pytest.fixture
def after_step(monkeypatch):
    """Call `action(trainer)` whenever a trainer finishes its step of that number."""

    def install(number, action):
        step = Trainer.step

        def step_then_act(trainer):
            step(trainer)
            if trainer.steps_done == number:
                action(trainer)

        monkeypatch.setattr(Trainer, "step", step_then_act)

    return install


@pytest.mark.parametrize("recipe", RECIPES)
def test_learns_and_reports(device, recipe, capsys):
    assert train(device, f"--recipe {recipe} --steps 80 --out run") == 0

    result = metrics("run")
    assert (result["tokens"], result["held_out_tokens"], result["unit"]) == (20_000, 1000, "base")
    # Under the source's entropy, the model would be seeing its targets.
    assert 0.49 < result["held_out_bits"] < 0.53
    assert result["tokens_per_second"] > 0
    assert result.keys() >= {"scored_tokens", "data", "device", "parameters", "settings"}
    assert result["ranks"].items() >= {"data": 1, "context": 1, "tensor": 1}.items()
    assert sorted(contents("run")) == ["checkpoint.safetensors", "loss.png", "metrics.json"]
    assert matplotlib.image.imread("run/loss.png").std() > 0
    saved = tensors("run")
    assert saved["losses"][0].item() == pytest.approx(math.log2(256), abs=0.5)
    scaled = {name.split(".")[1] for name in saved if "fp8_meta" in name}
    assert scaled == ({"layers"} if recipe == "delayed" else set())
    output = capsys.readouterr()
    assert "80/80" in output.err
    assert "tokens/s" in output.err
    assert f"{result['held_out_bits']:.4f} bits a base" in output.out


@pytest.mark.parametrize("model", HYENA)
def test_hyena_learns(device, model, capsys):
    assert train(device, f"{HYENA[model]} --steps 80 --out run") == 0
    assert 0.49 < metrics("run")["held_out_bits"] < 0.53
    layers = "short, medium, long" + (", attention" if model == "striped" else "")
    assert f"Layers    {layers}\n" in capsys.readouterr().out
    assert any("self_attention" in name for name in tensors("run")) == (model == "striped")


@pytest.mark.parametrize("model", HYENA)
def test_resumed_hyena_equals_an_uninterrupted_one(device, model, after_step, capsys):
    assert train(device, f"{HYENA[model]} --deterministic --out whole") == 0
    after_step(3, lambda trainer: signal.raise_signal(signal.SIGINT))
    assert train(device, f"{HYENA[model]} --deterministic --out parts") == 130

    other = "--no-attention" if model == "striped" else "--attention"
    assert resume(device, f"--out parts --model transformer {other}") == 1
    assert f"--model transformer (the run has hyena), {other} (the run has" in capsys.readouterr().err
    assert resume(device, "--out parts") == 0
    torch.testing.assert_close(tensors("parts"), tensors("whole"), rtol=0, atol=0)


@pytest.mark.parametrize("model", ["", HYENA["mixers only"]])
def test_muonclip_learns_and_resumes_bit_for_bit(device, model, after_step):
    flags = f"{model} --optimizer muonclip --steps 80 --deterministic"
    assert train(device, f"{flags} --out whole") == 0
    assert 0.49 < metrics("whole")["held_out_bits"] < 0.53
    with_momentum = {name.split(".")[1] for name in tensors("whole") if name.endswith("momentum_buffer")}
    assert with_momentum == {"layers"}

    after_step(3, lambda trainer: signal.raise_signal(signal.SIGINT))
    assert train(device, f"{flags} --out parts") == 130
    assert resume(device, "--out parts --optimizer adam") == 1
    assert resume(device, "--out parts") == 0
    torch.testing.assert_close(tensors("parts"), tensors("whole"), rtol=0, atol=0)


@pytest.mark.parametrize("model", ["", "--topk 1 --model hyena --recipe block --optimizer muonclip"])
def test_experts_learn_and_resume_bit_for_bit(device, model, after_step, capsys):
    flags = f"{model} --experts 4 --steps 80 --deterministic"
    assert train(device, f"{flags} --out whole") == 0
    assert 0.49 < metrics("whole")["held_out_bits"] < 0.53
    assert "Experts   4 in each layer" in capsys.readouterr().out

    after_step(3, lambda trainer: signal.raise_signal(signal.SIGINT))
    assert train(device, f"{flags} --out parts") == 130
    assert resume(device, "--out parts --experts 8") == 1
    assert "--experts 8 (the run has 4)" in capsys.readouterr().err
    assert resume(device, "--out parts") == 0
    torch.testing.assert_close(tensors("parts"), tensors("whole"), rtol=0, atol=0)


def test_a_mixture_matches_float64(device):
    mixture = Mixture(Settings(**TINY, experts=4, topk=2), lambda weight: weight.normal_(std=0.2), torch.device(device))
    x = torch.randn(3, 16, 32, device=device)
    exact = {name: value.detach().cpu().double().requires_grad_() for name, value in mixture.named_parameters()}
    tokens = torch.nn.functional.rms_norm(x.cpu().double().flatten(0, 1), [32], exact["norm.weight"], 1e-5)
    logits = tokens @ exact["router.weight"].T
    best, chosen = logits.topk(2)
    probs = torch.zeros_like(logits).scatter(1, chosen, best.softmax(1))
    expected = 0
    for expert in range(4):
        gate, value = (tokens @ exact[f"experts.fc1_weight{expert}"].T).chunk(2, 1)
        hidden = torch.nn.functional.silu(gate) * value
        expected += probs[:, expert, None] * hidden @ exact[f"experts.fc2_weight{expert}"].T
    shares = chosen.flatten().bincount(minlength=4) / chosen.numel()
    expected_loss = 0.01 * 4 * (shares * logits.softmax(1).mean(0)).sum()
    (expected.square().mean() + expected_loss).backward()

    y, loss = mixture(x), mixture.take_loss()
    (y.square().mean() + loss).backward()

    actual = y.flatten(0, 1), loss, *(value.grad for value in mixture.parameters())
    wanted = expected, expected_loss, *(value.grad for value in exact.values())
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-5, check_dtype=False, check_device=False)


def test_recipe_and_seed_each_change_the_run(device):
    """Block scaling and MXFP8 both scale by powers of two, so they differ only where values underflow."""
    runs = [f"--recipe {recipe}" for recipe in [*RECIPES, "current --seed 1"] if recipe != "mxfp8"]
    for number, flags in enumerate(runs):
        assert train(device, f"{flags} --deterministic --out {number}") == 0
    assert len({metrics(str(number))["held_out_bits"] for number in range(len(runs))}) == len(runs)


@pytest.mark.parametrize(
    ("recipe", "stop"),
    [("bf16", signal.SIGINT), ("delayed", signal.SIGINT), ("current", signal.SIGTERM), ("nvfp4", signal.SIGINT)],
)
def test_resumed_run_equals_an_uninterrupted_one(device, recipe, stop, after_step, capsys):
    flags = f"--recipe {recipe} --seed 3 --deterministic"
    assert train(device, f"{flags} --out whole") == 0
    after_step(3, lambda trainer: signal.raise_signal(stop))

    assert train(device, f"{flags} --out parts") == 128 + stop
    assert "Saved step 3 of 8. Continue with: narrowgauge train --resume --out parts" in capsys.readouterr().err
    assert list(contents("parts")) == ["checkpoint.safetensors"]
    assert resume(device, "--out parts") == 0

    torch.testing.assert_close(tensors("parts"), tensors("whole"), rtol=0, atol=0)
    assert metrics("parts")["held_out_bits"] == metrics("whole")["held_out_bits"]


def test_resuming_a_finished_run_restores_its_report(device):
    assert train(device) == 0
    before = contents("runs/train-001")
    Path("runs/train-001/metrics.json").unlink()
    assert resume(device) == 0
    assert contents("runs/train-001") == before


def test_resume_adds_steps_and_follows_moved_data(device, capsys):
    assert train(device, "--out run") == 0
    losses = tensors("run")["losses"].tolist()
    Path("pairs.fa").rename("moved.fa")
    assert resume(device, "--out run") == 1
    assert "pairs.fa, is gone. Say where it is now with --data" in capsys.readouterr().err

    assert resume(device, "--out run --data moved.fa --steps 12 --hidden 32") == 0
    extended = tensors("run")["losses"].tolist()
    assert (len(extended), extended[:8]) == (12, losses)
    assert metrics("run")["settings"]["steps"] == 12


def test_existing_run_survives_every_refusal(device, capsys):
    assert train(device, "--out run") == 0
    before = contents("run")
    Path("other.fa").write_text(Path("pairs.fa").read_text().replace("AG", "CT", 1))
    refusals = [
        (train, "", "run already holds a run. Continue it with --resume, replace it with --overwrite"),
        (train, "--overwrite --data missing.fa", "missing.fa does not exist"),
        (resume, "--hidden 64 --seed 1", "--hidden 64 (the run has 32), --seed 1 (the run has 0)"),
        (resume, "--recipe bf16", "--recipe bf16 (the run has delayed)"),
        (resume, "--steps 4", "--steps 4 (the run has 8)"),
        (
            resume,
            "--data other.fa",
            "--data other.fa (20,000 tokens) differs from what the run was trained on",
        ),
    ]
    for command, flags, message in refusals:
        capsys.readouterr()
        assert command(device, f"--out run {flags}") == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
        assert contents("run") == before


def test_overwrite_replaces_the_run_and_nothing_else(device, after_step):
    assert train(device, "--out run") == 0
    Path("run/notes.txt").write_text("mine")
    after_step(2, lambda trainer: signal.raise_signal(signal.SIGINT))
    assert train(device, "--out run --overwrite") == 130
    assert len(tensors("run")["losses"]) == 2
    assert sorted(contents("run")) == ["checkpoint.safetensors", "notes.txt"]


def test_each_run_gets_a_fresh_folder(device):
    assert train(device, "--steps 1") == 0
    assert train(device, "--steps 2") == 0
    assert [metrics(out)["settings"]["steps"] for out in sorted(Path("runs").iterdir())] == [1, 2]


def test_folder_in_use_is_refused(device, capsys):
    with folder.claim(Path("run"), may_hold_run=False):
        assert train(device, "--out run --overwrite") == 1
    assert "another run is writing to run" in capsys.readouterr().err


def test_checkpoint_that_lacks_a_tensor_is_refused(device, capsys):
    assert train(device, "--out run") == 0
    path = Path("run/checkpoint.safetensors")
    with safetensors.safe_open(path, framework="pt") as file:
        metadata = file.metadata()
    saved = safetensors.torch.load(path.read_bytes())
    del saved["optimizer.head.weight.exp_avg"], metadata["crc32"]
    safetensors.torch.save_file(saved, path, metadata)
    assert resume(device, "--out run") == 1
    assert "damaged (it lacks 'optimizer.head.weight.exp_avg')" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("interval", "symptom"),
    [("1e-9", "the weights are not finite after step 4"), ("1000", "the loss is nan at step 5")],
)
def test_divergence_stops_and_keeps_the_last_good_checkpoint(device, interval, symptom, after_step, capsys):
    after_step(4, lambda trainer: trainer.model.head.weight.data.fill_(math.nan))
    assert train(device, f"--out run --checkpoint-every {interval}") == 1
    assert f"training diverged: {symptom}." in capsys.readouterr().err.splitlines()[-1]
    if interval == "1000":
        assert not Path("run").exists()
    else:
        assert len(tensors("run")["losses"]) == 3


def test_running_out_of_memory_is_one_line(device, after_step, capsys):
    after_step(1, lambda trainer: torch.empty(2**60, dtype=torch.uint8, device=device))
    assert train(device) == 1
    assert "Lower --batch" in capsys.readouterr().err.splitlines()[-1]


def test_batches_keep_the_held_out_tokens_apart(device):
    corpus = Corpus(Path("counting"), Tokens(bytes(range(220))))
    batches = Batches(corpus, Settings(**{**TINY, "context": 4, "batch": 2}), torch.device(device))

    inputs, targets = (torch.cat(part) for part in zip(*map(batches.training, range(2048)), strict=True))
    assert torch.equal(targets, inputs + 1)
    assert (inputs.min().item(), targets.max().item()) == (0, 208)
    assert not torch.equal(inputs[:2048], inputs[2048:])

    inputs, targets = (torch.cat(part).flatten().tolist() for part in zip(*batches.held_out(), strict=True))
    assert inputs[:11] == list(range(208, 219))
    assert targets == [*range(209, 220), *[-100] * 5]


def test_a_large_held_out_part_is_scored_in_evenly_spaced_batches(device, monkeypatch, capsys):
    monkeypatch.setattr(batching, "MOST_SCORED", 4)
    settings = Settings(**{**TINY, "context": 2, "batch": 1})
    batches = Batches(Corpus(Path("counting"), Tokens(bytes(range(240)))), settings, torch.device(device))
    assert [targets.tolist() for _, targets in batches.held_out()] == [[[228, 229]], [[234, 235]]]

    monkeypatch.setattr(batching, "MOST_SCORED", 512)
    assert train(device, "--steps 1 --out run") == 0
    assert (metrics("run")["scored_tokens"], metrics("run")["held_out_tokens"]) == (512, 1000)
    assert "on 512 of the last 1,000" in capsys.readouterr().out


def test_a_model_that_knows_nothing_scores_eight_bits(device):
    trainer = Trainer(Corpus.read(Path("pairs.fa")), Settings(**TINY), torch.device(device))
    trainer.model.head.weight.data.zero_()
    assert trainer.held_out_bits() == pytest.approx(8.0, rel=1e-5)


def test_learning_rate_warms_up_then_decays():
    settings = Settings(**{**TINY, "steps": 2000, "lr": 1e-3})
    rates = [learning_rate(step, settings) for step in (0, 49, 99, 100, 1050, 1999)]
    assert rates == pytest.approx([1e-5, 5e-4, 1e-3, 1e-3, 5e-4, 1e-3 / 1900])
