"""MultiheadAttention and TransformerLayer under fp8_dpa and fp8_mha."""

import math

import pytest
import torch
from layer_harness import assert_same_bits, assert_within, build, deterministic, is_one_node, noise, scaling_states

import narrowgauge.torch as ng
from narrowgauge.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling
from support import fp8_attention as fp8
from support.fp8 import E4M3, E5M2, LARGEST

LENGTH, BATCH, HIDDEN, HEADS, GROUPS, SIZE = 40, 2, 64, 4, 2, 16
SHAPE = BATCH, LENGTH, HIDDEN
FLAGS = pytest.mark.parametrize("flag", ["fp8_dpa", "fp8_mha"])
# Every operand is clipped at a quarter of its amax or more, so that a wrong scale shows through the noise.
CLIPPING = {"margin": -2, "amax_history_len": 2, "amax_compute_algo": "most_recent"}


def bound(device):
    """In relative L2. Only on the CPU do so few values take another code that whole chains agree closely."""
    return 0.2 if device == "cuda" or fp8.has_fp8_kernels(device) else 5e-3


class Reference:
    """Causal attention between two products, in float64. `states` has the scales, under delayed scaling."""

    def __init__(self, module, states, fuses):
        self.weights = {name: p.detach().cpu().double() for name, p in module.named_parameters()}
        self.states, self.fuses, self.amaxes = states, fuses, {}

    def round(self, x, owner, way, slot):
        format = E4M3 if way == "fwd" else E5M2
        self.amaxes[owner, way, slot] = amax = x.abs().max().item()
        scale = self.states[f"{owner}.", way][0][slot].item() if self.states else float(LARGEST[format]) / amax
        return fp8.rounded(x, format, 2.0 ** math.floor(math.log2(scale)) if owner == "core_attention" else scale)

    def step(self, x, angles, grad):
        def rotate(heads, sign):
            first, second = heads[:, :, : HEADS + GROUPS].chunk(2, -1)
            cos, sin = angles[:, 0, :, : SIZE // 2].cos(), sign * angles[:, 0, :, : SIZE // 2].sin()
            rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
            return torch.cat([rotated, heads[:, :, HEADS + GROUPS :]], 2)

        x, w_qkv = self.round(x, "qkv", "fwd", 0), self.round(self.weights["qkv.weight"], "qkv", "fwd", 1)
        heads = rotate((x @ w_qkv.T).unflatten(-1, (-1, SIZE)), 1)
        parts = (self.round(heads, "core_attention", "fwd", 2) if self.fuses else heads).split(
            [HEADS, GROUPS, GROUPS], 2
        )
        if not self.fuses:
            parts = [self.round(part, "core_attention", "fwd", slot) for slot, part in enumerate(parts)]
        q, k, v = (part.transpose(1, 2).repeat_interleave(HEADS // part.shape[2], 1) for part in parts)
        p = (q @ k.mT / SIZE**0.5 + torch.full((LENGTH, LENGTH), -math.inf).triu(1)).softmax(-1)
        out = (p @ v).transpose(1, 2).flatten(2)
        rounded_out, w_out = (
            self.round(out, "proj", "fwd", 0),
            self.round(self.weights["proj.weight"], "proj", "fwd", 1),
        )

        grad = self.round(grad, "proj", "bwd", 0)
        do = self.round(grad @ w_out, "core_attention", "bwd", 3)
        do, kept = (t.unflatten(-1, (HEADS, SIZE)).transpose(1, 2) for t in (do, rounded_out if self.fuses else out))
        ds = p * (do @ v.mT - (do * kept).sum(-1, keepdim=True)) / SIZE**0.5
        dk, dv = (t.unflatten(1, (GROUPS, -1)).sum(2) for t in (ds.mT @ q, p.mT @ do))
        d_qkv = self.round(rotate(torch.cat([ds @ k, dk, dv], 1).transpose(1, 2), -1).flatten(2), "qkv", "bwd", 0)
        return {
            "output": rounded_out @ w_out.T,
            "input": d_qkv @ w_qkv,
            "qkv.weight": d_qkv.flatten(0, 1).T @ x.flatten(0, 1),
            "proj.weight": grad.flatten(0, 1).T @ rounded_out.flatten(0, 1),
        }


def step(module, recipe, device, seed=1, dtype=torch.float32, **keywords):
    x = noise(SHAPE, seed, dtype, device).requires_grad_()
    module.zero_grad()
    with ng.autocast(enabled=recipe is not None, recipe=recipe):
        y = module(x, **keywords)
    y.backward(noise(SHAPE, 100 + seed, dtype, device))
    return {"output": y, "input": x.grad} | {name: p.grad for name, p in module.named_parameters()}


def angles_on(device):
    return ng.RotaryPositionEmbedding(SIZE)(LENGTH).to(device)


def attention_block(device, **options):
    usual = {"num_gqa_groups": GROUPS, "qkv_format": "bshd", "fuse_qkv_params": True, "bias": False}
    return build("MultiheadAttention", device, **usual | options)


@FLAGS
@pytest.mark.parametrize("delayed", [False, True], ids=["current", "delayed"])
def test_a_block_matches_float64(flag, delayed, device):
    module, angles = attention_block(device, qkv_weight_interleaved=False), angles_on(device)
    recipe = DelayedScaling(**CLIPPING, **{flag: True}) if delayed else Float8CurrentScaling(**{flag: True})
    step(module, recipe, device, 2, rotary_pos_emb=angles)
    reference = Reference(module, scaling_states(module), flag == "fp8_mha")
    actual = step(module, recipe, device, rotary_pos_emb=angles)
    assert is_one_node(actual["output"])
    assert_within(
        actual,
        reference.step(noise(SHAPE, 1).double(), angles.cpu().double(), noise(SHAPE, 101).double()),
        bound(device),
    )
    for (owner, way), (scale, history) in scaling_states(module).items():
        amaxes = [reference.amaxes.get((owner[:-1], way, slot), 0) for slot in range(len(scale))]
        assert history[-1].tolist() == pytest.approx(amaxes, rel=bound(device) / 2), (owner, way)


CROSS = {"attention_type": "cross", "attn_mask_type": "no_mask"}
VARIANTS = {
    "interleaved": {},
    "a key head for each query": {"num_gqa_groups": HEADS},
    "cross": CROSS,
    "QK norm": {"qk_norm_type": "RMSNorm"},
    "rows that need padding": {"kv_channels": 6},
    "sequence first": {"qkv_format": "sbhd", "bias": True, "input_layernorm": True},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_fp8_mha_is_fp8_dpa_with_other_roundings(variant, device):
    """Powers of two as scales leave the codes' values alone. Backward's `out` is rounded once more."""
    results, options = [], VARIANTS[variant]
    keywords = {"encoder_output": noise((BATCH, 23, HIDDEN), 5, device=device)} if options is CROSS else {}
    for flag in ("fp8_dpa", "fp8_mha"):
        module, recipe = attention_block(device, **options), DelayedScaling(margin=1, **{flag: True})
        results.append([step(module, recipe, device, **keywords) for _ in range(2)][1])
    assert_within(results[1], results[0], 0.2)
    assert_within(*({"output": each["output"]} for each in results), 0.02 if bound(device) < 0.2 else 0.06)


@FLAGS
def test_hooked_children_share_the_state_of_the_fused_pass(flag, device):
    fused, hooked, recipe = attention_block(device), attention_block(device), DelayedScaling(**CLIPPING, **{flag: True})
    hooked.core_attention.register_forward_hook(lambda *_: None)
    for module in (fused, hooked):
        step(module, recipe, device, 2)
    actual, expected = (step(module, recipe, device) for module in (hooked, fused))
    assert not is_one_node(actual["output"])
    assert_within({"output": actual["output"]}, {"output": expected["output"]}, bound(device) / 4)
    torch.testing.assert_close(
        scaling_states(hooked)["core_attention.", "fwd"], scaling_states(fused)["core_attention.", "fwd"]
    )


def test_fp8_mha_keeps_no_wide_activation(device):
    def saved_bytes(recipe):
        sizes = []
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda x: x),
            ng.autocast(recipe=recipe),
        ):
            attention_block(device, dtype=torch.bfloat16)(noise(SHAPE, 1, torch.bfloat16, device))
        return sum(sizes)

    qkv, out = BATCH * LENGTH * (HEADS + 2 * GROUPS) * SIZE, BATCH * LENGTH * HIDDEN
    plain = saved_bytes(DelayedScaling())
    assert plain - saved_bytes(DelayedScaling(fp8_dpa=True)) == pytest.approx(qkv, abs=1024)
    assert plain - saved_bytes(DelayedScaling(fp8_mha=True)) == pytest.approx(qkv + out, abs=1024)


@FLAGS
def test_a_decoder_layer_resumes_from_its_state_dict(flag, device):
    """It has two attentions in one pass, each with its own state."""
    first, second = (build("TransformerLayer", device, layer_type="decoder", attn_input_format="bshd") for _ in "ab")
    recipe, context = DelayedScaling(amax_history_len=4, **{flag: True}), noise((BATCH, 23, HIDDEN), 5, device=device)
    older = first.state_dict()
    with deterministic():
        step(first, recipe, device, 2, encoder_output=context)
        second.load_state_dict(first.state_dict())
        second.load_state_dict(older)  # It has no scales, and leaves them alone.
        assert_same_bits(*(step(module, recipe, device, encoder_output=context) for module in (second, first)))
    assert_same_bits(second.state_dict(), first.state_dict())
    amaxes = [
        getattr(first, name).core_attention.fp8_meta_amax_history_bwd[-1, 3]
        for name in ("self_attention", "inter_attention")
    ]
    assert 0 < min(amaxes) < max(amaxes)


@pytest.mark.parametrize(
    "recipe", [DelayedScaling(fp8_mha=True), Float8CurrentScaling(fp8_mha=True)], ids=["delayed", "current"]
)
def test_no_tokens_give_zero_gradients(recipe, device):
    module, x = attention_block(device), torch.zeros(0, LENGTH, HIDDEN, device=device, requires_grad=True)
    heads = [torch.zeros(2, 0, count, SIZE, device=device, requires_grad=True) for count in (HEADS, GROUPS, GROUPS)]
    with ng.autocast(recipe=recipe):
        y, out = module(x), module.core_attention(*heads, fp8_output=True)
    (y.sum() + out.sum()).backward()
    assert (y.shape, out.shape, heads[1].grad.shape) == (x.shape, (2, 0, HIDDEN), heads[1].shape)
    assert not any(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize("frozen", ["qkv", "proj"])
def test_a_frozen_product_changes_no_other_gradient(frozen, device):
    whole, part = attention_block(device), attention_block(device)
    getattr(part, frozen).requires_grad_(False)
    with deterministic():
        actual, expected = (step(module, DelayedScaling(fp8_mha=True), device) for module in (part, whole))
    assert actual.pop(f"{frozen}.weight") is None
    assert_same_bits(actual, {name: expected[name] for name in actual})


def test_packed_sequences_match_a_batch(device):
    recipe, angles = Float8CurrentScaling(fp8_mha=True), angles_on(device)
    x, offsets = noise(SHAPE, 1, device=device), torch.tensor([0, LENGTH, 2 * LENGTH], dtype=torch.int32, device=device)
    packed = attention_block(device, qkv_format="thd", attn_mask_type="padding_causal")
    with ng.autocast(recipe=recipe):
        actual = packed(x.flatten(0, 1), rotary_pos_emb=angles, cu_seqlens_q=offsets, max_seqlen_q=LENGTH)
        expected = attention_block(device)(x, rotary_pos_emb=angles)
    assert_within({"output": actual.view_as(x)}, {"output": expected}, 5e-3)


@FLAGS
def test_block_scaled_products_around_fp8_attention(flag, device):
    module = attention_block(device)
    with ng.record_attention_backends() as served:
        actual = step(module, MXFP8BlockScaling(**{flag: True}), device)
    assert served[0].forward == fp8.NATIVE or "on widened codes" in served[0].forward
    assert_within(actual, step(module, None, device), 0.2)


@FLAGS
@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
def test_decoding_follows_one_full_pass(flag, paged, device):
    module, x = attention_block(device, layer_number=1).eval(), noise(SHAPE, 1, device=device)
    pages = {"is_paged": True, "page_size": 8, "total_num_pages": 10} if paged else {}
    cache, outputs = ng.InferenceParams(BATCH, LENGTH, GROUPS, SIZE, x.dtype, device=device, **pages), []
    with torch.no_grad(), ng.autocast(recipe=DelayedScaling(**{flag: True})):  # Its scales stay at 1.
        for part in x.split([37, 1, 2], 1):
            cache.pre_step(dict.fromkeys(range(BATCH), part.shape[1]))
            outputs.append(module(part, inference_params=cache))
        assert_within({"output": torch.cat(outputs, 1)}, {"output": module(x)}, bound(device) / 4)


@pytest.mark.unsanitized
def test_training_tracks_bf16(device):
    """The task is to repeat the token before last, which only attention can do."""

    def losses(recipe):
        torch.manual_seed(0)
        layer = ng.TransformerLayer(
            HIDDEN, 96, HEADS, GROUPS, hidden_dropout=0, attention_dropout=0, attn_input_format="bshd", device=device
        )
        embedding, head = torch.nn.Embedding(16, HIDDEN, device=device), torch.nn.Linear(HIDDEN, 16, device=device)
        optimizer = torch.optim.Adam(torch.nn.ModuleList([layer, embedding, head]).parameters(), 3e-3)
        history, angles = [], angles_on(device)
        for tokens in torch.randint(16, (100, 4, LENGTH)).to(device):
            with torch.autocast(device, torch.bfloat16), ng.autocast(enabled=recipe is not None, recipe=recipe):
                y = layer(embedding(tokens), rotary_pos_emb=angles)
            loss = torch.nn.functional.cross_entropy(head(y.float())[:, 2:].mT, tokens[:, :-2])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append(loss.detach())
        return torch.stack(history).view(10, 10).mean(1).cpu()

    expected = losses(None)
    assert expected[-1] < 0.05 * expected[0]
    for recipe in (DelayedScaling(fp8_mha=True), Float8CurrentScaling(fp8_dpa=True)):
        actual = losses(recipe)
        assert (actual - expected).abs().max() < 0.05 * expected[0]
        assert actual[-1] < 1.25 * expected[-1] + 0.01
