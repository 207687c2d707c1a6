"""The options for weights and their gradients: the cache, main_grad, delayed gradients, the original input."""

import pytest
import torch
from layer_harness import (
    CLIPPING,
    CURRENT,
    DELAYED,
    DTYPES,
    FFN,
    HIDDEN,
    PRODUCT_KINDS,
    RECIPES,
    SHAPE,
    Subject,
    assert_within,
    build,
    noise,
    quantizing,
    relative_error,
    step,
)


def matrices(module):
    return {name: parameter for name, parameter in module.named_parameters() if parameter.ndim == 2}


def give_main_grads(module, dtype=torch.float32):
    """Sets each weight's main_grad to noise, and returns those values."""
    for weight in matrices(module).values():
        weight.main_grad = noise(weight.shape, 7, dtype, weight.device)
    return {name: weight.main_grad.cpu().double() for name, weight in matrices(module).items()}


def main_grads(module):
    return {name: weight.main_grad for name, weight in matrices(module).items()}


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_a_cached_weight_keeps_its_values_and_its_scale(kind, recipe, device):
    subject, recipe = Subject(kind, device, torch.bfloat16), RECIPES[recipe]
    expected, _ = subject.expect(subject.input(), recipe)
    assert_within(
        step(subject.module, subject.input(), recipe, is_first_microbatch=True), expected, subject.bound(recipe)
    )

    for weight in matrices(subject.module).values():
        weight.data.neg_()
    for child in subject.module.modules():
        if "scaling_fwd" in getattr(child, "fp8_meta", ()):  # Back to the first step, but for the weights' scales.
            child.fp8_meta["scaling_fwd"].scale.fill_(1)[1::3] = 1e5
            child.fp8_meta["scaling_bwd"].scale.fill_(1)
    later = step(subject.module, subject.input(), recipe, is_first_microbatch=False)
    assert_within(later, expected, subject.bound(recipe))


def use_cache(subject, recipe, flag):
    """Checks a step against the module's present weights."""
    subject.check(recipe, through=lambda x: subject.module(x, is_first_microbatch=flag))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("flag", [True, None])
def test_a_changed_weight_is_seen_unless_the_flag_is_false(recipe, flag, device):
    subject = Subject("Linear", device)
    use_cache(subject, RECIPES[recipe], True)
    subject.module.weight.data.mul_(-0.5)
    use_cache(subject, RECIPES[recipe], flag)


@pytest.mark.parametrize("event", ["no cache yet", "another recipe", "an unquantized first microbatch", "loading"])
def test_a_stale_cache_is_filled_again(event, device):
    subject = Subject("Linear", device)
    if event != "no cache yet":
        use_cache(subject, DELAYED if event == "another recipe" else CURRENT, True)
    subject.module.weight.data.neg_()
    if event == "an unquantized first microbatch":
        use_cache(subject, None, True)
    if event == "loading":
        subject.module.load_state_dict(subject.module.state_dict())
    use_cache(subject, CURRENT, False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_filled_without_gradients_serves_training(mode, device):
    subject = Subject("Linear", device)
    with mode(), quantizing(CURRENT):
        subject.module(subject.input(), is_first_microbatch=True)
    use_cache(subject, CURRENT, False)


def test_filling_the_cache_again_leaves_an_earlier_pass_its_weight(device):
    subject = Subject("Linear", device)
    x = subject.input().requires_grad_()
    expected, _ = subject.expect(x, CURRENT)
    with quantizing(CURRENT):
        y = subject.module(x, is_first_microbatch=True)
        subject.module.weight.data.neg_()
        subject.module(x, is_first_microbatch=True)
    y.backward(noise(y.shape, 100, device=device))
    assert relative_error(x.grad, expected["input"]) < subject.bound(CURRENT)


@pytest.mark.parametrize("kind", PRODUCT_KINDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_gradients_are_added_to_main_grad(kind, recipe, device):
    subject, recipe = Subject(kind, device, torch.bfloat16, fuse_wgrad_accumulation=True), RECIPES[recipe]
    before = give_main_grads(subject.module)
    expected, _ = subject.expect(subject.input(), recipe)
    actual = step(subject.module, subject.input(), recipe)
    assert not actual.keys() & before.keys(), "the weights get no .grad"
    added = {name: main_grad.cpu() - before[name] for name, main_grad in main_grads(subject.module).items()}
    assert_within(actual | added, expected, subject.bound(recipe))


@pytest.mark.parametrize("recipe", ["plain", "current"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("variant", ["first microbatch", "later microbatch", "overwrite_main_grad", "get_main_grad"])
def test_main_grad_variants(variant, delay, dtype, recipe, device):
    subject = Subject("Linear", device, torch.bfloat16, fuse_wgrad_accumulation=True, delay_wgrad_compute=delay)
    before = give_main_grads(subject.module, DTYPES[dtype])["weight"]
    weight, main_grad = subject.module.weight, subject.module.weight.main_grad
    weight.overwrite_main_grad = variant == "overwrite_main_grad"
    if variant == "get_main_grad":
        weight.main_grad, weight.get_main_grad = None, lambda: main_grad
    overwrites = variant in ("first microbatch", "overwrite_main_grad")
    if overwrites:
        main_grad.fill_(torch.nan)
    expected = subject.expect(subject.input(), RECIPES[recipe])[0]["weight"] + (0 if overwrites else before)

    flag = {"first microbatch": True, "later microbatch": False}.get(variant)
    step(subject.module, subject.input(), RECIPES[recipe], is_first_microbatch=flag)
    subject.module.backward_dw()

    assert weight.grad is None
    exact = (recipe, dtype) == ("plain", "fp32")  # The gradient is never rounded to the weight's type.
    assert relative_error(main_grad, expected) < (1e-5 if exact else 4e-3)


def test_overwrite_main_grad_belongs_to_each_part_of_a_split_weight(device):
    subject = Subject("Linear", device, fuse_wgrad_accumulation=True, parameters_split=("a", "b", "c"))
    before = give_main_grads(subject.module)
    subject.module.b_weight.overwrite_main_grad = True
    subject.module.c_weight.requires_grad_(False)
    gradients, _ = subject.expect(subject.input())
    step(subject.module, subject.input())
    expected = before | {"a_weight": before["a_weight"] + gradients["a_weight"], "b_weight": gradients["b_weight"]}
    assert_within(main_grads(subject.module), expected, 1e-5)


@pytest.mark.parametrize("zero_out", [False, True])
def test_megatron_is_told_of_main_grad_and_gets_a_dummy(zero_out, device):
    subject = Subject("Linear", device, fuse_wgrad_accumulation=True)
    before, weight, fired = give_main_grads(subject.module)["weight"], subject.module.weight, []
    weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, zero_out
    weight.register_post_accumulate_grad_hook(lambda weight: fired.append(weight.grad_added_to_main_grad))
    expected, _ = subject.expect(subject.input())
    step(subject.module, subject.input())
    assert fired == [True]
    assert weight.grad.shape == weight.shape
    assert not (zero_out and weight.grad.any())
    assert relative_error(weight.main_grad, before + expected["weight"]) < 1e-5


@pytest.mark.parametrize("recipe", ["plain", "current"])
def test_main_grad_may_be_an_unaligned_part_of_a_bucket(recipe, device):
    subject = Subject("Linear", device, torch.bfloat16, fuse_wgrad_accumulation=True)
    bucket = torch.ones(FFN * HIDDEN + 2, device=device)
    subject.module.weight.main_grad = bucket[1:-1].view(FFN, HIDDEN)
    expected, _ = subject.expect(subject.input(), RECIPES[recipe])
    step(subject.module, subject.input(), RECIPES[recipe])
    assert relative_error(subject.module.weight.main_grad - 1, expected["weight"]) < 4e-3
    assert bucket[[0, -1]].tolist() == [1, 1]


@pytest.mark.parametrize("first", [False, True])
def test_an_empty_microbatch_adds_nothing_to_main_grad(first, device):
    subject = Subject("Linear", device, fuse_wgrad_accumulation=True)
    before = give_main_grads(subject.module)["weight"]
    step(subject.module, subject.input((0, HIDDEN)), DELAYED, is_first_microbatch=first)
    assert torch.equal(subject.module.weight.main_grad.cpu().double(), before * (not first))


@pytest.mark.parametrize("kind", PRODUCT_KINDS[:3])
@pytest.mark.parametrize("recipe", RECIPES)
def test_delayed_weight_gradients_are_paid_oldest_first(kind, recipe, device):
    subject, recipe = Subject(kind, device, delay_wgrad_compute=True), RECIPES[recipe]
    weights, owed = matrices(subject.module), []
    for seed in (1, 2):
        expected, _ = subject.expect(subject.input(seed=seed), recipe)
        owed.append({name: expected.pop(name) for name in weights})
        assert_within(step(subject.module, subject.input(seed=seed), recipe), expected, subject.bound(recipe))

    total = {name: owed[0][name] + owed[1][name] for name in weights}
    for expected in (owed[0], total, total):  # The third call finds nothing to do.
        subject.module.backward_dw()
        assert_within({name: weight.grad for name, weight in weights.items()}, expected, subject.bound(recipe))


def test_delayed_gradients_of_a_split_weight_under_torch_autocast(device):
    subject = Subject("Linear", device, delay_wgrad_compute=True, parameters_split=("a", "b", "c"))
    subject.module.c_weight.requires_grad_(False)
    expected, _ = subject.expect(subject.input(), autocast=torch.bfloat16)
    step(subject.module, subject.input(), autocast=torch.bfloat16)
    subject.module.b_weight.grad = torch.ones_like(subject.module.b_weight)
    subject.module.backward_dw()
    assert relative_error(subject.module.a_weight.grad, expected["a_weight"]) < 4e-3
    assert relative_error(subject.module.b_weight.grad - 1, expected["b_weight"]) < 4e-3
    assert subject.module.c_weight.grad is None


def test_a_child_of_a_layer_may_delay_its_gradient(device):
    subject = Subject("TransformerLayer", device)
    proj = subject.module.self_attention.proj
    proj.delay_wgrad_compute = True
    expected, _ = subject.expect(subject.input())
    actual = step(subject.module, subject.input())
    assert proj.weight.grad is None
    proj.backward_dw()
    assert_within(actual | {"self_attention.proj.weight": proj.weight.grad}, expected, subject.bound(None))


@pytest.mark.parametrize("recipe", [*RECIPES.values(), CLIPPING], ids=[*RECIPES, "clipping"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_save_original_input_changes_no_result(recipe, autocast, device):
    Subject("Linear", device, save_original_input=True).check_steps(recipe, autocast=autocast)


@pytest.mark.parametrize("original", [False, True])
def test_backward_holds_one_byte_of_each_input_or_the_input_itself(original, device):
    module = build("Linear", device, save_original_input=original)
    x, saved = noise(SHAPE, 1, device=device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), quantizing(DELAYED):
        module(x)
    pointers = {tensor.data_ptr(): tensor.nbytes for tensor in saved}
    del pointers[module.weight.data_ptr()]
    assert (pointers.pop(x.data_ptr(), None) is not None) == original
    assert 0 < sum(pointers.values()) - (0 if original else x.numel()) < x.numel(), "the rest is scales and padding"
