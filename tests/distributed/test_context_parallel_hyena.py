"""Hyena layers whose sequences the ranks share, against float64 sums and against one process."""

import copy

import pytest
import torch
import torch.distributed as dist

import narrowgauge.torch as ng
from narrowgauge.torch.distributed import sum_sequence_parallel_gradients, update_gradient_scales
from support.context import pairs_of_four, share, summed
from support.direct_conv import exact_b2b
from support.modal import exact_mixer
from support.sharding import assert_near, noise, quantizing, tolerance_for
from support.traffic import Traffic

KINDS = ["short", "medium", "long"]
HIDDEN = 32


def layer_of(kind, device, hidden=HIDDEN, **options):
    torch.manual_seed(1)
    layer = ng.HyenaLayer(hidden, 32, kind, device=device, **options)
    with torch.no_grad():
        if kind == "long":  # From poles that forget at once to those that outlast the sequence.
            layer.mixer.log_rates.copy_(torch.linspace(-9, 1, layer.mixer.log_rates.shape[1]))
            layer.mixer.residues *= 10
        for linear in (layer.layernorm_qkv, layer.proj):  # The mixer's term is then no smaller than the residual.
            linear.weight *= 8
    return layer


def exact(x, projection_weight, skip=None, weight=None, decay=1, log_rates=None, residues=None):
    if weight is None:
        return exact_mixer(x, projection_weight, -log_rates.exp(), residues, skip)[0]
    return exact_b2b(x, projection_weight, weight * decay, skip)


def mixer_against_float64(device, kind, chunk, dtype, order, options):
    mixer = layer_of(kind, device, 8, cp_group=dist.group.WORLD, **options).mixer
    length = 2 * dist.get_world_size() * chunk
    x, upstream = noise((2, 24, length), 1, "cpu", dtype), noise((2, 8, length), 2, "cpu", dtype)
    wide = {name: value.cpu().double().requires_grad_() for name, value in ({"x": x} | mixer.state_dict()).items()}
    expected = exact(**wide)
    expected.backward(upstream.double())

    own = share(x, 2).to(device).permute(order).contiguous().permute([order.index(axis) for axis in range(3)])
    y = mixer(own.requires_grad_())
    y.backward(share(upstream, 2).to(device))
    bound = 1e-5 if dtype == torch.float32 else 8e-3
    assert_near(y.cpu(), share(expected, 2), bound, "y")
    assert_near(own.grad.cpu(), share(wide["x"].grad, 2), bound, "the gradient of x")
    for name, parameter in mixer.named_parameters():
        assert_near(summed(parameter.grad).cpu(), wide[name].grad, 2 * bound, f"the gradient of {name}")


# The order of a layer's own signals, channel-first, channel-last and sequence-first.
OWN, FIRST, LAST, SBHD = (1, 0, 2), (0, 1, 2), (0, 2, 1), (2, 0, 1)
MIXERS = {
    "a halo within a chunk": (2, "short", 19, torch.float32, OWN, {}),
    "a halo as long as a chunk": (4, "short", 8, torch.float32, FIRST, {}),
    "a halo of four chunks, one of them in part": (4, "medium", 40, torch.float32, SBHD, {}),
    "a halo longer than the sequence": (4, "medium", 3, torch.float32, OWN, {}),
    "no halo": (2, "short", 4, torch.float32, OWN, {"filter_size": 1, "projection_filter_size": 1}),
    "a medium mixer in BF16": (2, "medium", 136, torch.bfloat16, OWN, {}),
    "modes": (4, "long", 21, torch.float32, FIRST, {}),
    "chunks of one token": (4, "long", 1, torch.float32, OWN, {"num_groups": 2}),
    "a wide projection": (2, "long", 9, torch.float32, OWN, {"projection_filter_size": 12, "filter_size": 35}),
    "several spans on a GPU": (2, "long", 2600, torch.bfloat16, OWN, {"filter_size": 4}),
    "whole tiles, channel-last": (2, "long", 512, torch.bfloat16, LAST, {"filter_size": 4}),
}


@pytest.mark.parametrize("case", MIXERS)
def test_mixers_match_float64(ranks, device, case):
    size, *arguments = MIXERS[case]
    ranks(size)(mixer_against_float64, device, *arguments)


def layer_against_one_process(device, kind, name, input_format="bshd", hooked=False, tensor_parallel=None):
    tp_group, cp_group = (None, dist.group.WORLD) if tensor_parallel is None else pairs_of_four()
    sequence = tensor_parallel == "sequence"
    whole = layer_of(kind, device, input_format=input_format)
    shared = layer_of(kind, device, input_format=input_format, tp_group=tp_group, sequence_parallel=sequence)
    shared.set_context_parallel_group(cp_group, dist.get_process_group_ranks(cp_group), None)
    shared = copy.deepcopy(shared)
    if hooked:
        shared.mixer.register_forward_hook(lambda *_: None)

    def split(tensor, axis):
        return tensor.chunk(2, axis)[tp_group.rank()]

    def features(key, tensor):
        own = shared.get_parameter(key)
        if own.shape == tensor.shape:
            return tensor
        stretches = tensor.chunk(2 if key.endswith("fc1_weight") else 1)
        return torch.cat([split(stretch, int(own.shape[0] == tensor.shape[0])) for stretch in stretches])

    def tokens(tensor):
        tensor = share(tensor, input_format.index("s"), group=cp_group)
        return split(tensor, 0) if sequence else tensor

    with torch.no_grad():
        for key, parameter in whole.named_parameters():
            shared.get_parameter(key).copy_(features(key, parameter))
    # MXFP8 has blocks of 32 tokens.
    shape = [{"b": 2, "s": 128 if name == "mxfp8" else 48}[axis] for axis in input_format[:2]] + [HIDDEN]
    tolerance = tolerance_for(name, device, 4)
    for step in range(2 if name == "delayed" else 1):
        x, upstream = noise(shape, step, device).requires_grad_(), noise(shape, 9, device)
        own = tokens(x).detach().clone().requires_grad_()
        outputs = []
        for layer, given, gradient in ((whole, x, upstream), (shared, own, tokens(upstream))):
            layer.zero_grad()
            with quantizing(name):
                outputs.append(layer(given))
            outputs[-1].backward(gradient)
        if sequence:
            sum_sequence_parallel_gradients(shared, tp_group)
        assert_near(outputs[1], tokens(outputs[0]), tolerance, "the output")
        assert_near(own.grad, tokens(x.grad), tolerance, "the input's gradient")
        for key, parameter in whole.named_parameters():
            assert_near(summed(shared.get_parameter(key).grad, cp_group), features(key, parameter.grad), tolerance, key)
    if name == "delayed":
        update_gradient_scales()
        scales = {key: value for key, value in whole.state_dict().items() if "fp8_meta_scale" in key}
        assert len(scales) == 6
        for key, value in scales.items():
            assert (value != 1).any()
            torch.testing.assert_close(shared.state_dict()[key], value, rtol=4 * tolerance, atol=0)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", ["plain", "delayed"])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_match_one_process(ranks, device, kind, name, size):
    ranks(size)(layer_against_one_process, device, kind, name)


@pytest.mark.parametrize(
    ("size", "kind", "name", "options"),
    [
        (2, "long", "mxfp8", {}),
        (2, "long", "plain", {"input_format": "sbhd"}),
        (2, "medium", "plain", {"hooked": True}),
        (4, "long", "delayed", {"tensor_parallel": "features"}),
        (4, "medium", "plain", {"tensor_parallel": "sequence", "input_format": "sbhd"}),
        (4, "short", "delayed", {"tensor_parallel": "sequence"}),
    ],
)
def test_with_other_options(ranks, device, size, kind, name, options):
    ranks(size)(layer_against_one_process, device, kind, name, **options)


def frozen_input_and_recomputation(device):
    whole, shared = layer_of("long", device), layer_of("long", device, cp_group=dist.group.WORLD)
    x = noise((1, 16, HIDDEN), 1, device)
    for layer in (whole, shared):
        layer.layernorm_qkv.requires_grad_(False)
    whole(x).square().sum().backward()
    ng.checkpoint(shared, share(x, 1), use_reentrant=False).square().sum().backward()
    for key, parameter in whole.mixer.named_parameters():
        assert_near(summed(shared.mixer.get_parameter(key).grad), parameter.grad, 1e-4, key)
    assert shared(x[:, :0]).shape == (1, 0, HIDDEN)
    shared.set_context_parallel_group(None, None, None)
    assert torch.equal(shared(x), whole(x))


def test_a_frozen_input_recomputation_and_leaving_the_group(ranks, device):
    ranks(2)(frozen_input_and_recomputation, device)


def compiled(device):
    layer = layer_of("long", device, cp_group=dist.group.WORLD)
    results = []
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        x = share(noise((2, 16, HIDDEN), 1, device), 1).requires_grad_()
        y = run(x)
        results.append((y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])))
    torch.testing.assert_close(*results)
    for module, shape in ((layer, (1, 8, HIDDEN)), (layer.mixer, (1, 3 * HIDDEN, 8))):
        with pytest.raises(NotImplementedError, match="cp_group is set, but an exported program cannot communicate"):
            torch.export.export(module, (noise(shape, 1, device),))


@pytest.mark.gpu  # Only a machine with one has the cores for it.
def test_a_compiled_layer_is_one_graph_and_an_export_is_refused(ranks, device):
    ranks(2)(compiled, device)


def bytes_of(device, kind, chunk):
    layer = layer_of(kind, device, cp_group=dist.group.WORLD, params_dtype=torch.bfloat16)
    x = noise((3, 2 * chunk, HIDDEN), 1, device, torch.bfloat16).requires_grad_()
    with Traffic() as traffic:
        layer(x).sum().backward()
    return sum(message.bytes for message in traffic.messages if message.dtype == torch.uint8)


@pytest.mark.parametrize(("kind", "history", "modes"), [("short", 8, 0), ("medium", 129, 0), ("long", 2, 16)])
def test_bytes_do_not_grow_with_the_sequence(ranks, device, kind, history, modes):
    halo, states = 3 * 3 * HIDDEN * history * 2, 2 * 3 * HIDDEN * modes * 4
    for chunk in (129, 200):
        # The first and the last rank have one neighbour.
        assert ranks(4)(bytes_of, device, kind, chunk) == [2 * halo * peers + 2 * states for peers in (1, 2, 2, 1)]


def bad_input(device):
    group = dist.group.WORLD
    layer = layer_of("long", device, cp_group=group)
    x = noise((1, 8, HIDDEN), 1, device)
    with pytest.raises(ValueError, match=r"HyenaLayer: the input has 7 tokens .* cp_group .* a multiple of 4"):
        layer(x[:, :7])
    with pytest.raises(ValueError, match=r"HyenaLayer: the mixer's input.* has sizes \[8, 7\]"):
        layer(x[:, : 8 - group.rank()])
    state = layer_of("long", device)(x, return_state=True)[1]
    for streaming in ({"return_state": True}, {"initial_state": state}):
        with pytest.raises(NotImplementedError, match=f"{next(iter(streaming))} is given, but .* cp_group"):
            layer(x, **streaming)
    with pytest.raises(TypeError, match="HyenaLayer: cp_group is of type int"):
        layer_of("short", device, cp_group=2)
    with pytest.raises(ValueError, match=r"HyenaLayer: cp_group is a pair .* one group"):
        layer.set_context_parallel_group([group, group], None, None, "a2a+p2p")
    with pytest.raises(ValueError, match="HyenaLayer: cp_global_ranks"):
        layer.set_context_parallel_group(group, [0, 5], None)
    assert_near(layer(share(x, 1)), share(layer_of("long", device)(x), 1), 1e-4, "the output afterwards")
    layer.mixer = layer_of("long", device).mixer
    with pytest.raises(ValueError, match="HyenaLayer: cp_group is set, but mixer is a HyenaMixer without it"):
        layer(x)


def test_bad_input_raises_on_every_rank(ranks, device):
    ranks(2)(bad_input, device)
