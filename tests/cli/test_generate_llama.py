"""`narrowgauge generate` on models in Hugging Face's format, against transformers."""

import json
import sys

import huggingface_hub
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import narrowgauge.torch as ng
from narrowgauge.cli import main
from narrowgauge.cli.generate import llama, loop, sources
from narrowgauge.cli.generate.decoder import Decoder
from narrowgauge.cli.generate.model import Precision
from narrowgauge.cli.generate.text import Prompt
from narrowgauge.cli.recipes import RECIPES

TINY = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "plain": {},
    "tied, grouped, own head size": {"tie_word_embeddings": True, "num_attention_heads": 4, "head_dim": 16},
    "attention biases": {"attention_bias": True, "rms_norm_eps": 0.1, "rope_theta": 50.0},
    "mlp biases, gelu": {"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0, **SCALED}},
    "yarn": {"rope_theta": 20.0, "rope_scaling": {"rope_type": "yarn", "beta_fast": 2.0, **SCALED}},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
}
TEMPLATE = (
    "{% for m in messages %}{% if m.content == '!' %}{{ raise_exception('no shouting') }}{% endif %}"
    "<s>{{ m.role }}:{{ m.content }}{% endfor %}{% if add_generation_prompt %}<s>reply:{% endif %}"
)


def save_tokenizer(folder):
    """A token is a byte, as in SentencePiece's fallback, and a text begins with <s>."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": 256, "</s>": 257, "▁a": 258}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def save_model(folder, model_type="llama", shard="1GB", **options):
    """Every parameter is random, norms and biases too. Returns transformers' model in float64."""
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(TINY | options)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.25)
    model.save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return model.double().eval().requires_grad_(False)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, device, dtype=torch.float32, recipe=None):
    return sources.find(str(folder), None).load(Precision(torch.device(device), dtype, recipe))


def logits_by_steps(model, tokens, prompt):
    steps, tokens = Decoder(model, len(tokens)), tokens.to(model.precision.device)
    logits = [steps.read(tokens[:prompt]).double().cpu()]
    return torch.stack(logits + [steps.step(token).double().cpu() for token in tokens[prompt:]])


def greedy(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[-count:]


def generate(capsys, *arguments):
    capsys.readouterr()
    status = main(["generate", *map(str, arguments)])
    return status, *capsys.readouterr()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_those_of_transformers(device, variant, tmp_path):
    reference = save_model(tmp_path, shard="20KB", **VARIANTS[variant])
    assert (tmp_path / "model.safetensors.index.json").exists()
    tokens = torch.randint(264, (24,))
    logits = logits_by_steps(load(tmp_path, device), tokens, 17)
    torch.testing.assert_close(logits, reference(tokens[None]).logits[0, 16:], rtol=0, atol=1e-4)


def test_the_configuration_of_transformers_4(tmp_path):
    reference = save_model(tmp_path, rope_theta=50.0, **VARIANTS["llama3"])
    edit(tmp_path / "config.json", rope_parameters=None, rope_theta=50.0, **VARIANTS["llama3"])
    tokens = torch.randint(264, (24,))
    logits = logits_by_steps(load(tmp_path, "cpu"), tokens, 23)
    torch.testing.assert_close(logits, reference(tokens[None]).logits[0, 22:], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("recipe", "bound"), [("bf16", 0.05), ("delayed", 0.3), ("block", 0.3), ("nvfp4", 0.8)])
def test_recipes_stay_near_the_exact_logits(device, recipe, bound, tmp_path):
    """Activations are far beyond FP8's range, so a scale that stayed at 1 would clip them."""
    reference = save_model(tmp_path)
    for layer in reference.model.layers:
        layer.mlp.up_proj.weight *= 2**12
        layer.mlp.down_proj.weight /= 2**12
    reference.save_pretrained(tmp_path)
    model, tokens = load(tmp_path, device, torch.bfloat16, RECIPES[recipe].value), torch.randint(264, (24,))
    exact = reference(tokens[None]).logits[0, 16:]

    assert (logits_by_steps(model, tokens, 17) - exact).norm() < bound * exact.norm()
    assert isinstance(model.layers[0].layernorm_mlp.fc1_weight, ng.QuantizedTensor) == (recipe != "bf16")


def test_mistral_slides_unless_its_window_is_null(tmp_path):
    path = tmp_path / "config.json"
    for options in ({}, {"sliding_window": None}):
        path.write_text(json.dumps({"model_type": "mistral", **TINY, **options}))
        assert llama.Architecture.read(path).window == transformers.AutoConfig.from_pretrained(tmp_path).sliding_window


def test_tied_embeddings_share_their_memory(tmp_path):
    save_model(tmp_path, tie_word_embeddings=True)
    model = load(tmp_path, "cpu")
    assert model.head.weight.data_ptr() == model.embedding.data_ptr()


def test_it_stops_at_the_end_of_the_text_and_of_the_context(device, tmp_path, capsys):
    reference = save_model(tmp_path)
    reference.lm_head.weight[: ord("0")] = reference.lm_head.weight[ord("z") :] = 0
    reference.save_pretrained(tmp_path)
    text = bytes(greedy(reference, [256, *b"hi"], 61)).decode()
    edit(tmp_path / "generation_config.json", eos_token_id=[257, ord(text[9])])
    flags = "--dtype=float32", f"--device={device}"

    status, out, err = generate(capsys, tmp_path, "hi", *flags)
    assert (status, out) == (0, text.partition(text[9])[0] + "\n")
    assert err.endswith("Stopped at the end of the text.\n")

    status, out, err = generate(capsys, tmp_path, "hi", "--ignore-eos", *flags)
    assert (status, out) == (0, text + "\n")
    assert err.endswith("Stopped at the model's longest sequence.\n")


def test_prompts_and_chat_templates(tmp_path):
    save_model(tmp_path)
    encode = sources.find(str(tmp_path), None).vocabulary.encode
    assert encode(Prompt("")) == [256]
    assert encode(Prompt("hi", chat=True)) == [256, *b"user:hi", 256, *b"reply:"]
    assert encode(Prompt("hi", True, "be")) == [256, *b"system:be", 256, *b"user:hi", 256, *b"reply:"]


def test_text_streams_in_whole_characters_with_its_spaces(tmp_path):
    save_model(tmp_path)
    stream = sources.find(str(tmp_path), None).vocabulary.stream
    tokens = [258, *"€é".encode(), 256, 258, 0xFF, 263, 258, *b"b", 0xE2]
    assert list(stream([256, *b"x"], tokens)) == [" a", "€", "é", " a", "\ufffd a", "b", "\ufffd"]


def change_weights(change):
    def apply(folder):
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        change(tensors)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")

    return apply


def configured(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def index_of(shard):
    def apply(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))

    return apply


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (configured(model_type="gpt2"), [], 'model_type is "gpt2", which is not supported'),
        (configured(hidden_act="gelu"), [], 'hidden_act is "gelu", which is not supported'),
        (configured(rope_scaling={"type": "dynamic"}), [], 'rope_scaling.type is "dynamic", which is not supported'),
        (configured(rope_scaling={"rope_type": "linear"}), [], "rope_scaling.factor is missing"),
        (configured(partial_rotary_factor=0.5), [], "partial_rotary_factor is 0.5"),
        (configured(quantization_config={"bits": 4}), [], 'quantization_config is {"bits": 4}'),
        (configured(hidden_size="32"), [], 'hidden_size is "32". It must be a whole number'),
        (configured(num_key_value_heads=3), [], "num_key_value_heads is 3. It must be a divisor"),
        (configured(intermediate_size=64), [], "has shape [48, 32], but its config.json implies [64, 32]"),
        (configured(num_hidden_layers=3), [], "lack model.layers.2."),
        (configured(num_hidden_layers=1), [], "have model.layers.1."),
        (lambda folder: (folder / "config.json").write_text("{"), [], "config.json is not valid JSON"),
        (lambda folder: (folder / "tokenizer.json").unlink(), [], "has no tokenizer.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), [], "cannot load the tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), [], "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_text("x" * 99), [], "is truncated or damaged"),
        (index_of("gone.safetensors"), [], "has no gone.safetensors"),
        (index_of("../other.safetensors"), [], "It must be the name of a file in the same folder"),
        (change_weights(lambda t: t.update({"lm_head.weight": t["lm_head.weight"].char()})), [], "has dtype I8"),
        (configured(max_position_embeddings=3), [], "the prompt has 3 tokens, and the model takes 3"),
        (configured(), ["--system=!"], "chat template fails (no shouting). Leave out --system"),
    ],
)
def test_what_is_unsupported_or_damaged_is_one_line(spoil, arguments, message, tmp_path, capsys):
    save_model(tmp_path)
    spoil(tmp_path)
    status, out, err = generate(capsys, tmp_path, "hi", "--device=cpu", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_a_missing_package_names_its_extra(tmp_path, capsys, monkeypatch):
    save_model(tmp_path)
    monkeypatch.delitem(sys.modules, "narrowgauge.cli.generate.tokenizer", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    message = "narrowgauge generate: transformers is not installed. Run: pip install 'narrowgauge[huggingface]'\n"
    assert generate(capsys, tmp_path, "hi") == (1, "", message)


def test_a_download_that_fails_is_one_line(capsys, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route\nto the hub")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    status, _, err = generate(capsys, "owner/name", "hi")
    assert (status, err.count("\n")) == (1, 1)
    assert "cannot download owner/name (no route to the hub)" in err


def test_smollm2_gives_the_64_tokens_that_transformers_does(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    question = "Explain in detail why the sky is blue."
    source = sources.find(name, None)
    prompt = source.vocabulary.encode(Prompt(question, chat=True))
    model = source.load(Precision(torch.device(device), torch.float32, None))
    ours = list(loop.continuation(model, prompt, 64, torch.argmax))
    del model

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    theirs = reference.generate(**inputs, max_new_tokens=64, do_sample=False)[0].tolist()

    assert prompt + ours == theirs
    assert "".join(source.vocabulary.stream(prompt, ours)) == tokenizer.decode(ours, skip_special_tokens=True)
