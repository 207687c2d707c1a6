"""`narrowgauge generate` on checkpoints of `narrowgauge train`, and what does not depend on the model."""

import io
import os
import re
import subprocess
import sys

import pytest
import safetensors.torch
import scipy.stats
import torch

import narrowgauge.torch as ng
from narrowgauge.cli import main
from narrowgauge.cli.generate import decoder, trained
from narrowgauge.cli.generate.model import Precision
from narrowgauge.cli.generate.sampling import Sampling
from narrowgauge.cli.generate.text import Bytes
from narrowgauge.cli.recipes import RECIPES
from narrowgauge.cli.train import checkpoint
from narrowgauge.cli.train.model import ByteModel

TEXT = "a naïve café costs 3€. "
CONTEXT = 16
MODELS = {
    "transformer": "--layers 2",
    "experts": "--layers 2 --experts 4",
    "striped": "--model hyena --layers 4",
    "mixers": "--model hyena --layers 3 --no-attention",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each model, trained on the CPU when it is first asked for, until it nearly knows TEXT by heart."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "text").write_text(TEXT * 40)

    def run(model):
        out = folder / model
        flags = f"--hidden 32 --ffn 64 --context {CONTEXT} --batch 8 --steps 60 --lr 0.02 {MODELS[model]}"
        if not out.exists():
            assert main(["train", "--device=cpu", f"--data={folder / 'text'}", f"--out={out}", *flags.split()]) == 0
        return out

    return run


def generate(capsys, *arguments):
    capsys.readouterr()
    status = main(["generate", *map(str, arguments)])
    return status, *capsys.readouterr()


@torch.no_grad()
def full_pass(run, tokens):
    """FP32 logits at every position, with no cache and no state."""
    saved = checkpoint.load(run / "checkpoint.safetensors", "model.")
    model = ByteModel(saved.settings, torch.device("cpu"))
    model.load_state_dict(saved.tensors)
    hidden = model.embedding(torch.tensor([tokens]))
    angles = ng.RotaryPositionEmbedding(32 // saved.settings.heads).cpu()(len(tokens))
    for layer in model.layers:
        attends = isinstance(layer, ng.TransformerLayer)
        hidden = layer(hidden, rotary_pos_emb=angles, window_size=(CONTEXT - 1, 0)) if attends else layer(hidden)
    return model.head(model.norm(hidden))[0]


@pytest.mark.parametrize("model", MODELS)
def test_greedy_text_is_the_argmax_of_full_passes(device, runs, model, capsys):
    tokens = list(b"a na")
    for _ in range(30):
        tokens.append(int(full_pass(runs(model), tokens)[-1].argmax()))

    status, out, err = generate(capsys, runs(model), "a na", "--max-tokens=30", "--dtype=float32", f"--device={device}")

    assert (status, out) == (0, bytes(tokens[4:]).decode(errors="replace") + "\n")
    assert out.startswith("ïve café")
    assert re.fullmatch(r"Read 4 tokens in \S+ s, and made 30 at \S+ tokens a second. Stopped at --max-tokens.\n", err)


@pytest.mark.parametrize("model", MODELS)
def test_logits_after_a_prompt_in_parts_are_those_of_a_full_pass(device, runs, model, monkeypatch):
    monkeypatch.setattr(decoder, "_MOST_TOKENS_A_PASS", 9)
    tokens = torch.randint(256, (30,))
    loaded = trained.load(runs(model) / "checkpoint.safetensors", Precision(torch.device(device), torch.float32, None))
    steps = decoder.Decoder(loaded, len(tokens))

    logits = [steps.read(tokens[:18].to(device)).cpu()]
    logits += [steps.step(token).to("cpu", copy=True) for token in tokens[18:].to(device)]

    torch.testing.assert_close(torch.stack(logits), full_pass(runs(model), tokens.tolist())[17:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("flag", [*(f"--recipe={name}" for name in RECIPES), "--dtype=float16"])
def test_every_precision_recites_the_text(device, runs, flag, capsys):
    status, out, _ = generate(capsys, runs("striped"), TEXT, "--max-tokens=14", flag, f"--device={device}")
    assert (status, out) == (0, "a naïve café\n")


@pytest.mark.parametrize("recipe", ["bf16", "delayed", "block"])
def test_a_mixture_of_experts_recites_the_text(device, runs, recipe, capsys):
    flags = "--max-tokens=14", f"--recipe={recipe}", f"--device={device}"
    assert generate(capsys, runs("experts"), TEXT, *flags)[:2] == (0, "a naïve café\n")


def test_a_recipe_keeps_the_weights_of_the_layers_alone_quantized(runs):
    precision = Precision(torch.device("cpu"), torch.bfloat16, RECIPES["mxfp8"].value)
    model = trained.load(runs("striped") / "checkpoint.safetensors", precision)
    assert all(type(layer.layernorm_mlp.fc1_weight) is ng.MXFP8Tensor for layer in model.layers)
    assert not isinstance(model.head.weight, ng.QuantizedTensor)
    assert (model.embedding.dtype, model.layers[2].mixer.log_rates.dtype) == (torch.bfloat16, torch.float32)


def test_a_seed_repeats_a_sample(device, runs, capsys):
    def sample(*flags):
        _, out, err = generate(capsys, runs("mixers"), "a", "--max-tokens=20", "--temperature=3", *flags)
        return out, re.search(r"Seed (\d+)\.", err)[1]

    first, seed = sample(f"--device={device}")
    assert sample(f"--device={device}", f"--seed={seed}") == (first, seed)
    assert sample(f"--device={device}", f"--seed={int(seed) + 1}")[0] != first


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 0, 4, 2, 5]),
        ({"temperature": 0.5}, [1, 64, 0, 16, 4, 25]),
        ({"top_k": 3}, [0, 8, 0, 4, 0, 5]),
        ({"top_p": 0.6}, [0, 8, 0, 0, 0, 5]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 99, "temperature": 1e-300}, [0, 1, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_samples_have_the_stated_distribution(device, options, weights):
    draw = Sampling(seed=0, **options).chooser(torch.device(device))
    logits = torch.tensor([1, 8, 0, 4, 2, 5], device=device).log() + 3
    counts = torch.stack([draw(logits) for _ in range(1000)]).bincount(minlength=6).tolist()
    for count, weight in zip(counts, weights, strict=True):
        assert scipy.stats.binomtest(count, 1000, weight / sum(weights)).pvalue > 1e-4


def test_bytes_stream_as_whole_characters():
    tokens = [*"é€".encode()[1:], 0xFF, *b"a", 0xE2]
    assert list(Bytes().stream(b"x\xc3", tokens)) == ["é", "", "", "€", "\ufffd", "a", "", "\ufffd"]


def test_the_prompt_can_come_from_standard_input(runs, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a na")))
    path = runs("mixers") / "checkpoint.safetensors"
    assert generate(capsys, path, "-", "--max-tokens=4", "--device=cpu")[:2] == (0, "ïve\n")


def test_a_closed_standard_input_is_one_line(runs, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    status, out, err = generate(capsys, runs("mixers"), "-", "--device=cpu")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "standard input is closed" in err


def test_a_reader_that_leaves_ends_it_quietly_and_no_hugging_face_package_is_needed(runs):
    without = "import sys; sys.modules.update(transformers=None, huggingface_hub=None, tokenizers=None)"
    program = f"{without}; from narrowgauge.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "generate", runs("mixers"), "a na", "--max-tokens=99999", "--device=cpu"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        assert process.stdout.read(3) == b"?ve"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def damaged(run, folder, change):
    with safetensors.safe_open(run / "checkpoint.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load_file(run / "checkpoint.safetensors")
    change(tensors)
    del metadata["crc32"]
    safetensors.torch.save_file(tensors, folder / "checkpoint.safetensors", metadata)
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda run, _: [run, ""], "the prompt is empty"),
        (lambda run, _: [run, "a", "--chat"], "has no chat template"),
        (lambda run, _: [run, "a", "--revision=main"], "--revision is for a model on Hugging Face"),
        (lambda run, _: [run, "a", "--temperature=0", "--top-k=3"], "--top-k has no effect"),
        (lambda run, _: [run, "a", "--recipe=bf16", "--dtype=float16"], "--recipe bf16 contradicts --dtype float16"),
        (lambda run, _: [run / "metrics.json", "a"], "metrics.json is truncated or damaged"),
        (lambda run, _: [f"{run.name}/typo", "a"], "'mixers/typo' does not exist"),
        (lambda _, empty: [empty, "a"], "has neither checkpoint.safetensors nor config.json"),
        (lambda run, empty: [damaged(run, empty, lambda t: t.pop("model.norm.weight")), "a"], "norm.weight"),
        (
            lambda run, empty: [damaged(run, empty, lambda t: t["model.head.weight"][7].fill_(torch.nan)), "a"],
            "the logits of new token 1 are not finite",
        ),
    ],
)
def test_bad_input_is_one_line(runs, arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(runs("mixers").parent)
    status, out, err = generate(capsys, *arguments(runs("mixers"), tmp_path), "--device=cpu")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("narrowgauge generate: ")
    assert message in err


@pytest.mark.parametrize("flag", ["--max-tokens=0", "--temperature=-1", "--temperature=inf", "--top-p=1.5"])
def test_a_malformed_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model", "a", flag])
    assert f"argument {flag.partition('=')[0]}: expected" in capsys.readouterr().err
