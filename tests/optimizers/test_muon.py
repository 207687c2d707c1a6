"""Muon against torch.optim.Muon, and the QK clip against scores in float64."""

import copy
import itertools
import math

import pytest
import torch

import narrowgauge.torch as ng
from narrowgauge.torch.optimizers import Muon, MuonClip

SHAPES = [(48, 80), (80, 48), (48, 80), (33, 70), (1, 9), (9, 2)]


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}])
def test_muon_follows_torch(device, options):
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in SHAPES]
    params = [torch.nn.Parameter(start.to(device, copy=True)) for start in starts]
    twins = [torch.nn.Parameter(start.clone()) for start in starts]
    ours, theirs = Muon(params, 0.02, **options), torch.optim.Muon(twins, 0.02, **options)
    for _ in range(100):
        for param, twin in zip(params, twins, strict=True):
            twin.grad = torch.randn_like(twin)
            param.grad = twin.grad.to(device)
        ours.step()
        theirs.step()
    for param, twin, start in zip(params, twins, starts, strict=True):
        torch.testing.assert_close(ours.state[param]["momentum_buffer"].cpu(), theirs.state[twin]["momentum_buffer"])
        # Both iterate in BF16, with different roundings.
        assert (param.cpu() - twin).norm() < 0.03 * (twin - start * (1 - 0.02 * 0.1) ** 100).norm()


@pytest.mark.parametrize("size", [0.0, 1e-4, 1e8])
def test_a_step_applies_the_polynomial_to_the_singular_values(device, size):
    torch.manual_seed(0)
    param, empty = (
        torch.nn.Parameter(torch.zeros(40, 72, device=device)),
        torch.nn.Parameter(torch.zeros(3, 0, device=device)),
    )
    param.grad, empty.grad = torch.randn_like(param) * size, torch.zeros_like(empty)
    Muon([param, empty], lr=1.0).step()
    u, s, v = torch.linalg.svd(param.grad.cpu().double(), full_matrices=False)
    s /= s.norm().clamp(min=1e-30)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    assert (param.cpu() + u * s @ v).norm() <= 0.02 * s.norm()


def test_other_groups_take_adamws_step_and_both_resume_bit_for_bit(device):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in [(48, 80), (7,)]]
    twin = torch.nn.Parameter(params[1].detach().cpu().double())
    theirs = torch.optim.AdamW([twin], 0.01, (0.9, 0.95), weight_decay=0.1)

    def build(members):
        return Muon([{"params": members[:1]}, {"params": members[1:], "use_muon": False}], 0.01)

    runs = [(params, build(params))]
    for step in range(6):
        if step == 3:
            runs.append((resumed := copy.deepcopy(params), build(resumed)))
            runs[1][1].load_state_dict(runs[0][1].state_dict())
        gradients = [torch.randn_like(param) for param in params]
        for members, optimizer in runs:
            members[0].grad, members[1].grad = gradients
            optimizer.step()
        twin.grad = gradients[1].cpu().double()
        theirs.step()
    torch.testing.assert_close(resumed, params, rtol=0, atol=0)
    torch.testing.assert_close(params[1].cpu(), twin.float())


def groups_of(model):
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [{"params": matrices}, {"params": others, "use_muon": False}]


def exact_max_logit(attention, sequences, contexts):
    """In float64, from the documented layouts of the parameters. There is no mask."""
    heads, groups, size = 4, attention.num_gqa_groups, 16

    def project(linear, x, query_heads):
        weight, bias = (
            torch.cat([getattr(linear, n).float() for n in names]).cpu().double()
            for names in (linear.weight_names, linear.bias_names)
        )
        y = x.cpu().double() @ weight.T + bias
        if query_heads is None:
            return y.view(-1, heads, size)
        if attention.qkv_weight_interleaved:
            y = y.view(len(x), groups, -1, size)
            return y[:, :, :-2].flatten(1, 2), y[:, :, -2]
        return y.view(len(x), -1, size).split([query_heads, groups, groups], 1)[:2]

    largest = []
    for x, context in zip(sequences, contexts, strict=True):
        if attention.attention_type == "cross":
            q, k = project(attention.query_layer, x, None), project(attention.key_value, context, 0)[1]
        else:
            q, k = project(attention.qkv, x, heads)
        largest.append(torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(heads // groups, 1)).amax((1, 2)) / 4)
    return torch.stack(largest).amax(0).detach()


def attention_of(device, **options):
    torch.manual_seed(0)
    init = lambda weight: torch.nn.init.normal_(weight, std=0.3)  # noqa: E731
    options = {"attn_mask_type": "no_mask", "qkv_format": "bshd", "init_method": init, "device": device} | options
    attention = ng.MultiheadAttention(64, 4, attention_dropout=0.0, **options)
    for name, param in attention.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(param)
    return attention


@pytest.mark.parametrize("kind", ["self", "cross", "packed"])
@pytest.mark.parametrize("groups", [4, 2])
@pytest.mark.parametrize("order", ["separate", "stacked", "interleaved"])
def test_the_clip_brings_each_head_to_the_threshold_and_changes_no_other(device, order, groups, kind):
    options = {"fuse_qkv_params": order != "separate", "qkv_weight_interleaved": order == "interleaved"}
    options |= {"packed": {"qkv_format": "thd", "attn_mask_type": "padding"}, "cross": {"attention_type": "cross"}}.get(
        kind, {}
    )
    attention = attention_of(device, num_gqa_groups=groups, **options)
    x, context = torch.randn(2, 2, 12, 64, device=device)
    sequences, keywords = x, {"encoder_output": context} if kind == "cross" else {}
    if kind == "packed":
        x, offsets = x.flatten(0, 1), torch.tensor([0, 5, 24], dtype=torch.int32, device=device)
        sequences, keywords = x.split([5, 19]), {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    before = exact_max_logit(attention, sequences, context)
    threshold = before.mean().item()
    optimizer = MuonClip(groups_of(attention), attention, 0.0, threshold=threshold, alpha=0.3)
    rows_before = torch.cat([param.detach().flatten() for param in attention.parameters()])

    attention(x, **keywords).sum().backward()
    attention(x / 100, **keywords).sum().backward()  # A later microbatch does not lower the maximum.
    optimizer.step()

    torch.testing.assert_close(optimizer.max_logit.cpu().double(), before, rtol=3e-3, atol=0)
    after = exact_max_logit(attention, sequences, context)
    torch.testing.assert_close(after, before.clamp(max=threshold), rtol=3e-3, atol=0)
    changed = torch.cat([param.detach().flatten() for param in attention.parameters()]) != rows_before
    assert changed.sum() == (before > threshold).sum() * 16 * 65 * (2 if groups == 4 else 1)
    assert optimizer.running_max_logit.tolist() == [-math.inf] * 4


@pytest.mark.parametrize("quantized", [False, True])
def test_the_clip_reaches_master_weights(device, quantized):
    with ng.quantized_model_init(quantized, ng.recipe.Float8CurrentScaling()):
        attention = attention_of(device, fuse_qkv_params=True, params_dtype=torch.bfloat16)
    x = torch.randn(2, 12, 64, device=device).bfloat16()
    optimizer = MuonClip(groups_of(attention), attention, 0.0, threshold=2.0, master_weights=True)
    attention(x).sum().backward()
    optimizer.step()
    optimizer.step()  # It has no scores, and writes the parameters from their masters.
    assert exact_max_logit(attention, x, x).tolist() == pytest.approx([2.0] * 4, rel=0.1 if quantized else 0.02)


@pytest.mark.unsanitized
def test_training_drives_the_logit_past_the_threshold_unless_it_is_clipped(device):
    """Copying the token before takes ever sharper attention. Hooks measure it apart from the optimizer."""
    threshold, histories = 8.0, []
    for clips in False, True:
        torch.manual_seed(0)
        layer = ng.TransformerLayer(
            32,
            32,
            2,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            fuse_qkv_params=True,
            attn_input_format="bshd",
            device=device,
        )
        angles = ng.RotaryPositionEmbedding(16)(16).to(device)
        x = torch.randn(8, 16, 32, device=device)
        options = {"lr": 0.02, "weight_decay": 0.0, "adjust_lr_fn": "match_rms_adamw"}
        groups = groups_of(layer)
        optimizer = MuonClip(groups, layer, threshold=threshold, **options) if clips else Muon(groups, **options)
        history = []

        def measure(_, heads, history=history):
            history.append(torch.einsum("bihd,bjhd->bhij", *heads[:2]).tril().max().item() / 4)

        for _ in range(120):
            with layer.self_attention.core_attention.register_forward_pre_hook(measure), torch.no_grad():
                layer.eval()(x, rotary_pos_emb=angles)
            (layer.train()(x, rotary_pos_emb=angles) - x - x.roll(1, 1))[:, 1:].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        histories.append(history)
    free, clipped = histories
    assert free[0] < threshold / 4
    assert min(free[-20:]) > 2 * threshold
    # The clip answers the scores from before a step, so they may be one step's growth above it.
    growth = max(after / before for before, after in itertools.pairwise(free) if before > threshold / 2)
    assert max(clipped) < growth * threshold < 1.5 * threshold
    assert min(clipped[-20:]) > 0.9 * threshold


def test_tracking_needs_no_optimizer_and_leaves_the_returned_logit_alone(device):
    with torch.device(device):
        core = ng.DotProductAttention(2, 16, attn_mask_type="no_mask", qkv_format="bshd", return_max_logit=True)
        largest = ng.track_max_logit(torch.nn.ModuleList([core, torch.nn.Linear(1, 1)]))
        q = torch.randn(1, 9, 2, 16).bfloat16()
    core.eval()(q, q, q)
    assert largest.tolist() == [-math.inf] * 2
    returned = core.train()(q, q, q)[1]
    torch.testing.assert_close(largest, torch.einsum("bihd,bjhd->hij", q.float(), q.float()).amax((1, 2)) / 4)
    assert torch.equal(returned, largest.bfloat16())


def test_what_cannot_be_clipped_is_named():
    normalized, plain = attention_of("cpu", qk_norm_type="L2Normalization"), attention_of("cpu")
    with pytest.raises(ValueError, match="normalizes its queries and keys"):
        MuonClip(groups_of(normalized), normalized)
    with pytest.raises(ValueError, match=r"the clip must rescale qkv\.query_bias"):
        MuonClip(groups_of(plain)[:1], plain)
    with pytest.raises(ValueError, match="model has no MultiheadAttention"):
        MuonClip(groups_of(plain), normalized)
    with pytest.raises(ValueError, match=r"shape \[64\], and Muon takes only matrices"):
        MuonClip(plain.parameters(), plain)
    with pytest.raises(ValueError, match="MuonClip: threshold is 0"):
        MuonClip(groups_of(plain), plain, threshold=0)
