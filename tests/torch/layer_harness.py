"""Builds modules, runs a step of each beside layer_reference.py, and holds the bounds on their difference."""

import contextlib
import zlib

import torch
from layer_reference import Reference, is_delayed, update_scales

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling

# Nearly all tests share these sizes, since a GPU compiles kernels and attention plans for each new one.
LENGTH, BATCH, HIDDEN, FFN, HEADS = 16, 3, 64, 96, 4
HEAD_SIZE = HIDDEN // HEADS
SHAPE = (LENGTH, BATCH, HIDDEN)

_ATTENTION = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "attention_dropout": 0.0}
SIZES = {
    "LayerNorm": {"normalized_shape": HIDDEN},
    "RMSNorm": {"normalized_shape": HIDDEN},
    "Linear": {"in_features": HIDDEN, "out_features": FFN},
    "LayerNormLinear": {"in_features": HIDDEN, "out_features": FFN},
    "LayerNormMLP": {"hidden_size": HIDDEN, "ffn_hidden_size": FFN},
    "MultiheadAttention": _ATTENTION,
    "TransformerLayer": _ATTENTION | {"ffn_hidden_size": FFN, "hidden_dropout": 0.0},
}
KINDS = list(SIZES)
PRODUCT_KINDS = KINDS[2:]
ATTENTION_KINDS = KINDS[5:]
LLAMA = {
    "normalization": "RMSNorm",
    "activation": "swiglu",
    "bias": False,
    "num_gqa_groups": 2,
    "fuse_qkv_params": True,
    "attn_input_format": "bshd",
}

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DELAYED, CURRENT = DelayedScaling(amax_history_len=4), Float8CurrentScaling()
RECIPES = {"plain": None, "delayed": DELAYED, "current": CURRENT}
# Clips each operand at a quarter of its amax. Leaving out one quantization then changes results by far more than
# the noise of a chain, so it is noticed on any device.
CLIPPING = DelayedScaling(margin=-2, amax_history_len=4, amax_compute_algo="most_recent")


def bound_for(kind, dtype, recipe, device):
    """The relative L2 error allowed. An E4M3 rounding is 2.6e-2 of a tensor, and an E5M2 one 5.3e-2.

    A value that differs in its last bit may take the next FP8 code, and each later quantization magnifies that:
    the more products in a chain, and the less exact their sums, the closer it comes to a whole rounding.
    """
    on_cpu, chained = torch.device(device).type == "cpu", kind not in KINDS[:4]
    if recipe is None:
        return {torch.float32: 1e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}[dtype] * (
            5 if chained else 1 if kind == "Linear" else 2
        )
    if kind == "Linear":
        return 1e-5 if on_cpu and dtype == torch.float32 else 6e-3
    if kind == "LayerNormLinear":
        return 1e-2
    if kind == "LayerNormMLP":
        return 1e-2 if on_cpu else 7e-2
    return 2e-2 if on_cpu and dtype == torch.float32 else 0.2


def relative_error(actual, expected, floor=1e-30):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=floor)).nan_to_num(torch.inf).item()


def errors(actual, expected):
    assert actual.keys() == expected.keys()
    # A key's bias shifts all of a query's scores alike, so its exact gradient may be zero.
    peers = {name: name.replace("key_bias", "value_bias").replace("k_norm.bias", "q_norm.bias") for name in expected}
    floors = {name: expected.get(peers[name], t).norm().item() for name, t in expected.items()}
    return {name: relative_error(actual[name], expected[name], max(floors[name], 1e-30)) for name in expected}


def assert_within(actual, expected, bound):
    excessive = {name: f"{error:.2e}" for name, error in errors(actual, expected).items() if not error <= bound}
    assert not excessive, f"relative errors above {bound:g}: {excessive}"


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(actual[name], expected[name])]


def is_one_node(y):
    return all(hasattr(node, "variable") for node, _ in y.grad_fn.next_functions if node is not None)


def noise(shape, seed, dtype=torch.float32, device="cpu"):
    """Normal values that are the same on every device, and leave the global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def quantizing(recipe):
    return ng.autocast(enabled=recipe is not None, recipe=recipe)


@contextlib.contextmanager
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def build(kind, /, device, dtype=torch.float32, **options):
    """A module whose parameters are all random, depend on their names alone, and keep activations near 1."""
    module = getattr(ng, kind)(**SIZES.get(kind, {}) | options, device=device, params_dtype=dtype)
    for name, parameter in module.named_parameters():
        values = noise(parameter.shape, zlib.crc32(name.encode()))
        if "norm" in name.rpartition(".")[2] or kind in KINDS[:2]:
            parameter.data += 0.3 * values.to(parameter)
        else:
            parameter.data.copy_(values * (max(parameter.shape[1], 1) ** -0.5 if parameter.ndim == 2 else 0.3))
    return module


def scaling_states(module):
    """Copies of each (scale, history), by the owning module's prefix and the direction."""
    return {
        (f"{name}.".lstrip("."), way): (state.scale.cpu().clone(), state.amax_history.cpu().clone())
        for name, child in module.named_modules()
        for way in ("fwd", "bwd")
        if (state := getattr(child, "fp8_meta", {}).get(f"scaling_{way}"))
    }


def _backward(outputs, leaves, gradient, dtype):
    """Feeds every output a gradient, and returns the outputs and the leaves' gradients by name."""
    gradients = [noise(y.shape, 100 + i, dtype).to(y) for i, y in enumerate(outputs)]
    if gradient is not None:
        gradients[0] = gradient.to(outputs[0])
    if wanted := [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]:
        torch.autograd.backward(*zip(*wanted, strict=True))
    results = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    return results | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def fresh_leaves(keywords, convert=lambda tensor: tensor):
    """Copies of the keywords that want gradients, with none yet."""
    trained = {name: value for name, value in keywords.items() if getattr(value, "requires_grad", False)}
    return {name: convert(value.detach()).requires_grad_() for name, value in trained.items()}


def exactly(tensor):
    return tensor.cpu().double()


def step(module, x, recipe=None, *, gradient=None, autocast=None, train_input=True, through=None, **keywords):
    """One forward and backward pass from cleared gradients. `through` is called in place of the module."""
    module.zero_grad()
    x, trained = x.detach().requires_grad_(train_input), fresh_leaves(keywords)
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None), quantizing(recipe):
        outputs = (module if through is None else through)(x, **keywords | trained)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return _backward(outputs, {"input": x, **trained, **dict(module.named_parameters())}, gradient, autocast or x.dtype)


class Subject:
    """A module, with what the reference needs to know of it."""

    reference = Reference

    def __init__(self, kind, /, device, dtype=torch.float32, **options):
        self.kind, self.device, self.dtype, self.options = kind, device, dtype, SIZES.get(kind, {}) | options
        self.module = build(kind, device, dtype, **options)

    def input(self, shape=SHAPE, seed=1):
        return noise(shape, seed, self.dtype, self.device)

    def expect(
        self, x, recipe=None, *, gradient=None, autocast=None, train_input=True, masks=None, skipped=None, **keywords
    ):
        """What the next `step` should return, given the module's present scales; and the reference that says so."""
        leaves = {
            name: parameter.detach().cpu().double().requires_grad_(parameter.requires_grad)
            for name, parameter in self.module.named_parameters()
        }
        scales = {key: scale for key, (scale, _) in scaling_states(self.module).items()}
        buffers = {name: buffer.cpu().double() for name, buffer in self.module.named_buffers()}
        reference = self.reference(self.options, leaves | buffers, autocast or x.dtype, recipe, scales, masks, skipped)
        exact_x = x.detach().cpu().double().requires_grad_(train_input)
        trained = fresh_leaves(keywords, exactly)
        outputs = reference(self.kind, exact_x, **keywords | trained)
        return _backward(outputs, {"input": exact_x, **trained, **leaves}, gradient, reference.dtype), reference

    def bound(self, recipe, autocast=None):
        return bound_for(self.kind, autocast or self.dtype, recipe, self.device)

    def check(self, recipe=None, x=None, *, through=None, **keywords):
        """Compares a step's results, gradients and new scaling state with the reference's, and returns them."""
        x = self.input() if x is None else x
        expected, reference = self.expect(x, recipe, **keywords)
        before = scaling_states(self.module)
        actual = step(self.module, x, recipe, through=through, **keywords)
        bound = self.bound(recipe, keywords.get("autocast"))
        assert actual["output 0"].dtype == reference.dtype
        assert_within(actual, expected, bound)
        if is_delayed(recipe):
            _check_states(before, scaling_states(self.module), reference.amax, recipe, bound)
        return actual

    def check_steps(self, recipe=None, x=None, **keywords):
        """Delayed scaling's first step has scales of 1, so it gets a second."""
        if recipe is CLIPPING:
            self.settle_clipping(x, **keywords)
        elif is_delayed(recipe):
            self.check(recipe, x, **keywords)
        return self.check(recipe, x, **keywords)

    def settle_clipping(self, x=None, **keywords):
        """Clipping one operand shrinks the later ones, so each step reaches one product further."""
        for _ in range(8):
            step(self.module, self.input() if x is None else x, CLIPPING, **keywords)


def _check_states(before, after, amax, recipe, bound):
    """Each slot saw the reference's amax, and its update from what it saw is exact."""
    assert {key[:2] for key in amax} <= after.keys()
    for (owner, way), (scale, history) in after.items():
        old_scale, old_history = before.get((owner, way), (torch.ones_like(scale), torch.zeros_like(history)))
        assert len(history) == len(old_history) == recipe.amax_history_len
        for slot in range(len(scale)):
            if seen := amax.get((owner, way, slot)):
                seen = max(seen, old_history[0, slot].item())
                recorded = history[-1, slot].item() if len(history) > 1 else seen
                assert abs(recorded - seen) <= 2 * bound * seen, f"{owner}amax_history_{way}, slot {slot}"
                old_history[0, slot] = recorded
        expected_scale, expected_history = update_scales(old_scale, old_history, recipe, way)
        assert torch.equal(history, expected_history), f"{owner}amax_history_{way}"
        assert torch.equal(scale, expected_scale), f"{owner}scale_{way}"
