"""Hopper's own backward pass of dense attention, against float64. It serves only many heads with many keys."""

import pytest
import torch

from support.attention import CAUSAL, Problem, Shape, assert_right, backend_of, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

PIPELINED = "pipelined CUDA kernel"


def shape_of(size, queries=200, keys=1200, group=1):
    return Shape(3, queries, keys, 8 * group, 8, size, size)


def check(problem, layout="dense"):
    assert backend_of(problem, "cuda", backward=True) == PIPELINED
    assert_right(problem, run(problem, "cuda", layout=layout))


CASES = {
    "causal groups": ({"group": 2}, {"window": CAUSAL, "bottom_right": True}),
    "whole tiles": ({"queries": 256, "keys": 1024}, {}),
    "one more": ({"queries": 129, "keys": 1025}, {"scale": -0.1}),
    "keys that no query sees": ({"keys": 1700}, {"window": (1100, 33), "bottom_right": True}),
    "sink": ({}, {"has_sink": True, "sink_logits": torch.linspace(-2, 2, 8)}),
}


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("case", CASES)
def test_masks_and_edges(case, size):
    sizes, options = CASES[case]
    check(Problem.random(shape_of(size, **sizes), torch.bfloat16, **options))


def test_queries_that_see_no_key():
    check(Problem.random(Shape(4, 1000, 900, 8, 8), torch.bfloat16, window=CAUSAL, bottom_right=True))


@pytest.mark.parametrize("size", [64, 128])
def test_float16_heads_of_one_tensor_with_the_sequence_first(size):
    problem = Problem.random(shape_of(size), torch.float16)
    key, value = torch.cat([problem.key, problem.value], 2).transpose(0, 1).contiguous().transpose(0, 1).chunk(2, 2)
    check(problem.but(key=key, value=value), layout="pitched")


def test_keys_past_the_end_stay_out_where_every_score_is_far_below_zero():
    problem = Problem.random(shape_of(64), torch.bfloat16)
    problem.query[..., 0], problem.key[..., 0] = 32, -32
    check(problem)


def test_a_nan_query_reaches_all_gradients_of_its_own_head_alone():
    problem = Problem.random(shape_of(64), torch.bfloat16)
    problem.query[1, 7, 2, 0] = torch.nan
    results = run(problem, "cuda")
    for gradient in (results.query, results.key, results.value):
        assert gradient.isnan().any(3).any(1).nonzero().tolist() == [[1, 2]]


def test_it_leaves_repeatable_gradients_and_few_heads_to_the_others():
    problem = Problem.random(shape_of(64), torch.bfloat16)
    assert backend_of(problem.but(deterministic=True), "cuda", backward=True) != PIPELINED
    assert backend_of(Problem.random(Shape(1, 2048, 2048, 8, 1), torch.bfloat16), "cuda", backward=True) != PIPELINED
