"""What DotProductAttention adds to the op: layouts, autograd, PyTorch's generator, streams and deterministic mode.

tests/attention tests the op itself.
"""

import threading

import pytest
import torch

from narrowgauge.torch import DotProductAttention
from support.attention import CAUSAL, Problem, Results, Shape, assert_equal, assert_right

DTYPES = [torch.float32, torch.bfloat16]


def inputs_of(problem, device):
    return [x.to(device) for x in (problem.query, problem.key, problem.value)]


def forward(problem, query, key, value, layout="bshd"):
    module = DotProductAttention(
        query.shape[2],
        (key.shape[3], value.shape[3]),
        key.shape[2],
        attention_dropout=problem.dropout,
        qkv_format=layout,
        attn_mask_type="causal" if problem.window == CAUSAL else "no_mask",
        softmax_scale=problem.scale,
    )
    if layout == "sbhd":
        out = module(*(x.transpose(0, 1) for x in (query, key, value))).transpose(0, 1)
    else:
        out = module(query, key, value)
    return out.unflatten(2, (query.shape[2], value.shape[3]))


def attend(problem, inputs, layout="bshd"):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = forward(problem, *leaves, layout)
    query, key, value = torch.autograd.grad(out, leaves, problem.grad_out.to(out.device))
    assert all(x.dtype == problem.query.dtype for x in (out, query, key, value))
    return Results(out.detach(), query=query, key=key, value=value)


@pytest.mark.parametrize(("window", "layout"), [(CAUSAL, "sbhd"), ((-1, -1), "bshd")], ids=str)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16], ids=str)
def test_training_and_inference_match_float64(dtype, window, layout, device):
    problem = Problem.random(Shape(queries=130, keys=150), dtype, window=window)
    inputs = inputs_of(problem, device)
    assert_right(problem, attend(problem, inputs, layout))
    assert_right(problem, Results(forward(problem, *inputs, layout)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_scale_of_zero_is_not_the_default(dtype, device):
    problem = Problem.random(Shape(), dtype, window=CAUSAL, scale=0.0)
    assert_right(problem, attend(problem, inputs_of(problem, device)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [Shape(batch=0), Shape(queries=0), Shape(keys=0)], ids=str)
def test_nothing_to_attend_gives_zeros(shape, dtype, device):
    problem = Problem.random(shape, dtype, window=CAUSAL)
    results = attend(problem, inputs_of(problem, device))
    assert results.out.shape == problem.grad_out.shape
    assert all((x == 0).all() for _, x in results.items())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_seed_gives_dropout_one_mask_in_inference_forward_and_backward(dtype, device):
    problem = Problem.random(Shape(queries=130, keys=64), dtype, dropout=0.1)
    query, key, value = inputs_of(problem, device)
    identity = torch.eye(64).to(value)[None, :, None].expand_as(value).contiguous()

    def kept(seed):
        torch.manual_seed(seed)
        return forward(problem, torch.zeros_like(query), key, identity).transpose(1, 2).cpu() != 0

    assert not torch.equal(kept(1), kept(2))
    torch.manual_seed(1)
    assert_right(problem, attend(problem, (query, key, value)), kept(1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, k, v: (q[:1], k, v), "batch size of query is 1, but that of key is 2"),
        (lambda q, k, v: (q, k, v[:1]), "batch size of value is 1, but that of key is 2"),
        (lambda q, k, v: (q, k, v[:, :9]), "length of value is 9, but that of key is 65"),
        (lambda q, k, v: (q, k.half(), v), "key_layer has dtype float16"),
        (lambda q, k, v: (q, k, v.bfloat16()), "value_layer has dtype bfloat16"),
        (lambda q, k, v: (q.int(), k, v), "query.* has dtype .*int32"),
        (lambda q, k, v: (q, k[..., :8], v), r"key_layer has shape \[2, 65, 2, 8\]"),
        (lambda q, k, v: (q[0], k, v), r"query_layer has shape \[65, 4, 64\]"),
    ],
)
def test_bad_input_is_named(spoil, message, device):
    tensors = spoil(*inputs_of(Problem.random(Shape(), torch.float32), device))
    with pytest.raises((ValueError, TypeError), match=f"DotProductAttention: .*{message}"):
        DotProductAttention(4, 64, 2, qkv_format="bshd")(*tensors)


@pytest.mark.gpu
def test_threads_keep_their_own_streams():
    problems = [Problem.random(Shape(), torch.bfloat16, window=CAUSAL) for _ in range(4)]
    cases = [inputs_of(problem, "cuda") for problem in problems]
    expected = [forward(problems[0], *case) for case in cases]
    torch.cuda.synchronize()
    agreed = []

    def work(case, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            agreed.append(all(torch.equal(forward(problems[0], *(x.clone() for x in case)), wanted) for _ in range(50)))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(cases, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * len(cases)


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("length", [640, 8192])
def test_deterministic_mode_repeats_in_linear_memory(length):
    shape = Shape(1, length, length, 8, 8)
    problem = Problem.random(shape, torch.bfloat16, window=CAUSAL)
    inputs = inputs_of(problem, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = attend(problem, inputs)
    assert torch.cuda.max_memory_allocated() - before < 256 << 20  # The scores of the longer take 1 GiB.
    for _ in range(3):
        assert_equal(attend(problem, inputs), first)
    # Under a causal mask, the first queries are a problem of their own.
    head = Problem(*(x[:, :200] for x in (problem.query, problem.key, problem.value, problem.grad_out)), window=CAUSAL)
    assert_right(head, Results(first.out[:, :200], query=first.query[:, :200]))


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("size", [20, 64])
def test_offsets_past_32_bits(size):
    problem = Problem.random(Shape(key_size=size, value_size=size), torch.bfloat16, window=CAUSAL)
    memory = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device="cuda")
    tensors = problem.query, problem.key, problem.value, problem.grad_out
    *far, grad_out = (
        memory.as_strided(x.shape, (2**32, *x.stride()[1:]), i * 2**18).copy_(x) for i, x in enumerate(tensors)
    )
    assert_right(problem, attend(problem.but(grad_out=grad_out), far))
