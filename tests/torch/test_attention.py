"""Attention against float64. On a GPU, FP32 and head sizes that 8 does not divide keep a case away from cuDNN."""

import math
import threading
from typing import NamedTuple

import pytest
import torch

from narrowgauge.torch import DotProductAttention, get_cudnn_version

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
MASKS = ["causal", "no_mask"]
# FP32's rounding, doubled because tensor cores truncate their sums.
EPS = 2.0**-23


class Shape(NamedTuple):
    batch: int = 2
    queries: int = 65
    keys: int = 65
    heads: int = 4
    groups: int = 2
    key_size: int = 64
    value_size: int = 64

    def __str__(self):
        return "x".join(map(str, self))


class Tensors(NamedTuple):
    """Query, key, value and the output's gradient; or their gradients and the output. [batch, length, heads, size]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    out: torch.Tensor

    def to(self, *args):
        return Tensors(*(x.to(*args) for x in self))


def random_inputs(shape, dtype, device):
    batch, queries, keys, heads, groups, key_size, value_size = shape
    return Tensors(
        torch.randn(batch, queries, heads, key_size),
        torch.randn(batch, keys, groups, key_size),
        torch.randn(batch, keys, groups, value_size),
        torch.randn(batch, queries, heads, value_size),
    ).to(device, dtype)


def forward(query, key, value, mask="causal", layout="bshd", scale=None, dropout=0.0):
    module = DotProductAttention(
        query.shape[2],
        (key.shape[3], value.shape[3]),
        key.shape[2],
        attention_dropout=dropout,
        qkv_format=layout,
        attn_mask_type=mask,
        softmax_scale=scale,
    )
    if layout == "sbhd":
        out = module(*(x.transpose(0, 1) for x in (query, key, value))).transpose(0, 1)
    else:
        out = module(query, key, value)
    return out.unflatten(2, (query.shape[2], value.shape[3]))


def attend(inputs, **options):
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    out = forward(*leaves, **options)
    return Tensors(*torch.autograd.grad(out, leaves, inputs.out), out.detach())


def exact_and_bounds(inputs, rounded_out, mask="causal", scale=None, keep=1.0):
    """The results in float64, and how far from them rounding can take each element.

    A back end may round the probabilities, the scores' gradients and each query head's share of a key's gradient to
    the inputs' type, and backward is given the rounded output. `keep` is dropout's factor for each probability.
    """
    info = torch.finfo(inputs.query.dtype)
    unit = info.eps / 2
    # Underflow: in FP16, or of exponentials, which are flushed to zero near 2^-126.
    tiny = max(info.smallest_normal * info.eps, 2.0**-110)
    group = inputs.query.shape[2] // inputs.key.shape[2]
    q, k, v, grad, rounded_out = (x.cpu().double().transpose(1, 2) for x in (*inputs, rounded_out))
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    leaves = q, k, v
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    queries, keys, key_size, value_size = q.shape[2], k.shape[2], q.shape[3], v.shape[3]
    scale = key_size**-0.5 if scale is None else scale

    scores = scale * q @ k.mT
    if mask == "causal":
        scores = scores.masked_fill(torch.ones(queries, keys, dtype=torch.bool).triu(1), -math.inf)
    p = scores.softmax(-1)
    out = (p * keep) @ v
    *gradients, grad_scores = torch.autograd.grad(out, (*leaves, scores), grad)
    exact = Tensors(*gradients, out.detach())

    with torch.no_grad():
        q, k, v, ds = q.abs(), k.abs(), v.abs(), (scale * grad_scores).abs()
        # Relative: a score's error moves its probability, and that of the largest moves the row's sum.
        softmax_error = EPS * ((2 * key_size + 8) * abs(scale) * (q @ k.mT).amax(-1, keepdim=True) + keys + 16)
        p_error = (unit + softmax_error) * p * keep + tiny * (p > 0)
        delta_error = (grad * (rounded_out - out)).sum(-1, keepdim=True).abs()
        dot_error = EPS * (value_size + 4) * (keep * (grad.abs() @ v.mT) + (grad * out).abs().sum(-1, keepdim=True))
        ds_error = abs(scale) * p * (delta_error + dot_error) * (1 + 4 * unit + softmax_error)
        ds_error += (2 * unit + softmax_error) * ds + tiny * (p > 0)
        shares = 2 * unit + EPS * queries * group

        def over_group(x):
            return x.unflatten(1, (-1, group)).sum(2)

        bounds = Tensors(
            (ds_error + EPS * keys * ds) @ k + unit * exact.query.abs() + tiny,
            over_group((ds_error + shares * ds).mT @ q + tiny),
            over_group((p_error + shares * p * keep).mT @ grad.abs() + tiny),
            p_error @ v + unit * exact.out.abs() + tiny,
        )
    return (Tensors(*(x.transpose(1, 2) for x in tensors)) for tensors in (exact, bounds))


def assert_within(results, expected, bounds):
    used = {}
    for name, result, wanted, bound in zip(Tensors._fields, results, expected, bounds, strict=True):
        assert result.shape == wanted.shape
        used[name] = ((result.cpu().double() - wanted).abs() / bound).max().item()
    assert all(share <= 1 for share in used.values()), f"errors, as multiples of the rounding bound: {used}"


def assert_matches_float64(inputs, layout="bshd", **options):
    results = attend(inputs, layout=layout, **options)
    assert all(x.dtype == inputs.query.dtype for x in results)
    assert_within(results, *exact_and_bounds(inputs, results.out, **options))


def assert_equal(first, second):
    for name, a, b in zip(Tensors._fields, first, second, strict=True):
        assert torch.equal(a, b), f"{name} differs"


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [20, 128])
def test_matches_float64(size, dtype, mask, device):
    shape = Shape(queries=257, keys=257, key_size=size, value_size=size)
    assert_matches_float64(random_inputs(shape, dtype, device), mask=mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "mask"),
    [
        (Shape(1, 1, 1, 1, 1, 1, 1), "causal"),
        (Shape(queries=1, keys=70), "causal"),
        (Shape(queries=1, keys=70), "no_mask"),
        (Shape(queries=70, keys=1), "no_mask"),
        (Shape(1, 64, 64, 1, 1, 8, 8), "causal"),
        (Shape(1, 65, 200, 3, 1), "causal"),
        (Shape(1, 200, 65, 3, 3), "causal"),
        (Shape(1, 129, 63, 2, 1, 24, 40), "no_mask"),
        (Shape(key_size=7, value_size=33), "causal"),
        (Shape(1, 70, 70, 2, 2, 192, 128), "causal"),
        (Shape(1, 70, 70, 2, 1, 129, 259), "no_mask"),
        (Shape(1, 70, 70, 2, 1, 264, 132), "causal"),
    ],
    ids=str,
)
def test_edge_shapes(shape, mask, dtype, device):
    assert_matches_float64(random_inputs(shape, dtype, device), mask=mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [0.0, -0.3, 10.0])
def test_any_scale(scale, dtype, device):
    """At 10, scores reach the hundreds, whose exponentials overflow."""
    assert_matches_float64(random_inputs(Shape(), dtype, device), scale=scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [Shape(batch=0), Shape(queries=0), Shape(keys=0)], ids=str)
def test_nothing_to_attend_gives_zeros(shape, dtype, device):
    inputs = random_inputs(shape, dtype, device)
    assert_equal(attend(inputs), [torch.zeros_like(x) for x in inputs])


def packed(inputs):
    qkv = torch.cat(inputs[:3], 2)
    return Tensors(*qkv.split([x.shape[2] for x in inputs[:3]], 2), inputs[3])


def packed_sequence_first(inputs):
    return Tensors(*(x.transpose(0, 1) for x in packed([x.transpose(0, 1).contiguous() for x in inputs])))


def heads_first(inputs):
    return Tensors(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs))


def strided_rows(inputs):
    return Tensors(*(x.mT.contiguous().mT for x in inputs))


def unaligned(inputs):
    """Each row lies between NaNs, which a stray read would spread."""
    return Tensors(*(torch.nn.functional.pad(x, (1, 2), value=math.nan)[..., 1:-2] for x in inputs))


def broadcast(inputs):
    query, key, value, grad = inputs
    return Tensors(query, key[:1].expand_as(key), value[:, :, :1].expand_as(value), grad[0, 0, 0, 0].expand_as(grad))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("arrange", "layout"),
    [
        (packed, "bshd"),
        (packed_sequence_first, "sbhd"),
        (heads_first, "bshd"),
        (strided_rows, "sbhd"),
        (unaligned, "bshd"),
        (broadcast, "bshd"),
    ],
)
def test_any_strides(arrange, layout, dtype, device):
    assert_matches_float64(arrange(random_inputs(Shape(), dtype, device)), layout)


def test_strides_of_axes_of_one_are_ignored(device):
    inputs = random_inputs(Shape(1, 64, 64, 1, 1, 8, 8), torch.bfloat16, device)
    assert_matches_float64(Tensors(*(x.as_strided(x.shape, (3, 8, 0, 1)) for x in inputs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shape", "mask"), [(Shape(), "causal"), (Shape(queries=1, keys=70), "no_mask")], ids=str)
def test_inference_matches_float64(shape, mask, dtype, device):
    inputs = random_inputs(shape, dtype, device)
    out = forward(*inputs[:3], mask=mask)
    exact, bounds = exact_and_bounds(inputs, out, mask)
    assert ((out.cpu() - exact.out).abs() / bounds.out).max() <= 1


def recover_kept(shape, dtype, device, dropout, seed):
    """Which probabilities a seed keeps, as [batch, heads, queries, keys]. The value must be as wide as it is long."""
    query, key, value, _ = random_inputs(shape, dtype, device)
    identity = torch.eye(shape.keys).to(value)[None, :, None].expand_as(value).contiguous()
    torch.manual_seed(seed)
    return forward(torch.zeros_like(query), key, identity, "no_mask", dropout=dropout).transpose(1, 2).cpu() != 0


# One for each back end of a GPU.
DROPOUT_CASES = [
    (Shape(queries=130, keys=136, key_size=16, value_size=136), torch.float32),
    (Shape(queries=130, keys=75, key_size=20, value_size=75), torch.float16),
    (Shape(queries=130, keys=128, key_size=128, value_size=128), torch.bfloat16),
]


@pytest.mark.parametrize(("shape", "dtype"), DROPOUT_CASES, ids=str)
def test_dropout_draws_independently_at_its_rate(shape, dtype, device):
    rate = 0.1
    dropped = ~recover_kept(shape, dtype, device, rate, seed=1)

    def assert_rate(events, expected, what):
        # Five standard deviations, and the step of a generator that compares bytes.
        tolerance = 5 * math.sqrt(expected / events.numel()) + expected / rate * 2**-8
        assert events.double().mean().item() == pytest.approx(expected, abs=tolerance), what

    assert_rate(dropped, rate, "the rate")
    assert_rate(dropped & ~recover_kept(shape, dtype, device, rate, seed=2), rate**2, "two seeds")
    for axis, step in [(0, 1), (1, 1), (2, 1), (2, 64), (3, 1), (3, 8), (3, 64)]:
        assert_rate(dropped & dropped.roll(step, axis), rate**2, f"{step} apart on axis {axis}")


@pytest.mark.parametrize(("shape", "dtype"), DROPOUT_CASES, ids=str)
def test_dropout_has_one_mask_in_inference_forward_and_backward(shape, dtype, device):
    rate = 0.1
    keep = recover_kept(shape, dtype, device, rate, seed=1).double() / (1 - rate)
    inputs = random_inputs(shape, dtype, device)
    torch.manual_seed(1)
    results = attend(inputs, mask="no_mask", dropout=rate)
    assert_within(results, *exact_and_bounds(inputs, results.out, "no_mask", keep=keep))


def test_dropout_combines_with_the_causal_mask(device):
    shape, dtype = DROPOUT_CASES[0]
    keep = recover_kept(shape, dtype, device, 0.5, seed=1) * 2.0
    inputs = random_inputs(shape, dtype, device)
    torch.manual_seed(1)
    results = attend(inputs, dropout=0.5)
    assert_within(results, *exact_and_bounds(inputs, results.out, keep=keep))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_of_one_gives_zeros(dtype, device):
    inputs = random_inputs(Shape(), dtype, device)
    assert_equal(attend(inputs, dropout=1.0), [torch.zeros_like(x) for x in inputs])


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_deterministic_mode_repeats_bit_for_bit(dtype, device):
    inputs = random_inputs(Shape(1, 640, 640), dtype, device)
    first = attend(inputs)
    assert_within(first, *exact_and_bounds(inputs, first.out))
    for _ in range(3):
        assert_equal(attend(inputs), first)


def test_cpu_results_do_not_depend_on_the_threads():
    """With one key head, four threads split backward in a way that one does not."""
    inputs = random_inputs(Shape(1, 300, 330, 2, 1, 16, 24), torch.float32, "cpu")
    before = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 4):
            torch.set_num_threads(threads)
            torch.manual_seed(1)
            results.append(attend(inputs, dropout=0.25))
    finally:
        torch.set_num_threads(before)
    assert_equal(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_reaches_only_its_own_query(dtype, device):
    query, key, value, _ = random_inputs(Shape(), dtype, device)
    query[1, 40, 2, 5] = math.nan
    out = forward(query, key, value)
    assert torch.equal(out.isnan(), query.isnan().any(-1, keepdim=True).expand_as(out))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, k, v: (q[:1], k, v), "batch size of query is 1, but that of key is 2"),
        (lambda q, k, v: (q, k, v[:1]), "batch size of value is 1, but that of key is 2"),
        (lambda q, k, v: (q, k, v[:, :9]), "length of value is 9, but that of key is 65"),
        (lambda q, k, v: (q, k.half(), v), "key has dtype float16"),
        (lambda q, k, v: (q, k, v.bfloat16()), "value has dtype bfloat16"),
        (lambda q, k, v: (q.int(), k, v), "query.* has dtype .*int32"),
        (lambda q, k, v: (q, k[..., :8], v), r"key_layer has shape \[2, 65, 2, 8\]"),
        (lambda q, k, v: (q[0], k, v), r"query_layer has shape \[65, 4, 64\]"),
    ],
)
def test_bad_input_is_named(spoil, message, device):
    tensors = spoil(*random_inputs(Shape(), torch.float32, device)[:3])
    with pytest.raises((ValueError, TypeError), match=f"DotProductAttention: .*{message}"):
        DotProductAttention(4, 64, 2, qkv_format="bshd")(*tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("shape", "dtype"), DROPOUT_CASES[:2], ids=str)
def test_cuda_kernel_matches_its_cpu_twin(shape, dtype, mask, monkeypatch):
    # The two devices' generators would give different keys.
    monkeypatch.setattr(torch, "randint", lambda *_, device, **__: torch.tensor([2**40 + 5, 2**50 + 7], device=device))
    kept = recover_kept(shape, dtype, "cpu", 0.25, seed=0)
    assert torch.equal(recover_kept(shape, dtype, "cuda", 0.25, seed=0), kept)

    inputs = random_inputs(shape, dtype, "cpu")
    results = [attend(inputs.to(device), mask=mask, dropout=0.25) for device in ("cuda", "cpu")]
    bounds = [list(exact_and_bounds(inputs, x.out, mask, keep=kept.double() / 0.75))[1] for x in results]
    assert_within(*results, map(torch.add, *bounds))


@pytest.mark.gpu
def test_cudnn_takes_packed_bfloat16():
    """The tiled kernel would give the bits of its FP32 result, rounded. cuDNN rounds the probabilities as well."""
    if get_cudnn_version() < (9, 15, 1):
        pytest.skip("older versions of cuDNN are avoided at this length")
    inputs = packed(random_inputs(Shape(), torch.bfloat16, "cuda"))
    narrow, wide = attend(inputs), attend(inputs.to(torch.float32)).to(torch.bfloat16)
    for name in ("out", "value"):
        changed = (getattr(narrow, name) != getattr(wide, name)).double().mean()
        assert changed > 0.05, f"{name} did not come from cuDNN"


@pytest.mark.gpu
def test_threads_keep_their_own_streams():
    cases = [random_inputs(Shape(), torch.bfloat16, "cuda")[:3] for _ in range(4)]
    expected = [forward(*case) for case in cases]
    torch.cuda.synchronize()
    agreed = []

    def work(case, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            agreed.append(all(torch.equal(forward(*(x.clone() for x in case)), wanted) for _ in range(50)))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(cases, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * len(cases)


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic")
def test_deterministic_memory_is_linear_in_the_length():
    shape = Shape(1, 8192, 8192, 8, 8)
    inputs = random_inputs(shape, torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = attend(inputs)
    scores_bytes = shape.heads * shape.queries * shape.keys * 2
    assert torch.cuda.max_memory_allocated() - before < scores_bytes / 4
    assert_equal(attend(inputs), first)
    # Under a causal mask, the first queries are a problem of their own.
    head = Tensors(*(x[:, :200] for x in inputs))
    exact, bounds = exact_and_bounds(head, first.out[:, :200])
    assert ((first.query[:, :200].cpu() - exact.query).abs() / bounds.query).max() <= 1


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("size", [20, 64])
def test_offsets_past_32_bits(size):
    inputs = random_inputs(Shape(key_size=size, value_size=size), torch.bfloat16, "cuda")
    memory = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device="cuda")
    far = [memory.as_strided(x.shape, (2**32, *x.stride()[1:]), i * 2**18).copy_(x) for i, x in enumerate(inputs)]
    assert_matches_float64(Tensors(*far))
