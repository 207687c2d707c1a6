"""Padded, packed and paged sequences, and queries that see no key."""

import math

import pytest
import torch

from support import attention
from support.attention import (
    CAUSAL,
    FASTEST,
    TILED,
    Extents,
    Problem,
    Shape,
    assert_equal,
    assert_right,
    int32,
    run,
    running_sum,
)

LEAST, MOST = -(2**31), 2**31 - 1
BACKENDS = pytest.mark.parametrize(
    ("dtype", "backend"), [(torch.float32, TILED), (torch.bfloat16, FASTEST)], ids=["tiled", "fastest"]
)


def on_both_sides(extents):
    return {"query_extents": extents, "key_extents": extents}


@BACKENDS
def test_packed_sequences_equal_those_that_run_alone(dtype, backend, device):
    """The expected values owe nothing to the reference's own reading of the extents."""
    lengths, gap = [5, 0, 70, 1, 64], 3
    extents = Extents.packed(lengths, gap)
    problem = Problem.random(Shape(1, 160, 160), dtype, window=CAUSAL, **on_both_sides(extents))
    results = run(problem, device, backend)

    real = torch.zeros(160, dtype=torch.bool)
    for start, length in zip(extents.starts.tolist(), lengths, strict=False):
        rows = slice(start, start + length)
        real[rows] = True
        tensors = problem.query, problem.key, problem.value, problem.grad_out
        part = attention.Results(**{name: x[:, rows] for name, x in results.items() if name != "log_sum_exp"})
        assert_right(Problem(*(x[:, rows] for x in tensors), window=CAUSAL), part)
    assert all((x[:, ~real] == 0).all() for x in (results.out, results.query, results.key, results.value))


HOSTILE = {
    "lengths": (Extents(lengths=int32([-1, 71, MOST, LEAST])), [0, 70, 70, 0]),
    "cumulative": (Extents(cumulative=int32([LEAST, MOST, LEAST, 5, 9])), [70, 0, 70, 4]),
    "overlapping": (Extents(lengths=int32([50, 50, 50, 50]), starts=int32([0, 10, 30, 60, 70])), [10, 20, 30, 10]),
    "falling": (Extents(lengths=int32([9, 9, 9, 9]), starts=int32([20, 50, 10, 65, 0])), [9, 0, 9, 0]),
    "outside": (Extents(lengths=int32([MOST] * 4), starts=int32([LEAST, 5, 90, MOST, MOST])), [5, 65, 0, 0]),
    "none real": (Extents(padding=torch.full((4, 70), 255, dtype=torch.uint8)), [0, 0, 0, 0]),
}


@BACKENDS
@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_extents_are_clamped(case, dtype, backend, device):
    extents, lengths = HOSTILE[case]
    shape = Shape(4 if extents.starts is None else 1, 70, 70)
    problem = Problem.random(shape, dtype, window=CAUSAL, **on_both_sides(extents))
    assert [len(sequence.keys) for sequence in problem.sequences()] == lengths
    assert_right(problem, run(problem, device, backend))


def test_hundreds_of_packed_sequences_stay_apart(device):
    """They fill several of the blocks that find spans, and one start is far ahead of its neighbours'."""
    starts = running_sum([1, 2] * 270)
    starts[[100, 250]] = int32([300, 790])
    extents = Extents(lengths=torch.randint(4, (540,), dtype=torch.int32), starts=starts)
    problem = Problem.random(Shape(1, 810, 810, 1, 1), torch.float32, **on_both_sides(extents), grad_out=None)
    assert_right(problem, run(problem, device))


@BACKENDS
def test_no_packed_sequence_at_all(dtype, backend, device):
    problem = Problem.random(Shape(1, 5, 5), dtype, **on_both_sides(Extents.packed([])), wants_max_logit=True)
    assert_right(problem, run(problem.with_nan_in_padding(), device, backend))


@BACKENDS
@pytest.mark.parametrize("longest", [1, 40, 10**12])
def test_a_wrong_hint_changes_no_result(longest, dtype, backend, device):
    lengths = running_sum([130, 20])
    extents = Extents(cumulative=lengths, starts=lengths, longest=longest)
    problem = Problem.random(Shape(1, 150, 150), dtype, window=CAUSAL, **on_both_sides(extents))
    assert_right(problem, run(problem, device, backend))


def test_a_packed_or_paged_sequence_is_cut_to_its_bias(device):
    bias = torch.randn(2, 4, 30, 40)
    packed = Problem.random(Shape(1, 90, 90), torch.float32, bias=bias, **on_both_sides(Extents.packed([70, 20])))
    paged = Problem.random(Shape(2, 30, 90), torch.float32, bias=bias).paged(16)
    for problem in (packed, paged):
        assert (len(problem.sequences()[0].queries), len(problem.sequences()[0].keys)) == (30, 40)
        assert_right(problem, run(problem, device))


@pytest.mark.parametrize("queries", [1, 70])
def test_page_numbers_are_clamped(queries, device):
    table = int32([[2, -1, MOST], [LEAST, 4, 1]])
    pages = Problem.random(Shape(4, 0, 16), torch.bfloat16)
    problem = Problem.random(Shape(2, queries, 0), torch.bfloat16, key=pages.key, value=pages.value, grad_out=None)
    results = run(problem.but(page_table=table), device)
    listed = torch.tensor([[2, 0, 3], [0, 3, 1]])
    assert_right(problem.but(key=pages.key[listed].flatten(1, 2), value=pages.value[listed].flatten(1, 2)), results)


ROWS = torch.arange(70)[None, None, :, None]
BLIND = {
    "more queries than keys": {"window": CAUSAL, "bottom_right": True},
    "window past the keys": {"window": (3, 0)},
    "no keys": {"key_extents": Extents(lengths=int32([0, 20]))},
    "mask": {"hidden": ROWS % 3 == 0},
    "bias": {"bias": torch.zeros(1, 1, 70, 20).masked_fill(ROWS % 3 == 0, -math.inf).bfloat16()},
    "sink": {"hidden": ROWS % 3 == 0, "has_sink": True, "sink_logits": torch.tensor([-math.inf, 0, 1, 2])},
    "everything": {"hidden": ROWS >= 0, "wants_max_logit": True},
}


@BACKENDS
@pytest.mark.parametrize("case", BLIND)
def test_a_query_that_sees_no_key_gives_zeros(case, dtype, backend, device):
    problem = Problem.random(Shape(queries=70, keys=20), dtype, **BLIND[case])
    blind = ~attention.has_log_sum_exp(problem).transpose(1, 2)
    assert blind.any()

    results = run(problem, device, backend)

    assert (results.out[blind] == 0).all()
    assert (results.query[blind] == 0).all()
    assert_right(problem, results)


@BACKENDS
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.bfloat16).min])
def test_a_finite_bias_that_hides_every_key_gives_zeros(lowest, dtype, backend, device):
    """As an additive mask of left padding does, under a causal mask."""
    is_padding = torch.arange(70) < int32([9, 66]).view(2, 1, 1, 1)
    bias = torch.randn(2, 1, 70, 70).to(dtype)
    problem = Problem.random(
        Shape(queries=70, keys=70), dtype, window=CAUSAL, bias=bias.masked_fill(is_padding, lowest)
    )
    meaning = problem.but(bias=bias.masked_fill(is_padding, -math.inf))

    assert_right(meaning, run(problem, device, backend))
    assert_right(meaning.but(grad_out=None), run(problem.but(grad_out=None), device, backend))


@pytest.mark.parametrize("garbage", [math.nan, -math.inf, math.inf, -1e30])
@pytest.mark.parametrize("case", ["more queries than keys", "bias", "sink"])
def test_backward_ignores_what_forward_leaves_unspecified(case, garbage, device):
    padding = Extents(padding=torch.arange(140).view(2, 70) % 5 == 0)
    problem = Problem.random(Shape(queries=70, keys=20), torch.bfloat16, query_extents=padding, **BLIND[case])
    problem = problem.with_nan_in_padding().but(deterministic=True)
    results = attention.forward(problem, device, TILED)
    results.log_sum_exp[~attention.has_log_sum_exp(problem)] = garbage
    assert_equal(attention.backward(problem, results, device, TILED), run(problem, device, TILED))


@pytest.mark.parametrize(
    "extents", [Extents(lengths=int32([50, 7])), Extents.packed([50, 7], gap=4)], ids=["padded", "packed"]
)
def test_nan_in_padding_reaches_nothing_on_the_fastest_path(extents, device):
    shape = Shape(2 if extents.starts is None else 1, 70, 70)
    problem = Problem.random(shape, torch.bfloat16, **on_both_sides(extents)).with_nan_in_padding()
    assert problem.value.isnan().any()
    assert_right(problem, run(problem, device))
