"""A layer is one pass, unless a child is hooked or replaced; the results are the same either way."""

import pytest
import torch
from layer_harness import (
    CLIPPING,
    HEAD_SIZE,
    KINDS,
    LENGTH,
    RECIPES,
    SHAPE,
    Subject,
    assert_within,
    build,
    is_one_node,
    noise,
    quantizing,
    relative_error,
    scaling_states,
    step,
)

import narrowgauge.torch as ng

CHILDREN = [
    "self_attention",
    "self_attention.layernorm_qkv",
    "self_attention.core_attention",
    "self_attention.proj",
    "layernorm_mlp",
]
HOOKS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_module_is_one_autograd_node(kind, recipe, device):
    with quantizing(RECIPES[recipe]):
        assert is_one_node(build(kind, device)(noise(SHAPE, 1, device=device).requires_grad_()))


def test_a_layer_with_rope_and_dropout_is_one_node_under_torch_autocast(device):
    layer = build("TransformerLayer", device, hidden_dropout=0.1, attention_dropout=0.5)
    with torch.autocast(device, torch.bfloat16):
        y = layer(noise(SHAPE, 1, device=device), rotary_pos_emb=noise((LENGTH, 1, 1, HEAD_SIZE), 2, device=device))
    assert is_one_node(y)


@pytest.mark.parametrize("child", CHILDREN)
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_fire_and_fusion_returns_without_them(child, hook, device):
    subject, fired = Subject("TransformerLayer", device), []
    handle = getattr(subject.module.get_submodule(child), f"register_{hook}")(lambda module, *_: fired.append(module))
    subject.check()
    assert fired == [subject.module.get_submodule(child)]
    handle.remove()
    assert is_one_node(subject.module(subject.input()))


def test_global_hooks_see_every_child(device):
    subject, fired = Subject("TransformerLayer", device), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: fired.add(module)):
        subject.check()
    assert fired == set(subject.module.modules())


@pytest.mark.parametrize("recipe", [*RECIPES.values(), CLIPPING], ids=[*RECIPES, "clipping"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_the_hooked_layer_matches_the_fused_one(recipe, autocast, device):
    fused, hooked = Subject("TransformerLayer", device), Subject("TransformerLayer", device)
    for child in hooked.module.modules():
        child.register_forward_hook(lambda *_: None)
    results = [subject.check_steps(recipe, autocast=autocast) for subject in (hooked, fused)]
    assert_within(*results, fused.bound(recipe, autocast))
    assert scaling_states(hooked.module).keys() == scaling_states(fused.module).keys()


def test_a_hook_may_change_a_result(device):
    subject = Subject("TransformerLayer", device)
    proj = subject.module.self_attention.proj
    proj.weight.data *= 2
    expected, _ = subject.expect(subject.input())
    proj.weight.data /= 2
    subject.module.self_attention.core_attention.register_forward_hook(lambda _, __, y: 2 * y)
    assert relative_error(subject.module(subject.input()), expected["output 0"]) < subject.bound(None)


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, 0

    def forward(self, *args, **kwargs):
        self.calls += 1
        return self.inner(*args, **kwargs)


@pytest.mark.parametrize("child", CHILDREN)
@pytest.mark.parametrize("how", ["wrapped", "patched"])
def test_a_replaced_child_is_called(child, how, device):
    subject = Subject("TransformerLayer", device)
    expected, _ = subject.expect(subject.input())
    original = subject.module.get_submodule(child)
    wrapper = Wrapper(original if how == "wrapped" else original.forward)
    if how == "wrapped":
        subject.module.set_submodule(child, wrapper)
    else:
        original.forward = wrapper.forward
    actual = {name.replace("inner.", ""): value for name, value in step(subject.module, subject.input()).items()}
    assert wrapper.calls == 1
    assert_within(actual, expected, subject.bound(None))


@pytest.mark.parametrize(
    ("kind", "child"),
    [("MultiheadAttention", "qkv"), ("MultiheadAttention", "proj"), ("TransformerLayer", "self_attention.proj")],
)
@pytest.mark.parametrize("linear", [torch.nn.Linear, ng.Linear], ids=["torch", "ours"])
def test_a_child_may_be_replaced_by_a_plain_linear(kind, child, linear, device):
    subject = Subject(kind, device, fuse_qkv_params=True)
    original = subject.module.get_submodule(child)
    replacement = linear(original.in_features, original.out_features, device=device)
    replacement.load_state_dict(original.state_dict())
    subject.module.set_submodule(child, replacement)
    subject.check()
    subject.module.get_submodule(child).register_forward_hook(lambda *_: None)
    subject.check()


def test_is_first_microbatch_reaches_hooked_children(device):
    layer, seen = build("TransformerLayer", device), []
    for name in ("self_attention.layernorm_qkv", "self_attention.proj", "layernorm_mlp"):
        layer.get_submodule(name).register_forward_pre_hook(lambda _, __, kw: seen.append(kw), with_kwargs=True)
    layer(noise(SHAPE, 1, device=device), is_first_microbatch=False)
    assert seen == [{"is_first_microbatch": False}] * 3


def test_a_parametrized_weight_is_used_and_trained(device):
    subject = Subject("TransformerLayer", device)
    expected, _ = subject.expect(subject.input())
    proj = subject.module.self_attention.proj
    proj.weight.data.neg_()
    torch.nn.utils.parametrize.register_parametrization(proj, "weight", Wrapper(torch.neg))
    actual = step(subject.module, subject.input())
    actual["self_attention.proj.weight"] = -actual.pop("self_attention.proj.parametrizations.weight.original")
    assert_within(actual, expected, subject.bound(None))
