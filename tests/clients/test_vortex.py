"""Evo 2's runtime on our Transformer Engine, and with our operators swapped in. It builds models only on a GPU."""

import contextlib
import io
import pickle
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

from narrowgauge.compat.vortex import allow_missing_flash_attn, stream, swap_operators
from support.served_convs import assert_near

# Importing vortex opens a log file in the working folder.
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    allow_missing_flash_attn()

    from vortex.model.generation import Generator
    from vortex.model.model import HyenaCascade, StripedHyena
    from vortex.model.tokenizer import CharLevelTokenizer
    from vortex.model.utils import dotdict, load_checkpoint

pytestmark = pytest.mark.gpu

EVO2_7B = {
    "vocab_size": 512,
    "hidden_size": 4096,
    "num_filters": 4096,
    "inner_mlp_size": 11264,
    "num_attention_heads": 32,
    "num_layers": 32,
    "hcs_layer_idxs": [0, 4, 7, 11, 14, 18, 21, 25, 28],
    "hcm_layer_idxs": [1, 5, 8, 12, 15, 19, 22, 26, 29],
    "hcl_layer_idxs": [2, 6, 9, 13, 16, 20, 23, 27, 30],
    "attn_layer_idxs": [3, 10, 17, 24, 31],
    "short_filter_length": 3,
    "hcs_filter_length": 7,
    "hcm_filter_length": 128,
    "hcs_filter_groups": 256,
    "hcm_filter_groups": 256,
    "state_size": 16,
    "eps": 1e-6,
    "rotary_emb_base": 10000,
    "rotary_emb_scaling_factor": 128,
    "use_interpolated_rotary_pos_emb": True,
    "short_filter_bias": False,
    "qkv_proj_bias": False,
    "hyena_out_proj_bias": True,
    "interleave": True,
    "column_split_hyena": False,
    "evo2_style_activations": True,
    "tie_embeddings": True,
    "use_fp8_input_projections": True,
    "use_flash_attn": False,
    "use_flashfft": False,
    "model_parallel_size": 1,
    "max_seqlen": 1 << 20,
}
# One layer of each kind. Tied embeddings would make each token's own logit dwarf what the layers add.
SMALL = EVO2_7B | {
    "hidden_size": 256,
    "num_filters": 256,
    "inner_mlp_size": 256,
    "num_attention_heads": 2,
    "num_layers": 4,
    "hcs_filter_groups": 16,
    "hcm_filter_groups": 16,
    "tie_embeddings": False,
    "column_split": False,
}
# Logits differ by roundings: of FP32 sums, or of BF16 signals, some of which then fall on another FP8 code.
BOUNDS = {"fp32": 1e-4, "fp8": 0.06}


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def build(precision="fp8", settings=SMALL, **changes):
    """With random weights. Vortex expects a checkpoint: its own poles grow, and its skips are zero."""
    model = StripedHyena(dotdict(settings | {"use_fp8_input_projections": precision == "fp8"} | changes))
    model.to_bfloat16_except_pr_lc(to_float32=True)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("log_poles"):
                parameter.uniform_(-0.1, -0.004)
            elif name.endswith("residues"):
                parameter.normal_(std=0.05)
            elif name.endswith("filter.D"):
                parameter.normal_(std=0.5)
            elif ".filter." in name or name == "unembed.weight":
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
    return (model.float() if precision == "fp32" else model).eval()


def random_bases(model, *shape):
    return torch.tensor(list(b"ACGT"))[torch.randint(4, shape)].to(model.embedding_layer.weight.device)


@torch.inference_mode()
def logits_of(model, tokens, **options):
    return model(tokens, **options)[0]


def generate(model, prompt, **options):
    """The prompt with six more tokens, and the logits that chose those."""
    generator = Generator(model, CharLevelTokenizer(512), top_k=1)
    tokens, logits, _ = generator.generate(prompt.device, input_ids=prompt, num_tokens=6, stop_at_eos=False, **options)
    return torch.cat([prompt, tokens], 1), logits


def save_as_published(model, path):
    """Evo 2's checkpoints hold their scales in a BytesIO, and vortex drops them from any other container."""
    state = model.state_dict()
    for key in [key for key in state if key.endswith("_extra_state")]:
        contents, state[key] = pickle.loads(state[key].cpu().numpy().tobytes()), io.BytesIO()
        torch.save(contents, state[key])
    torch.save(state, path)


def calibrated():
    """A forward pass with gradients moves the FP8 scales from 1."""
    model = build()
    model(random_bases(model, 2, 32))
    return model


def saves_loads_and_generates(passes, tmp_path):
    saved, loaded = calibrated(), build()
    save_as_published(saved, tmp_path / "model.pt")
    load_checkpoint(loaded, tmp_path / "model.pt")

    passes.clear()
    tokens, logits = generate(loaded, random_bases(loaded, 2, 150))
    assert passes.forward("Linear") == ["delayed"] * 3 * 6
    assert torch.equal(logits_of(loaded, tokens), logits_of(saved, tokens))
    assert_near(logits, logits_of(saved, tokens)[:, -7:-1], BOUNDS["fp8"])
    before, after = (model.blocks[0].projections.fp8_meta["scaling_fwd"].scale for model in (saved, loaded))
    assert torch.equal(before, after)
    assert after[0] > 1


def test_saves_loads_and_generates(passes, tmp_path):
    saves_loads_and_generates(passes, tmp_path)


@pytest.mark.parametrize("lesser_gpu", ["a100"], indirect=True)
def test_saves_loads_and_generates_without_fp8_hardware(lesser_gpu, passes, tmp_path):
    saves_loads_and_generates(passes, tmp_path)


def test_a_plain_state_dict_loads(tmp_path):
    saved, loaded = build(), build()
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    load_checkpoint(loaded, tmp_path / "model.pt")
    tokens = random_bases(saved, 2, 32)
    assert torch.equal(logits_of(loaded, tokens), logits_of(saved, tokens))


@pytest.mark.parametrize("precision", BOUNDS)
def test_swapped_logits_match_in_one_pass_and_in_chunks(passes, precision):
    model = build(precision)
    tokens, embeddings = random_bases(model, 2, 301), []
    with model.blocks[2].mlp.l3.register_forward_hook(lambda *call: embeddings.append(call[-1])):
        expected = logits_of(model, tokens)
    keys, parameters = list(model.state_dict()), list(model.parameters())

    swap_operators(model)
    assert list(model.state_dict()) == keys
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert_near(logits_of(model, tokens), expected, BOUNDS[precision])
    assert (len(passes.forward("b2b_causal_conv1d")), len(passes.forward("modal_mixer"))) == (2, 1)

    chunks = list(stream(model, tokens, chunk_size=100, layer_names=["blocks.2.mlp.l3"]))
    assert [chunk.start for chunk in chunks] == [0, 100, 200, 300]
    assert len(passes.forward("DotProductAttention")) == 4
    assert_near(torch.cat([chunk.logits for chunk in chunks], 1), expected, BOUNDS[precision])
    streamed = torch.cat([chunk.embeddings["blocks.2.mlp.l3"] for chunk in chunks], 1)
    assert_near(streamed, embeddings[0], 2 * BOUNDS[precision])


@pytest.mark.parametrize(("precision", "prefill"), [("fp32", None), ("fp32", 1), ("fp8", None)])
def test_swapped_generation_matches(passes, precision, prefill):
    model, own = build(precision), build(precision)
    own.load_state_dict(model.state_dict())
    swap_operators(model)
    tokens, logits = generate(model, random_bases(model, 2, 9 if prefill else 150), force_prompt_threshold=prefill)
    assert len(passes.forward("modal_mixer")) == (14 if prefill else 6)
    assert_near(logits, logits_of(own, tokens)[:, -7:-1], BOUNDS[precision])


def test_swapped_padding_and_grouped_attention_match():
    model = build("fp32", proj_groups=2)
    tokens = random_bases(model, 3, 40)
    mask = torch.ones_like(tokens, dtype=torch.bool)
    mask[0, :7] = mask[1, 30:] = mask[2, 10:13] = False
    expected = logits_of(model, tokens, padding_mask=mask)
    swap_operators(model)
    assert_near(logits_of(model, tokens, padding_mask=mask), expected, BOUNDS["fp32"])


def test_a_cache_from_before_the_swap_is_refused():
    model = build()
    tokens, cache = random_bases(model, 1, 16), model.initialize_inference_params(32)
    logits_of(model, tokens, inference_params_dict=cache)
    swap_operators(model)
    with pytest.raises(ValueError, match="filled before swap_operators"):
        logits_of(model, tokens[:, :1], inference_params_dict=cache)


@pytest.mark.parametrize("option", ["column_split_hyena", "hyena_flip_x1x2", "short_filter_bias", "long_fir_threshold"])
def test_other_architectures_are_refused_whole(option):
    model = build(**{option: True})
    with pytest.raises(NotImplementedError, match=f"swap_operators: the model's {option} is True"):
        swap_operators(model)
    assert sum(isinstance(module, HyenaCascade) for module in model.modules()) == 3


def test_the_example_scores_and_embeds_a_fasta_file(passes, tmp_path, monkeypatch, capsys):
    model = calibrated()
    records = {"first": random_bases(model, 1, 201), "second": random_bases(model, 1, 30)}
    texts = {name: bytes(tokens[0].tolist()).decode() for name, tokens in records.items()}
    monkeypatch.chdir(tmp_path)
    Path("in.fasta").write_text("".join(f">{name} gene\n{t[:20]}\n{t[20:].lower()}\n\n" for name, t in texts.items()))
    Path("model.yml").write_text(yaml.safe_dump(SMALL))
    save_as_published(model, "model.pt")

    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["", "model.yml", "model.pt", "in.fasta", "--layer=norm", "--chunk=100"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/embed_with_evo2.py"), run_name="__main__")
    assert len(passes.forward("modal_mixer")) == 4

    _, *rows = (line.split("\t") for line in capsys.readouterr().out.splitlines())
    means, embeddings = safetensors.torch.load_file("embeddings.safetensors"), []
    model.norm.register_forward_hook(lambda *call: embeddings.append(call[-1]))
    for row, (name, tokens) in zip(rows, records.items(), strict=True):
        loss = torch.nn.functional.cross_entropy(logits_of(model, tokens)[0, :-1].double(), tokens[0, 1:])
        assert row[:2] == [name, str(tokens.shape[1])]
        assert float(row[2]) == pytest.approx(-loss.item(), abs=0.03)
        assert_near(means[name], embeddings[-1][0].double().mean(0), BOUNDS["fp8"])


@pytest.mark.huge
def test_evo2_7b_embeds_131072_bases_in_40_gb(passes):
    layer, length, compared = "blocks.28.mlp.l3", 131072, 256
    torch.cuda.reset_peak_memory_stats()
    model = build(settings=EVO2_7B)
    assert sum(parameter.numel() for parameter in model.parameters()) > 6.4e9
    tokens, own = random_bases(model, 1, length), []
    with model.get_submodule(layer).register_forward_hook(lambda *call: own.append(call[-1])):
        logits_of(model, tokens[:, :compared])

    swap_operators(model)
    embeddings = torch.cat([chunk.embeddings[layer] for chunk in stream(model, tokens, layer_names=[layer])], 1)
    peak = torch.cuda.max_memory_allocated()
    print(f"Peak memory {peak / 1e9:.1f} GB")
    assert peak < 40e9
    assert len(passes.forward("modal_mixer")) == 9 * 16
    assert embeddings.shape == (1, length, 4096)
    assert embeddings.isfinite().all()
    assert_near(embeddings[:, :compared], own[0], 0.3)  # Roundings add up over 29 layers. Unrelated ones are 1.4 apart.
