"""Whole layers on several ranks, against one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import narrowgauge.torch as ng
from support.sharding import assert_near, compare, noise, own, quantizing, share_parameters, tolerance_for, world
from support.traffic import Traffic

HIDDEN, FFN, HEADS = 64, 64, 4


def transformers(device, sequence, parallel=None, **options):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "device": device} | options
    shared = world(sequence, set_parallel_mode=True, **parallel or {})
    return [ng.TransformerLayer(HIDDEN, FFN, HEADS, **options, **each) for each in ({}, shared)]


def compare_layers(layers, device, name, sequence, shape=(8, 2, HIDDEN), **options):
    axes = (0, 0) if sequence else (None, None)
    compare(*layers, noise(shape, 1, device), name, axes, tolerance_for(name, device, 4), **options)


def transformer_forms(device, name):
    angles = ng.RotaryPositionEmbedding(HIDDEN // HEADS)(8).to(device)
    for sequence, overlaps in ((False, False), (True, False), (True, True)):
        parallel = {"ub_tp_comm_overlap": overlaps}
        layers = transformers(device, sequence, parallel, activation="swiglu", fuse_qkv_params=sequence)
        compare_layers(layers, device, name, sequence, gated=True, call=lambda m, x: m(x, rotary_pos_emb=angles))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", ["plain", "delayed", "current"])
def test_a_transformer_layer(ranks, device, size, name):
    ranks(size)(transformer_forms, device, name)


VARIANTS = {
    "grouped queries": {"num_gqa_groups": 2, "qk_norm_type": "RMSNorm", "softmax_type": "learnable"},
    "parallel": {"parallel_attention_mlp": True, "hidden_dropout": 0.2},
    "post-norm": {"apply_residual_connection_post_layernorm": True, "output_layernorm": True},
    "dropout": {"hidden_dropout": 0.3, "drop_path_rate": 0.3},
    "batch first": {"attn_input_format": "bshd", "hidden_dropout": 0.3, "drop_path_rate": 0.3},
}


def variant(device, name):
    for sequence, hooked in ((False, False), (True, False), (True, True)):
        layers = transformers(device, sequence, **VARIANTS[name])
        for layer in layers if hooked else ():
            layer.self_attention.proj.register_forward_hook(lambda *_: None)
        compare_layers(layers, device, "plain", sequence, (8, 4, HIDDEN))


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_fused_and_child_by_child(ranks, device, name):
    ranks(2)(variant, device, name)


def decoder_and_packing(device):
    layers = transformers(device, True, layer_type="decoder")
    compare_layers(layers, device, "plain", True, call=lambda m, x: m(x, encoder_output=x.sin()))
    offsets = torch.tensor([0, 3, 12, 16], dtype=torch.int32, device=device)
    layers = transformers(device, True, attn_input_format="thd", self_attn_mask_type="padding_causal")
    compare_layers(layers, device, "plain", True, (16, HIDDEN), call=lambda m, x: m(x, cu_seqlens_q=offsets))


def test_cross_attention_and_packed_sequences(ranks, device):
    ranks(2)(decoder_and_packing, device)


def alibi(device):
    layers = transformers(device, True)
    compare_layers(layers, device, "plain", True, call=lambda m, x: m(x, core_attention_bias_type="alibi"))


def test_alibi_has_the_slopes_of_the_ranks_own_heads(ranks, device):
    ranks(2)(alibi, device)


def inspected(device):
    def run(module, x):
        with ng.debug.inspect(module) as inspector:
            inspectors.append(inspector)
            return module(x)

    for checkpoints in (False, True):
        inspectors = []
        layers = transformers(device, True, checkpoint_mlp=checkpoints)
        compare_layers(layers, device, "current", True, shared_call=run)
        assert inspectors[0].report().ranking()


def test_inspection_leaves_the_results_as_they_are(ranks, device):
    ranks(2)(inspected, device)


@torch.no_grad()
def decoding(device):
    whole, shared = (layer.eval() for layer in transformers(device, False, layer_number=1))
    share_parameters(whole, shared)
    x = noise((5, 2, HIDDEN), 1, device)
    sizes = 2, 8, HEADS // dist.get_world_size(), HIDDEN // HEADS
    cache = ng.InferenceParams(*sizes, torch.float32, qkv_format="sbhd", device=device)
    steps = []
    for tokens in x.split([3, 1, 1]):
        cache.pre_step(dict.fromkeys("ab", len(tokens)))
        steps.append(shared(tokens, inference_params=cache))
    assert_near(torch.cat(steps), whole(x), 1e-4, "the output")


def test_each_rank_caches_its_own_heads(ranks, device):
    ranks(2)(decoding, device)


def offloaded(device):
    def run(module, x):
        context, synchronize = ng.get_cpu_offload_context(True, num_layers=1, model_layers=3)
        for _ in range(3):
            with context:
                x = module(x)
            x = synchronize(x)
        return x

    layers = [ng.LayerNormMLP(HIDDEN, FFN, device=device, **each) for each in ({}, world(True, set_parallel_mode=True))]
    compare_layers(layers, device, "plain", True, call=lambda m, x: m(m(m(x))), shared_call=run)


def test_cpu_offload(ranks, device):
    ranks(2)(offloaded, device)


def recomputed(device, name):
    layers = transformers(device, True, checkpoint_mlp=True)
    compare_layers(layers, device, name, True, shared_call=lambda m, x: m(x, checkpoint_core_attention=True))
    compare_layers(transformers(device, True), device, name, True, shared_call=ng.checkpoint)


@pytest.mark.parametrize("name", ["plain", "delayed", "current"])
def test_recomputation(ranks, device, name):
    ranks(2)(recomputed, device, name)


def distributed_saving(device, reentrant, compiles=False):
    def checkpointed(module, x):
        return ng.checkpoint(module, x, use_reentrant=reentrant, distribute_saved_activations=True)

    def run(module, x):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t.detach(), lambda t: t):
            y = (torch.compile(checkpointed, backend="eager") if compiles else checkpointed)(module, x)
        assert sum(saved) == -(-x.numel() // dist.get_world_size())
        return y

    layers = [ng.LayerNormMLP(5, 8, device=device, **each) for each in ({}, world(set_parallel_mode=True))]
    compare_layers(layers, device, "plain", False, (3, 5), shared_call=run)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_keeps_a_part_of_its_input_on_each_rank(ranks, device, reentrant):
    ranks(4)(distributed_saving, device, reentrant)


def compiled(device):
    distributed_saving(device, False, compiles=True)
    layers = transformers(device, True)
    graph = torch.compile(lambda x: layers[1](x), backend="aot_eager", fullgraph=True)
    compare_layers(layers, device, "current", True, shared_call=lambda _, x: graph(x))

    gather, target, group = ng.ops.AllGather(), torch.arange(4, device=device), dist.new_group()
    logits = noise((2, 3), dist.get_rank(), device).requires_grad_()

    def loss_of(logits):
        return ng.parallel_cross_entropy(gather(logits), target, reduce_loss=True, dist_process_group=group)

    losses = [run(logits) for run in (torch.compile(loss_of, backend="aot_eager", fullgraph=True), loss_of)]
    assert torch.equal(*losses)
    assert torch.equal(*(torch.autograd.grad(each, logits)[0] for each in losses))


def test_a_compiled_layer_loss_and_collective(ranks, device):
    ranks(2)(compiled, device)


def hyena(device, kind, name):
    for sequence, overlaps in ((False, False), (True, False), (True, True)):
        options = {"input_format": "sbhd" if sequence else "bshd", "filter_size": 4, "device": device}
        shared = world(sequence, ub_tp_comm_overlap=overlaps)
        layers = [ng.HyenaLayer(HIDDEN, FFN, kind, **options, **each) for each in ({}, shared)]
        compare_layers(layers, device, name, sequence, (8, 3, HIDDEN), gated=True)


@pytest.mark.parametrize(
    ("kind", "name", "size"), [("short", "delayed", 2), ("medium", "plain", 4), ("long", "current", 2)]
)
def test_a_hyena_layer(ranks, device, kind, name, size):
    ranks(size)(hyena, device, kind, name)


def experts(device):
    x, counts = noise((7, 16), 1, device), [3, 4]
    whole = ng.GroupedLinear(2, 16, 8, bias=False, device=device)
    for mode in ("column", "row"):
        shared = ng.GroupedLinear(2, 16, 8, bias=False, parallel_mode=mode, device=device, **world())
        share_parameters(whole, shared)
        y = shared(own(x, -1 if mode == "row" else None), counts).detach()
        if mode == "row":
            dist.all_reduce(y)
        assert_near(y, own(whole(x, counts), -1 if mode == "column" else None), 1e-4, mode)


def test_experts_are_shared_and_leave_the_sum_to_their_caller(ranks, device):
    ranks(2)(experts, device)


def loss(device, smoothing, mean):
    classes = 37 * dist.get_world_size()
    logits, target = 3 * noise((5, 3, classes), 1, device), torch.randint(classes, (5, 3)).to(device)
    target[1], target[0, 0], target[0, 1] = -100, 0, classes - 1
    if not smoothing:
        logits[0, 1, :37] = -torch.inf  # One rank has no class that is possible.
    exact, given = logits.double().requires_grad_(), own(logits, -1).clone().requires_grad_()
    reduction = "mean" if mean else "none"
    expected = torch.nn.functional.cross_entropy(exact.mT, target, label_smoothing=smoothing, reduction=reduction)
    with Traffic() as traffic:
        actual = ng.parallel_cross_entropy(given, target, smoothing, mean, dist.group.WORLD)
        actual.square().sum().backward()
    expected.square().sum().backward()
    assert [message.bytes for message in traffic.messages] == [16, 16 * target.numel()]  # Shapes, and rows.
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(given.grad.double(), own(exact.grad, -1), rtol=1e-4, atol=1e-5)
    return actual.tolist()


@pytest.mark.parametrize(("size", "smoothing", "mean"), [(2, 0.0, False), (4, 0.1, False), (4, 0.0, True)])
def test_cross_entropy_over_a_shared_vocabulary_and_its_bytes(ranks, device, size, smoothing, mean):
    first, *others = ranks(size)(loss, device, smoothing, mean)
    assert all(other == first for other in others)


def initialized(device):
    tracker = ng.CudaRNGStatesTracker(device)
    tracker.add("model-parallel-rng", 1 + dist.get_rank())
    options = {"set_parallel_mode": True, "sequence_parallel": True, "get_rng_state_tracker": lambda: tracker}
    layer = ng.TransformerLayer(HIDDEN, FFN, HEADS, tp_size=2, device="meta", **options).to_empty(device=device)
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    x = noise((4, 2, HIDDEN), 1, device)
    with pytest.raises(RuntimeError, match=r"^TransformerLayer: tp_size is 2, but tp_group is None"):
        layer(x)
    layer.set_tensor_parallel_group(dist.group.WORLD)
    assert torch.equal(layer.eval()(x), copy.deepcopy(layer)(x))
    mlp = layer.layernorm_mlp
    return {name: (tuple(p.shape), vars(p)) for name, p in mlp.named_parameters()}, mlp.fc1_weight.tolist()


def test_parameters_have_their_marks_and_streams_and_the_group_may_come_later(ranks, device):
    (described, first), (_, second) = ranks(2)(initialized, device)
    shard, replica = {"tensor_model_parallel": True, "partition_stride": 1}, {"sequence_parallel": True}
    assert first != second
    assert described == {
        "layer_norm_weight": ((64,), replica),
        "layer_norm_bias": ((64,), replica),
        "fc1_weight": ((32, 64), shard | {"partition_dim": 0}),
        "fc1_bias": ((32,), shard | {"partition_dim": 0}),
        "fc2_weight": ((64, 32), shard | {"partition_dim": 1}),
        "fc2_bias": ((64,), replica),
    }


def bad_input(device):
    def linear(mode, rows, name="plain", **autocast):
        layer = ng.Linear(16, 16, parallel_mode=mode, device=device, **world(True))
        with ng.autocast(**autocast) if autocast else quantizing(name):
            return layer(torch.ones(*rows, layer.in_features, device=device))

    rank, everyone, alone = dist.get_rank(), dist.group.WORLD, dist.new_subgroups(1)[0]
    target = torch.zeros(2, dtype=torch.int64, device=device)
    cases = {
        r"Linear: the input has shape \[7, 2, 8\], whose first axis does not divide": lambda: linear("row", (7, 2)),
        r"Linear: the input has shape .* first axis has sizes \[4, 3\]": lambda: linear("column", (4 - rank,)),
        r"Linear: the input has shape \[16\], but sequence_parallel": lambda: linear("column", ()),
        "Linear: sequence_parallel is True, but DelayedScaling does not reduce": lambda: linear(
            "column", (4,), recipe=ng.recipe.DelayedScaling(), amax_reduction_group=alone
        ),
        "Linear: tp_group has 2 ranks, but tp_size is 4": lambda: ng.Linear(8, 8, tp_size=4, **world()),
        r"ReduceScatter: the input has shape \[3\]": lambda: ng.ops.ReduceScatter()(torch.ones(3, device=device)),
        "Linear: out_features is 7": lambda: ng.ops.Linear(8, 7, tensor_parallel_mode="column"),
        r"parallel_cross_entropy: the input has shape .* \[4, 5\] elements": lambda: ng.parallel_cross_entropy(
            torch.ones(2, 4 + rank, device=device), target, dist_process_group=everyone
        ),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=f"^{message}"):
            call()
    with mock.patch.object(dist, "is_initialized", return_value=False):
        built_early = ng.ops.Linear(8, 8, tensor_parallel_mode="row", device=device)
    with pytest.raises(RuntimeError, match=r"^BasicLinear: .* the weight was made whole"):
        built_early(torch.ones(2, 8, device=device))
    assert linear("column", (4,)).shape == (8, 8)


def test_bad_input_raises_on_every_rank_and_the_group_goes_on(ranks, device):
    ranks(2)(bad_input, device)


SHARED = {"tp_size": 2, "set_parallel_mode": True}
REFUSALS = {
    "Linear: in_features is 7, which does not divide": lambda: ng.Linear(7, 8, tp_size=2, parallel_mode="row"),
    "Linear: out_features is 7": lambda: ng.Linear(8, 7, tp_size=2, parallel_mode="column"),
    r"Linear: parameters_split\['a'\] is 3": lambda: ng.Linear(
        8, 8, tp_size=2, parallel_mode="column", parameters_split={"a": 3, "b": 5}
    ),
    "Linear: sequence_parallel is False, but the ub_": lambda: ng.Linear(8, 8, tp_size=2, ub_overlap_ag=True),
    "LayerNormLinear: parallel_mode is 'row'": lambda: ng.LayerNormLinear(8, 8, tp_size=2, parallel_mode="row"),
    "LayerNormMLP: ffn_hidden_size is 7": lambda: ng.LayerNormMLP(8, 7, activation="swiglu", **SHARED),
    "TransformerLayer: set_parallel_mode is False": lambda: ng.TransformerLayer(8, 8, 2, tp_size=2),
    "TransformerLayer: num_attention_heads is 3": lambda: ng.TransformerLayer(12, 8, 3, **SHARED),
    "TransformerLayer: num_gqa_groups is 1": lambda: ng.TransformerLayer(8, 8, 2, 1, **SHARED),
    "DotProductAttention: num_attention_heads is 3": lambda: ng.DotProductAttention(3, 8, tp_size=2),
    "HyenaLayer: num_groups is 1": lambda: ng.HyenaLayer(16, 8, "short", tp_size=2),
    "GroupedLinear: bias is True and parallel_mode": lambda: ng.GroupedLinear(2, 8, 8, tp_size=2, parallel_mode="row"),
    r"initialize_ub: shape is \[7, 8\]": lambda: ng.distributed.initialize_ub([7, 8], 2),
    "initialize_ub: a key of ub_cfgs is 'fc3'": lambda: ng.distributed.initialize_ub([8, 8], 2, ub_cfgs={"fc3": {}}),
    r"initialize_ub: ub_cfgs\['fc1_fprop'\]\['num_sm'\] is 4": lambda: ng.distributed.initialize_ub(
        [8, 8], 2, ub_cfgs={"fc1_fprop": {"num_sm": 4}}
    ),
    "Linear: tp_group is of type int": lambda: ng.Linear(8, 8, tp_group=2),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_options_that_cannot_work(message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=f"^{message}"):
        REFUSALS[message]()
