import pytest
import torch

from support import philox
from support.bounds import U
from support.c_api import ApiError, DropoutOptions, Output
from support.fp8 import E5M2
from support.layouts import blank, normal
from support.producers import Producer, check_fused, check_plain

SEED, OFFSET = 1234, 56


def drop_path(x, bias=None, residual=None, probability=0.0, path_probability=0.25, sequence_first=0, backward=False):
    batch = x.shape[sequence_first]
    samples = philox.kept(batch, 1, path_probability, SEED, OFFSET, first_row=2**63)
    kept = philox.kept(x.shape[:-1].numel(), x.shape[-1], probability, SEED, OFFSET).reshape(x.shape)
    kept &= samples.reshape([batch if axis == sequence_first else 1 for axis in range(x.dim())])
    biased = x.double() + (0 if bias is None else bias.double())
    dropped = torch.where(kept, biased / (1 - probability) / (1 - path_probability), 0)
    exact = dropped + (0 if residual is None else residual.double())
    options = DropoutOptions(
        probability=probability,
        random_state=torch.tensor([SEED, OFFSET]),
        path_probability=path_probability,
        sequence_first=sequence_first,
    )

    def run(ng, output):
        if backward:
            ng.bias_dropout_add_backward(x, options, output)
        else:
            ng.bias_dropout_add(x, bias, residual, options, output)

    return Producer(run, x.dtype, exact, 8 * U * dropped.abs() + U * exact.abs())


@pytest.mark.parametrize("sequence_first", [0, 1])
@pytest.mark.parametrize("probability", [0.0, 0.125])
@pytest.mark.parametrize("shape", [(13, 11, 24), (9, 8, 3, 5), (0, 3, 24), (3, 0, 24)], ids=str)
def test_with_bias_dropout_and_residual(ng, shape, probability, sequence_first):
    x, bias, residual = (normal(*size, dtype=torch.bfloat16) for size in (shape, shape[-1:], shape))
    check_plain(ng, drop_path(x, bias, residual, probability, sequence_first=sequence_first))


def test_the_gradient_is_quantized_as_it_is_made(ng):
    check_fused(ng, drop_path(normal(12, 12, 32, dtype=torch.bfloat16), probability=0.125, backward=True), E5M2)


def test_whole_samples_go_at_the_given_rate(ng):
    kept = drop_path(torch.ones(2, 4000, 8), sequence_first=1).plain(ng) != 0
    assert torch.equal(kept.all(2).all(0), kept.any(2).any(0))
    assert abs(kept.double().mean() - 0.75) < 4 * (0.25 * 0.75 / 4000) ** 0.5


def test_each_packed_sequence_is_a_sample(ng):
    lengths = torch.randint(4, [100])
    offsets = torch.cat([torch.zeros(1), lengths.cumsum(0)]).int()
    x, y = torch.ones(int(offsets[-1]), 8), blank([int(offsets[-1]), 8])
    options = DropoutOptions(path_probability=0.5, random_state=torch.tensor([SEED, OFFSET]), cu_seqlens=offsets)
    ng.bias_dropout_add(x, None, None, options, Output(plain=y))
    kept = philox.kept(100, 1, 0.5, SEED, OFFSET, first_row=2**63)
    assert torch.equal(y, 2 * x * kept.repeat_interleave(lengths, dim=0))


def test_a_dropped_sample_leaves_the_residual_even_if_it_is_not_a_number(ng):
    residual = normal(3, 2, 8)
    y = drop_path(torch.full([3, 2, 8], torch.nan), None, residual, path_probability=1.0).plain(ng)
    assert torch.equal(y, residual)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 8), {"path_probability": 0.5, "random_state": torch.tensor([1, 2])}, r"the input has shape \[4, 8\]"),
        ((2, 2, 8), {"path_probability": 1.5}, "drop_path_rate is 1.5"),
        ((2, 2, 8), {"path_probability": 0.5}, "random_state is missing"),
    ],
)
def test_bad_input(ng, shape, options, message):
    with pytest.raises(ApiError, match=f"^ng_bias_dropout_add: .*{message}"):
        ng.bias_dropout_add(normal(*shape), None, None, DropoutOptions(**options), Output(plain=blank(shape)))
