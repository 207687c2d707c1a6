"""Attention's shapes, layouts and scores at their edges. On a GPU, BF16 may go to cuDNN and FP32 never does."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from support import attention
from support.attention import CAUSAL, FASTEST, TILED, Extents, Problem, Shape, assert_equal, assert_right, int32, run
from support.bounds import assert_within

DTYPES = [torch.float32, torch.bfloat16]
OPEN = (-1, -1)


def test_the_reference_agrees_with_pytorch():
    shape = Shape(2, 9, 14, 4, 2, 8, 6)
    hidden = torch.rand(2, 1, 9, 14) < 0.2
    bias = torch.randn(1, 4, 9, 14).double()
    problem = Problem.random(shape, torch.float64, window=CAUSAL, bottom_right=True, hidden=hidden, bias=bias)
    exact, _ = attention.exact_and_bounds(problem, attention.blank_results(problem))

    leaves = [x.clone().requires_grad_() for x in (problem.query, problem.key, problem.value, bias)]
    causal = F.scaled_dot_product_attention(
        torch.zeros(1, 9, 1), torch.zeros(1, 14, 1), torch.eye(14)[None], causal_lower_right(9, 14)
    )
    mask = leaves[3].masked_fill(hidden | (causal == 0), -math.inf)
    out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in leaves[:3]), mask, enable_gqa=True)
    out = out.transpose(1, 2)
    expected = out, *torch.autograd.grad(out, leaves, problem.grad_out)
    torch.testing.assert_close((exact.out, exact.query, exact.key, exact.value, exact.bias), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        (Shape(1, 1, 1, 1, 1, 1, 1), CAUSAL),
        (Shape(queries=1, keys=70), CAUSAL),
        (Shape(queries=1, keys=70), OPEN),
        (Shape(queries=70, keys=1), OPEN),
        (Shape(1, 64, 64, 1, 1, 8, 8), CAUSAL),
        (Shape(1, 65, 200, 3, 1), CAUSAL),
        (Shape(1, 200, 65, 3, 3), CAUSAL),
        (Shape(1, 129, 63, 2, 1, 24, 40), OPEN),
        (Shape(key_size=7, value_size=33), CAUSAL),
        (Shape(1, 70, 70, 2, 2, 192, 128), CAUSAL),
        (Shape(1, 70, 70, 2, 1, 129, 259), OPEN),
        (Shape(1, 70, 70, 2, 1, 264, 132), CAUSAL),
        (Shape(), (2**62, 2**63 - 1)),
    ],
    ids=str,
)
def test_edge_shapes(shape, window, dtype, device):
    problem = Problem.random(shape, dtype, window=window)
    assert_right(problem, run(problem, device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads", "key_size", "value_size"])
def test_an_empty_axis(empty, dtype, device):
    shape = Shape(queries=5, keys=7)._replace(**{empty: 0})
    options = {"has_sink": True, "sink_logits": torch.randn(shape.heads), "wants_max_logit": True}
    problem = Problem.random(shape, dtype, bias=torch.randn(1, 1, 1, shape.keys), **options)
    assert_right(problem, run(problem, device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [-0.3, 10.0])
def test_any_scale(scale, dtype, device):
    """At 10, scores reach the hundreds, whose exponentials overflow."""
    problem = Problem.random(Shape(), dtype, window=CAUSAL, scale=scale)
    assert_right(problem, run(problem, device))


def packed(tensors):
    return *torch.cat(tensors[:3], 2).split([x.shape[2] for x in tensors[:3]], 2), tensors[3]


def packed_sequence_first(tensors):
    return [x.transpose(0, 1) for x in packed([x.transpose(0, 1).contiguous() for x in tensors])]


def heads_first(tensors):
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]


def strided_rows(tensors):
    return [x.mT.contiguous().mT for x in tensors]


def unaligned(tensors):
    """Each row lies between NaNs, which a stray read would spread."""
    return [F.pad(x, (1, 2), value=math.nan)[..., 1:-2] for x in tensors]


def broadcast(tensors):
    query, key, value, grad = tensors
    return query, key[:1].expand_as(key), value[:, :, :1].expand_as(value), grad[0, 0, 0, 0].expand_as(grad)


def any_strides_on_axes_of_one(tensors):
    return [x[:1, :, :1].as_strided((1, x.shape[1], 1, x.shape[3]), (3, x.stride(1), 0, 1)) for x in tensors]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "arrange",
    [packed, packed_sequence_first, heads_first, strided_rows, unaligned, broadcast, any_strides_on_axes_of_one],
)
def test_any_strides(arrange, dtype, device):
    dense = Problem.random(Shape(), dtype)
    problem = Problem(*arrange([dense.query, dense.key, dense.value, dense.grad_out]), window=CAUSAL)
    assert_right(problem, run(problem, device))


@pytest.mark.parametrize("layout", ["unaligned", "strided"])
def test_strided_options_and_results(layout, device):
    def strided(values):
        return torch.stack([values, torch.zeros_like(values)], -1)[..., 0]

    problem = Problem.random(
        Shape(),
        torch.bfloat16,
        query_extents=Extents(padding=strided(torch.rand(2, 65) < 0.5)),
        key_extents=Extents(lengths=strided(int32([30, 64]))),
        bias=strided(torch.randn(2, 1, 65, 65)),
        alibi=True,
        alibi_slopes=strided(torch.rand(2, 4)),
        has_sink=True,
        sink_logits=strided(torch.randn(4)),
        wants_max_logit=True,
    )
    assert_right(problem, run(problem, device, layout=layout))
    paged = problem.paged(16)
    paged = paged.but(page_table=strided(paged.page_table), bias=None)
    assert_right(paged, run(paged, device, layout=layout))


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [(1, [8]), (8, range(1, 9)), (6, [2, 4, 6, 8, 1, 3]), (12, [*range(1, 9), 0.5, 1.5, 2.5, 3.5])],
)
def test_the_default_alibi_slopes_are_the_papers(heads, exponents, device):
    """A query sees only the key before it, so its one score is minus the slope."""
    hidden = torch.tensor([[True, True], [False, True]])[None, None]
    problem = Problem.random(Shape(1, 2, 2, heads, 1), torch.float32, hidden=hidden, alibi=True, wants_max_logit=True)
    results = attention.forward(problem.but(query=0 * problem.query), device)
    slopes = 2.0 ** -torch.tensor(exponents).double()
    assert_within(results.max_logit, -slopes, 2.0**-21 * slopes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sinks_that_take_all_or_nothing(dtype, device):
    logits = torch.tensor([-math.inf, -200.0, 4.0, 200.0])
    problem = Problem.random(Shape(), dtype, window=CAUSAL, has_sink=True, sink_logits=logits)
    assert_right(problem, run(problem, device))


@pytest.mark.parametrize("shape", [(1, 2, 300, 270), (2, 1, 1, 270), (2, 2, 300, 1), (1, 1, 1, 1)], ids=str)
def test_the_bias_gradient_sums_over_broadcast_axes(shape, device):
    """The sink keeps a row's gradients from adding up to zero."""
    padding = torch.arange(300) < torch.tensor([[0], [13]])
    sides = {"query_extents": Extents(padding=padding), "key_extents": Extents(padding=padding[:, :270])}
    problem = Problem.random(Shape(2, 300, 270, 2, 1, 20, 36), torch.float32, bias=torch.randn(shape), **sides)
    problem = problem.but(has_sink=True, dropout=0.25)
    assert_right(problem, run(problem, device))


def with_every_sum(shape, dtype):
    """Each of these gradients adds across tiles, heads or sequences."""
    bias, logits = torch.randn(1, 1, 1, shape.keys), torch.randn(shape.heads)
    return Problem.random(shape, dtype, window=(200, 90), bias=bias, has_sink=True, sink_logits=logits)


@pytest.mark.parametrize(("dtype", "backend"), [(torch.float32, TILED), (torch.bfloat16, FASTEST)], ids=str)
def test_deterministic_results_repeat_bit_for_bit(dtype, backend, device):
    shape = Shape(1, 520, 520, 2, 1)
    for problem in (Problem.random(shape, dtype, window=CAUSAL), with_every_sum(shape, dtype)):
        problem = problem.but(deterministic=True)
        first = run(problem, device, backend)
        assert_right(problem, first)
        for _ in range(2):
            assert_equal(run(problem, device, backend), first)


def test_cpu_results_do_not_depend_on_the_threads():
    """With one key head, four threads split backward in a way that one does not."""
    problem = with_every_sum(Shape(1, 600, 630, 2, 1, 16, 24), torch.float32).but(bottom_right=True, dropout=0.25)
    before = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 4):
            torch.set_num_threads(threads)
            results.append(run(problem, "cpu"))
    finally:
        torch.set_num_threads(before)
    assert_equal(*results)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_reaches_only_its_own_query(dtype, device):
    problem = Problem.random(Shape(), dtype, window=CAUSAL, grad_out=None)
    problem.query[1, 40, 2, 5] = math.nan
    out = run(problem, device).out
    assert torch.equal(out.isnan(), problem.query.isnan().any(-1, keepdim=True).expand_as(out))


def test_the_back_end_is_named_with_its_reason(device):
    problem = Problem.random(Shape(), torch.float32)
    expected = "tiled CPU kernel" if device == "cpu" else "tiled CUDA kernel (cuDNN has no float32 attention)"
    assert attention.backend_of(problem, device, backward=True) == expected
