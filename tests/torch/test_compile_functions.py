"""Every function under `torch.compile(fullgraph=True)`, with one graph for all sizes."""

import pytest
import torch
from compile_harness import Twins, trained
from layer_harness import CURRENT, DELAYED, HIDDEN, noise

import narrowgauge.torch as ng
from narrowgauge.torch import router

CHANNELS, EXPERTS = 6, 4
FIR = {"tap_order": "fir"}


def check(function, arguments_for, sizes, model=None, recipe=None, bound=None):
    twins = Twins(function, model, bound=bound, dynamic=True)
    for size in sizes:
        twins.step(*arguments_for(*size), recipe=recipe)
    assert twins.compilations == 1


def test_norms_rope_softmax_and_loss(device):
    def run(norms, qkv, angles, scores, mask, targets):
        heads = ng.apply_fused_qkv_rotary_pos_emb(qkv, angles, angles, [16, 8, 8])
        rotated = ng.apply_rotary_pos_emb(norms[0](heads[1]), angles, interleaved=True)
        weights = norms[3](scores, mask, "arbitrary", 0.5) + ng.scaled_masked_softmax(scores, causal="top_left")
        losses = [ng.parallel_cross_entropy(heads[2][:, :, 0], targets, 0.1, mean) for mean in (False, True)]
        return norms[1](heads[0]), norms[2](rotated), weights, losses

    def arguments(length, batch):
        scores = trained((batch, 2, length, length), 2, device)
        targets = torch.randint(8, (length, batch), device=device)
        angles = noise((length, 1, 1, 8), 1, device=device)
        return trained((length, batch, 2, 32), 0, device), angles, scores, scores.detach() > 1, targets

    norms = ng.LayerNorm(8, device=device), ng.RMSNorm(8, device=device), ng.L2Normalization()
    check(run, arguments, [(5, 3), (11, 4)], torch.nn.ModuleList([*norms, ng.FusedScaleMaskSoftmax()]))


def test_direct_convolutions(device):
    def run(_, x, weight, bias, mixer, offsets):
        y, state = ng.causal_conv1d(x, weight, bias, activation="silu", return_state=True, **FIR)
        return (
            ng.causal_conv(y, weight, initial_state=state, tap_order="correlation"),
            ng.causal_conv1d(x[:1], weight, cu_seqlens=offsets, **FIR),
            ng.b2b_causal_conv1d(x, weight, mixer, return_state=True, **FIR),
            ng.rearrange(y, True),
        )

    def arguments(batch, length):
        x = noise((batch, length, CHANNELS), 0, device=device).mT.requires_grad_()  # Channel-last.
        filters = trained((CHANNELS, 4), 1, device), trained((CHANNELS,), 2, device), trained((2, 7), 3, device)
        return x, *filters, torch.tensor([0, 3, length], dtype=torch.int32, device=device)

    check(run, arguments, [(5, 17), (3, 40)])


def test_long_convolutions(device):
    def run(_, x, image, projection, poles, residues, offsets):
        weight = ng.implicit_filter(poles, residues, x.shape[-1])
        return (
            ng.fft_causal_conv1d(x, weight, **FIR),
            ng.fft_conv1d(x, weight),
            ng.packed_fft_causal_conv1d(x[0], weight, offsets, **FIR),
            ng.packed_fft_causal_conv1d(x[0], weight, offsets, x.shape[-1] - 3, **FIR),
            ng.fft_conv2d(image, image[0, :, :3, :3]),
            ng.modal_mixer(x, projection, poles, residues, return_state=True, **FIR),
        )

    def arguments(batch, length):
        signals = trained((batch, CHANNELS, length), 0, device), trained((batch, CHANNELS, 9, length), 1, device)
        modes = (-noise((2, 4), 2, device=device).abs()).requires_grad_(), trained((2, 4), 3, device)
        offsets = torch.tensor([0, 3, length], dtype=torch.int32, device=device)
        return *signals, trained((CHANNELS, 3), 4, device), *modes, offsets

    check(run, arguments, [(5, 17), (7, 40)], bound=1e-5)  # Unread offsets give packed transforms other sizes.


def test_decoding_changes_its_state_in_place(device):
    def run(_, x, state, weight):
        state.mul_(0.5)
        return ng.causal_conv1d_update(x, state, weight, **FIR), state + 1

    twins, weight = Twins(run), noise((CHANNELS, 4), 0, device=device)
    states = [noise((2, CHANNELS, 3), 1, device=device) for _ in range(2)]
    for seed in range(2):
        x = noise((2, CHANNELS), seed, device=device)
        actual, expected = twins.compiled(None, x, states[0], weight), run(None, x, states[1], weight)
        torch.testing.assert_close((actual, states[0]), (expected, states[1]), rtol=0, atol=0)
        assert torch.equal(states[0][..., -1], x)


@pytest.mark.parametrize("counts_routes", [False, True])
def test_mixture_of_experts(counts_routes, device):
    def run(experts, x, logits):
        probs, routes = router.fused_topk_with_score_function(logits, 2, False, None, None, None, "softmax", None)
        counts = routes.sum(0)
        _, scores = router.fused_compute_score_for_moe_aux_loss(logits, 2, "sigmoid")
        loss = router.fused_moe_aux_loss(scores, counts, x.shape[0], EXPERTS, 2, 0.01)
        rows, row_map = ng.moe_permute(x, routes, -1 if counts_routes else 2 * x.shape[0])
        rows = experts[1](experts[0](rows, counts), counts)
        return ng.moe_unpermute(rows, row_map, probs, x.shape), loss

    def arguments(tokens):
        return trained((tokens, HIDDEN), 0, device), trained((tokens, EXPERTS), 1, device)

    experts = (
        ng.GroupedLinear(EXPERTS, HIDDEN, HIDDEN, device=device),
        ng.GroupedMLP(EXPERTS, HIDDEN, 32, device=device),
    )
    check(run, arguments, [(9,), (9,), (20,)], torch.nn.ModuleList(experts), DELAYED)


def test_indices_chunks_and_counts_on_the_host(device):
    def run(modules, x, indices, probs, counts):
        rows, row_map = ng.moe_permute(x, indices, map_type="index")
        back = ng.moe_unpermute(rows, row_map, probs, map_type="index")
        chunks = ng.moe_sort_chunks_by_index_with_probs(back, probs[:, 0], counts, [2, 0, 3, 1])
        padded, padded_counts = modules[0](x, counts)
        return chunks, modules[2](modules[1](padded, padded_counts), counts)

    def arguments(*counts):
        tokens = sum(counts)
        indices = torch.randint(EXPERTS, (tokens, 2), dtype=torch.int32, device=device)
        return trained((tokens, HIDDEN), 0, device), indices, trained((tokens, 2), 1, device), list(counts)

    modules = ng.Fp8Padding(EXPERTS), ng.GroupedLinear(EXPERTS, HIDDEN, 32, device=device), ng.Fp8Unpadding(EXPERTS)
    check(run, arguments, [(3, 5, 7, 9), (20, 0, 1, 6)], torch.nn.ModuleList(modules), CURRENT)
