"""State dicts with Transformer Engine's keys and `_extra_state`."""

import io
import pickle
import sys
import types

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.common.recipe import DelayedScaling, Format

import narrowgauge.torch as ng

RECIPE = DelayedScaling(amax_history_len=4, fp8_dpa=True)
NORMED = "layer_norm_weight layer_norm_bias"
MLP = f"{NORMED} fc1_weight fc1_bias fc2_weight fc2_bias _extra_state"


def under(prefix, keys):
    return " ".join(f"{prefix}.{key}" for key in keys.split())


def attention_keys(first, rest):
    return f"{first} {rest} core_attention._extra_state {under('proj', 'weight bias _extra_state')}"


def decode(extra_state):
    assert (extra_state.dtype, extra_state.ndim, extra_state.device.type) == (torch.uint8, 1, "cpu")
    return pickle.loads(extra_state.numpy().tobytes())


def encode(state):
    return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)


def train(module, x, *arguments, recipe=RECIPE):
    with te.autocast(recipe=recipe):
        y = module(x, *arguments)
    y.backward(torch.full_like(y, 2))
    return y.detach()


def scales_of(model):
    metas = [module.fp8_meta for module in model.modules() if hasattr(module, "fp8_meta")]
    return [vars(meta[key]) for meta in metas for key in ("scaling_fwd", "scaling_bwd")]


@pytest.mark.parametrize(
    ("build", "keys"),
    [
        (lambda: te.Linear(8, 8, bias=False), "weight _extra_state"),
        (lambda: te.LayerNormLinear(8, 8), f"{NORMED} weight bias _extra_state"),
        (lambda: te.GroupedLinear(2, 8, 8), "weight0 bias0 weight1 bias1 _extra_state"),
        (lambda: te.RMSNorm(8), "weight _extra_state"),
        (lambda: te.DotProductAttention(2, 8, softmax_type="learnable"), "softmax_offset _extra_state"),
        (
            lambda: te.MultiheadAttention(8, 2, attention_type="cross", fuse_qkv_params=True),
            attention_keys(*(under(name, "weight bias _extra_state") for name in ("query_layer", "key_value"))),
        ),
        (
            lambda: te.TransformerLayer(8, 8, 2, fuse_qkv_params=True, output_layernorm=True, qk_norm_type="RMSNorm"),
            under(
                "self_attention",
                attention_keys(
                    under("qkv", "weight bias _extra_state"),
                    "q_norm.weight q_norm._extra_state k_norm.weight k_norm._extra_state",
                ),
            )
            + f" {under('layernorm_mlp', MLP)} {under('layernorm', 'weight bias _extra_state')}",
        ),
    ],
)
def test_keys_and_an_empty_state_before_fp8(build, keys):
    state = build().state_dict()
    assert sorted(state) == sorted(keys.split())
    empty = [value for key, value in state.items() if key.endswith("_extra_state")]
    assert all(value.dtype == torch.uint8 and value.shape == (0,) for value in empty)
    assert build().load_state_dict(state) == ([], [])
    assert build().load_state_dict({k: v for k, v in state.items() if not k.endswith("_extra_state")}) == ([], [])


def test_what_the_pickle_holds(device):
    experts, x = te.GroupedLinear(2, 16, 16, device=device), torch.randn(8, 16, device=device)
    train(experts, x, [3, 5])
    state = experts.state_dict()
    assert not any("fp8_meta" in key for key in state)
    stored = decode(state["_extra_state"])
    assert stored.pop("recipe") == RECIPE
    variables = {"fp8_checkpoint": True, "num_gemms": 2, "fp8_max_fwd": 448, "fp8_max_bwd": 57344}
    assert stored.pop("extra_fp8_variables") == variables
    operands = x[:3], experts.weight0, x[:1] * 0, x[3:], experts.weight1, x[:1] * 0
    forward, backward = torch.tensor([each.abs().max().item() for each in operands]), torch.tensor([2.0, 0, 2, 0])
    expected = {}
    for way, amax, largest in (("fwd", forward, 448), ("bwd", backward, 57344)):
        expected[f"scale_{way}"] = torch.where(amax > 0, largest / amax, 1)
        expected[f"amax_history_{way}"] = torch.cat([torch.zeros(3, len(amax)), amax[None]])
    torch.testing.assert_close(stored, expected)


@pytest.mark.parametrize(("source", "target"), [(te, te), (te, ng), (ng, te)])
def test_training_resumes_from_a_file(source, target, device):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16, "device": device}
    trained, resumed = (front.TransformerLayer(32, 64, 2, **options) for front in (source, target))
    x = torch.randn(8, 2, 32, dtype=torch.bfloat16, device=device)
    train(trained, x)
    torch.save(trained.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    again = te.TransformerLayer(32, 64, 2, **options)
    again.load_state_dict(resumed.state_dict())
    for layer in (resumed, again):
        torch.testing.assert_close(scales_of(layer), scales_of(trained), rtol=0, atol=0)
    assert torch.equal(train(resumed, x), train(trained, x))


def test_our_distributed_checkpoint_takes_pickles_of_any_size(device, tmp_path):
    trained, resumed = (te.LayerNormMLP(16, 32, device=device) for _ in range(2))
    train(trained, torch.randn(8, 16, device=device))
    ng.distributed.save_checkpoint(tmp_path, trained)
    ng.distributed.load_checkpoint(tmp_path, resumed)
    torch.testing.assert_close(scales_of(resumed), scales_of(trained), rtol=0, atol=0)


def test_quantized_weights_keep_their_codes(device):
    with te.quantized_model_init(recipe=RECIPE):
        trained, resumed = (te.Linear(16, 16, device=device) for _ in range(2))
    train(trained, torch.randn(8, 16, device=device))
    resumed.load_state_dict(trained.state_dict())
    assert torch.equal(resumed.weight._data, trained.weight._data)
    assert torch.equal(resumed.weight._scale_inv, trained.weight._scale_inv)


def test_scales_outlive_a_pass_outside_autocast(device):
    linear, x = te.Linear(16, 16, device=device), torch.full((8, 16), 4.0, device=device)
    train(linear, x)
    linear(x)
    assert decode(linear.get_extra_state())["scale_fwd"][0] == 112
    assert linear.fp8_meta["fp8_checkpoint"]


def test_a_stateless_recipe_is_stored_alone(device):
    linear, other = (te.Linear(16, 16, device=device) for _ in range(2))
    for each in (RECIPE, ng.recipe.Float8CurrentScaling(True)):
        train(linear, torch.randn(8, 16, device=device), recipe=each)
    assert b"narrowgauge" not in linear.get_extra_state().numpy().tobytes()
    assert decode(linear.get_extra_state()).keys() == {"recipe", "extra_fp8_variables"}
    other.load_state_dict(linear.state_dict())
    assert other.fp8_meta["recipe"] == recipe.Float8CurrentScaling(True)


def test_a_callers_classes_and_functions_stay_out_of_the_pickle(device):
    class Configured(DelayedScaling):
        def __init__(self, length):
            super().__init__(amax_history_len=length, amax_compute_algo=lambda history: history[0], interval=1)

    linear, x = te.Linear(16, 16, device=device), torch.full((8, 16), 4.0, device=device)
    train(linear, x, recipe=Configured(2))
    stored = decode(linear.get_extra_state())
    assert (stored["recipe"], stored["scale_fwd"][0]) == (DelayedScaling(amax_history_len=2), 112)
    train(linear, x, recipe=recipe.CustomRecipe(lambda role: None))
    assert linear.get_extra_state().numel() == 0


def test_megatrons_recipe_class_is_read(monkeypatch):
    path = "megatron.core.extensions.transformer_engine"
    for depth in range(4):
        monkeypatch.setitem(sys.modules, path.rsplit(".", 3 - depth)[0], module := types.ModuleType(path))
    module.TEDelayedScaling = type("TEDelayedScaling", (DelayedScaling,), {"__module__": path})
    linear = te.Linear(16, 16)
    linear.set_extra_state(encode({"recipe": module.TEDelayedScaling(margin=2)}))
    assert linear.fp8_meta["recipe"] == DelayedScaling(margin=2)


def test_a_hook_may_assemble_the_state(device):
    """As Megatron's does from its experts' pieces, the first of which is under the usual key."""
    trained, resumed = (te.GroupedLinear(2, 16, 16, device=device) for _ in range(2))
    train(trained, torch.randn(8, 16, device=device), [3, 5])
    train(piece := te.Linear(16, 16, device=device), torch.randn(8, 16, device=device))
    state = trained.state_dict() | {"_extra_state": piece.get_extra_state(), "_extra_state1": trained.get_extra_state()}
    hook = resumed.register_load_state_dict_pre_hook(lambda _, s, *__: s.update(_extra_state=s.pop("_extra_state1")))
    resumed.load_state_dict(state)
    torch.testing.assert_close(scales_of(resumed), scales_of(trained), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"this module needs \[6\]"):
        resumed.load_state_dict(state | {"_extra_state1": piece.get_extra_state()})
    hook.remove()


def test_a_subclass_may_keep_more_in_the_state(device):
    class Wrapping(te.Linear):
        def get_extra_state(self):
            return {"inner": super().get_extra_state()}

        def set_extra_state(self, state):
            super().set_extra_state(state["inner"])

    trained, resumed = (Wrapping(16, 16, device=device) for _ in range(2))
    train(trained, torch.randn(8, 16, device=device))
    resumed.load_state_dict(trained.state_dict())
    torch.testing.assert_close(scales_of(resumed), scales_of(trained), rtol=0, atol=0)


@pytest.mark.parametrize("has_scales", [False, True])
def test_loading_in_vortexs_manner(has_scales, device):
    delayed = DelayedScaling(fp8_format=Format.HYBRID, amax_history_len=16, amax_compute_algo="max")
    stored = {"recipe": delayed}
    if has_scales:
        stored |= {"scale_fwd": torch.tensor([64.0, 8, 1]), "amax_history_fwd": torch.ones(16, 3)}
        stored |= {"scale_bwd": torch.ones(2), "amax_history_bwd": torch.ones(16, 2), "scale_inv_fwd": torch.ones(3)}
    torch.save(stored, file := io.BytesIO())
    linear = te.Linear(16, 16, device="cpu")
    with torch.serialization.safe_globals([DelayedScaling, Format, recipe._FormatHelper]):
        linear.load_state_dict(linear.state_dict() | {"_extra_state": file})
    linear.to(device).fp8_meta_tensors_initialized = False
    linear.set_extra_state(linear.get_extra_state())
    assert {tensor.device for state in scales_of(linear) for tensor in state.values()} == {linear.weight.device}
    with torch.no_grad(), te.autocast(recipe=delayed):
        linear(torch.randn(8, 16, device=device))
    assert linear.fp8_meta["scaling_fwd"].scale.tolist() == ([64, 8, 1] if has_scales else [1, 1, 1])


def test_a_damaged_state_changes_nothing(device):
    trained, other = (te.TransformerLayer(32, 64, 2, device=device) for _ in range(2))
    train(trained, torch.randn(8, 2, 32, device=device), recipe=DelayedScaling(amax_history_len=2))
    state, before = trained.state_dict(), [parameter.clone() for parameter in other.parameters()]
    state["layernorm_mlp._extra_state"] = cut = state["layernorm_mlp._extra_state"][:100]
    with pytest.raises(RuntimeError, match="LayerNormMLP 'layernorm_mlp': _extra_state cannot be read"):
        other.load_state_dict(state)
    with pytest.raises(ValueError, match="LayerNormMLP: _extra_state cannot be read"):
        other.layernorm_mlp.set_extra_state(cut)
    assert all(map(torch.equal, other.parameters(), before))
