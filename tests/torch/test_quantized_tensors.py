"""Quantizers, quantized tensors and storages."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from layer_harness import noise
from quantized_harness import E4M3, E5M2, QUANTIZERS, assert_holds, bytes_of, rounded

import narrowgauge.torch as ng
from support import blocks, fp8

each_quantizer = pytest.mark.parametrize(("make", "kind"), QUANTIZERS.values(), ids=QUANTIZERS)
MX = ng.MXFP8Quantizer(E4M3)


@each_quantizer
@pytest.mark.parametrize("shape", [(128, 160), (3, 45, 131), (7,)])
def test_both_orientations_hold_what_numpy_rounds_to(make, kind, shape, device):
    x = blocks.uneven(torch.Size(shape[:-1]).numel(), shape[-1]).view(shape).to(device)
    quantized = make()(x)
    assert (quantized.shape, quantized.dtype, quantized.device) == (x.shape, x.dtype, x.device)
    assert_holds(quantized, rounded(x, kind))
    assert_holds(quantized.dequantize_columnwise(dtype=torch.float32), rounded(x, kind, columnwise=True))
    assert torch.equal(quantized.dequantize(), quantized.dequantize(dtype=torch.float32).bfloat16())


@each_quantizer
@pytest.mark.parametrize("shape", [(0, 32), (5, 0)])
def test_an_empty_tensor(make, kind, shape, device):
    assert make()(torch.empty(shape, device=device)).dequantize().shape == shape


@each_quantizer
def test_an_orientation_is_made_from_the_other_and_dropped(make, kind, device):
    x = blocks.uneven(150, 130).to(device)
    quantized = make(columnwise=False)(x)
    alias, values, size = quantized.detach(), quantized.float(), bytes_of(quantized)

    quantized.update_usage(columnwise_usage=True)
    assert bytes_of(alias) > 1.8 * size
    square = kind is None or kind.square
    assert_holds(alias.dequantize_columnwise(dtype=torch.float32), values if square else rounded(values, kind, True))

    alias.quantize_(2 * x)
    quantized.update_usage(rowwise_usage=False)
    assert bytes_of(alias) < 1.2 * size
    assert_holds(quantized, rounded(2 * x, kind, columnwise=True))


def test_a_given_scale_is_used_and_amax_is_raised(device):
    x, scale, amax = noise((9, 20), 1, device=device), torch.tensor([3e4], device=device), torch.ones(1, device=device)
    quantized = ng.Float8Quantizer(scale, amax, E5M2)(x)
    assert torch.equal(quantized._data.cpu(), fp8.encode(x.cpu(), 3e4, E5M2).view(torch.uint8))
    assert torch.equal(quantized._transpose, quantized._data.T)
    assert (quantized._fp8_dtype, quantized._scale_inv, amax) == (E5M2, 1 / scale, x.abs().max())


@pytest.mark.parametrize("reads", [False, True])
def test_current_scaling_reports_its_numbers_or_reads_its_amax(reads, device):
    x, (scale, amax) = noise((9, 20), 1, device=device), torch.full((2, 1), 1.5, device=device)
    quantized = ng.Float8CurrentScalingQuantizer(E4M3, use_existing_amax=reads, scale=scale, amax=amax)(x)
    largest = 1.5 if reads else fp8.amax_of(x.cpu())
    assert (amax.item(), scale.item()) == (largest, fp8.current_scale(largest, E4M3))
    assert torch.equal(quantized._data.cpu(), fp8.encode(x.cpu(), scale.item(), E4M3).view(torch.uint8))
    assert torch.equal(quantized._transpose, quantized._data.T)
    with pytest.raises(ValueError, match="use_existing_amax is True, but amax is None"):
        ng.Float8CurrentScalingQuantizer(E4M3, use_existing_amax=True)(x)


def test_the_hadamard_transform_reaches_only_the_columnwise_codes(device):
    x = blocks.uneven(40, 48)
    quantized = ng.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True)(x.to(device))
    expected = blocks.quantized(x, blocks.KINDS["fp4-hadamard"], columnwise=True)
    assert_holds(quantized, rounded(x, blocks.FP4))
    assert torch.equal(quantized._columnwise_data.cpu(), expected.data)
    assert quantized._amax_columnwise.item() == expected.amax.item()
    with pytest.raises(NotImplementedError, match="hold a Hadamard transform"):
        quantized.dequantize_columnwise()


@pytest.mark.parametrize("rows", [7, 40])
def test_the_hadamard_transform_without_its_signs(rows, device):
    x = blocks.uneven(rows, 48)
    quantized = ng.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True, with_random_sign_mask=False)(x.to(device))
    with mock.patch.object(blocks, "SIGNS", abs(blocks.SIGNS)):
        expected = blocks.quantized(x, blocks.KINDS["fp4-hadamard"], columnwise=True)
    assert_holds(quantized, rounded(x, blocks.FP4))
    assert torch.equal(quantized._columnwise_data.cpu(), expected.data)
    assert quantized._amax_columnwise.item() == expected.amax.item()


def test_a_seed_repeats_stochastic_rounding(device):
    x, quantizer = noise((32, 32), 1, device=device), ng.NVFP4Quantizer(stochastic_rounding=True)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(quantizer(x).float())
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


def test_operators_see_the_values_and_gradients_pass_straight_through(device):
    x, other = noise((6, 32), 1, device=device).requires_grad_(), noise((4, 32), 2, device=device)
    values = rounded(x, blocks.MX).float().to(device).requires_grad_()
    results = [torch.nn.functional.linear(other, w).square() + w[1:5, :6] for w in (MX(x), values)]
    assert type(results[0]) is torch.Tensor
    torch.testing.assert_close(*results)
    torch.autograd.backward([result.sum() for result in results])
    torch.testing.assert_close(x.grad, values.grad)


CHANGES = {
    "mul_": lambda t: t.mul_(3).add_(1),
    "copy_": lambda t: t.copy_(torch.arange(32.0)),
    "out": lambda t: torch.ones(6, 32, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 0.3),
    "setitem": lambda t: t.__setitem__((2, slice(3, 9)), 100.0),
    "view of a view": lambda t: t.data.view(-1)[40:50].zero_(),
    "chunk": lambda t: t.T.chunk(2)[1].neg_(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_place_is_quantized_even_through_a_view(change):
    quantized = MX(noise((6, 32), 1))
    expected, memory = quantized.float(), quantized._rowwise_data.data_ptr()
    if change is CHANGES["mul_"]:
        expected = rounded(3 * expected, blocks.MX).float() + 1
    else:
        change(expected)
    change(quantized)
    assert_holds(quantized, rounded(expected, blocks.MX))
    assert quantized._rowwise_data.data_ptr() == memory


def through_torch(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [torch.clone, copy.deepcopy, through_torch, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_is_quantized_and_on_its_own(clone, device):
    x = noise((6, 32), 1, device=device)
    copied = clone(original := MX(x))
    original.zero_()
    assert type(copied) is ng.MXFP8Tensor
    assert_holds(copied, rounded(x, blocks.MX))


def test_conversions_give_plain_tensors():
    quantized = MX(x := noise((6, 32), 1))
    for plain in (quantized.float(), quantized.bfloat16(), quantized.double(), quantized.to(torch.float16)):
        assert type(plain) is torch.Tensor
        assert_holds(plain, rounded(x, blocks.MX))
    assert quantized.tolist() == quantized.numpy().tolist() == rounded(x, blocks.MX).tolist()
    assert torch.equal(quantized.T.reshape(-1), quantized.float().T.reshape(-1))
    assert f"{quantized[1, 2]:.9f}" == f"{rounded(x, blocks.MX)[1, 2]:.9f}"
    assert repr(quantized).startswith("MXFP8Tensor(tensor([[")


@pytest.mark.gpu
@each_quantizer
def test_it_moves_between_devices_as_codes(make, kind):
    x = blocks.uneven(40, 48)
    moved = make()(x).cuda()
    assert (moved.device.type, moved._rowwise_data.device.type) == ("cuda", "cuda")
    assert_holds(moved, rounded(x, kind))
    assert_holds(moved.cpu(), rounded(x, kind))


def test_make_empty_then_quantize_into_it(device):
    x, out = noise((6, 32), 1, device=device), MX.make_empty((6, 32), dtype=torch.bfloat16, device=device)
    assert not out.any()
    assert MX.quantize(x, out=out) is out
    assert out.dtype == torch.bfloat16
    assert_holds(out, rounded(x.to(out.dtype), blocks.MX))


def test_a_layer_takes_a_quantized_input(device):
    layer, x = ng.Linear(32, 8, device=device), noise((6, 32), 1, device=device)
    assert torch.equal(layer(MX(x)), layer(rounded(x, blocks.MX).to(x)))


def test_a_storage_is_saved_for_backward_as_plain_tensors():
    quantizer, x = MX.copy(), noise((6, 32), 1)
    quantizer.internal = True
    tensors, objects = ng.prepare_for_saving(x, storage := quantizer(x), None)
    assert type(storage) is ng.MXFP8TensorStorage
    assert [type(tensor) for tensor in tensors] == [torch.Tensor] * 5 + [type(None)]
    assert objects[1]._rowwise_data is None
    (first, restored, last), rest = ng.restore_from_saved(objects, [*tensors, "more"], return_saved_tensors=True)
    assert (first is x, last, rest) == (True, None, ["more"])
    assert_holds(restored.dequantize(), rounded(x, blocks.MX))


X = torch.ones(4, 32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ng.MXFP8Quantizer(torch.uint8), ValueError, "MXFP8Quantizer: fp8_dtype is torch.uint8"),
        (lambda: ng.NVFP4Quantizer(E4M3), ValueError, "fp4_dtype is torch.float8_e4m3fn"),
        (lambda: ng.NVFP4Quantizer(with_rht=True), NotImplementedError, "with_post_rht_amax is False"),
        (lambda: ng.NVFP4Quantizer(amax_reduction_group="all"), TypeError, "amax_reduction_group is of type str"),
        (lambda: ng.Float8BlockQuantizer(E4M3, block_scaling_dim=3), ValueError, "block_scaling_dim is 3"),
        (lambda: ng.Float8Quantizer(2.0, torch.ones(1), E4M3), ValueError, "scale is 2.0"),
        (lambda: ng.MXFP8Quantizer(E4M3, rowwise=False, columnwise=False)(X), ValueError, "both False"),
        (lambda: MX([1.0]), TypeError, "tensor is of type list"),
        (lambda: MX(X.double()), ValueError, "dtype is torch.float64"),
        (lambda: MX(X[0, 0]), ValueError, "MXFP8Quantizer: the input has shape"),
        (lambda: MX(X.to("meta")), ValueError, "tensor is on device meta"),
        (lambda: MX(X).quantize_(X[1:]), ValueError, r"src has shape \[3, 32\]"),
        (lambda: ng.MXFP8Quantizer(E5M2).update_quantized(X, MX(X)), TypeError, "of another format"),
        (lambda: MX(X).update_usage(False, False), ValueError, "both False"),
        (lambda: torch.from_dlpack(MX(X)), BufferError, "its values are not in memory"),
        (lambda: MX(X).t_(), NotImplementedError, "would change its shape"),
        (lambda: ng.Quantizer()(X), NotImplementedError, "quantize_impl is not defined"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf])
def test_a_useless_scale_is_refused(scale):
    with pytest.raises(ValueError, match=f"Float8Quantizer: scale is {scale}. Pass one that is positive"):
        ng.Float8Quantizer(torch.tensor([scale]), torch.zeros(1), torch.float8_e4m3fn)
