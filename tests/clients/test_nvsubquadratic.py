"""nvSubquadratic's `subq_ops` back ends against its PyTorch ones."""

import pytest
import torch
from nvsubquadratic.lazy_config import LazyConfig
from nvsubquadratic.modules.causal_conv1d import CausalConv1D
from nvsubquadratic.modules.ckconv_nd import CKConvND
from nvsubquadratic.modules.kernels_nd import SIRENKernelND
from nvsubquadratic.modules.subq_ops_causal_conv1d import SubqOpsCausalConv1d
from nvsubquadratic.ops import fftconv, fftconv_custom, fftconv_lowering

from support.served_convs import assert_near, check

CHANNELS = 6


def compare(ours, theirs, x, passes, op):
    ours.load_state_dict(theirs.state_dict())
    upstream = torch.randn_like(x)

    def differentiate(module):
        leaves = {"x": x.requires_grad_()} | dict(module.to(x.device).named_parameters())
        y = module(x)
        return {"y": y} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), upstream), strict=True))

    expected = differentiate(theirs)
    assert not passes
    actual = differentiate(ours)
    assert len(passes.forward(op)) == passes.backward(op) == 1
    for name, value in actual.items():
        assert_near(value, expected[name], 1e-4, name)


def continuous_kernel_conv(backend, sizes, grid):
    kernel = LazyConfig(SIRENKernelND)(
        out_dim=CHANNELS,
        data_dim=len(sizes),
        mlp_hidden_dim=16,
        num_layers=2,
        embedding_dim=16,
        omega_0=10.0,
        L_cache=max(sizes),
        use_bias=True,
    )
    mask = LazyConfig(torch.nn.Identity)()
    return CKConvND(len(sizes), CHANNELS, kernel, mask, grid, "zero", is_causal=len(sizes) == 1, fft_backend=backend)


@pytest.mark.parametrize(
    ("sizes", "grid", "op"),
    [((100,), "double", "fft_causal_conv1d"), ((14, 14), "double", "fft_conv2d"), ((12, 9), "single", "fft_conv2d")],
)
def test_ckconv(device, passes, sizes, grid, op):
    modules = [continuous_kernel_conv(backend, sizes, grid) for backend in ("subq_ops", "torch_fft")]
    compare(*modules, torch.randn(2, *sizes, CHANNELS, device=device), passes, op)


@pytest.mark.gpu  # The client refuses any other device for this back end.
@pytest.mark.parametrize(("sizes", "grid"), [((14, 14), "double"), ((12, 9), "single")])
def test_fused_ckconv(passes, sizes, grid):
    modules = [continuous_kernel_conv(backend, sizes, grid) for backend in ("subq_ops_fused", "torch_fft")]
    compare(*modules, torch.randn(2, *sizes, CHANNELS).cuda(), passes, "fft_conv2d")


@pytest.mark.parametrize("ours", ["fftconv2d_bhl", pytest.param("fused_fftconv2d_bhl", marks=pytest.mark.gpu)])
def test_even_filters_for_each_sample(passes, ours):
    x, kernel = torch.randn(2, 3, 8, 7), torch.randn(2, 3, 6, 12)
    check(getattr(fftconv_custom, ours), fftconv.fftconv2d_fp32_bhl, "cuda" if "fused" in ours else "cpu", x, kernel)
    assert len(passes.forward("fft_conv2d")) == passes.backward("fft_conv2d") == 1


@pytest.mark.gpu
def test_its_compiler_pass_puts_our_kernel_in_a_graph(passes):
    """The pass runs after Dynamo, which therefore never sees our function."""

    def backend(module, inputs):  # What Inductor does with it, less a minute of generating code.
        fftconv_lowering.FusedFFTConv2dLowering()(module.graph)
        module.recompile()
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    compiled = torch.compile(fftconv.fftconv2d_fp32_bhl, backend=backend, fullgraph=True)
    check(compiled, fftconv.fftconv2d_fp32_bhl, "cuda", torch.randn(2, 3, 8, 8), torch.randn(1, 3, 5, 5))
    assert passes.backward("fft_conv2d") == 1


def test_short_convolution(device, passes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its convolutions round to TF32.
    modules = [kind(CHANNELS, CHANNELS, 7, groups=CHANNELS, bias=True) for kind in (SubqOpsCausalConv1d, CausalConv1D)]
    compare(*modules, torch.randn(2, CHANNELS, 50, device=device), passes, "causal_conv1d")
