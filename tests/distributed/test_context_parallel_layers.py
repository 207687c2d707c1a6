"""Whole layers on ranks that share their sequences, against one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist

import narrowgauge.torch as ng
from narrowgauge import recipe
from narrowgauge.torch.distributed import checkpoint, sum_sequence_parallel_gradients, update_gradient_scales
from support.context import pairs_of_four, share, shared_by, summed
from support.sharding import assert_near, noise, tolerance_for

HIDDEN, HEADS, LENGTH = 128, 8, 32
ON = [(2, "p2p"), (2, "all_gather"), (2, "a2a"), (4, "a2a+p2p")]
RECIPES = {
    "plain": None,
    "delayed": recipe.DelayedScaling(amax_history_len=2),
    "delayed attention": recipe.DelayedScaling(amax_history_len=2, fp8_dpa=True),
    "current attention": recipe.Float8CurrentScaling(fp8_dpa=True),
    "current, powers of two": recipe.Float8CurrentScaling(use_power_2_scales=True),
    "block": recipe.Float8BlockScaling(),
    "delayed, fused": recipe.DelayedScaling(amax_history_len=2, fp8_mha=True),
    "current, fused": recipe.Float8CurrentScaling(fp8_mha=True),
}
STARTS = torch.tensor([0, 8, 8, 32], dtype=torch.int32)
PACKED = {"cu_seqlens_q": torch.tensor([0, 5, 5, 26], dtype=torch.int32), "cu_seqlens_q_padded": STARTS}


def transformer(device, **options):
    torch.manual_seed(0)
    options = {"hidden_dropout": 0, "attention_dropout": 0, "num_gqa_groups": 4, "device": device} | options
    return ng.TransformerLayer(HIDDEN, 64, HEADS, **options)


def angles(device):
    return ng.RotaryPositionEmbedding(HIDDEN // HEADS)(LENGTH).to(device)


def step(module, call, inputs, name, upstream=None):
    """The output, and the inputs' gradients."""
    module.zero_grad()
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    with ng.autocast(enabled=name != "plain", recipe=RECIPES[name]):
        y = call(module, *inputs)
    y.backward(noise(y.shape, 99, y.device) if upstream is None else upstream)
    return [y.detach(), *[x.grad for x in inputs]]


def compare(whole, shared, inputs, call, name="plain", tolerances=(1e-4, 1e-4), own=share, shared_call=None):
    """`tolerances` are those of the output and of the gradients."""
    for factor in (1, 2) if "delayed" in name else (1,):
        expected = step(whole, call, [x * factor for x in inputs], name)
        upstream = own(noise(expected[0].shape, 99, expected[0].device))
        actual = step(shared, shared_call or call, [own(x * factor) for x in inputs], name, upstream)
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            assert_near(got, own(wanted), tolerances[index > 0], f"{name}: result {index}")
        for key, parameter in whole.named_parameters():
            if not key.endswith("key_bias"):  # It has no gradient but rounding errors.
                assert_near(summed(shared.get_parameter(key).grad), parameter.grad, tolerances[1], f"{name}: {key}")
    if "delayed" in name:
        update_gradient_scales()
        expected, actual = whole.state_dict(), shared.state_dict()
        scales = [key for key in expected if "fp8" in key and "scale" in key]
        assert any((expected[key] != 1).any() for key in scales)
        for key in scales:
            torch.testing.assert_close(actual[key], expected[key], rtol=4 * tolerances[1], atol=0)


def with_copy(whole, scheme):
    return whole, shared_by(copy.deepcopy(whole), scheme)


def variants(scheme, device):
    table = angles(device)
    for layout, options, keywords in (
        ("sbhd", {"qk_norm_type": "RMSNorm", "softmax_type": "learnable"}, {"checkpoint_core_attention": True}),
        ("bshd", {"fuse_qkv_params": True, "window_size": (9, 0)}, {}),
        ("thd", {"self_attn_mask_type": "padding_causal"}, PACKED),
    ):
        shape = {"sbhd": (LENGTH, 2), "bshd": (2, LENGTH), "thd": (LENGTH,)}[layout]
        layers = with_copy(transformer(device, attn_input_format=layout, **options), scheme)
        for _ in ("fused", "child by child"):
            compare(
                *layers,
                [noise((*shape, HIDDEN), 1, device)],
                lambda module, x, keywords=keywords: module(x, rotary_pos_emb=table, **keywords),
                own=lambda x, layout=layout: share(x, int(layout == "bshd"), STARTS if layout == "thd" else None),
            )
            layers[1].self_attention.proj.register_forward_hook(lambda *_: None)
    compare(
        *with_copy(transformer(device, layer_type="decoder"), scheme),
        [noise((LENGTH, 2, HIDDEN), 1, device), noise((16, 2, HIDDEN), 2, device)],
        lambda module, x, encoded: module(x, encoder_output=encoded, rotary_pos_emb=table),
    )


@pytest.mark.parametrize(("size", "scheme"), ON)
def test_layers_fused_and_child_by_child(ranks, device, size, scheme):
    ranks(size)(variants, scheme, device)


def quantized(scheme, device):
    """A code that a sum's order moves is off by 6%, so a few of them cost more than FP32's rounding."""
    table, x = angles(device), noise((LENGTH, 2, HIDDEN), 1, device)
    close = 2e-2 if torch.device(device).type == "cpu" else 0.15

    def call(module, x):
        return module(x, rotary_pos_emb=table, checkpoint_core_attention=scheme != "p2p")

    for name in ("delayed", "delayed attention"):
        compare(*with_copy(transformer(device), scheme), [x], call, name, (close, close))
    # One process differentiates the output's codes. Current scaling gives the products each rank's own scales.
    compare(*with_copy(transformer(device), scheme), [x], call, "delayed, fused", (close, 0.15))
    compare(*with_copy(transformer(device), scheme), [x], call, "current, fused", (0.1, 0.25))

    packed = {name: 8 * offsets for name, offsets in PACKED.items()}  # Long enough for FP8 tensor cores.
    heads = [noise((8 * LENGTH, count, 64), count + seed, device) / 2 for seed, count in enumerate((HEADS, 4, 4))]
    for x in heads:
        x[40:64] = 1e4  # Padding has no part in a scale.
    close = 1e-4 if torch.device(device).type == "cpu" else 0.2  # Tensor cores round the weights too, part by part.
    for name, window in (("delayed attention", None), ("current attention", (50, 0))):
        compare(
            *with_copy(ng.DotProductAttention(HEADS, 64, 4, qkv_format="thd", window_size=window), scheme),
            heads,
            lambda module, *heads: module(*heads, **packed),
            name,
            (close, close),
            own=lambda x: share(x, 0, 8 * STARTS),
        )


@pytest.mark.parametrize(("size", "scheme"), ON)
def test_fp8_matches_one_process_in_its_scales(ranks, device, size, scheme):
    ranks(size)(quantized, scheme, device)


def with_a_wide_backward_pass(scheme, device):
    whole = ng.DotProductAttention(HEADS, 16, 4)
    whole.fp8_backward = False
    heads = [noise((16, 2, count, 16), count + seed, device) / 2 for seed, count in enumerate((HEADS, 4, 4))]
    compare(*with_copy(whole, scheme), heads, lambda module, *heads: module(*heads), "current attention", (1e-3, 1e-3))


@pytest.mark.parametrize("scheme", ["p2p", "all_gather", "a2a"])
def test_fp8_attention_may_leave_its_gradient_unquantized(ranks, device, scheme):
    ranks(2)(with_a_wide_backward_pass, scheme, device)


def with_a_padding_mask(device):
    """In a whole layer, and in FP8, where padding has no part in a scale."""
    padded = torch.arange(LENGTH, device=device) < torch.tensor([[11], [0]], device=device)
    keywords = {"attention_mask": padded[:, None, None]}
    layers = with_copy(transformer(device, self_attn_mask_type="padding_causal"), "p2p")
    compare(*layers, [noise((LENGTH, 2, HIDDEN), 1, device)], lambda module, x: module(x, **keywords))
    heads = [noise((LENGTH, 2, count, 16), count + seed, device) / 2 for seed, count in enumerate((HEADS, 4, 4))]
    for x in heads:
        x[padded.T] = 1e4
    cores = with_copy(ng.DotProductAttention(HEADS, 16, 4, attn_mask_type="padding_causal"), "p2p")
    compare(*cores, heads, lambda module, *heads: module(*heads, **keywords), "current attention", (1e-3, 1e-3))


def test_a_padding_mask_matches_one_process(ranks, device):
    ranks(2)(with_a_padding_mask, device)


def dropping_paths(device):
    """Only the first rank has the seed of the one process."""
    tensor_group, context_group = pairs_of_four()
    starts = 8 * torch.arange(9, dtype=torch.int32)
    for layout, scheme, shape, keywords in (
        ("sbhd", "all_gather", (8, 8), {}),
        ("bshd", "a2a+p2p", (8, 8), {}),
        ("thd", "p2p", (64,), {"cu_seqlens_q": starts, "self_attn_mask_type": "padding_causal"}),
    ):

        def call(module, x, seed=5, keywords=keywords):
            torch.manual_seed(seed)
            return module(x, **keywords)

        def own(x, layout=layout):
            return share(x, int(layout == "bshd"), starts if layout == "thd" else None)

        x = noise((*shape, HIDDEN), 1, device)
        whole, shared = with_copy(transformer(device, attn_input_format=layout, drop_path_rate=0.5), scheme)
        assert not torch.equal(call(whole, x), call(whole, x, 6))
        for _ in ("fused", "child by child"):
            compare(whole, shared, [x], call, own=own, shared_call=functools.partial(call, seed=5 + dist.get_rank()))
            for layer in (whole, shared):
                layer.self_attention.proj.register_forward_hook(lambda *_: None)

    # With no weights, an output is the MLP's bias times both dropouts' factors, or 0.
    options = {"tp_group": tensor_group, "set_parallel_mode": True, "sequence_parallel": True, "hidden_dropout": 0.5}
    layer = shared_by(transformer(device, drop_path_rate=0.5, **options), "p2p", context_group)
    for parameter in layer.parameters():
        parameter.data.zero_()
    layer.layernorm_mlp.fc2_bias.data.fill_(1)
    torch.manual_seed(context_group.rank())
    return (layer(torch.zeros(2, 32, HIDDEN, device=device)) / 4).tolist()


def test_all_ranks_drop_the_same_sequences_and_other_elements(ranks, device):
    kept = torch.tensor(ranks(4)(dropping_paths, device))  # [rank, token, sequence, channel]
    assert set(kept.unique().tolist()) == {0, 1}
    paths = kept.any(-1).flatten(0, 1)
    assert (paths == paths[0]).all()
    assert 4 <= paths[0].sum() <= 28
    for other in kept[1:, :, paths[0]]:
        assert 0.42 < (other != kept[0, :, paths[0]]).float().mean() < 0.58


def with_own_scales(device):
    """A rank's own scale moves no code if it is a power of two. Any other would put the weights' gradients 9% off."""
    x, close = noise((LENGTH, 2, HIDDEN), 1, device), 2e-2 if device == "cpu" else 0.15
    for name in ("current, powers of two", "block"):
        compare(*with_copy(transformer(device), "p2p"), [x], lambda module, x: module(x), name, (close, close))


def test_scales_that_are_powers_of_two_match_one_process_unreduced(ranks, device):
    ranks(2)(with_own_scales, device)


def with_tensor_parallelism(device):
    tensor_group, context_group = pairs_of_four()
    table, x, rank = angles(device), noise((LENGTH, 2, HIDDEN), 1, device), tensor_group.rank()
    for scheme, sequence, name in (("p2p", True, "plain"), ("a2a", False, "plain"), ("all_gather", True, "delayed")):
        whole = transformer(device)
        shared = transformer(device, tp_group=tensor_group, set_parallel_mode=True, sequence_parallel=sequence)

        def shard(tensor, like):
            return tensor.chunk(2, like.partition_dim)[rank] if getattr(like, "tensor_model_parallel", 0) else tensor

        def own(tensor, sequence=sequence):
            rows = share(tensor, group=context_group)
            return rows.chunk(2)[rank] if sequence else rows

        def call(module, x):
            return module(x, rotary_pos_emb=table)

        for key, parameter in shared.named_parameters():
            parameter.data.copy_(shard(whole.get_parameter(key), parameter))
        expected = step(whole, call, [x], name)
        upstream = own(noise(x.shape, 99, device))
        actual = step(shared_by(shared, scheme, context_group), call, [own(x)], name, upstream)
        sum_sequence_parallel_gradients(shared, tensor_group)
        tolerance = 1e-4 if name == "plain" else max(2e-2, tolerance_for(name, device, 4))
        for got, wanted in zip(actual, expected, strict=True):
            assert_near(got, own(wanted), tolerance, scheme)
        for key, parameter in shared.named_parameters():
            wanted = shard(whole.get_parameter(key).grad, parameter)
            if not key.endswith("key_bias"):
                assert_near(summed(parameter.grad, context_group), wanted, tolerance, f"{scheme}: {key}")


def test_with_tensor_and_sequence_parallelism(ranks, device):
    ranks(4)(with_tensor_parallelism, device)


def saving_memory(scheme, device):
    table, x = angles(device), share(noise((LENGTH, 2, HIDDEN), 1, device))

    def plainly(module, x):
        return module(x, rotary_pos_emb=table)

    def offloaded(module, x):
        context, synchronize = ng.get_cpu_offload_context(True, 1, 2)
        with context:
            y = plainly(module, x)
        y = synchronize(y)
        with context:
            y = y + 0
        return synchronize(y)

    def run(call):
        layer = shared_by(transformer(device, attention_dropout=0.25, hidden_dropout=0.25), scheme)
        return step(layer, call, [x], "current attention")

    expected = run(plainly)
    calls = [offloaded, lambda module, x: checkpoint(module, x, rotary_pos_emb=table)]
    if scheme == "p2p":
        calls.append(
            lambda module, x: torch.compile(module, backend="aot_eager", fullgraph=True)(x, rotary_pos_emb=table)
        )
    for call in calls:
        for actual, wanted in zip(run(call), expected, strict=True):
            assert_near(actual, wanted, 1e-6, scheme)


@pytest.mark.parametrize("scheme", ["p2p", "a2a"])
def test_recompute_offload_and_compile_change_nothing(ranks, device, scheme):
    ranks(2)(saving_memory, scheme, device)


def settings(device):
    layer, x = shared_by(transformer(device, hidden_dropout=0.5), "a2a"), torch.zeros(8, 2, HIDDEN, device=device)
    core = copy.deepcopy(layer).self_attention.core_attention
    assert (core.cp_group, core.cp_comm_type) == (dist.group.WORLD, "a2a")
    with pytest.raises(ValueError, match=r"^TransformerLayer: the share of .* has sizes \[8, 7\]"):
        layer(x[: 8 - dist.get_rank()], rotary_pos_emb=angles(device))
    with pytest.raises(ValueError, match=r"^TransformerLayer: rotary_pos_emb has 15 positions, .* sequence of 16"):
        layer(x, rotary_pos_emb=angles(device)[:15])
    assert [layer(empty).shape for empty in (x[:0], x[:, :0])] == [(0, 2, HIDDEN), (8, 0, HIDDEN)]
    layer.layernorm_mlp.fc2_bias.data.fill_(1)
    kept = layer(x) > 1
    layer.set_context_parallel_group(None, None, None)
    assert layer(x[: 7 - dist.get_rank()]).shape[0] == 7 - dist.get_rank()
    return kept.flatten().tolist()


def test_settings_and_the_ranks_hidden_dropout(ranks, device):
    first, second = torch.tensor(ranks(2)(settings, device))
    assert 0.45 < (first != second).float().mean() < 0.55
