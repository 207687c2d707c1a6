"""transformers' models with a short convolution, on `causal_conv1d` and on their own PyTorch paths."""

import importlib
import importlib.util
import sys

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from support.served_convs import assert_near

SHARED = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2, "pad_token_id": 0}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
# Each model's class prefix, its number of convolutions, and its options.
MODELS = {
    "mamba": ("Mamba", 2, {"state_size": 4}),
    "mamba2": ("Mamba2", 2, {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}),
    "lfm2": ("Lfm2", 1, ATTENTION | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_next": (
        "Qwen3Next",
        1,
        ATTENTION
        | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1], "head_dim": 16}
        | {
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
}


@pytest.fixture(autouse=True)
def _where_transformers_allows(device, monkeypatch):
    if device not in getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).get("causal_conv1d", [device]):
        pytest.skip(f"transformers {transformers.__version__} gives causal_conv1d no tensors on {device}")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its convolutions round to TF32.


def without_the_package(module):
    """A second copy of a module, which is imported as if `causal_conv1d` were not installed."""
    copy = importlib.util.module_from_spec(module.__spec__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "causal_conv1d", None)
        module.__spec__.loader.exec_module(copy)
    return copy


def build(name, device):
    """The model on our kernels, and one with the same weights on PyTorch's."""
    prefix, _, options = MODELS[name]
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    config = getattr(transformers, f"{prefix}Config")(**SHARED, **options)
    ours, theirs = (getattr(each, f"{prefix}ForCausalLM")(config) for each in (module, without_the_package(module)))
    for layer in ours.modules():
        if isinstance(layer, torch.nn.Conv1d) and layer.bias is not None:
            torch.nn.init.normal_(layer.bias, std=0.2)  # It starts as zeros.
    theirs.load_state_dict(ours.state_dict())
    return ours.to(device), theirs.to(device)


@pytest.mark.parametrize("name", MODELS)
def test_training(device, passes, name):
    ours, theirs = build(name, device)
    tokens = torch.randint(1, 64, (2, 19), device=device)

    def step(model):
        output = model.train()(tokens, labels=tokens, use_cache=False)
        output.loss.backward()
        return {"logits": output.logits} | {key: parameter.grad for key, parameter in model.named_parameters()}

    expected = step(theirs)
    assert not passes
    actual = step(ours)
    assert len(passes.forward("causal_conv1d")) == passes.backward("causal_conv1d") == MODELS[name][1]
    for key, value in actual.items():
        assert_near(value, expected[key], 1e-3, key)


@pytest.mark.parametrize("name", MODELS)
def test_cached_generation(device, passes, name):
    ours, theirs = build(name, device)
    prompt = torch.randint(1, 64, (2, 9), device=device)
    prompt[1, :3] = 0

    def generate(model):
        options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "use_cache": True}
        return model.eval().generate(
            prompt, attention_mask=prompt.sign(), return_dict_in_generate=True, output_logits=True, **options
        )

    expected = generate(theirs)
    assert not passes
    actual = generate(ours)
    assert len(passes.forward("causal_conv1d")) == MODELS[name][1]
    assert len(passes.forward("causal_conv1d_update")) == 5 * MODELS[name][1]
    assert torch.equal(actual.sequences, expected.sequences)
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)


def test_packed_sequences_stay_apart(device, passes):
    """`seq_idx` reaches the kernel only if the signature names it."""
    ours, theirs = (model.model.layers[0].conv for model in build("lfm2", device))
    x = torch.randn(1, 12, 32, device=device)
    ids = torch.tensor([[0] * 5 + [1] * 7], dtype=torch.int32, device=device)
    assert_near(ours(x, seq_idx=ids), torch.cat([theirs(part) for part in x.split([5, 7], 1)], 1), 1e-5)
    assert len(passes.forward("causal_conv1d")) == 1
