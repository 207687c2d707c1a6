"""`cpp_extensions`: products and a norm without a module, against float64."""

import pytest
import torch
import torch.nn.functional as F
from transformer_engine.pytorch import tensor as formats
from transformer_engine.pytorch.constants import TE_DType
from transformer_engine.pytorch.cpp_extensions import general_gemm, general_grouped_gemm, rmsnorm_fwd
from transformer_engine_torch import DType

M, N, K = 48, 20, 160
E4M3 = DType.kFloat8E4M3


def operands(layout, device, dtype=torch.float32):
    """A and B as `layout` wants them, and their product."""
    left, right = torch.randn(M, K).to(dtype), torch.randn(N, K).to(dtype)
    a = right if layout[0] == "T" else right.T.contiguous()
    b = left if layout[1] == "N" else left.T.contiguous()
    return a.to(device), b.to(device), left.double() @ right.double().T


def assert_near(got, exact, tolerance=1e-5):
    """Relative to a typical sum of K terms."""
    torch.testing.assert_close(got.cpu().double(), exact.cpu(), rtol=tolerance, atol=tolerance * K**0.5)


@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_a_router_s_product_is_summed_and_returned_in_float32(layout, device):
    a, b, exact = operands(layout, device, torch.bfloat16)
    bias = torch.randn(N, device=device)
    out, *others = general_gemm(a, b, torch.float32, layout=layout, bias=bias, gelu=None, workspace=torch.empty(1))

    assert_near(out, exact + bias.cpu().double())
    assert (out.dtype, others) == (torch.float32, [None] * 3)


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, None), (1.0, 0.25), (-0.5, 2.0)])
def test_it_accumulates_a_weight_gradient_and_sums_the_bias_s(alpha, beta, device):
    a, b, exact = operands("NT", device)
    before = torch.randn(M, N)
    out, bias = before.to(device, copy=True), torch.empty(M, device=device)
    got, sums, _, _ = general_gemm(a, b, None, None, False, None, alpha, beta, True, "NT", out, bias, grad=True)

    assert got is out
    assert_near(out, alpha * exact + (beta or 1) * before.double())
    assert_near(sums, b.double().sum(0))


def test_gelu_rides_on_the_product_and_on_its_gradient(device):
    a, b, exact = operands("TN", device)
    bias = torch.randn(N, device=device)
    out, _, gelu_in, _ = general_gemm(a, b.view(4, -1, K), gelu=True, alpha=0.1, bias=bias)
    gradient, *_ = general_gemm(a, b.view(4, -1, K), gelu=True, gelu_in=gelu_in, grad=True)

    x = (0.1 * exact + bias.cpu().double()).view(4, -1, N).requires_grad_()
    y = F.gelu(x, approximate="tanh")
    assert_near(gelu_in, x.detach())
    assert_near(out, y.detach(), 1e-3)
    assert_near(gradient, torch.autograd.grad(y, x, exact.view_as(y))[0], 1e-3)


@pytest.mark.parametrize(
    ("quantizer", "layout"),
    [
        (formats.Float8CurrentScalingQuantizer(E4M3, "cpu"), "TN"),
        (formats.Float8CurrentScalingQuantizer(E4M3, "cpu", columnwise=False), "NT"),
        (formats.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True, block_scaling_dim=1), "NN"),
        (formats.MXFP8Quantizer(E4M3), "NT"),
        (formats.NVFP4Quantizer(DType.kFloat4E2M1), "TN"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_quantized_operands_are_read_in_the_orientation_of_the_sum(quantizer, layout, device):
    a, b = map(quantizer, operands(layout, device)[:2])
    right = a.dequantize() if layout[0] == "T" else a.dequantize_columnwise().T
    left = b.dequantize() if layout[1] == "N" else b.dequantize_columnwise().T
    out, *_ = general_gemm(a, b, torch.float32, layout=layout, use_split_accumulator=True)

    assert_near(out, left.double() @ right.double().T, 2e-3)  # FP8 tensor cores keep 14 bits of a partial sum.


def test_the_result_can_be_quantized(device):
    a, b, exact = operands("TN", device)
    out, *_ = general_gemm(a, b, quantization_params=formats.Float8CurrentScalingQuantizer(E4M3, device))

    assert isinstance(out, formats.Float8Tensor)
    torch.testing.assert_close(out.dequantize().cpu().double(), exact, rtol=2**-4, atol=1e-3)


@pytest.mark.parametrize("quantizers", [(), ([None] * 3,)])
def test_groups_share_one_output_and_one_of_them_is_empty(quantizers, device):
    counts = [5, 0, 11]
    weights, biases = torch.randn(3, N, K, device=device), torch.randn(3, N, device=device)
    inputs, out = torch.randn(16, K, device=device).split(counts), torch.empty(16, N, device=device)
    options = {"m_splits": counts, "bias": list(biases), "use_bias": True, "single_output": True}
    options["D_dtype"] = DType.kFloat32
    general_grouped_gemm(list(weights), inputs, [out], *quantizers, torch.float32, **options)

    exact = [F.linear(*(each.double() for each in row)) for row in zip(inputs, weights, biases, strict=True)]
    assert_near(out, torch.cat(exact))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "NN"}, r"B has shape \[48, 160\] and A \[20, 160\].*change the layout"),
        ({"layout": "TT"}, "layout is 'TT'"),
        ({"beta": 0.5}, "beta is 0.5, but accumulate is False"),
        ({"accumulate": True}, "accumulate is True, but out is None"),
        ({"out": torch.empty(N, M)}, r"out has shape \[20, 48\]. Pass a tensor of shape \[48, 20\]"),
        ({"gelu": True, "grad": True}, "gelu_in is None"),
        ({"bulk_overlap": True}, "ub is None, but .* Pass what get_ub returns"),
        ({"A": torch.empty(N, K).half()}, "B is torch.float32, and A is torch.float16"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=f"general_gemm: .*{message}"):
        general_gemm(**{"A": torch.empty(N, K), "B": torch.empty(M, K)} | options)


def test_rmsnorm_fwd(device):
    x, weight = torch.randn(M, K, device=device), torch.randn(K, device=device)
    out, _, _ = rmsnorm_fwd(x, weight, 0.1, None, None, TE_DType[x.dtype], 16, True)

    assert_near(out, F.rms_norm(x.double(), (K,), 1 + weight.double(), 0.1))


def test_rmsnorm_fwd_fills_the_tensor_that_it_is_given(device):
    x, weight = torch.randn(M, K, device=device), torch.randn(K, device=device)
    exact = F.rms_norm(x.double(), (K,), weight.double(), 0.1)

    def norm(ln_out, quantizer=None):
        return rmsnorm_fwd(x, weight, 0.1, ln_out, quantizer, TE_DType[x.dtype], 0, False)[0]

    plain = torch.empty_like(x)
    assert norm(plain) is plain
    assert_near(plain, exact)
    quantizer = formats.Float8CurrentScalingQuantizer(E4M3, device)
    codes = quantizer.make_empty(x.shape, device=device)
    assert norm(codes, quantizer) is codes
    # Half a step of E4M3, or of its subnormals once the largest value is 448.
    assert ((codes.dequantize() - exact).abs() <= exact.abs() / 16 + exact.abs().max() / 448 * 2**-10).all()
    with pytest.raises(ValueError, match=rf"rmsnorm_fwd: ln_out is torch.float32 of shape \[{K}\]"):
        norm(plain[0])
    with pytest.raises(TypeError, match="rmsnorm_fwd: ln_out is a Tensor, but quantizer is"):
        norm(plain, quantizer)
