"""Cross entropy against PyTorch's in float64, on the same rounded logits."""

import math
import os

import pytest
import torch

from narrowgauge.torch import parallel_cross_entropy
from support.cross_entropy import Reference

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def problem(shape, dtype=torch.float32, device="cpu", spread=3.0):
    logits = (spread * torch.randn(shape)).to(dtype)
    return logits.to(device), torch.randint(shape[-1], shape[:-1]).to(device)


def run(logits, target, grad_loss=None, **options):
    logits = logits.detach().requires_grad_()
    loss = parallel_cross_entropy(logits, target, **options)
    (grad,) = torch.autograd.grad(loss, logits, torch.ones_like(loss) if grad_loss is None else grad_loss)
    return loss.detach(), grad


def assert_within(name, actual, exact, bound):
    assert actual.shape == exact.shape
    actual, exact = actual.cpu().double(), exact.cpu().double()
    used = torch.where(actual == exact, 0, (actual - exact).abs() / bound).max().item()
    assert used <= 1, f"the {name}'s error is {used:.2f}x the rounding bound"


def check(logits, target, grad_loss=None, **options):
    if grad_loss is None:
        grad_loss = torch.randn(() if options.get("reduce_loss") else target.shape).to(logits.device)
    before = logits.clone()
    loss, grad = run(logits, target, grad_loss, **options)
    exact = Reference(logits, target, grad_loss, **options)
    assert (loss.dtype, grad.dtype) == (torch.float32, logits.dtype)
    assert_within("loss", loss, exact.loss, exact.loss_bound)
    assert_within("gradient", grad, exact.grad, exact.grad_bound)
    assert torch.equal(logits, before)


# Rows shorter than a vector, and each size of CUDA team with whole and with ragged rows.
@pytest.mark.parametrize("classes", [1, 2, 7, 255, 256, 1024, 1031, 8192, 50257])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_float64(classes, dtype, device):
    logits, target = problem((3, 11, classes), dtype, device)
    target[0, :3] = torch.tensor([0, classes - 1, -100])
    check(logits, target)
    check(logits, target, label_smoothing=0.1, reduce_loss=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_column_can_be_the_target_at_every_alignment(dtype, device):
    logits, _ = problem((37, 8, 37), dtype, device)
    check(logits, torch.arange(37, device=device)[:, None].expand(37, 8))


@pytest.mark.parametrize("smoothing", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("reduce_loss", [False, True])
@pytest.mark.parametrize("ignore_idx", [-100, 3, 2**40])
def test_options(smoothing, reduce_loss, ignore_idx, device):
    logits, target = problem((2500, 10), device=device)
    target[::7] = ignore_idx
    check(logits, target, label_smoothing=smoothing, reduce_loss=reduce_loss, ignore_idx=ignore_idx)


@pytest.mark.parametrize("shape", [(9,), (1, 9), (2, 1, 3, 2, 9)])
def test_any_rank_and_int32_targets(shape, device):
    logits, target = problem(shape, device=device)
    check(logits, target.int())


@pytest.mark.parametrize(("offset", "spread"), [(1e4, 3.0), (-1e4, 3.0), (0.0, 1e3), (0.0, 1e30), (0.0, 0.0)])
def test_logits_of_any_size(offset, spread, device):
    logits, target = problem((5, 3000), device=device, spread=spread)
    check(logits + offset, target, label_smoothing=0.1)


def test_a_maximum_that_rises_along_the_row(device):
    check(torch.linspace(-20, 20, 9001, device=device).repeat(2, 1), torch.tensor([0, 9000], device=device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [100, 9001])
def test_masked_classes_have_no_part(dtype, classes, device):
    logits, _ = problem((4, classes), dtype, device)
    target = torch.full((4,), classes - 2, device=device)
    logits[:, : classes - 5] = -math.inf
    check(logits, target)
    loss, grad = run(logits, target)
    assert not grad[:, : classes - 5].any()

    logits[:, : classes - 5] = torch.finfo(dtype).min
    assert torch.equal(run(logits, target)[0], loss)
    check(logits, target, label_smoothing=0.1)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_infinite_and_nan_logits_act_as_in_pytorch(smoothing, device):
    logits, _ = problem((6, 40))
    target = torch.zeros(6, dtype=torch.long)
    logits[0, 0] = logits[1, 9] = logits[2] = -math.inf
    logits[3, 9] = math.inf
    logits[4, 9] = math.nan
    loss, grad = run(logits.to(device), target.to(device), label_smoothing=smoothing)

    exact = Reference(logits, target, torch.ones(6), label_smoothing=smoothing)
    torch.testing.assert_close(loss.cpu(), exact.loss.float(), equal_nan=True)
    torch.testing.assert_close(grad[[0, 1, 5]].cpu(), exact.grad[[0, 1, 5]].float())
    assert grad[2:5].isnan().any(-1).all()


@pytest.mark.parametrize("reduce_loss", [False, True])
def test_ignored_rows_give_zeros_whatever_they_hold(reduce_loss, device):
    logits = torch.full((3, 1001), math.nan, device=device)
    loss, grad = run(logits, torch.full((3,), -100, device=device), reduce_loss=reduce_loss)
    assert not loss.any()
    assert not grad.any()


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (0, 0)])
def test_no_rows(shape, device):
    logits = torch.empty(shape, device=device)
    target = torch.empty(shape[:-1], dtype=torch.long, device=device)
    loss, grad = run(logits, target)
    assert (loss.shape, grad.shape) == (shape[:-1], shape)
    assert run(logits, target, reduce_loss=True)[0].item() == 0


LAYOUTS = {
    "transposed rows": lambda x: x.transpose(0, 1),
    "transposed classes": lambda x: x.transpose(1, 2),
    "padded vocabulary": lambda x: x[..., :1091],
    "misaligned": lambda x: x[..., 1:],
    "every other class": lambda x: x[..., ::2],
    "broadcast": lambda x: x[:1, :1].expand(4, 6, -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_logits(layout, dtype, device):
    logits = LAYOUTS[layout](problem((4, 6, 1104), dtype, device)[0])
    check(logits, torch.randint(logits.shape[-1], logits.shape[:-1]).to(device), label_smoothing=0.1)


@pytest.mark.parametrize(
    "layout",
    [lambda x: x[:4, :4].T, lambda x: x[::2, ::2], lambda x: x[0, 0].expand(4, 4), lambda x: x[1:5, 1:5]],
    ids=["transposed", "every other", "broadcast", "sliced"],
)
def test_strided_targets_and_gradients(layout, device):
    logits, _ = problem((4, 4, 33), device=device)
    check(logits, layout(torch.randint(33, (8, 8)).to(device)), layout(torch.randn(8, 8).to(device)))


def test_transposed_logits_give_the_contiguous_result(device):
    """Reported against Transformer Engine. The second sequence is what CUDA's generator draws from seed 42."""
    drawn = [
        [0.52796, -1.27535, -1.66213, -0.30331, -0.09257, 0.19924, -1.12043, 1.85766],
        [-0.32604, -1.15996, 2.35513, -0.69245, 0.18374, -1.18351, -1.80287, -1.58076],
        [0.94254, 0.07833, 0.08466, -0.14083, 0.33156, -0.58898, -1.07229, 0.0954],
        [-0.34977, -0.64427, 0.44678, -0.53711, 1.24232, -0.8146, 0.25015, -0.42726],
    ]
    logits = torch.stack([torch.randn(4, 8), torch.tensor(drawn)], dim=1).to(device).transpose(0, 1)
    target = torch.tensor([[7, 1, 4, 4], [2, 1, 2, 0]], device=device)
    assert logits.stride() == (8, 16, 1)
    reported = [4.1277, 3.7957, 2.1120, 2.5712]
    assert parallel_cross_entropy(logits, target)[1].tolist() == pytest.approx(reported, abs=1e-4)
    check(logits, target)
    torch.testing.assert_close(run(logits, target), run(logits.contiguous(), target), rtol=0, atol=0)


def test_results_repeat(device):
    logits, target = problem((1500, 1031), torch.bfloat16, device)
    logits.requires_grad_()
    loss = parallel_cross_entropy(logits, target, 0.1, True)
    grad = torch.autograd.grad(loss, logits, retain_graph=True)[0]
    assert torch.equal(torch.autograd.grad(loss, logits)[0], grad)
    again = run(logits, target, label_smoothing=0.1, reduce_loss=True)
    torch.testing.assert_close(again, (loss.detach(), grad), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x.double(), y), "inp.*float64"),
        (lambda x, y: (x.int(), y), "dtype int32.*float32"),
        (lambda x, y: (x[0, 0, 0], y), r"shape \[\]"),
        (lambda x, y: (x[..., :0], y), r"\[2, 3, 0\].*classes"),
        (lambda x, y: (x, y.float()), "target has dtype float32.*int64"),
        (lambda x, y: (x, y.T), r"target has shape \[3, 2\].*\[2, 3\]"),
        (lambda x, y: (x, y, 1.5), "label_smoothing is 1.5"),
        (lambda x, y: (x, y, math.nan), "label_smoothing is nan"),
    ],
)
def test_bad_arguments_are_named(change, message, device):
    with pytest.raises((TypeError, ValueError), match=f"parallel_cross_entropy.*{message}"):
        parallel_cross_entropy(*change(*problem((2, 3, 8), device=device)))


def test_what_is_no_process_group_is_refused():
    with pytest.raises(TypeError, match="dist_process_group is of type object"):
        parallel_cross_entropy(*problem((2, 8)), dist_process_group=object())


BAD_TARGETS = [-1, 8, 2**32, -(2**62)]


@pytest.mark.parametrize("bad", BAD_TARGETS)
def test_a_target_that_is_no_class_is_named_on_the_cpu(bad):
    logits, target = problem((2, 3, 8))
    target[1, 1] = bad
    with pytest.raises(ValueError, match=f"element 4 of the target is {bad}. .*0 to 7, or -100"):
        parallel_cross_entropy(logits, target)


@pytest.mark.gpu
@pytest.mark.parametrize("bad", BAD_TARGETS)
def test_a_target_that_is_no_class_gives_nan_on_a_gpu(bad):
    logits, target = problem((3, 8), device="cuda")
    good_loss, good_grad = run(logits, target)
    target[1] = bad
    loss, grad = run(logits, target)
    assert loss[1].isnan()
    assert grad[1].isnan().all()
    assert torch.equal(loss[::2], good_loss[::2])
    assert torch.equal(grad[::2], good_grad[::2])
    assert run(logits, target, reduce_loss=True)[0].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [256, 1031, 50257])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cuda_matches_its_cpu_twin(classes, dtype):
    logits, target = problem((67, classes), dtype)
    target[5] = -100
    loss, grad = run(logits, target, label_smoothing=0.1)
    cuda_loss, cuda_grad = run(logits.cuda(), target.cuda(), label_smoothing=0.1)
    exact = Reference(logits, target, torch.ones(67), label_smoothing=0.1)
    assert_within("loss", cuda_loss, loss, 2 * exact.loss_bound)
    assert_within("gradient", cuda_grad, grad, 2 * exact.grad_bound)


@pytest.mark.gpu
@pytest.mark.skipif("PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, reason="capture needs the caching allocator")
def test_a_captured_graph_follows_its_inputs():
    logits, target = problem((64, 300), device="cuda")
    options = {"reduce_loss": True, "is_cg_capturable": True}
    run(logits, target, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(logits, target, **options)
    logits.normal_()
    target[:9] = -100
    graph.replay()
    torch.testing.assert_close(captured, run(logits, target, **options), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_2_to_the_32_logits():
    classes = 50257
    rows = 2**32 // classes + 9
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    logits = torch.randn(rows, classes, dtype=torch.bfloat16, device="cuda")
    target = torch.randint(classes, (rows,), device="cuda")
    loss, grad = run(logits, target)

    sample = [0, 2**31 // classes, *range(rows - 10, rows)]
    exact = Reference(logits[sample], target[sample], torch.ones(len(sample)))
    assert_within("loss", loss[sample], exact.loss, exact.loss_bound)
    assert_within("gradient", grad[sample], exact.grad, exact.grad_bound)
    del logits, grad
    torch.cuda.empty_cache()
