"""Saving, loading, copying and moving modules."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from layer_harness import (
    CURRENT,
    DELAYED,
    FFN,
    HEAD_SIZE,
    HIDDEN,
    KINDS,
    PRODUCT_KINDS,
    SHAPE,
    SIZES,
    Subject,
    assert_same_bits,
    build,
    deterministic,
    noise,
    relative_error,
    scaling_states,
    step,
)

import narrowgauge.torch as ng

FP8_KEYS = [
    f"fp8_meta_{name}" for name in ("version", "scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
]


def trained(kind, device, **options):
    module = build(kind, device, **options)
    for seed in (1, 2):
        step(module, noise(SHAPE, seed, device=device) * seed, DELAYED)
    return module


def assert_continue_alike(restored, original, device):
    with deterministic():
        for seed in (3, 4):
            x = noise(SHAPE, seed, device=device)
            assert_same_bits(step(restored, x, DELAYED), step(original, x, DELAYED))
    assert_same_bits(restored.state_dict(), original.state_dict())


NORM = {"layer_norm_weight": (HIDDEN,), "layer_norm_bias": (HIDDEN,)}


@pytest.mark.parametrize(
    ("kind", "options", "shapes"),
    [
        ("LayerNorm", {}, {"weight": (HIDDEN,), "bias": (HIDDEN,)}),
        ("RMSNorm", {}, {"weight": (HIDDEN,)}),
        ("Linear", {"bias": False}, {"weight": (FFN, HIDDEN)}),
        ("LayerNormLinear", {}, NORM | {"weight": (FFN, HIDDEN), "bias": (FFN,)}),
        (
            "LayerNormMLP",
            {"activation": "geglu", "bias": False},
            NORM | {"fc1_weight": (2 * FFN, HIDDEN), "fc2_weight": (HIDDEN, FFN)},
        ),
        (
            "MultiheadAttention",
            {"num_gqa_groups": 1, "bias": False},
            {"qkv.query_weight": (HIDDEN, HIDDEN), "proj.weight": (HIDDEN, HIDDEN)}
            | dict.fromkeys(("qkv.key_weight", "qkv.value_weight"), (HEAD_SIZE, HIDDEN)),
        ),
    ],
)
def test_keys_and_shapes(kind, options, shapes):
    assert {name: tensor.shape for name, tensor in build(kind, "cpu", **options).state_dict().items()} == shapes


def test_an_absent_bias_is_an_empty_plain_tensor():
    bias = build("Linear", "cpu", bias=False).bias
    assert (type(bias), bias.shape) == (torch.Tensor, (0,))


@pytest.mark.parametrize("kind", ["Linear", "LayerNorm", "RMSNorm"])
def test_to_and_from_pytorchs_module(kind, device):
    sizes, options = ((HIDDEN, FFN), {}) if kind == "Linear" else ((HIDDEN,), {"eps": 1e-5})
    theirs = getattr(torch.nn, kind)(*sizes, **options, device=device)
    source, target = build(kind, device), getattr(ng, kind)(*sizes, device=device)
    x = noise(SHAPE, 1, device=device)
    step(source, x, CURRENT)
    theirs.load_state_dict(source.state_dict())
    target.load_state_dict(theirs.state_dict())
    assert relative_error(target(x), theirs.double()(x.double())) < 1e-5
    assert torch.equal(target(x), source(x))


def test_delayed_scaling_adds_five_plain_tensors_that_plain_state_dict_drops(device):
    module = trained("Linear", device)
    state = module.state_dict()
    assert list(state) == ["weight", "bias", *FP8_KEYS]
    assert state["fp8_meta_version"].item() == 1
    assert [state[key].shape for key in FP8_KEYS[1:]] == [(3,), (4, 3), (2,), (4, 2)]
    assert torch.equal(state["fp8_meta_scale_bwd"], module.fp8_meta["scaling_bwd"].scale)
    theirs = torch.nn.Sequential(torch.nn.Linear(HIDDEN, FFN, device=device))
    theirs.load_state_dict(ng.plain_state_dict(torch.nn.Sequential(module).state_dict()))
    assert_same_bits(theirs[0].state_dict(), ng.plain_state_dict(state))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_restores_the_scales_of_a_module_that_has_not_run(tmp_path):
    """Reported against Transformer Engine, whose state changed size between saving and loading."""
    original, restored = trained("LayerNormMLP", "cpu"), ng.LayerNormMLP(HIDDEN, FFN, device="cpu")
    distributed_checkpoint.save(original.state_dict(), checkpoint_id=tmp_path)
    with ng.autocast(recipe=DELAYED):
        restored.init_fp8_metadata()
    state = restored.state_dict()
    distributed_checkpoint.load(state, checkpoint_id=tmp_path)
    restored.load_state_dict(state)
    assert_continue_alike(restored, original, "cpu")


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


FORMATS = {"safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)), "torch": through_torch}


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
@pytest.mark.parametrize("file_format", FORMATS)
def test_training_resumes_exactly(kind, file_format, device):
    original, restored = trained(kind, device), getattr(ng, kind)(**SIZES[kind], device=device)
    restored.load_state_dict(FORMATS[file_format](original.state_dict()))
    assert_continue_alike(restored, original, device)


@pytest.mark.parametrize("length", [4, 9])
def test_loading_replaces_a_modules_own_state_and_shares_none(length, device):
    original, restored = trained("Linear", device), build("Linear", device)
    step(restored, noise(SHAPE, 9, device=device) * 9, ng.recipe.DelayedScaling(amax_history_len=length))
    restored.load_state_dict(original.state_dict())
    assert_continue_alike(restored, original, device)


def test_weights_alone_load_strictly_and_leave_the_scales(device):
    module = trained("Linear", device)
    before = copy.deepcopy(module.state_dict())
    module.load_state_dict(build("Linear", device).state_dict())
    assert_same_bits(module.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fp8_meta_version": torch.tensor(2)}, r"version is 2.*Upgrade"),
        ({"fp8_meta_version": 2}, r"version is 2"),
        ({"fp8_meta_version": None}, "lacks fp8_meta_version"),
        ({"fp8_meta_scale_bwd": None}, "lacks fp8_meta_scale_bwd"),
        ({"fp8_meta_scale_bwd": torch.ones(4)}, r"scale_bwd.*\[4\].*needs \[2\]"),
        ({"fp8_meta_amax_history_fwd": torch.ones(0, 3)}, r"amax_history_fwd.*\[0, 3\]"),
        ({"fp8_meta_version": torch.tensor([1, 1])}, r"version is \[1, 1\].*Restore"),
        ({"fp8_meta_scale_fwd": torch.tensor([1, torch.nan, 1])}, "scale_fwd is .*nan"),
        ({"fp8_meta_scale_fwd": torch.ones(3, device="meta")}, "scale_fwd .*meta device"),
        ({"fp8_meta_amax_history_bwd": -torch.ones(4, 2)}, "amax_history_bwd holds -1"),
        ({"fp8_meta_amax_history_bwd": torch.full((4, 2), torch.nan)}, "amax_history_bwd holds nan"),
        ({"fp8_meta_scale_fwd": torch.full((3,), 1e300, dtype=torch.float64)}, r"scale_fwd is \[1e\+300"),
        ({"fp8_meta_scale_fwd": torch.full((3,), 1e-300, dtype=torch.float64)}, r"scale_fwd is \[1e-300"),
        ({"fp8_meta_scale_fwd": torch.full((3,), 1e-42)}, "as their inverses are"),
        ({"fp8_meta_scale_fwd": torch.ones(3).to_sparse()}, "scale_fwd has layout torch.sparse_coo"),
        *(
            ({"fp8_meta_scale_fwd": torch.ones(3).to(dtype)}, f"scale_fwd has dtype {dtype}")
            for dtype in (torch.bool, torch.float8_e4m3fn, torch.complex64)
        ),
        ({"fp8_meta_version": torch.tensor(1, device="meta")}, "version is .*meta.*Restore"),
        ({"fp8_meta_version": torch.tensor(True)}, "version is True"),
        ({"weight": torch.ones(HIDDEN, HIDDEN).to(torch.float8_e4m3fn)}, "weight has dtype torch.float8_e4m3fn"),
        ({"weight": torch.ones(HIDDEN, HIDDEN).to_sparse()}, "weight has layout torch.sparse_coo"),
        (dict.fromkeys(FP8_KEYS) | {"_extra_state": torch.ones(9, dtype=torch.uint8)}, "_extra_state cannot be read"),
        ({"bias": torch.ones(5)}, r"bias has shape \[5\], but this module needs \[\d+\]"),
        ({"bias": "text"}, "bias is of type str"),
        ({"weight": torch.ones(HIDDEN, HIDDEN, dtype=torch.uint8)}, "weight has dtype torch.uint8"),
        ({"weight": torch.ones(HIDDEN, HIDDEN, device="meta")}, "weight is on the meta device"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_entry_is_named_once_and_leaves_the_whole_layer_as_it_was(change, message):
    layer = trained("TransformerLayer", "cpu")
    before = copy.deepcopy(layer.state_dict())
    state = {key: value if key.endswith("version") else 2 * value for key, value in before.items()}
    state |= {f"self_attention.proj.{key}": value for key, value in change.items()}

    with pytest.raises(RuntimeError, match=f"Linear 'self_attention.proj': .*{message}") as raised:
        layer.load_state_dict({key: value for key, value in state.items() if value is not None})

    assert len(str(raised.value).splitlines()) == 2
    assert_same_bits(layer.state_dict(), before)


def test_version_1_as_it_was_released():
    """Stored files depend on these names and meanings."""
    tensors = {
        "weight": torch.full((1, 1), 0.3),
        "fp8_meta_version": torch.tensor(1),
        "fp8_meta_scale_fwd": torch.tensor([1000.0, 2.0**-7, 1.0]),
        "fp8_meta_amax_history_fwd": torch.zeros(4, 3),
        "fp8_meta_scale_bwd": torch.tensor([2.0**17, 1.0]),
        "fp8_meta_amax_history_bwd": torch.zeros(4, 2),
    }
    module, one = ng.Linear(1, 1, bias=False, device="cpu"), torch.ones(1, 1)
    module.load_state_dict(tensors)
    results = step(module, one, DELAYED, gradient=one)
    # The input and the gradient saturate, and the weight becomes E4M3's least value.
    x, weight, gradient = 448 / 1000, 2.0**-9 * 2**7, 57344 / 2**17
    assert [value.item() for value in results.values()] == pytest.approx([x * weight, gradient * weight, gradient * x])


def test_a_run_that_met_a_nan_resumes_alike(device):
    original, restored = trained("Linear", device), build("Linear", device)
    x = noise((4, HIDDEN), 3, device=device)
    step(original, x * torch.nan, DELAYED)
    restored.load_state_dict(original.state_dict())
    for factor in (2, 4, 8):
        assert_same_bits(step(restored, factor * x, DELAYED), step(original, factor * x, DELAYED))


def test_distributed_checkpoints_helpers_take_the_fp8_state():
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    original, restored = (torch.nn.Sequential(make("Linear", "cpu")) for make in (trained, build))
    set_model_state_dict(restored, get_model_state_dict(original))
    assert_same_bits(restored.state_dict(), original.state_dict())


def test_a_functional_call_uses_the_scales_that_it_is_given():
    module, one = ng.Linear(1, 1, bias=False, device="cpu"), torch.ones(1, 1)
    step(module, one, DELAYED)
    before = copy.deepcopy(module.state_dict())
    state = copy.deepcopy(before) | {"weight": one, "fp8_meta_scale_fwd": torch.tensor([1000.0, 1.0, 1.0])}
    with ng.autocast(recipe=DELAYED):
        assert torch.func.functional_call(module, state, one).item() == pytest.approx(448 / 1000)
        assert_same_bits(module.state_dict(), before)
    with pytest.raises(ValueError, match="init_fp8_metadata"):
        torch.func.functional_call(ng.Linear(1, 1, bias=False, device="cpu"), state, one)


def test_an_unknown_fp8_entry_is_unexpected():
    module = trained("Linear", "cpu")
    with pytest.raises(RuntimeError, match=r"Unexpected key.*fp8_meta_other"):
        module.load_state_dict(module.state_dict() | {"fp8_meta_other": torch.ones(1)})


def test_a_hook_may_mend_an_entry_before_it_is_checked():
    def transpose(module, state, prefix, *_):
        state[prefix + "fc1_weight"] = state[prefix + "fc1_weight"].T

    layer, expected = build("TransformerLayer", "cpu"), noise((FFN, HIDDEN), 1)
    layer.layernorm_mlp.register_load_state_dict_pre_hook(transpose)
    layer.load_state_dict(layer.state_dict() | {"layernorm_mlp.fc1_weight": expected.T})
    assert torch.equal(layer.layernorm_mlp.fc1_weight, expected)


@pytest.mark.parametrize("kind", ["Linear", "TransformerLayer"])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))], ids=["copy", "pickle"]
)
def test_a_copy_continues_alike_and_on_its_own(kind, clone, device):
    original = trained(kind, device)
    assert_continue_alike(clone(original), original, device)


def test_a_copy_does_not_pay_the_originals_delayed_gradients(device):
    subject = Subject("Linear", device, delay_wgrad_compute=True)
    expected, _ = subject.expect(subject.input())
    step(subject.module, subject.input())
    for clone in (copy.deepcopy(subject.module), pickle.loads(pickle.dumps(subject.module))):
        clone.backward_dw()
    subject.module.backward_dw()
    assert relative_error(subject.module.weight.grad, expected["weight"]) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_may_change_dtype_between_steps(kind, device):
    subject, recipe = Subject(kind, device), DELAYED if kind in PRODUCT_KINDS else None
    subject.check(recipe)
    subject.dtype = torch.bfloat16
    subject.module.to(torch.bfloat16)
    subject.check(recipe)
    assert all(scale.dtype == torch.float32 for scale, _ in scaling_states(subject.module).values())


@pytest.mark.gpu
def test_state_follows_a_module_between_devices():
    subject = Subject("Linear", "cpu")
    for subject.device in ("cpu", "cuda", "cpu"):
        subject.module.to(subject.device)
        subject.check(DELAYED)
        assert subject.module.fp8_meta["scaling_bwd"].scale.device.type == subject.device


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("to_empty", [False, True])
def test_meta_construction_then_reset_parameters(kind, to_empty, device):
    module = getattr(ng, kind)(**SIZES[kind], device="meta")
    assert all(parameter.is_meta for parameter in module.parameters())
    if to_empty:
        module.to_empty(device=device)
    torch.manual_seed(1)
    with torch.device(device):
        for child in module.modules():
            if hasattr(child, "reset_parameters"):
                child.reset_parameters()
        torch.manual_seed(1)
        direct = getattr(ng, kind)(**SIZES[kind], device=next(module.parameters()).device)
    assert_same_bits(module.state_dict(), direct.state_dict())


def test_rope_made_on_the_meta_device_is_reset(device):
    with torch.device("meta"):
        rope = ng.RotaryPositionEmbedding(HEAD_SIZE)
    rope.to_empty(device=device).reset_parameters()
    expected = 10000 ** -(torch.arange(0, HEAD_SIZE, 2, device=device) / HEAD_SIZE)
    torch.testing.assert_close(rope.state_dict(), {"inv_freq": expected})


def test_a_meta_module_takes_a_checkpoint_by_assignment(device):
    original = trained("TransformerLayer", device)
    with torch.device("meta"):
        restored = ng.TransformerLayer(**SIZES["TransformerLayer"])
    restored.load_state_dict(copy.deepcopy(original.state_dict()), assign=True)
    assert_continue_alike(restored, original, device)


def test_the_default_device_and_dtype():
    weight = ng.Linear(4, 4).weight
    assert (weight.device.type, weight.dtype) == ("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
