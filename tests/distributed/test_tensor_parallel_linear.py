"""The linear core on several ranks, against one process, and the bytes that it sends."""

import itertools

import pytest
import torch
import torch.distributed as dist

import narrowgauge.torch as ng
from narrowgauge import recipe
from narrowgauge.torch import ops
from support.sharding import RECIPES, assert_near, compare, noise, own, quantizing, tolerance_for, world
from support.traffic import Traffic

OVERLAP = dict.fromkeys(("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad", "ub_bulk_dgrad"), True)
# So many features, or rows, make whole blocks on each rank.
BLOCK = {"block": 128, "mxfp8": 32}


def axes_of(mode, sequence):
    tokens = 0 if sequence else None
    return (tokens, -1) if mode == "column" else (-1, tokens)


def compare_linear(device, name, mode, sequence, rows=None, kind=ng.Linear, both=None, **options):
    size, unit = dist.get_world_size(), BLOCK.get(name, 16)
    features = (unit * size, 40) if mode == "row" else (40, unit * size)
    both = {"device": device} | (both or {})
    whole, shared = kind(*features, **both), kind(*features, parallel_mode=mode, **both, **world(sequence, **options))
    x = noise(((rows or unit) * size // 2, 2, features[0]) if rows != 3 else (3 * size, features[0]), 1, device)
    compare(whole, shared, x, name, axes_of(mode, sequence), tolerance_for(name, device))


def every_form(device, name):
    for mode in ("column", "row"):
        compare_linear(device, name, mode, False)
        compare_linear(device, name, mode, True)
        compare_linear(device, name, mode, True, **OVERLAP)
        compare_linear(device, name, mode, True, rows=3, **OVERLAP)  # No whole blocks, and padded codes.
    compare_linear(device, name, "column", True, kind=ng.LayerNormLinear)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", RECIPES)
def test_every_form_matches_one_process(ranks, device, size, name):
    ranks(size)(every_form, device, name)


def other_options(device, name):
    for mode, rows in itertools.product(("column", "row"), (None, 3)):
        for option in ("save_original_input", "delay_wgrad_compute"):
            compare_linear(device, name, mode, True, rows, both={option: True})


@pytest.mark.parametrize("name", ["plain", "delayed", "current", "nvfp4"])
def test_weight_gradients_that_are_delayed_or_from_the_original_input(ranks, device, name):
    ranks(2)(other_options, device, name)


def exact_integers(device):
    """Sums of small integers are exact in BF16, so float64 is met bit for bit."""
    x, weight = torch.randint(-2, 3, (8, 16)).double(), torch.randint(-2, 3, (6, 16)).double()
    bias = torch.arange(6.0).double()
    for sequence in (False, True):
        layer = ng.Linear(16, 6, parallel_mode="row", params_dtype=torch.bfloat16, device=device, **world(sequence))
        layer.load_state_dict({"weight": own(weight, 1), "bias": bias})
        with torch.inference_mode():
            y = layer(own(x, 1).to(device, torch.bfloat16))
        assert torch.equal(y.cpu().double(), own(x @ weight.T + bias, 0 if sequence else None))


def test_the_bias_is_added_once(ranks, device):
    ranks(4)(exact_integers, device)


def frozen_and_empty(device):
    for mode, frozen in itertools.product(("column", "row"), ("weight", "bias")):
        whole, shared = (ng.Linear(32, 32, device=device, **o) for o in ({}, world(True, parallel_mode=mode)))
        for module in (whole, shared):
            getattr(module, frozen).requires_grad_(False)
        compare(whole, shared, noise((8, 32), 1, device), "current", axes_of(mode, True), 2e-3)
        shared.zero_grad()
        with quantizing("current"):
            y = shared(torch.empty(0, shared.in_features, device=device))
        y.sum().backward()
        assert y.shape == (0, shared.out_features)
        assert not any(p.grad.any() for p in shared.parameters() if p.requires_grad)


def test_frozen_parameters_and_empty_inputs(ranks, device):
    ranks(2)(frozen_and_empty, device)


def microbatches(device):
    whole, shared = (
        ng.Linear(32, 32, bias=False, fuse_wgrad_accumulation=True, device=device, **options)
        for options in ({}, world(True, parallel_mode="column"))
    )
    shared.load_state_dict({"weight": own(whole.weight)})
    for module, (into, out) in ((whole, (None, None)), (shared, (0, -1))):
        module.weight.main_grad = torch.full_like(module.weight, torch.nan)
        for step in range(2):
            with quantizing("current"):
                y = module(own(noise((16, 32), step, device), into), is_first_microbatch=step == 0)
            y.backward(own(noise((16, 32), 9, device), out))
    assert_near(shared.weight.main_grad, own(whole.weight.main_grad), tolerance_for("current", device), "main_grad")


def test_cached_weights_and_main_grad(ranks, device):
    ranks(2)(microbatches, device)


def stored_weights(device):
    """A shard of whole blocks has the codes of the whole weight."""
    for mode in ("column", "row"):
        with ng.quantized_model_init(recipe=RECIPES["mxfp8"]):
            whole, shared = (ng.Linear(64, 64, device=device, **o) for o in ({}, world(True, parallel_mode=mode)))
        weight, (into, out) = noise((64, 64), 2, device), axes_of(mode, True)
        whole.load_state_dict({"weight": weight, "bias": whole.bias})
        shared.load_state_dict({"weight": own(weight, shared.weight.partition_dim), "bias": shared.bias})
        x = noise((64, 64), 1, device)
        with quantizing("mxfp8"):
            assert_near(shared(own(x, into)), own(whole(x), out), tolerance_for("mxfp8", device), "the output")
        assert isinstance(shared.weight, ng.MXFP8Tensor)


def test_weights_that_are_kept_quantized(ranks, device):
    ranks(2)(stored_weights, device)


def gathered_norm_output(device):
    whole = ng.LayerNormLinear(16, 16, return_layernorm_output=True, device=device)
    options = world(True, parallel_mode="column", return_layernorm_output_gathered=True)
    shared = ng.LayerNormLinear(16, 16, return_layernorm_output=True, device=device, **options)

    def both(module, x):  # As an adapter does, each rank uses all rows for its own columns.
        y, normalized = module(x)
        return y * own(normalized, -1 if module is shared else None)

    compare(whole, shared, noise((8, 3, 16), 1, device), "plain", (0, -1), 1e-4, call=both)


def test_the_gathered_norm_output(ranks, device):
    ranks(2)(gathered_norm_output, device)


def operations(device, name):
    def mlp(first, second):
        fc1, fc2 = ops.Linear(32, 64, device=device, **first), ops.Linear(64, 32, device=device, **second)
        return ops.Sequential(fc1, ops.GELU(), fc2)

    x, tolerance = noise((8, 2, 32), 1, device), tolerance_for(name, device, 2)
    for sequence in (False, True):
        modes = [{"tensor_parallel_mode": mode, "sequence_parallel": sequence} for mode in ("column", "row")]
        compare(mlp({}, {}), mlp(*modes), x, name, (0, 0) if sequence else (None, None), tolerance)


@pytest.mark.parametrize("name", ["plain", "delayed", "current"])
def test_fusible_operations(ranks, device, name):
    ranks(4)(operations, device, name)


def collectives(device):
    size, rank = dist.get_world_size(), dist.get_rank()
    xs, upstream = ([noise((2 * size, 3), seed + r, device) for r in range(size)] for seed in (0, 10))
    cases = {
        ops.AllGather: (torch.cat(xs), lambda: own(sum(g.repeat(size, 1) for g in upstream)), (size, 1)),
        ops.ReduceScatter: (own(sum(xs)), lambda: torch.cat([g[:2] for g in upstream]), (1, 1)),
        ops.AllReduce: (sum(xs), lambda: upstream[rank], (1, 1)),
    }
    for kind, (expected, gradient, repeats) in cases.items():
        x = xs[rank].clone().requires_grad_()
        y = ops.Sequential(ops.ConstantScale(2), kind())(x)
        y.backward(upstream[rank].repeat(repeats)[: len(y)])
        torch.testing.assert_close((y, x.grad, kind()(x)), (2 * expected, 2 * gradient(), expected))
        assert torch.equal(x, xs[rank])


@pytest.mark.parametrize("size", [2, 4])
def test_collectives_as_operations(ranks, device, size):
    ranks(size)(collectives, device)


def traffic_of(layer, x, name):
    with Traffic() as traffic, quantizing(name):
        y = layer(x)
        y.backward(torch.ones_like(y))
        return [*traffic.messages]  # Without delayed scaling's own, at the context's end.


def count_bytes(device, name):
    """The table of docs/tensor-parallelism.md."""
    size, tokens, hidden = dist.get_world_size(), 128 * dist.get_world_size(), 128
    codes = {"plain": 2, "block": 1 + 4 / 128, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}.get(name, 1)
    orientations = 2 if name in ("block", "mxfp8", "nvfp4") else 1
    values, part = 2 * tokens * hidden, codes * tokens * hidden / size
    formulas = {
        ("column", False): values,
        ("row", False): values,
        ("column", True): 2 * part + values,
        ("row", True): values + orientations * part,
    }
    for (mode, sequence), expected in formulas.items():
        features = (hidden, 128 * size) if mode == "column" else (128 * size, hidden)
        layer = ng.Linear(*features, parallel_mode=mode, params_dtype=torch.bfloat16, device=device, **world(sequence))
        rows = tokens // size if (mode, sequence) == ("column", True) else tokens
        messages = traffic_of(layer, noise((rows, layer.in_features), 1, device, torch.bfloat16).requires_grad_(), name)
        assert (
            sum(
                message.bytes for message in messages if message.dtype.is_floating_point or message.dtype == torch.uint8
            )
            == expected
        )
        amaxes = [message for message in messages if message.dtype == torch.int32 and message.bytes <= 8]
        assert name == "delayed" or len(amaxes) == ((2 + sequence) if name in ("current", "nvfp4") else 0)


@pytest.mark.parametrize("name", RECIPES)
def test_the_bytes_of_a_step(ranks, device, name):
    ranks(2)(count_bytes, device, name)


def overlapped_messages(device):
    def sent(mode, name):
        layer = ng.Linear(32, 32, parallel_mode=mode, device=device, **world(True, ub_name=name, **OVERLAP))
        x = noise((64 if mode == "column" else 128, layer.in_features), 1, device).requires_grad_()
        return [message.op for message in traffic_of(layer, x, "plain") if message.dtype != torch.int64]

    assert sent("column", "fc1") == ["broadcast"] * 2 + ["allgather_base"] + ["reduce"] * 2
    ng.distributed.initialize_ub(
        [128, 32], 2, ub_cfgs={"fc2_fprop": {"num_splits": 8, "aggregate": 0}, "fc2_dgrad": {"method": "bulk"}}
    )
    try:
        assert sent("row", "fc2") == ["reduce"] * 8 + ["allgather_base"]
        assert sent("row", "proj") == ["reduce"] * 2 + ["broadcast"] * 2
        options = {
            "tensor_parallel_mode": "row",
            "sequence_parallel": True,
            "userbuffers_options": {"comm_name": "fc2"},
        }
        messages = traffic_of(ops.BasicLinear(32, 32, device=device, **options), noise((128, 16), 1, device), "plain")
        assert [message.op for message in messages if message.dtype != torch.int64] == sent("row", "fc2")
        compare_linear(device, "plain", "row", True, rows=40, ub_name="fc2", **OVERLAP)
    finally:
        ng.distributed.destroy_ub()


def test_overlap_cuts_collectives_as_configured(ranks, device):
    ranks(2)(overlapped_messages, device)


def python_quantizers(device):
    class Coarse(ng.Float8CurrentScalingQuantizer):
        """A subclass runs as Python, and sees all rows."""

    custom = recipe.CustomRecipe(
        qfactory=lambda role: None if "weight" in role else Coarse(torch.float8_e4m3fn, device)
    )
    whole, shared = (ng.Linear(16, 16, device=device, **o) for o in ({}, world(True, parallel_mode="column")))
    shared.load_state_dict({name: own(value) for name, value in whole.state_dict().items()})
    x = noise((8, 16), 1, device)
    with ng.autocast(recipe=custom):
        assert_near(shared(own(x)), own(whole(x), -1), 1e-4, "the output")


def test_a_quantizer_in_python(ranks, device):
    ranks(2)(python_quantizers, device)
