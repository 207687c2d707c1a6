"""Attention and its cache. tests/attention/test_attention_sweep.py combines its other options."""

import torch

from support import attention, fp8_attention, kv_cache
from support.bounds import assert_within, rounded
from support.cases import for_all
from support.layouts import normal, state


def problem_of(case, dtype):
    """A GPU's kernels are specialised on the sizes of a head, and take seconds to compile."""
    sizes = [case.size(70, 1) for _ in "kv"] if case.device == "cpu" else [64, 64]
    groups = case.between(1, 2)
    shape = attention.Shape(case.size(2), case.size(70), case.size(130), groups * case.between(1, 2), groups, *sizes)
    options = {"window": case.pick([(-1, -1), attention.CAUSAL, (5, 2)]), "bottom_right": bool(case.flag())}
    if case.flag():
        lengths = attention.int32([case.between(0, shape.keys) for _ in range(shape.batch)])
        options["key_extents"] = attention.Extents(lengths=lengths)
    return attention.Problem.random(shape, dtype, **options)


@for_all
def test_attention(case):
    problem = problem_of(case, case.dtype())
    if case.flag():
        shape = [case.pick([1, len(problem.query)]), problem.heads, problem.query.shape[1], problem.key.shape[1]]
        problem = problem.but(bias=normal(*shape, dtype=problem.query.dtype))
    attention.assert_right(problem, attention.run(problem, case.device))


@for_all
def test_fp8_attention(case):
    """The bounds allow for FP8 tensor cores on any GPU, since the layouts decide whether they serve."""
    problem = problem_of(case, torch.bfloat16)
    results = fp8_attention.run(problem, case.device)
    fp8_attention.assert_right(fp8_attention.with_rounded_inputs(problem), results, case.device != "cpu")


@for_all
def test_merging_parts(case):
    batch, queries, heads, size = case.size(2), case.size(40), case.size(3), case.size(130)
    part, before = (normal(batch, queries, heads, size, dtype=case.dtype()) for _ in "ab")
    added, earlier = normal(2, batch, heads, queries, scale=3)
    out, log_sum_exp = state(before), state(earlier)

    case.api.merge_attention(part, added, None, out, log_sum_exp)

    total = torch.logaddexp(earlier.double(), added.double())
    terms = [(own - total).exp().mT[..., None] * values for own, values in ((earlier, before), (added, part))]
    assert_within(out, sum(terms), rounded(sum(terms), 2e-5 * sum(map(abs, terms)), out.dtype))
    assert_within(log_sum_exp, total, 2**-21 * (1 + total.abs()), "log_sum_exp")


@for_all
def test_appending_to_the_cache(case):
    new = [case.size(kv_cache.CAPACITY) for _ in range(case.size(4))]
    cached = [case.between(0, kv_cache.CAPACITY - count) for count in new]
    form, sizes = case.pick(["bshd", "sbhd", "thd", "padded thd"]), (case.size(70), case.size(70))
    kv_cache.Case(form, case.flag(), new, cached, case.size(3), sizes, case.dtype()).check(case.api)
