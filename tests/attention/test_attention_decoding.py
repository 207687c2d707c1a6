"""Few queries on many keys, which a GPU splits among blocks."""

import pytest
import torch

from support import c_api
from support.attention import (
    CAUSAL,
    TILED,
    Extents,
    Problem,
    Results,
    Shape,
    assert_equal,
    assert_right,
    c_options,
    int32,
    run,
)

F32, BF16 = torch.float32, torch.bfloat16


def decoding(lengths, queries=1, dtype=BF16, heads=4, groups=1, size=128, **options):
    shape = Shape(len(lengths), queries, max(lengths), heads, groups, size, size)
    defaults = {"window": CAUSAL, "bottom_right": True, "key_extents": Extents(lengths=int32(lengths))}
    return Problem.random(shape, dtype, grad_out=None, wants_max_logit=True, **defaults | options)


def check(problem, device):
    problem = problem.with_nan_in_padding()
    assert_right(problem, run(problem, device, TILED))


@pytest.mark.parametrize("splits", [0, 1, 2, 9, 1000])
def test_any_number_of_splits(splits, device):
    check(decoding([700, 0, 1, 33, 257], splits=splits, has_sink=True).paged(16), device)


@pytest.mark.parametrize("queries", [4, 5, 16, 40])
def test_several_queries_a_sequence(queries, device):
    check(decoding([1300, 3, 64], queries, groups=2, heads=8).paged(16), device)


@pytest.mark.parametrize("page_size", [1, 3, 32, 100, 1024])
def test_any_page_size(page_size, device):
    check(decoding([600, 99], 2).paged(page_size), device)


def test_many_sequences_of_uneven_lengths(device):
    """A block looks for its sequence among 32 at a time."""
    check(decoding([5] * 31 + [900, 0, 400] + [1] * 35 + [650]).paged(16), device)


@pytest.mark.parametrize("splits", [0, 3])
def test_a_prompt_among_decoded_sequences(splits, device):
    counts = [1, 0, 21, 1, 2, 1, 1, 1]
    problem = decoding([500, 9, 300, 1, 140, 7, 7, 290], splits=splits).paged(16)
    query = torch.randn(1, sum(counts), 4, 128).to(BF16)
    check(problem.but(query=query, query_extents=Extents.packed(counts)), device)


def test_keys_before_a_window_are_not_read(device):
    """A cache may hand their pages to another sequence."""
    problem = decoding([900], 2, window=(300, 0))
    reused = problem.but(key=problem.key.clone(), value=problem.value.clone())
    reused.key[:, :598] = reused.value[:, :598] = torch.nan
    assert_right(problem, run(reused.paged(16), device, TILED))


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 64), (F32, 133)], ids=str)
def test_parts_merge_under_every_option(dtype, size, device):
    hidden = torch.rand(2, 1, 3, 400) < 0.2
    hidden[0, :, :, :300] = hidden[1, :, 1] = True  # Whole parts, and a whole query.
    problem = decoding(
        [400, 400],
        3,
        dtype,
        size=size,
        key_extents=Extents(padding=torch.rand(2, 400) < 0.2),
        query_extents=Extents(padding=int32([[0, 1, 0], [0, 0, 0]]).bool()),
        hidden=hidden,
        bias=torch.randn(1, 4, 1, 400),
        alibi=True,
        has_sink=True,
        sink_logits=torch.randn(4),
        dropout=0.2,
        splits=4,
    )
    check(problem, device)


def test_with_given_splits_a_sequence_does_not_depend_on_its_batch(device):
    batch = decoding([500, 900, 40], splits=4)
    alone = batch.but(
        query=batch.query[:1], key=batch.key[:1], value=batch.value[:1], key_extents=Extents(lengths=int32([500]))
    )
    assert_equal(Results(run(batch, device, TILED).out[:1]), Results(run(alone, device, TILED).out))


@pytest.mark.gpu
def test_splits_change_the_order_of_the_sums():
    problem = decoding([900], dtype=F32, size=32)
    whole, split = (run(problem.but(splits=splits), "cuda", TILED).out for splits in (1, 5))
    assert not torch.equal(whole, split)
    torch.testing.assert_close(whole, split)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_captured_graph_follows_new_lengths():
    problem = decoding([2000, 2000, 2000]).paged(16).but(wants_max_logit=False)
    lengths = problem.key_extents.lengths.cuda()
    options = c_options(problem.but(key_extents=Extents(lengths=lengths), page_table=problem.page_table.cuda()), TILED)
    inputs = [tensor.cuda() for tensor in (problem.query, problem.key, problem.value)]
    out = torch.empty_like(inputs[0])

    def call():
        c_api.invoke("attention", *inputs, options, out, None, None, c_api.stream_of("cuda"))

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    for new in ([1, 2000, 0], [130, 5, 1100]):
        lengths.copy_(int32(new))
        graph.replay()
        assert_right(problem.but(key_extents=Extents(lengths=int32(new))), Results(out.cpu()))


@pytest.mark.gpu
@pytest.mark.huge
def test_pages_past_four_billion_elements():
    problem = decoding([300]).paged(16).but(wants_max_logit=False)
    first = 2**32 // problem.key[0].numel()
    pools = [torch.empty(first + len(problem.key), 16, 1, 128, dtype=BF16, device="cuda") for _ in "kv"]
    pools[0][first:], pools[1][first:] = problem.key, problem.value
    extents = Extents(lengths=problem.key_extents.lengths.cuda())
    options = c_options(problem.but(key_extents=extents, page_table=problem.page_table.cuda() + first), TILED)
    query = problem.query.cuda()
    out = torch.empty_like(query)
    c_api.invoke("attention", query, *pools, options, out, None, None, c_api.stream_of("cuda"))
    assert_right(problem, Results(out.cpu()))
