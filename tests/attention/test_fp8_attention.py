"""The FP8 attention op, against float64 on the same codes."""

import math
import random
import re

import pytest
import torch

from support import attention, c_api
from support import fp8_attention as fp8
from support.attention import CAUSAL, TILED, Extents, Problem, Shape, int32
from support.bounds import assert_same_bits, assert_within
from support.c_api import Api, ApiError, Fp8Heads, Quantizer
from support.fp8_attention import CURRENT, DELAYED, E4M3, E5M2, NATIVE, Codes
from support.layouts import LAYOUTS, blank, laid_out, state

BF16 = torch.bfloat16
PACKED = Extents.packed([130, 0, 1, 64, 200], gap=3)


def full(batch=2, queries=150, keys=150, heads=4, groups=2):
    return Shape(batch, queries, keys, heads, groups, 128, 128)


def check(problem, device, backend=attention.FASTEST, layout="dense"):
    native = fp8.backend_of(problem, device, backend=backend) == NATIVE
    results = fp8.run(problem, device, backend, layout)
    return results, fp8.assert_right(fp8.with_rounded_inputs(problem), results, native)


# Hopper's FP8 kernels serve all of these.
NATIVE_CASES = {
    "causal": (full(queries=321, keys=321), {"window": CAUSAL}),
    "cross": (full(queries=70, keys=257, heads=3, groups=3), {"scale": 0.3}),
    "bottom right": (full(queries=129, keys=200, heads=5, groups=1), {"window": CAUSAL, "bottom_right": True}),
    "blind queries": (full(queries=260, keys=40), {"window": CAUSAL, "bottom_right": True}),
    "window": (full(1, 400, 400), {"window": (70, 3)}),
    "one key each": (full(1), {"window": (0, 0)}),
    "lengths": (full(3), {"query_extents": Extents(int32([150, 0, 65])), "key_extents": Extents(int32([128, 9, 0]))}),
    "packed": (full(1, 412, 412), {"window": CAUSAL, "query_extents": PACKED, "key_extents": PACKED}),
    "off by one": (full(1), {"window": CAUSAL, "has_sink": True, "wants_max_logit": True}),
    "narrow heads": (Shape(2, 200, 200, 4, 2, 64, 48), {"window": CAUSAL}),
    "unequal heads": (Shape(1, 100, 140, 2, 2, 96, 16), {}),
}


@pytest.mark.parametrize("case", NATIVE_CASES)
def test_options_of_the_fp8_kernels(case, device):
    shape, options = NATIVE_CASES[case]
    problem = Problem.random(shape, BF16, **options).with_nan_in_padding()
    if fp8.has_fp8_kernels(device):
        assert fp8.backend_of(problem, device) == fp8.backend_of(problem, device, backward=True) == NATIVE
    check(problem, device)


def random_extents(choose, packed, sequences):
    """With the batch size and the length of their tensor."""
    lengths = [choose.choice([0, 1, 63, 64, 65, 127, 128, 129, 200, 270]) for _ in range(sequences)]
    if packed:
        gap = choose.choice([0, 5, 130])
        return Extents.packed(lengths, gap), 1, sum(lengths) + sequences * gap + 70
    return choose.choice([Extents(), Extents(int32(lengths))]), sequences, max(*lengths, 17)


@pytest.mark.parametrize("seed", range(16))
def test_a_sweep_over_the_options_of_the_fp8_kernels(seed, device):
    choose = random.Random(seed)
    sequences, groups, group = choose.randint(1, 4), choose.randint(1, 2), choose.randint(1, 4)
    of_queries, query_batch, queries = random_extents(choose, seed & 1, sequences)
    of_keys, key_batch, keys = random_extents(choose, seed & 2, sequences)
    sizes = [choose.choice([80, 112, 128]) for _ in "kv"]
    other = Problem.random(Shape(key_batch, 1, keys, groups, groups, *sizes), BF16)
    problem = Problem.random(Shape(query_batch, queries, 1, groups * group, groups, *sizes), BF16).but(
        key=other.key,
        value=other.value,
        query_extents=of_queries,
        key_extents=of_keys,
        window=(choose.choice([-1, -1, 0, 64, 150]), choose.choice([-1, 0, 0, 17])),
        bottom_right=choose.random() < 0.5,
        has_sink=choose.random() < 0.3,
    )
    assert (fp8.backend_of(problem, device, backward=True) == NATIVE) == fp8.has_fp8_kernels(device)
    check(problem.with_nan_in_padding(), device)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_no_result_depends_on_which_block_takes_a_job():
    """With many copies of a sequence, each block takes several jobs."""
    one = Problem.random(full(1, 700, 700), BF16, window=CAUSAL, deterministic=True)
    many = one.but(**{name: getattr(one, name).expand(60, -1, -1, -1) for name in fp8.INPUTS})
    backend = attention.FASTEST if fp8.has_fp8_kernels("cuda") else TILED
    for (name, actual), (_, alone) in zip(*(fp8.run(p, "cuda", backend).items() for p in (many, one)), strict=True):
        assert_same_bits(actual, alone.expand_as(actual), name)


def holes(batch, length):
    return Extents(padding=torch.rand(batch, length) < 0.3)


WIDENED_CASES = {
    "there is a bias": lambda p: p.but(bias=torch.randn(1, 4, 65, 65).to(BF16)),
    "the mask is arbitrary": lambda p: p.but(hidden=torch.rand(2, 1, 65, 65) < 0.5),
    "the padding is a mask": lambda p: p.but(
        query_extents=holes(2, 65), key_extents=holes(2, 65)
    ).with_nan_in_padding(),
    "the cache is paged": lambda p: p.but(key_extents=Extents(int32([65, 20]))).with_nan_in_padding().paged(16),
    "the scale is not positive": lambda p: p.but(scale=-0.2),
    "the sinks have a gradient": lambda p: p.but(has_sink=True, sink_logits=torch.randn(4)),
    "a head size is not a multiple of 16": lambda p: Problem.random(Shape(key_size=7, value_size=24), BF16),
    "a head size is over 128": lambda p: Problem.random(Shape(key_size=192), BF16),
    "the sequences are short": lambda p: Problem.random(Shape(queries=3), BF16),
}


@pytest.mark.parametrize("reason", WIDENED_CASES)
def test_other_options_run_on_widened_codes_and_say_why(reason, device):
    problem = WIDENED_CASES[reason](Problem.random(Shape(), BF16))
    text = fp8.backend_of(problem, device, backward=problem.grad_out is not None)
    assert f"on widened codes: {reason if fp8.has_fp8_kernels(device) else 'the FP8 kernels need a Hopper'}" in text
    check(problem, device)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_widening_is_exact(dtype, device):
    problem = Problem.random(Shape(), dtype, window=CAUSAL, dropout=0.25, alibi=True)
    ordinary = attention.run(fp8.with_rounded_inputs(problem), device, TILED)
    attention.assert_equal(fp8.run(problem, device, TILED), ordinary)


@pytest.mark.parametrize(("dtype", "grad_format"), [(BF16, E5M2), (torch.float16, E4M3), (torch.float32, E5M2)])
def test_the_kernels_error_is_that_of_independent_roundings(dtype, grad_format, device):
    """Rounding to p significant bits has a relative error of at most 2^-p / sqrt(3) in the mean square."""
    problem = Problem.random(full(1, 256, 256), dtype, window=CAUSAL)
    results = fp8.run(problem, device, codes=fp8.blank_codes(problem, grad_format))
    exact = fp8.assert_right(fp8.with_rounded_inputs(problem, grad_format), results, fp8.has_fp8_kernels(device))
    errors = fp8.relative_errors(results, exact)
    assert max(errors["out"], errors["value"]) < 2**-4 / math.sqrt(3)
    assert max(errors["query"], errors["key"]) < 2**-3 / math.sqrt(3)


@pytest.mark.unsanitized
@pytest.mark.parametrize("shape", [full(1, 64, 9000, 1, 1), full(1, 4500, 64, 2, 1)], ids=str)
def test_long_sums_lose_nothing(shape, device):
    """Tensor cores would truncate the later terms, most of all where they have a mean."""
    problem = Problem.random(shape, BF16)
    problem = problem.but(value=problem.value + 0.5)
    results = fp8.run(problem, device)
    exact, _ = attention.exact_and_bounds(fp8.with_rounded_inputs(problem), results)
    for name, error in fp8.relative_errors(results, exact).items():
        actual, wanted = getattr(results, name).double(), getattr(exact, name)
        assert error < 2**-3 / math.sqrt(3), name
        assert (actual * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.005 if name == "out" else 0.02)


@pytest.mark.parametrize("power", [-40, 30])
def test_no_result_depends_on_the_size_of_values_or_gradients(power, device):
    problem = Problem.random(full(1), BF16, window=CAUSAL, deterministic=True)
    usual = fp8.run(problem, device)
    factor = 2.0**power
    scaled = fp8.run(problem.but(value=problem.value * 2**-12, grad_out=problem.grad_out * factor), device)
    for name, by in (("out", 2**-12), ("query", factor * 2**-12), ("key", factor * 2**-12), ("value", factor)):
        assert_same_bits(getattr(scaled, name), getattr(usual, name) * by, name)


def test_an_outlier_among_the_gradients_does_not_drown_the_others(device):
    problem = Problem.random(full(1), BF16)
    problem.grad_out[0, 0] *= 2**14
    results, exact = check(problem, device)
    assert (results.query[0, 1:] - exact.query[0, 1:]).norm() < 2**-3 / math.sqrt(3) * exact.query[0, 1:].norm()


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_strides(layout, device):
    problem = Problem.random(full(2, 40, 33), BF16, deterministic=True)
    strided = problem.but(**{name: laid_out(getattr(problem, name), layout) for name in fp8.INPUTS})
    results, _ = check(strided, device, layout=layout)
    if device == "cpu" or fp8.has_fp8_kernels(device):  # Other GPUs choose their tiles by the layout.
        attention.assert_equal(results, fp8.run(problem, device))


@pytest.mark.parametrize("shape", [Shape(batch=0), Shape(queries=0), Shape(keys=0)], ids=str)
def test_empty_tensors(shape, device):
    results = fp8.run(Problem.random(shape, BF16), device)
    assert all((getattr(results, name) == 0).all() for name in ("out", "query", "key", "value"))


def test_nan_reaches_the_results_that_depend_on_it(device):
    problem = Problem.random(full(), BF16)
    problem.query[0, 3, 1, 5] = math.nan
    results = fp8.run(problem, device)
    assert results.out.isnan().any(-1).nonzero().tolist() == [[0, 3, 1]]
    assert results.key[0, :, 0].isnan().all()
    assert not results.key[1].isnan().any()


def test_current_scaling_measures_only_real_rows(device):
    lengths = Extents(int32([65, 30]))
    problem = Problem.random(Shape(), BF16, query_extents=lengths, key_extents=lengths, grad_out=None)
    tensors = problem.query, problem.key, problem.value
    for tensor, size in zip(tensors, (1e-3, 1, 50), strict=True):
        tensor *= size
        tensor[1, 30:] = 1e30
    codes, amaxes = [Codes.blank(tensor.shape) for tensor in tensors], [blank([1]) for _ in tensors]
    inputs = [each.written_from(x, amax=amax) for each, x, amax in zip(codes, tensors, amaxes, strict=True)]
    out = Fp8Heads(values=blank(problem.query.shape, BF16))
    Api(device).fp8_attention(*inputs, attention.c_options(problem), out, None, None)
    for tensor, each, amax in zip(tensors, codes, amaxes, strict=True):
        tensor[1, 30:] = 0
        scale = fp8.scale_of(tensor, E4M3)
        assert (amax.item(), each.scale_inv.item()) == (tensor.abs().max().item(), 1 / scale)
        assert_same_bits(each.codes, fp8.encode(tensor, scale, E4M3))


def test_delayed_scaling_rounds_its_scales_down_and_raises_amax(device):
    problem = Problem.random(full(1), BF16, window=CAUSAL)
    codes, results = fp8.blank_codes(problem), attention.blank_results(problem)
    given = {"query": (3.0, 2.0), "key": (255.0, 128.0), "value": (0.5, 0.5), "grad_out": (1000.0, 512.0)}
    amaxes = {name: state([100.0 if name == "value" else 0.0]) for name in given}
    quantizers = {n: {"scaling": DELAYED, "scale": torch.tensor([given[n][0]]), "amax": amaxes[n]} for n in given}
    inputs = [codes[name].written_from(getattr(problem, name), **quantizers[name]) for name in fp8.INPUTS[:3]]
    outputs = Fp8Heads(values=results.out), results.log_sum_exp, None
    Api(device).fp8_attention(*inputs, attention.c_options(problem), *outputs)
    fp8.backward(problem, codes, Fp8Heads(values=results.out.detach()), results, device, **quantizers["grad_out"])

    for name, (_, scale) in given.items():
        values = getattr(problem, name)
        assert_same_bits(codes[name].codes, fp8.encode(values, scale, codes[name].codes.dtype), name)
        assert amaxes[name].item() == (100 if name == "value" else values.abs().max().item())
    stood_for = problem.but(**{name: each.values().to(BF16) for name, each in codes.items()})
    fp8.assert_right(stood_for, results, fp8.has_fp8_kernels(device))


@pytest.mark.parametrize("scaling", [DELAYED, CURRENT])
def test_out_as_codes_alone_serves_backward(scaling, device):
    lengths = Extents(int32([150, 70]))
    problem = Problem.random(full(), BF16, window=CAUSAL, query_extents=lengths, key_extents=lengths)
    codes, results = fp8.blank_codes(problem), attention.blank_results(problem)
    out, amax = Codes.blank(results.out.shape), state([0.0])
    scale = {"scale": torch.tensor([100.0])} if scaling == DELAYED else {}
    inputs = [codes[name].written_from(getattr(problem, name)) for name in fp8.INPUTS[:3]]
    outputs = out.written_from(None, scaling=scaling, amax=amax, **scale), results.log_sum_exp, None
    Api(device).fp8_attention(*inputs, attention.c_options(problem), *outputs)
    fp8.backward(problem, codes, out.read(), results, device)

    results.out = out.values().to(BF16)
    exact, bounds = fp8.exact_and_bounds(fp8.with_rounded_inputs(problem), results, fp8.has_fp8_kernels(device))
    assert out.scale_inv.item() == pytest.approx(0.01 if scaling == DELAYED else amax.item() / 448)
    assert amax.item() == pytest.approx(exact.out.abs().max().item(), abs=bounds.out.max().item())
    quantization = 2**-4 * (exact.out.abs() + bounds.out) + 2**-10 * out.scale_inv * (bounds.out > 0)
    assert_within(out.values(), exact.out, bounds.out + quantization, "out")
    for name in fp8.INPUTS[:3]:
        # The tensor cores read the codes, and the bounds' float64 has seen them rounded to BF16.
        assert_within(getattr(results, name), getattr(exact, name), 1.25 * getattr(bounds, name), name)


@pytest.mark.parametrize("format", [E4M3, E5M2])
def test_codes_with_any_scale(format, device):
    problem = Problem.random(full(1), torch.float32, grad_out=None)
    codes = {
        name: Codes(fp8.encode(getattr(problem, name), scale, format), torch.tensor([1 / scale]))
        for name, scale in (("query", 77.0), ("key", 3.0), ("value", 90.0))
    }
    results = attention.blank_results(problem)
    Api(device).fp8_attention(*(each.read() for each in codes.values()), None, Fp8Heads(values=results.out), None, None)
    stood_for = problem.but(**{name: each.values().float() for name, each in codes.items()})
    fp8.assert_right(stood_for, results, fp8.has_fp8_kernels(device) and format == E4M3)


@pytest.mark.gpu
def test_lesser_gpus_widen(lesser_gpu):
    problem = Problem.random(Shape(), BF16, window=CAUSAL)
    assert fp8.backend_of(problem, "cuda").endswith("on widened codes: the FP8 kernels need a Hopper GPU")
    check(problem, "cuda")


SMALL = 1, 3, 2, 16
BAD_QUERIES = [
    ({"codes": None}, "query.codes is missing"),
    ({"codes": blank(SMALL, BF16)}, "query.codes has dtype bfloat16"),
    ({"codes": blank([1, 4, 2, 16], E4M3)}, "query.codes has shape [1, 4, 2, 16]"),
    ({"scale_inv": None}, "query.scale_inv is missing"),
    ({"scale_inv": blank([2])}, "query.scale_inv has shape [2]"),
    ({"values": torch.zeros(SMALL, dtype=torch.float64)}, "query.values has dtype float64"),
    ({"quantizer": None}, "query.codes is to be written, and query.quantizer is missing"),
    ({"quantizer": Quantizer(scaling=4)}, "query.quantizer scales by blocks"),
    ({"quantizer": Quantizer(scaling=DELAYED)}, "query.quantizer.scale is NULL"),
    ({"values": None}, "query.quantizer is given, but this call writes no query.codes"),
    ({"values": torch.zeros(1, 3, 3, 16), "codes": blank([1, 3, 3, 16], E4M3)}, "query has 3 heads and key has 2"),
]
BAD_OUTS = [
    ({}, "out has neither values nor codes"),
    ({"values": blank([1, 3, 2, 8])}, "out has shape [1, 3, 2, 8]"),
    ({"codes": blank(SMALL, E4M3), "scale_inv": blank([1])}, "out.quantizer is missing"),
    ({"values": blank(SMALL), "scale_inv": blank([1])}, "out.scale_inv is given without out.codes"),
]


@pytest.mark.parametrize(
    ("query", "out", "message"),
    [(query, {"values": blank(SMALL)}, text) for query, text in BAD_QUERIES] + [({}, *case) for case in BAD_OUTS],
)
def test_bad_arguments_are_named_and_nothing_is_written(query, out, message, device):
    inputs = [Codes.blank(SMALL).written_from(torch.zeros(SMALL)) for _ in range(3)]
    inputs[0].members.update(query)
    with pytest.raises(ApiError, match=f"^ng_fp8_attention: .*{re.escape(message)}"):
        c_api.Api(device).fp8_attention(*inputs, None, Fp8Heads(**out), None, None)
